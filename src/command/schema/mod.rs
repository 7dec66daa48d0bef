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
    exec::{Call, unavailable},
    model::Namespace,
    roller::{Job, schema},
    wire::Refusal,
};

/// Takes the collection, or gives up when the request's time has run out.
async fn take<'a>(call: &Call<'a>, namespace: &Namespace) -> Result<Job<'a>, Refusal> {
    let (limit, job) = (call.exchange.time_left()?.unwrap_or(Duration::MAX), call.proxy.roller.take(namespace));
    tokio::time::timeout(limit, job).await.map_err(|_| Refusal::out_of_time())?.map_err(unavailable)
}

/// Makes the periods follow the base, and waits until every proxy knows.
async fn finish(job: Job<'_>, change: Option<&schema::ClientChange>) -> Result<(), Refusal> {
    let failure = schema::finish_alteration(&job, change).await.map_err(unavailable)?;
    job.release().await.map_err(unavailable)?;
    failure.map_or(Ok(()), Err)
}
