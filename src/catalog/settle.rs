//! Waiting until every proxy works from a version.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Catalog, Level, pin::VersionInUse};
use crate::{
    model::{Announcement, Layout, Namespace},
    sabotage,
};

impl Catalog {
    /// Whether `version` is known to have settled at `level`.
    pub fn is_settled(&self, namespace: &Namespace, version: i64, level: Level) -> bool {
        version == 0 || self.settled.get(&(namespace.clone(), level)).is_some_and(|settled| *settled >= version)
    }

    /// Whether `layout` has the announcement, and that is known to have settled.
    pub fn is_known(&self, layout: &Layout, announcement: &Announcement) -> bool {
        announcement.since(layout).is_some_and(|since| self.is_settled(&layout.namespace, since, announcement.level()))
    }

    /// Stores the announcement unless the layout has it, and then does as [`Catalog::settle`].
    pub async fn make_known(
        &self,
        namespace: &Namespace,
        announcement: &Announcement,
        limit: Duration,
    ) -> Result<bool> {
        let mut layout = self.layout(namespace).with_context(|| format!("{namespace} is not in the catalog"))?;
        if announcement.since(&layout).is_none() {
            let make = |layout: &mut Layout| {
                if announcement.since(layout).is_none() {
                    announcement.make(layout);
                }
            };
            layout = self.change(namespace, make).await?;
        }
        self.settle(namespace, announcement.since(&layout).unwrap_or(0), announcement.level(), limit).await
    }

    /// Announces `version`, and waits up to `limit` until no proxy with a lease has work of `level`
    /// on an earlier one. Says whether that came about. The caller must hold no such pin itself.
    pub async fn settle(&self, namespace: &Namespace, version: i64, level: Level, limit: Duration) -> Result<bool> {
        if self.is_settled(namespace, version, level) {
            return Ok(true);
        }
        let epoch = self.announce().await?;
        let started = Instant::now();
        while !sabotage::removes("lease-wait") && self.is_awaited(namespace, version, level, epoch).await? {
            if started.elapsed() > limit {
                return Ok(false);
            }
            tokio::time::sleep((started.elapsed() / 4).min(Duration::from_millis(100))).await;
        }
        let mut settled = self.settled.entry((namespace.clone(), level)).or_insert(version);
        *settled = version.max(*settled);
        Ok(true)
    }

    /// Whether a proxy has yet to acknowledge `epoch`, or has work of `level` from before `version`.
    pub async fn is_awaited(&self, namespace: &Namespace, version: i64, level: Level, epoch: i64) -> Result<bool> {
        let blocks = |old: &VersionInUse| old.namespace == *namespace && old.version < version && old.level <= level;
        if self.old_versions_in_use().iter().any(blocks) {
            return Ok(true);
        }
        let mut others = self.leases().await?.into_iter().filter(|lease| lease.id != self.id && lease.is_live);
        Ok(others.any(|lease| lease.epoch < epoch || lease.behind.iter().any(blocks)))
    }
}
