//! Having the server run stages on documents that the proxy has in hand.

use super::source::drain;
use crate::{
    array, doc,
    model::Layout,
    plan::pipeline,
    upstream::{Exchange, Fault},
    value::{ArrayBuf, Doc},
};

/// Stages that turn a collection that exists into `rows`, outside a transaction.
pub fn stages_for(exchange: &Exchange<'_>, rows: &ArrayBuf) -> ArrayBuf {
    let rows = doc! { "$literal": rows };
    match exchange.can().has_facets() {
        true => pipeline::from_rows(rows),
        false => pipeline::with_rows(array![doc! { "$collStats": doc! {} }], rows),
    }
}

/// The `aggregate` that runs `tail` on `rows`: its collection, which is one of `layout`, and its stages.
pub async fn on_rows(
    exchange: &mut Exchange<'_>,
    layout: &Layout,
    rows: &ArrayBuf,
    tail: Doc<'_>,
) -> Result<(String, ArrayBuf), Fault> {
    let (mut collection, mut stages) = (&layout.open().name, stages_for(exchange, rows));
    if !exchange.can().has_facets() && exchange.request.in_transaction() {
        // Any document can carry them, and in a transaction it stays. Without one there are no rows either.
        stages = pipeline::with_rows(array![doc! { "$limit": 1 }], doc! { "$literal": rows });
        for period in layout.periods.iter().rev() {
            let any = doc! { "find": &period.name, "projection": doc! { "_id": 1 }, "limit": 1 };
            if !drain(exchange, any).await?.is_empty() {
                collection = &period.name;
                break;
            }
        }
    }
    Ok((collection.clone(), stages.and(tail.values())))
}
