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
    exec::{Call, Result, cursor::dry_run},
    plan::pipeline::Window,
    value::{Doc, DocBuf, Value, filter::no_match},
};

fn windowed(window: Window) -> impl Iterator<Item = DocBuf> {
    let skip = (window.skip > 0).then(|| doc! { "$skip": window.skip });
    skip.into_iter().chain(window.limit.map(|limit| doc! { "$limit": limit }))
}

fn stage(name: &str, argument: Doc) -> Option<DocBuf> {
    (!argument.is_empty()).then(|| doc! { name: argument })
}

/// Whether the server takes this option on a view as it does on a collection.
fn suits_views(command: Doc, kind: Kind, (name, value): (&[u8], Value)) -> bool {
    match name {
        b"singleBatch" => !value.is_truthy() || command.int("limit") == Some(1),
        b"limit" => kind == Kind::Find || value.is_truthy(),
        b"filter" | b"query" | b"key" | b"projection" | b"sort" | b"skip" | b"batchSize" => true,
        name => matches!(name, b"hint" | b"collation" | b"let" | b"allowDiskUse"),
    }
}

pub async fn read(call: &mut Call<'_>, kind: Kind) -> Result<DocBuf> {
    let (request, command, options) = (call.request(), call.request().body(), call.request().arguments(&[]));
    // The pipeline leaves other options out, so the server must say whether a view allows them.
    if !options.as_doc().iter().all(|option| suits_views(command, kind, option)) {
        let options = options.as_doc();
        let options = if kind == Kind::Find { options.set("batchSize", 0) } else { options.set("query", no_match()) };
        dry_run(&mut call.exchange, doc! { (request.name): request.target }.and(options.as_doc())).await?;
    }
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
        let unwind =
            |path: &str| doc! { "$unwind": doc! { "path": format!("${path}"), "preserveNullAndEmptyArrays": true } };
        for parent in key.match_indices('.').map(|(dot, _)| &key[..dot]) {
            // `distinct` does not look into an array that lies directly in another.
            let is_object = doc! { "$eq": array![doc! { "$type": format!("${parent}") }, "object"] };
            stages.extend([unwind(parent), doc! { "$match": doc! { "$expr": is_object } }]);
        }
        stages.push(unwind(key));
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
