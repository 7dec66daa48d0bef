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
    plan::{
        pipeline,
        stream::{StreamPlan, start_of},
    },
    value::{ArrayBuf, Doc},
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
    call.check_wellformed()?;
    let Some((aggregation, first)) = parse::aggregate(command, |own| request.arguments(own)) else {
        return Err(call.malformed().await);
    };
    let (stages, arguments): (ArrayBuf, _) =
        (aggregation.stages.as_doc().docs().skip(1).collect(), aggregation.arguments);
    if !stages.is_empty() || arguments.as_doc().has("collation") {
        check_stages(call, options, &stages, arguments.as_doc()).await?;
    }
    let narrowing = match &watched {
        Watched::Collection(namespace) => stream::narrowing(call, namespace).await,
        Watched::Database(_) => None,
        Watched::Cluster => Some(doc! { "$match": doc! { "ns.db": doc! { "$ne": call.proxy.catalog.name() } } }),
    };
    let plan = StreamPlan::new(request.target.as_str(), options, narrowing, stages, arguments).map_err(unsupported)?;
    let (start, invalidate) = start_of(options)?;
    let rows = Rows::Stream(Box::new(stream::open(call, plan, start, invalidate, first.size).await?));
    let namespace = Namespace::new(request.db, request.target.as_str().unwrap_or("$cmd.aggregate"));
    cursors::open_unpinned(call, namespace, rows, first.size).await.map(Answer::Body)
}

/// Has the server say whether the client's stages and collation are allowed in a change stream, since it will only
/// see them outside one.
async fn check_stages(call: &mut Call<'_>, options: Doc<'_>, stages: &ArrayBuf, arguments: Doc<'_>) -> Result<()> {
    let mut all = array![doc! { "$changeStream": options.only(&["allChangesForCluster"]) }];
    all.extend(stages.as_doc().values());
    let command = pipeline::command(call.request().target, &all, 0).and(arguments);
    dry_run(&mut call.exchange, command).await
}
