//! The commands that define collections and indexes, and that list them.
//!
//! A client's change runs on the base, which gives the real answer. The periods then follow, under a mark in the catalog
//! that lets another proxy finish the work.

pub mod define;
pub mod drop;
pub mod forwarded;
pub mod listing;
pub mod rename;
pub mod replace;

use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};

use crate::{
    doc,
    exec::{Answer, Call, Result, unavailable},
    model::{Alteration, Namespace},
    roller::{Job, schema},
    upstream::{Kind, Role},
    value::{Doc, DocBuf, Value},
    wire::{Code, Refusal},
};

/// How many collections of a database are dropped at once.
const COLLECTIONS: usize = 8;
/// How long a command may outlast its `maxTimeMS` to take its indexes back.
const ABANDON_WAIT: Duration = Duration::from_millis(250);
const ERRORS_OF_STATE: [Code; 3] = [Code::NamespaceNotFound, Code::NamespaceExists, Code::IndexNotFound];

fn is_drop(call: &Call) -> bool {
    matches!(call.request().kind, Kind::Drop | Kind::DropDatabase)
}

/// Takes the collection and, unless it is to be dropped, its direct changes in. Gives up when the request's time is up.
async fn take<'a>(call: &Call<'a>, namespace: &Namespace) -> Result<Job<'a>, Refusal> {
    let (roller, drops) = (&call.proxy.roller, is_drop(call));
    let taken = async move {
        let job = roller.take(namespace).await?;
        if drops { Ok(job) } else { schema::catch_up(&job).await.map(|()| job) }
    };
    call.in_time(taken).await?.map_err(unavailable)
}

/// Tells every proxy which views of the request's database read rolling collections.
async fn record_views(call: &Call<'_>) -> Result<(), Refusal> {
    let (catalog, db) = (call.proxy.catalog.clone(), call.request().db.to_owned());
    call.detached(async move { schema::record_views(&catalog, &db).await }).await
}

/// Sends on a request that may take bases away, and has their periods follow. Those of `namespaces` are dropped with
/// their bases, unless one is `renamed` with its rule.
async fn forward(
    call: &mut Call<'_>,
    mut namespaces: Vec<&Namespace>,
    renamed: Option<[&Namespace; 2]>,
) -> Result<Answer> {
    // Taken in one order, so that two such commands cannot wait for each other.
    namespaces.sort();
    let mut jobs = Vec::new();
    for namespace in namespaces {
        jobs.push((renamed.is_some_and(|[_, to]| to == namespace), take(call, namespace).await?));
        end_grouping(call, namespace).await?;
    }
    // The rename's own alteration changes its target too, and so is finished first.
    jobs.sort_by_key(|(is_target, _)| *is_target);
    let is_replaced = !is_drop(call);
    let mark = |base| match renamed {
        Some([_, to]) => Some(Alteration::Rename { to: to.clone(), base }),
        None => Some(Alteration::Drop { base, is_replaced }),
    };
    let marked: Vec<_> = jobs
        .iter()
        .filter(|(is_target, _)| !is_target)
        .map(|(_, job)| schema::begin_alteration(job, &[], mark).boxed())
        .collect();
    let marked = stream::iter(marked).buffered(COLLECTIONS).try_collect::<()>();
    call.in_time(marked).await?.map_err(unavailable)?;
    let request = call.request();
    let reply = match role_for_base(call) {
        Role::EarlyWrite if call.check_wellformed().is_ok() => {
            let command = doc! { (request.name): request.target }.and(request.arguments(&[]).as_doc());
            call.exchange.send(Role::EarlyWrite, command, None).await?
        }
        _ => call.exchange.forward().await?,
    };
    let finished: Vec<_> = jobs.into_iter().map(|(_, job)| finish(call, job, None).boxed()).collect();
    stream::iter(finished).buffered(if renamed.is_some() { 1 } else { COLLECTIONS }).try_collect::<()>().await?;
    Ok(Answer::Body(replicated(call, reply.body().to_buf()).await?))
}

/// Comes before documents are removed, which the retry of a grouped insert would bring back.
async fn end_grouping(call: &Call<'_>, namespace: &Namespace) -> Result<(), Refusal> {
    let limit = call.exchange.time_left()?.unwrap_or(Duration::MAX);
    let has_ended = call.in_time(call.proxy.roller.end_grouping(namespace, limit)).await?.map_err(unavailable)?;
    has_ended.then_some(()).ok_or_else(Refusal::out_of_time)
}

/// Makes the periods follow the base, and waits until every proxy knows. What is left to do when `maxTimeMS` has passed
/// is done in the background, as after a proxy's death.
async fn finish(call: &Call<'_>, job: Job<'_>, change: Option<&schema::ClientChange>) -> Result<(), Refusal> {
    let failure = match call.in_time(schema::finish_alteration(&job, change)).await {
        Ok(Ok(failure)) => failure,
        Ok(Err(error)) if call.exchange.time_left().is_ok() => return Err(unavailable(error)),
        _ => {
            tokio::time::timeout(ABANDON_WAIT, schema::abandon(&job, change)).await.ok();
            return Err(Refusal::out_of_time());
        }
    };
    call.in_time(job.release()).await.unwrap_or(Ok(())).map_err(unavailable)?;
    failure.map_or(Ok(()), Err)
}

/// A command on the base has the collection to itself, so it leaves its write concern to [`replicated`] where it can.
fn role_for_base(call: &Call) -> Role {
    if call.exchange.can().has_one_oplog() { Role::EarlyWrite } else { Role::Write }
}

/// The base's `reply`, once its changes and those of the periods meet the request's write concern.
async fn replicated(call: &Call<'_>, reply: DocBuf) -> Result<DocBuf, Refusal> {
    let (concern, exchange) = (call.request().write_concern, &call.exchange);
    // Some versions of the server round a fraction up.
    let needs_one = |own: Doc| own.get("w").and_then(Value::as_f64).is_some_and(|w| w <= 1.0);
    let is_local =
        concern.and_then(Value::as_doc).is_some_and(|own| needs_one(own) && !own.flag("j") && !own.flag("fsync"));
    // The server also waits before it says what exists, since a rollback could make that untrue.
    let has_run = reply.as_doc().flag("ok") || ERRORS_OF_STATE.iter().any(|code| code.is_in(reply.as_doc()));
    if is_local || !exchange.can().has_one_oplog() || !has_run || reply.as_doc().has("writeConcernError") {
        return Ok(reply);
    }
    let limit = exchange.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let error = match call.in_time(call.proxy.catalog.await_concern(concern, limit)).await {
        Ok(waited) => waited.map_err(unavailable)?,
        Err(Refusal(late)) => Some(late.as_doc().without(&["ok"])),
    };
    Ok(reply.with("writeConcernError", error))
}
