//! `find`, `count` and `distinct` on a view of a rolling collection, as the pipelines that the
//! server makes of them.

use super::{
    aggregate::Aggregation,
    count::count_window,
    cursors,
    find::{Query, document},
};
use crate::{
    array,
    command::Kind,
    doc,
    exec::{Call, Result},
    plan::pipeline::Window,
    value::{Doc, DocBuf, Value},
};

fn windowed(window: Window) -> impl Iterator<Item = DocBuf> {
    let skip = (window.skip > 0).then(|| doc! { "$skip": window.skip });
    skip.into_iter().chain(window.limit.map(|limit| doc! { "$limit": limit }))
}

fn stage(name: &str, argument: Doc) -> Option<DocBuf> {
    (!argument.is_empty()).then(|| doc! { name: argument })
}

pub async fn read(call: &mut Call<'_>, kind: Kind) -> Result<DocBuf> {
    let (request, command) = (call.request(), call.request().body());
    let hint = command
        .get("hint")
        .or(command.get("sort").filter(|sort| sort.as_doc().is_some_and(|sort| sort.has("$natural"))));
    let aggregation = |stages| Aggregation {
        target: request.target,
        stages,
        arguments: command.only(&["collation", "let", "allowDiskUse"]).with("hint", hint),
    };
    if kind == Kind::Find {
        let Ok((query, opening)) = Query::of_find(command, |_| DocBuf::new()) else {
            return Err(call.malformed().await);
        };
        let sort = command.doc("sort").filter(|sort| !sort.has("$natural")).and_then(|sort| stage("$sort", sort));
        let stages = stage("$match", query.filter).into_iter().chain(sort).chain(windowed(query.window));
        let stages: Vec<_> = stages.chain(stage("$project", query.projection)).collect();
        return aggregation(stages.iter().map(DocBuf::as_doc).collect()).open(call, opening, false).await;
    }
    let (Ok(filter), Ok(window)) = (document(command, "query"), count_window(command)) else {
        return Err(call.malformed().await);
    };
    let mut stages: Vec<_> = stage("$match", filter).into_iter().collect();
    if kind == Kind::Count {
        stages.extend(windowed(window).chain([doc! { "$count": "n" }]));
    } else {
        let Some(key) = command.str("key") else { return Err(call.malformed().await) };
        let prefixes = key.match_indices('.').map(|(dot, _)| &key[..dot]).chain([key]);
        stages.extend(
            prefixes.map(
                |path| doc! { "$unwind": doc! { "path": format!("${path}"), "preserveNullAndEmptyArrays": true } },
            ),
        );
        stages.push(doc! { "$group": doc! { "_id": Value::NULL, "values": doc! { "$addToSet": format!("${key}") } } });
    }
    let aggregation = aggregation(stages.iter().map(DocBuf::as_doc).collect());
    let mut attempt = 0;
    loop {
        let resolved = aggregation.resolve(call, cursors::level_of(attempt)).await?;
        let (mut rows, exact) = resolved.rows(call).await?;
        let rows = rows.batch(&mut call.exchange, 2).await?;
        if call.all_stand(&resolved.scopes, exact).await? {
            let none = if kind == Kind::Count {
                doc! { "n": 0 }
            } else {
                doc! { "values": array![] }
            };
            return Ok(rows.as_doc().docs().next().map_or(none, |row| row.without(&["_id"])));
        }
        attempt += 1;
    }
}
