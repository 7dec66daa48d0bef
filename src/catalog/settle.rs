//! Waiting until every proxy works from a version.

use std::{
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{Catalog, Level, pin::VersionInUse};
use crate::{
    model::{Announcement, Format, Layout, Namespace},
    sabotage,
};

impl Catalog {
    /// Whether `version` is known to have settled at `level`.
    pub fn is_settled(&self, namespace: &Namespace, version: i64, level: Level) -> bool {
        version == 0 || self.settled.get(&(namespace.clone(), level)).is_some_and(|settled| *settled >= version)
    }

    /// Whether `layout` has the announcement, and that is known to have settled.
    pub fn is_known(&self, layout: &Layout, announcement: &Announcement) -> bool {
        let level = announcement.level();
        let has_settled = |since| since <= layout.settled.at(level) || self.is_settled(&layout.namespace, since, level);
        announcement.since(layout).is_some_and(has_settled)
    }

    /// Stores the announcement unless the layout has it, and then does as [`Catalog::settle`]. The layout records that it
    /// has settled, so that no other proxy waits for it again, as it would for a whole lease after a peer's death.
    pub async fn make_known(
        &self,
        namespace: &Namespace,
        announcement: &Announcement,
        limit: Duration,
    ) -> Result<bool> {
        let latest = || self.layout(namespace).with_context(|| format!("{namespace} is not in the catalog"));
        let make = |layout: &mut Layout| {
            if announcement.since(layout).is_none() {
                announcement.make(layout);
            }
        };
        let layout = latest()?;
        if announcement.since(&layout).is_some() && !self.is_known(&layout, announcement) {
            // Another proxy may have recorded that it has settled.
            self.refresh().await?;
        }
        let mut layout = latest()?;
        if announcement.since(&layout).is_none() {
            layout = self.change(namespace, make).await?;
        }
        let (since, level, elections) =
            (announcement.since(&layout).unwrap_or(0), announcement.level(), self.elections());
        if since == 0 || self.is_known(&layout, announcement) {
            return Ok(true);
        }
        let has_settled = self.settle(namespace, since, level, limit).await?;
        if has_settled && layout.format >= Format::V2 {
            let record = |layout: &mut Layout| {
                if self.elections() == elections {
                    layout.settled.raise(level, since);
                }
            };
            self.change(namespace, record).await?;
        }
        Ok(has_settled)
    }

    /// Announces `version`, and waits up to `limit` until no proxy with a lease has work of `level`
    /// on an earlier one. Says whether that came about. The caller must hold no such pin itself.
    pub async fn settle(&self, namespace: &Namespace, version: i64, level: Level, limit: Duration) -> Result<bool> {
        if self.is_settled(namespace, version, level) {
            return Ok(true);
        }
        let (elections, epoch) = (self.read_under.load(SeqCst), self.announce().await?);
        let started = Instant::now();
        while !sabotage::removes("lease-wait") && self.is_awaited(namespace, version, level, epoch).await? {
            if started.elapsed() > limit {
                return Ok(false);
            }
            tokio::time::sleep((started.elapsed() / 4).min(Duration::from_millis(100))).await;
        }
        ensure!(self.elections() == elections, "another primary was elected, which may lack the change");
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
