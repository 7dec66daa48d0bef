//! Maintenance under the proxy's own rights: roll, measure, retire, drop, and keep periods alike.
//!
//! [`crate::plan::maintenance`] reads from a layout what is due, any proxy may take the collection
//! as a [`Job`] and do it, and every step can be finished by another proxy.

mod aside;
mod audit;
mod automatic_filters;
mod builds;
mod carry;
mod collections;
mod concurrently;
mod delete_events;
mod index_retention;
mod job;
mod job_io;
mod live_views;
mod measure;
pub mod operator;
mod periodic;
mod receipts;
pub mod rules;
mod scheduler;
pub mod schema;
mod sizing;
mod steps;
mod survivors;
mod unroll;

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use anyhow::{Context, Result};
use dashmap::DashMap;
use tokio::sync::Semaphore;

pub use self::{
    aside::purge,
    collections::Collections,
    job::Job,
    unroll::{Progress, Unroller, Wait},
};
use self::{automatic_filters::AutomaticFilters, scheduler::Scheduler};
use crate::{
    catalog::Catalog,
    config::Rules,
    model::{Layout, Namespace, Period},
    value::Doc,
};

const TICK: Duration = Duration::from_millis(250);
/// How many collections one proxy maintains at a time.
const CONCURRENT_JOBS: usize = 8;

pub struct Roller {
    pub catalog: Arc<Catalog>,
    pub rules: rules::Configured,
    pub automatic_filters: AutomaticFilters,
    schedulers: DashMap<Namespace, Arc<Scheduler>>,
    jobs: Semaphore,
    /// No older proxy was found at the last periodic check.
    is_oldest: AtomicBool,
}

impl Roller {
    pub fn new(catalog: Arc<Catalog>, rules: Rules) -> Arc<Self> {
        Arc::new(Roller {
            rules: rules::Configured::new(catalog.clone(), rules),
            catalog,
            automatic_filters: AutomaticFilters::default(),
            schedulers: DashMap::new(),
            jobs: Semaphore::new(CONCURRENT_JOBS),
            is_oldest: true.into(),
        })
    }

    pub fn collections<'a>(&'a self, namespace: &'a Namespace) -> Collections<'a> {
        Collections::new(&self.catalog.upstream, namespace.db())
    }

    pub fn rolling(&self, namespace: &Namespace) -> Result<Arc<Layout>> {
        let unknown = || format!("{namespace} is not a rolling collection; `mongoroll status` lists those that are");
        self.catalog.snapshot().rolling(namespace).cloned().with_context(unknown)
    }

    /// Forgets what is known of a period that was written to after it had closed. If it had even been
    /// dropped or emptied, it is listed again. Gives the version that says so.
    pub async fn distrust(&self, namespace: &Namespace, period: &Period) -> Result<i64> {
        let db = self.collections(namespace);
        let (found, has_data) = (db.describe(&period.name).await?, db.has_match(&period.name, Doc::EMPTY).await?);
        let now = self.catalog.upstream.now();
        let changed = self.catalog.change(namespace, |layout| {
            let retired = || layout.retired.iter().filter(|retired| retired.name == period.name);
            let is_retired = |uuid| retired().any(|retired| retired.uuid == uuid || layout.is_base(period));
            let is_unlisted = has_data && layout.period(&period.name).is_none();
            if let Some(found) = found.as_ref().filter(|found| is_unlisted && !is_retired(found.uuid)) {
                layout.retired.retain(|retired| retired.name != period.name);
                let found = Period::new(period.name.clone(), found.uuid, period.slot).closed(now);
                layout.edit_periods(|periods| periods.insert(0, found));
                layout.alter();
            }
            layout.forget_zones(|other| other.name == period.name);
        });
        Ok(changed.await?.version)
    }
}
