//! Turns each kind of read plan into rows.

use super::{count, distinct, gather, sample, skip, top};
use crate::{
    exec::{
        Call, Result,
        cursor::{Merge, Rows},
    },
    plan::{
        Routing,
        pipeline::Window,
        read::{MergePlan, ReadPlan, Scan},
    },
};

/// Does what must come before the first row. All but a merge are boxed, so that the future of a `find` stays small.
pub async fn start(call: &mut Call<'_>, routing: &Routing, plan: ReadPlan) -> Result<Rows> {
    Ok(match plan {
        ReadPlan::Merge(mut plan) => {
            plan.needed_before = plan.shape.and_then(|shape| call.proxy.history.periods_needed(shape));
            Rows::Merged(Box::new(Merge::new(routing, plan)))
        }
        ReadPlan::Skip(plan) => Box::pin(skip::run(call, routing, plan)).await?,
        ReadPlan::Top { parts, merge } => Box::pin(top::run(call, routing, parts, *merge)).await?,
        ReadPlan::Server { scan, periods } => prepared(call, routing, scan, periods.len()),
        ReadPlan::Count(plan) => Box::pin(count::run(call, routing, plan)).await?,
        ReadPlan::Distinct { parts, collated } => Box::pin(distinct::run(call, routing, parts, collated)).await?,
        ReadPlan::Gathered(rows, later) => Box::pin(gather::run(call, routing, rows, later)).await?,
        ReadPlan::Sample(plan) => Box::pin(sample::run(call, routing, plan)).await?,
    })
}

/// The rows of a pipeline that reads so many `periods` in one command.
pub(super) fn prepared(call: &mut Call, routing: &Routing, scan: Scan, periods: usize) -> Rows {
    call.exchange.touch(periods.saturating_sub(1));
    let plan = MergePlan::new(routing, &[routing.layout.open()], scan, None, Window::default());
    Rows::Merged(Box::new(Merge::new(routing, plan)))
}
