//! The collection of receipts: making it when inserts are first to be grouped, keeping it small, and dropping it.

use std::time::Duration;

use anyhow::Result;

use super::{Roller, steps};
use crate::{
    model::{Announcement, GroupingPhase, Layout, Namespace, RECORD_LIFE},
    plan::receipt,
};

impl Roller {
    /// Takes the next step, if there is one yet, towards grouping the retryable inserts into `namespace`.
    pub async fn prepare_grouping(&self, namespace: &Namespace) -> Result<()> {
        let (catalog, layout, now) = (&self.catalog, self.rolling(namespace)?, self.catalog.upstream.now());
        if layout.grouping.may_watch_for_deletes(now) {
            let watch = |layout: &mut Layout| {
                if layout.grouping.may_watch_for_deletes(now) {
                    layout.grouping.phase = GroupingPhase::Idle { ready_at: now + RECORD_LIFE };
                }
            };
            catalog.change(namespace, watch).await?;
            catalog.announce().await?;
        } else if layout.may_begin_grouping(now) {
            self.begin_grouping(namespace).await?;
        }
        catalog.make_known(namespace, &Announcement::Groups, Duration::MAX).await.map(drop)
    }

    async fn begin_grouping(&self, namespace: &Namespace) -> Result<()> {
        let (job, upstream) = (self.take(namespace).await?, &self.catalog.upstream);
        let layout = job.layout()?;
        if layout.may_begin_grouping(upstream.now()) {
            let name = match layout.grouping.receipts.clone() {
                Some(name) if job.db()?.describe(&name).await?.is_some() => name,
                // The database has been dropped since.
                Some(name) => job.db()?.create(&name, &Default::default()).await.map(|_| name)?,
                None => steps::create_reserved(&job, &layout.helper_name("receipts"), &Default::default()).await?.0,
            };
            let begin = |layout: &mut Layout| {
                // A delete does not wait for the job, and may have come first.
                if layout.may_begin_grouping(upstream.now()) {
                    layout.retired.retain(|reserved| reserved.name != name);
                    layout.grouping.receipts = Some(name.clone());
                    layout.grouping.phase = GroupingPhase::On { since: layout.version, at: upstream.now() };
                }
            };
            job.change(begin).await?;
        }
        job.release().await
    }

    /// Ends grouping before a drop or a rename takes documents of `namespace` away. False if `limit` ran out.
    pub async fn end_grouping(&self, namespace: &Namespace, limit: Duration) -> Result<bool> {
        let catalog = &self.catalog;
        while let Some(layout) = catalog.layout(namespace)
            && !matches!(layout.grouping.phase, GroupingPhase::Idle { .. })
            && let Some(missing) =
                layout.before_deletes(catalog.upstream.now()).into_iter().find(|one| !catalog.is_known(&layout, one))
        {
            if !catalog.make_known(namespace, &missing, limit).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Removes the receipts that no retry can need any more.
    pub(super) async fn sweep_receipts(&self) -> Result<()> {
        let (catalog, now) = (&self.catalog, self.catalog.upstream.now());
        for layout in catalog.snapshot().layouts() {
            let Some(name) = &layout.grouping.receipts else { continue };
            catalog.upstream.ensure_trusted_clock()?;
            if !layout.grouping.has_outdated_receipts(now) {
                self.collections(&layout.namespace).attempt(receipt::sweep(name, now)).await?;
            } else if layout.owner.is_none() {
                let discard = |layout: &mut Layout| {
                    if layout.owner.is_none() && layout.grouping.has_outdated_receipts(now) {
                        layout.discard_receipts();
                    }
                };
                catalog.change(&layout.namespace, discard).await?;
            }
        }
        Ok(())
    }
}
