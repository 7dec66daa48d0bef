//! `distinct`.

use super::{cursors, find::document};
use crate::{
    array, doc,
    exec::{
        Call, Result,
        cursor::{drain, fan_out, on_rows},
    },
    model::{Layout, Period},
    plan::Selector,
    value::{ArrayBuf, DocBuf, ValueBuf, compare},
    wire::{MAX_DOCUMENT, Refusal},
};

/// Periods asked at a time. Each reply can be as large as the whole.
const AT_ONCE: usize = 8;

pub async fn distinct(call: &mut Call<'_>) -> Result<DocBuf> {
    let (request, command) = (call.request(), call.request().body());
    let Ok(filter) = document(command, "query") else { return Err(call.malformed().await) };
    let (arguments, mut attempt) = (request.arguments(&["query"]), 0);
    loop {
        let scope = call.scope(cursors::level_of(attempt)).await?;
        let (routing, layout) = (&scope.routing, &scope.routing.layout);
        let periods = routing.candidates(&Selector::new(layout, filter, command.doc("collation")));
        let collated = command.has("collation") || layout.template.collation().is_some();
        let distinct = |period: &&Period| {
            doc! { "distinct": &period.name, "query": routing.live(period, filter) }.and(arguments.as_doc())
        };
        let mut values: Vec<ValueBuf> = Vec::new();
        for some in periods.chunks(AT_ONCE) {
            let commands: Vec<_> = some.iter().map(distinct).collect();
            let replies = fan_out(&call.proxy.catalog.upstream, &mut call.exchange, &commands, usize::MAX).await?;
            let replies = replies.unwrap_or_default();
            values.extend(replies.as_doc().docs().flat_map(|reply| reply.array("values").values()).map(ValueBuf::new));
            // Under a collation the server's order is kept for one period, and made anew for several.
            if !collated || periods.len() > 1 {
                // The sort only has to merge runs.
                values.sort_by(|a, b| compare(a.as_value(), b.as_value()));
                values.dedup_by(|a, b| compare(a.as_value(), b.as_value()).is_eq());
            }
            if values.iter().map(|value| value.as_value().bytes.len() + 8).sum::<usize>() > MAX_DOCUMENT {
                return Err(Refusal::at_location(17217, "distinct too big, 16mb cap".into()).into());
            }
        }
        if collated && periods.len() > 1 {
            values = collate(call, layout, &values).await?;
        }
        if call.stands(&scope, false).await? {
            let values: ArrayBuf = values.iter().collect();
            return Ok(doc! { "values": values, "atClusterTime": call.exchange.snapshot_time() });
        }
        attempt += 1;
    }
}

/// `values` in order and without repeats, since only the server knows which strings are equal.
async fn collate(call: &mut Call<'_>, layout: &Layout, values: &[ValueBuf]) -> Result<Vec<ValueBuf>> {
    // Wrapped, arrays and undefined stay as they are.
    let rows: ArrayBuf = values.iter().map(|value| doc! { "v": doc! { "v": value } }).collect();
    let tail = array![doc! { "$group": doc! { "_id": "$v" } }, doc! { "$sort": doc! { "_id": 1 } }];
    let (collection, stages) = on_rows(&mut call.exchange, layout, &rows, tail.as_doc()).await?;
    let group = doc! {
        "aggregate": collection,
        "pipeline": stages,
        "cursor": doc! {},
        "collation": call.request().body().get("collation"),
    };
    let rows = drain(&mut call.exchange, group).await?;
    Ok(rows.iter().filter_map(|row| row.as_doc().doc("_id")?.get("v")).map(ValueBuf::new).collect())
}
