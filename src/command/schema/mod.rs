//! The commands that define collections and indexes, and that list them.
//!
//! A client's change runs on the base, which gives the real answer. The periods then follow, under a mark in the catalog
//! that lets another proxy finish the work.

pub mod define;
pub mod drop;
pub mod forwarded;
pub mod listing;
pub mod rename;

use std::time::Duration;

use crate::{
    exec::{Answer, Call, Result, unavailable},
    model::{Alteration, Namespace},
    roller::{Job, schema},
    upstream::Kind,
    wire::Refusal,
};

/// Takes the collection and, unless it is to be dropped, its direct changes in. Gives up when the request's time is up.
async fn take<'a>(call: &Call<'a>, namespace: &Namespace) -> Result<Job<'a>, Refusal> {
    let (roller, drops) = (&call.proxy.roller, matches!(call.request().kind, Kind::Drop | Kind::DropDatabase));
    let taken = async move {
        let job = roller.take(namespace).await?;
        if drops { Ok(job) } else { schema::catch_up(&job).await.map(|()| job) }
    };
    let limit = call.exchange.time_left()?.unwrap_or(Duration::MAX);
    tokio::time::timeout(limit, taken).await.map_err(|_| Refusal::out_of_time())?.map_err(unavailable)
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
        let limit = call.exchange.time_left()?.unwrap_or(Duration::MAX);
        if !call.proxy.roller.end_grouping(namespace, limit).await.map_err(unavailable)? {
            return Err(Refusal::out_of_time().into());
        }
    }
    // The rename's own alteration changes its target too, and so is finished first.
    jobs.sort_by_key(|(is_target, _)| *is_target);
    for (is_target, job) in &jobs {
        let mark = |base| {
            Some(renamed.map_or(Alteration::Drop { base }, |[_, to]| Alteration::Rename { to: to.clone(), base }))
        };
        if !is_target {
            schema::begin_alteration(job, &[], mark).await.map_err(unavailable)?;
        }
    }
    let reply = call.exchange.forward().await?;
    for (_, job) in jobs {
        finish(job, None).await?;
    }
    Ok(Answer::Body(reply.body().to_buf()))
}

/// Makes the periods follow the base, and waits until every proxy knows.
async fn finish(job: Job<'_>, change: Option<&schema::ClientChange>) -> Result<(), Refusal> {
    let failure = schema::finish_alteration(&job, change).await.map_err(unavailable)?;
    job.release().await.map_err(unavailable)?;
    failure.map_or(Ok(()), Err)
}
