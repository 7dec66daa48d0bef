//! Runs a `find` with a long skip: counts most of the skipped rows, and merges from there.

use std::collections::HashMap;

use super::count::{self, n};
use crate::{
    doc,
    exec::{
        Call, Result,
        cursor::{Merge, Rows},
    },
    plan::{Routing, read::MergePlan},
    upstream::Fault,
};

pub async fn run(call: &mut Call<'_>, routing: &Routing, plan: MergePlan) -> Result<Rows> {
    // The first stable API has no `count` before MongoDB 5.0.9.
    let may_count = !call.request().body().flag("apiStrict");
    let shortened = if may_count { by_counting(call, routing, plan.clone()).await? } else { None };
    Ok(Rows::Merged(Box::new(shortened.unwrap_or_else(|| Merge::new(routing, plan)))))
}

/// The merge at the end of its skip; none if rows that were counted may not all be among the skipped.
async fn by_counting(call: &mut Call<'_>, routing: &Routing, mut plan: MergePlan) -> Result<Option<Merge>> {
    let unmeasured = plan.unmeasured(routing);
    let commands: Vec<_> = routing.periods(&unmeasured).iter().map(|period| doc! { "count": &period.name }).collect();
    let replies = call.exchange.run_all(commands).await?;
    let mut sizes: HashMap<_, _> = unmeasured.into_iter().zip(replies.iter().map(|reply| n(reply.body()))).collect();
    let mut last_cut = None;
    // Where the periods have fewer rows than their sizes suggest, a further cut lies beyond the first.
    while let Some(cut) = plan.aim(routing, &sizes) {
        let counted = count::sum(call, routing, &cut.count).await?;
        if counted > plan.window.skip {
            plan.landing = None;
            break;
        }
        plan.pass(routing, &cut, counted);
        sizes.extend(cut.count.periods.iter().map(|period| (*period, 0)));
        last_cut = Some(cut);
    }
    let mut merge = Merge::new(routing, plan.clone());
    let is_too_early = |key| last_cut.as_ref().is_some_and(|cut| plan.lies_before(cut, key));
    let is_right = merge.skip(&mut call.exchange).await.map(|key| !key.is_some_and(is_too_early));
    if !matches!(is_right, Ok(true) | Err(Fault::Io(_))) {
        merge.close(&mut call.exchange).await?;
    }
    Ok(is_right?.then_some(merge))
}
