//! Giving commands to many periods at once, so that their round trips overlap.

use futures_util::{StreamExt, future::BoxFuture, stream};
use tokio::sync::Semaphore;

use super::Job;
use crate::upstream::SPARE_CONNECTIONS;

/// What every job may run at once: as many as the server builds indexes at once.
const FEWEST: usize = 3;
const MOST: usize = 32;

/// The connections that all jobs may use beyond those. Commands that wait must leave some for the lease.
static SPARE: Semaphore = Semaphore::const_new(SPARE_CONNECTIONS);

/// Awaits all of `work`, so that none runs on while a failure is undone. It begins in the order given.
pub async fn all<'w, T: 'w>(job: &Job<'_>, work: Vec<BoxFuture<'w, T>>) -> Vec<T> {
    let wanted = if job.can.queues_index_builds() { work.len().min(MOST).saturating_sub(FEWEST) } else { 0 };
    let spare: Vec<_> = (0..wanted).map_while(|_| SPARE.try_acquire().ok()).collect();
    stream::iter(work).buffered(FEWEST + spare.len()).collect().await
}

/// [`all`], and then the first error.
pub async fn try_all<'w, T: 'w>(job: &Job<'_>, work: Vec<BoxFuture<'w, anyhow::Result<T>>>) -> anyhow::Result<Vec<T>> {
    all(job, work).await.into_iter().collect()
}
