//! Turns each kind of read plan into rows.

use super::{gather, sample};
use crate::{
    array, doc,
    exec::{
        Call, Result,
        cursor::{Merge, Rows, drain, on_rows},
        fanout,
    },
    model::Layout,
    plan::{
        Routing,
        pipeline::Window,
        read::{CountPlan, Counting, FanOut, MergePlan, ReadPlan, Scan},
    },
    upstream::Role,
    value::{ArrayBuf, Doc, ValueBuf, compare},
    wire::{MAX_DOCUMENT, Refusal},
};

/// Periods asked for their distinct values at a time. Each reply can be as large as the whole.
const DISTINCT_AT_ONCE: usize = 8;

/// Does what must come before the first row. All but a merge are boxed, so that the future of a `find` stays small.
pub async fn start(call: &mut Call<'_>, routing: &Routing, plan: ReadPlan) -> Result<Rows> {
    Ok(match plan {
        ReadPlan::Merge(plan) => Rows::Merged(Box::new(Merge::new(routing, plan))),
        ReadPlan::Server { scan, periods } => prepared(call, routing, scan, periods.len()),
        ReadPlan::Count(plan) => Box::pin(count(call, routing, plan)).await?,
        ReadPlan::Distinct { parts, collated } => Box::pin(distinct(call, routing, parts, collated)).await?,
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

async fn distinct(call: &mut Call<'_>, routing: &Routing, parts: FanOut, collated: bool) -> Result<Rows> {
    let (mut values, is_spread) = (Vec::new(), parts.periods.len() > 1);
    for some in parts.periods.chunks(DISTINCT_AT_ONCE) {
        let some = FanOut { scan: parts.scan.clone(), periods: some.to_vec(), ..parts };
        let replies = fanout::scan(call, routing, &some, usize::MAX).await?.unwrap_or_default();
        values.extend(replies.as_doc().docs().flat_map(|reply| reply.array("values").values()).map(ValueBuf::new));
        // Under a collation the server's order is kept for one period, and made anew for several.
        if !collated || is_spread {
            // The sort only has to merge runs.
            values.sort_by(|a, b| compare(a.as_value(), b.as_value()));
            values.dedup_by(|a, b| compare(a.as_value(), b.as_value()).is_eq());
        }
        if values.iter().map(|value| value.as_value().bytes.len() + 8).sum::<usize>() > MAX_DOCUMENT {
            return Err(Refusal::at_location(17217, "distinct too big, 16mb cap".into()).into());
        }
    }
    if collated && is_spread {
        values = collate(call, &routing.layout, &values, parts.scan.arguments.as_doc()).await?;
    }
    Ok(Rows::Ready([doc! { "values": values.iter().collect::<ArrayBuf>() }].into()))
}

/// `values` in order and without repeats, since only the server knows which strings are equal.
async fn collate(call: &mut Call<'_>, layout: &Layout, values: &[ValueBuf], options: Doc<'_>) -> Result<Vec<ValueBuf>> {
    // Wrapped, arrays and undefined stay as they are.
    let rows: ArrayBuf = values.iter().map(|value| doc! { "v": doc! { "v": value } }).collect();
    let tail = array![doc! { "$group": doc! { "_id": "$v" } }, doc! { "$sort": doc! { "_id": 1 } }];
    let (collection, stages) = on_rows(&mut call.exchange, layout, &rows, tail.as_doc()).await?;
    let group = doc! { "aggregate": collection, "pipeline": stages, "cursor": doc! {} };
    let rows = drain(&mut call.exchange, group.with("collation", options.get("collation"))).await?;
    Ok(rows.iter().filter_map(|row| row.as_doc().doc("_id")?.get("v")).map(ValueBuf::new).collect())
}
