//! Turns each kind of read plan into rows.

use super::{distinct, gather, sample};
use crate::{
    exec::{
        Call, Result,
        cursor::{Merge, Rows},
        fanout,
    },
    plan::{
        Routing,
        pipeline::Window,
        read::{CountPlan, Counting, MergePlan, ReadPlan, Scan},
    },
    upstream::Role,
    value::Doc,
};

/// Does what must come before the first row. All but a merge are boxed, so that the future of a `find` stays small.
pub async fn start(call: &mut Call<'_>, routing: &Routing, plan: ReadPlan) -> Result<Rows> {
    Ok(match plan {
        ReadPlan::Merge(plan) => Rows::Merged(Box::new(Merge::new(routing, plan))),
        ReadPlan::Server { scan, periods } => prepared(call, routing, scan, periods.len()),
        ReadPlan::Count(plan) => Box::pin(count(call, routing, plan)).await?,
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

async fn count(call: &mut Call<'_>, routing: &Routing, plan: CountPlan) -> Result<Rows> {
    let (n, mut total) = (|reply: Doc| reply.int("n").unwrap_or(0), 0);
    match plan.method {
        Counting::UpTo(enough) => {
            for period in routing.periods(&plan.parts.periods) {
                if total < enough {
                    let window = Window { skip: 0, limit: Some(enough - total) };
                    let count = plan.parts.scan.command(routing, period, window, 0, false);
                    total += n(call.exchange.run(Role::Read, count).await?.body());
                }
            }
        }
        Counting::Sum => {
            let counts = fanout::scan(call, routing, &plan.parts, usize::MAX).await?.unwrap_or_default();
            total = counts.as_doc().docs().map(n).sum();
        }
        Counting::AllLessExpired => {
            let (signs, commands): (Vec<_>, Vec<_>) = plan.terms(routing).into_iter().unzip();
            let counts = fanout::all(call, &commands).await?;
            total = counts.as_doc().docs().zip(signs).map(|(reply, sign)| sign * n(reply)).sum();
        }
    }
    Ok(Rows::Ready(plan.result(total).into_iter().collect()))
}
