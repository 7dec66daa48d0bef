//! `count` and `distinct`.

use super::{Call, Result, cursors, find::document};
use crate::{
    array,
    cursor::drain,
    doc,
    route::{Selector, pipeline, pipeline::Window},
    upstream::{Fault, Role},
    value::{ArrayBuf, Doc, DocBuf, Tag, ValueBuf, compare},
    wire::{MAX_DOCUMENT, Refusal},
};

/// The skip and limit of a `count`, whose limit may be negative.
pub fn count_window(command: Doc) -> Result<Window, ()> {
    let limit = command
        .get("limit")
        .filter(|limit| limit.tag != Tag::Null)
        .map(|limit| limit.as_int().ok_or(()))
        .transpose()?;
    Ok(Window {
        skip: cursors::amount(command, "skip")?.unwrap_or(0),
        limit: limit.map(i64::saturating_abs).filter(|limit| *limit > 0),
    })
}

pub async fn count(call: &mut Call<'_>) -> Result<DocBuf> {
    let (request, command) = (call.request(), call.request().body());
    let (Ok(filter), Ok(window)) = (document(command, "query"), count_window(command)) else {
        return Err(call.malformed().await);
    };
    let mut attempt = 0;
    loop {
        let scope = call.scope(cursors::level_of(attempt)).await?;
        let selector = Selector::new(&scope.view.layout, filter, command.doc("collation"));
        let enough = if selector.is_point { Some(1) } else { window.end() };
        let mut total = 0;
        for period in scope.view.search_order(&selector, false) {
            let wanted = enough.map(|enough| enough - total);
            let mut count = async |filter: Doc<'_>, limit: Option<i64>| {
                let count = doc! { "count": &period.name, "query": filter, "limit": limit };
                let reply = call
                    .exchange
                    .run(Role::Read, count.and(request.arguments(&["query", "skip", "limit"]).as_doc()))
                    .await?;
                Ok::<_, Fault>(reply.body().int("n").unwrap_or(0))
            };
            total += match (wanted, scope.view.expired(period)) {
                (Some(0), _) => 0,
                // The server knows how many documents there are without reading them.
                (None, Some(expired)) if filter.is_empty() => {
                    (count(filter, None).await? - count(expired.as_doc(), None).await?).max(0)
                }
                _ => count(scope.view.live(period, filter).as_doc(), wanted).await?,
            };
        }
        if call.stands(&scope, selector.is_point).await? {
            return Ok(doc! { "n": window.count(total) as usize });
        }
        attempt += 1;
    }
}

pub async fn distinct(call: &mut Call<'_>) -> Result<DocBuf> {
    let (request, command) = (call.request(), call.request().body());
    let Ok(filter) = document(command, "query") else { return Err(call.malformed().await) };
    let mut attempt = 0;
    loop {
        let scope = call.scope(cursors::level_of(attempt)).await?;
        let layout = &scope.view.layout;
        let periods = scope.view.candidates(&Selector::new(layout, filter, command.doc("collation")));
        let collated = command.has("collation") || layout.template.collation().is_some();
        let mut values: Vec<ValueBuf> = Vec::new();
        for period in &periods {
            let distinct = doc! { "distinct": &period.name, "query": scope.view.live(period, filter) };
            let reply = call.exchange.run(Role::Read, distinct.and(request.arguments(&["query"]).as_doc())).await?;
            values.extend(reply.body().array("values").values().map(ValueBuf::new));
            if !collated {
                values.sort_by(|a, b| compare(a.as_value(), b.as_value()));
                values.dedup_by(|a, b| compare(a.as_value(), b.as_value()).is_eq());
            }
            if values.iter().map(|value| value.as_value().bytes.len() + 8).sum::<usize>() > MAX_DOCUMENT {
                return Err(Refusal::at_location(17217, "distinct too big, 16mb cap".into()).into());
            }
        }
        if collated && periods.len() > 1 {
            // Only the server knows which strings are equal. Wrapped, arrays and undefined stay as they are.
            let rows: ArrayBuf = values.iter().map(|value| doc! { "v": doc! { "v": value } }).collect();
            let mut stages = pipeline::from_rows(doc! { "$literal": rows });
            stages.extend(
                array![doc! { "$group": doc! { "_id": "$v" } }, doc! { "$sort": doc! { "_id": 1 } }].as_doc().values(),
            );
            let group = doc! {
                "aggregate": &layout.open().name,
                "pipeline": stages,
                "cursor": doc! {},
                "collation": command.get("collation"),
            };
            let rows = drain(&mut call.exchange, group).await?;
            values = rows.iter().filter_map(|row| row.as_doc().doc("_id")?.get("v")).map(ValueBuf::new).collect();
        }
        if call.stands(&scope, false).await? {
            return Ok(
                doc! { "values": values.iter().collect::<ArrayBuf>(), "atClusterTime": call.exchange.snapshot_time() },
            );
        }
        attempt += 1;
    }
}
