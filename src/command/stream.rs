//! An `aggregate` that starts with `$changeStream`. One that covers no rolling collection passes through, until a
//! collection begins to roll.

use super::{
    Answer,
    read::{cursors, parse},
};
use crate::{
    array,
    catalog::Level,
    doc,
    exec::{
        Call, Result,
        cursor::{Rows, dry_run},
        stream, unsupported,
    },
    model::{Namespace, Watched},
    plan::{
        pipeline,
        read::Aggregation,
        stream::{StreamPlan, resumes},
    },
    value::Doc,
    wire::Code,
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
    let is_served = covers_rolling(call, &watched).await? || (resumes(options) && covers_unrolled(call, &watched));
    if !is_served {
        let reply = call.exchange.forward().await?;
        if let Some(id) = reply.body().doc("cursor").and_then(|cursor| cursor.int("id")) {
            call.proxy.relayed_streams.add(id, watched);
        }
        return Ok(Answer::Body(reply.body().to_buf()));
    }
    let (aggregation, first) = parse::aggregate(call, command, request.arguments(&[])).await?;
    check_stages(call, options, &aggregation).await?;
    let narrowing = match &watched {
        Watched::Collection(namespace) => stream::narrowing(call, namespace).await,
        Watched::Database(_) => None,
        Watched::Cluster => Some(doc! { "$match": doc! { "ns.db": doc! { "$ne": call.proxy.catalog.name() } } }),
    };
    let plan = StreamPlan::new(aggregation, narrowing).map_err(unsupported)?;
    let rows = Rows::Stream(Box::new(stream::open(call, watched, plan, options, first.size).await?));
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
    let first = doc! { "$changeStream": options.only(&["allChangesForCluster"]) };
    let all = array![first].and(stages.as_doc().values().skip(1));
    dry_run(&mut call.exchange, pipeline::command(target, &all, 0).and(arguments.as_doc())).await
}

/// Whether `watched` has a rolling collection, or will as soon as something is inserted.
async fn covers_rolling(call: &Call<'_>, watched: &Watched) -> Result<bool> {
    call.pin(Level::Read).await?;
    let (snapshot, roller) = (call.proxy.catalog.snapshot(), &call.proxy.roller);
    Ok(match watched {
        Watched::Collection(namespace) => {
            snapshot.rolling(namespace).is_some()
                || (snapshot.layout(namespace).is_none() && roller.rules.may_start(namespace))
        }
        Watched::Database(db) => snapshot.in_db(db).next().is_some() || roller.rules.load().reach(db),
        Watched::Cluster => snapshot.layouts().next().is_some() || !roller.rules.load().is_empty(),
    })
}

/// Whether `watched` has a collection that was watched while it rolled, whose periods' events may lie ahead of a stream
/// that resumes.
fn covers_unrolled(call: &Call<'_>, watched: &Watched) -> bool {
    call.proxy.catalog.snapshot().entries().any(|entry| entry.watch.is_some() && watched.covers(&entry.namespace))
}

/// A `getMore` of a cursor that the proxy does not hold. If it is a stream whose collection has
/// begun to roll, it would miss events, so the driver is made to resume it.
pub async fn relay_get_more(call: &mut Call<'_>) -> Result<Answer> {
    let watched = call.request().target.as_int().and_then(|id| call.proxy.relayed_streams.touch(id));
    let Some(watched) = watched else { return Ok(Answer::Relay(None)) };
    let reply = call.exchange.forward().await?;
    if covers_rolling(call, &watched).await? && reply.is_ok() {
        let cause = "the watched collection has begun to roll; resume the change stream";
        return Err(Code::CursorNotFound.refuse(cause).into());
    }
    Ok(Answer::Body(reply.body().to_buf()))
}
