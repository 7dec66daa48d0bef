//! An `aggregate` that starts with `$changeStream`.

pub mod relayed;

use super::{
    Answer,
    read::{cursors, parse},
};
use crate::{
    array, doc,
    exec::{
        Call, Result, Watched,
        cursor::{Rows, dry_run},
        stream, unsupported,
    },
    model::Namespace,
    plan::{pipeline, read::Aggregation, stream::StreamPlan},
    value::Doc,
};

/// `options` are those of `$changeStream`.
pub async fn open(call: &mut Call<'_>, options: Doc<'_>) -> Result<Answer> {
    let (request, command) = (call.request(), call.request().body());
    let watched = match request.target.as_str() {
        _ if command.flag("explain") => return Ok(Answer::Relay(None)),
        Some(collection) => Watched::Collection(Namespace::new(request.db, collection)),
        None if options.flag("allChangesForCluster") => Watched::Cluster,
        None => Watched::Database(request.db.to_owned()),
    };
    if !relayed::covers_rolling(call, &watched).await? {
        return relayed::open(call, watched).await;
    }
    let (aggregation, first) = parse::aggregate(call, command, request.arguments(&[])).await?;
    check_stages(call, options, &aggregation).await?;
    let narrowing = match &watched {
        Watched::Collection(namespace) => stream::narrowing(call, namespace).await,
        Watched::Database(_) => None,
        Watched::Cluster => Some(doc! { "$match": doc! { "ns.db": doc! { "$ne": call.proxy.catalog.name() } } }),
    };
    let plan = StreamPlan::new(aggregation, narrowing).map_err(unsupported)?;
    let rows = Rows::Stream(Box::new(stream::open(call, plan, options, first.size).await?));
    let namespace = Namespace::new(request.db, request.target.as_str().unwrap_or("$cmd.aggregate"));
    cursors::open_unpinned(call, namespace, rows).await.map(Answer::Body)
}

/// Has the server say whether the client's stages and collation are allowed in a change stream, since it will only
/// see them outside one.
async fn check_stages(call: &mut Call<'_>, options: Doc<'_>, aggregation: &Aggregation) -> Result<()> {
    let Aggregation { target, stages, arguments } = aggregation;
    if stages.len() == 1 && !arguments.as_doc().has("collation") {
        return Ok(());
    }
    let mut all = array![doc! { "$changeStream": options.only(&["allChangesForCluster"]) }];
    all.extend(stages.as_doc().values().skip(1));
    dry_run(&mut call.exchange, pipeline::command(target, &all, 0).and(arguments.as_doc())).await
}
