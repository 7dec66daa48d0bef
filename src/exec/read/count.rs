//! Runs a [`CountPlan`].

use crate::{
    array, doc,
    exec::{Call, Result, cache, cursor::Rows, fanout},
    plan::{
        Routing,
        pipeline::Window,
        read::{CountPlan, Counting, FanOut, next_step},
    },
    value::Doc,
};

/// The number in a period's answer.
pub(super) fn n(answer: Doc) -> i64 {
    answer.int("n").unwrap_or(0)
}

pub async fn run(call: &mut Call<'_>, routing: &Routing, plan: CountPlan) -> Result<Rows> {
    let total = match plan.method {
        Counting::UpTo(enough) => up_to(call, routing, &plan.parts, enough).await?,
        Counting::Sum => sum(call, routing, &plan.parts).await?,
        Counting::AllLessExpired => all_less_expired(call, routing, &plan).await?,
    };
    Ok(Rows::Ready(plan.result(total).into_iter().collect()))
}

pub(super) async fn sum(call: &mut Call<'_>, routing: &Routing, parts: &FanOut) -> Result<i64> {
    Ok(fanout::scan(call, routing, parts, usize::MAX).await?.unwrap_or_default().as_doc().docs().map(n).sum())
}

async fn all_less_expired(call: &mut Call<'_>, routing: &Routing, plan: &CountPlan) -> Result<i64> {
    let expired = plan.expired(routing);
    let add_up = |sizes: Doc| Some(array![doc! { "n": sizes.docs().map(n).sum::<i64>() }]);
    let counts = match cache::rows_with(call, routing, &plan.parts, &expired, &add_up, usize::MAX).await? {
        Some(counts) => counts,
        None => fanout::all(call, &[&plan.parts.commands(routing, 1)[..], &expired].concat()).await?,
    };
    let sizes = counts.len() - expired.len();
    Ok(counts.as_doc().docs().enumerate().map(|(at, count)| if at < sizes { n(count) } else { -n(count) }).sum())
}

async fn up_to(call: &mut Call<'_>, routing: &Routing, parts: &FanOut, enough: i64) -> Result<i64> {
    let (periods, mut tried, mut total) = (routing.periods(&parts.periods), 0, 0);
    while total < enough && tried < periods.len() {
        let step = next_step(tried, call.exchange.link.distance().is_far());
        let window = Window { skip: 0, limit: Some(enough - total) };
        let count = |period: &&_| parts.scan.command(routing, period, window, 0, false);
        let replies = call.exchange.run_all(periods[tried..].iter().take(step).map(count).collect()).await?;
        (tried, total) = (tried + step, total + replies.iter().map(|reply| n(reply.body())).sum::<i64>());
    }
    // A document that moves can be counted in two periods.
    Ok(total.min(enough))
}
