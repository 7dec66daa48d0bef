//! `count` and `distinct`.

use super::{Call, Result, cursors, find::document};
use crate::{
    array,
    cursor::{Scan, Selection, drain, fan_out, on_rows},
    doc,
    route::{
        Period, Selector,
        pipeline::{self, Window},
    },
    upstream::Role,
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

/// The stages that count the matches of `filter` in one period, if a union of those is the quicker way.
fn united(call: &Call, filter: Doc, arguments: &DocBuf, periods: &[&Period]) -> Option<ArrayBuf> {
    let can_unite =
        call.exchange.can().has_unions() && !call.request().in_transaction() && periods.len() > 2 && !filter.is_empty();
    let branch = Scan { selection: Selection::Filter(filter.to_buf()), arguments: arguments.clone() }.branch(None)?;
    Some(branch.with(doc! { "$count": "n" })).filter(|branch| can_unite && pipeline::fits(periods, branch))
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
        let (view, arguments) = (&scope.view, request.arguments(&["query", "skip", "limit"]));
        let count = |period: &Period, filter: DocBuf, limit: Option<i64>| {
            doc! { "count": &period.name, "query": filter, "limit": limit }.and(arguments.as_doc())
        };
        let (periods, mut total) = (view.search_order(&selector, false), 0);
        if let Some(enough) = enough {
            for period in periods {
                if total < enough {
                    let count = count(period, view.live(period, filter), Some(enough - total));
                    total += call.exchange.run(Role::Read, count).await?.body().int("n").unwrap_or(0);
                }
            }
        } else if let Some(branch) = united(call, filter, &arguments, &periods) {
            let scan = Scan { selection: Selection::Stages(branch), arguments: arguments.clone() };
            let counts = scan
                .fan_out(&call.proxy.catalog.upstream, &mut call.exchange, view, &periods, true, usize::MAX)
                .await?;
            total = counts.unwrap_or_default().as_doc().docs().filter_map(|row| row.int("n")).sum();
        } else {
            let (mut commands, mut signs) = (Vec::new(), Vec::new());
            for period in periods {
                // The server knows how many documents there are without reading them.
                let expired = view.expired(period).filter(|_| filter.is_empty());
                commands.push(count(
                    period,
                    if expired.is_some() { DocBuf::new() } else { view.live(period, filter) },
                    None,
                ));
                signs.extend([1].into_iter().chain(expired.as_ref().map(|_| -1)));
                commands.extend(expired.map(|expired| count(period, expired, None)));
            }
            let counts = fan_out(&call.proxy.catalog.upstream, &mut call.exchange, &commands, usize::MAX)
                .await?
                .unwrap_or_default();
            total = counts.as_doc().docs().zip(signs).map(|(reply, sign)| sign * reply.int("n").unwrap_or(0)).sum();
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
        let distinct = |period: &&Period| {
            doc! { "distinct": &period.name, "query": scope.view.live(period, filter) }
                .and(request.arguments(&["query"]).as_doc())
        };
        let commands: Vec<_> = periods.iter().map(distinct).collect();
        // A few at a time, since each reply can be as large as the whole.
        for commands in commands.chunks(8) {
            let replies = fan_out(&call.proxy.catalog.upstream, &mut call.exchange, commands, usize::MAX)
                .await?
                .unwrap_or_default();
            values.extend(replies.as_doc().docs().flat_map(|reply| reply.array("values").values()).map(ValueBuf::new));
            // Under a collation the server's order is kept for one period, and made anew for several.
            if !collated || periods.len() > 1 {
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
            let tail = array![doc! { "$group": doc! { "_id": "$v" } }, doc! { "$sort": doc! { "_id": 1 } }];
            let (collection, stages) = on_rows(&mut call.exchange, layout, &rows, tail.as_doc()).await?;
            let group = doc! {
                "aggregate": collection,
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
