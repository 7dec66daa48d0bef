//! A job: one proxy's sole right to roll, retire or alter one collection.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use tokio::sync::OwnedMutexGuard;

use super::{builds::Builds, collections::Collections, scheduler::Scheduler, steps};
use crate::{
    catalog::{Catalog, Level},
    model::{Delay, DelayCause, Layout, Namespace},
    plan::maintenance::{Step, unfinished},
    upstream::{Capabilities, ElectedPrimary},
};

/// The right lasts as long as the lease. A job that is dropped half done is finished by whichever
/// proxy next looks at the layout.
pub struct Job<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) namespace: Namespace,
    pub(super) can: Capabilities,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) builds: Builds,
    /// Its commands wait for no majority, so the next primary may lack what a change of the layout would record.
    pub(super) primary: Option<ElectedPrimary>,
    term: u64,
    _turn: OwnedMutexGuard<()>,
}

#[derive(Debug, thiserror::Error)]
#[error("another proxy has taken over")]
struct Taken;

impl<'a> Job<'a> {
    /// None if a live proxy has the collection.
    pub(super) async fn take(
        catalog: &'a Catalog,
        namespace: &Namespace,
        scheduler: Arc<Scheduler>,
        turn: OwnedMutexGuard<()>,
    ) -> Result<Option<Self>> {
        let term = catalog.term().context("this proxy has no lease on the catalog")?;
        let primary = catalog.upstream.elected_primary().await;
        let owner = catalog.layout(namespace).and_then(|layout| layout.owner);
        if let Some(owner) = owner.filter(|owner| *owner != catalog.id)
            && catalog.live_proxies().await?.contains(&owner)
        {
            return catalog.refresh().await.map(|()| None);
        }
        let claim = catalog.try_change(namespace, |layout| {
            ensure!(layout.owner.is_none() || layout.owner == owner, Taken);
            layout.owner = Some(catalog.id);
            Ok(())
        });
        let (can, builds) = (catalog.upstream.can().await, Builds::default());
        match claim.await {
            Ok(_) => Ok(Some(Job {
                catalog,
                namespace: namespace.clone(),
                can,
                scheduler,
                builds,
                primary,
                term,
                _turn: turn,
            })),
            Err(error) if error.is::<Taken>() => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn release(self) -> Result<()> {
        steps::Io::update_views(&self).await?;
        self.change(|layout| (layout.owner, layout.delay) = (None, None)).await?;
        self.catalog.announce().await.map(drop)
    }

    pub fn layout(&self) -> Result<Arc<Layout>> {
        self.catalog.layout(&self.namespace).filter(|layout| layout.owner == Some(self.catalog.id)).ok_or(Taken.into())
    }

    /// The database, for one command that only the owner may give.
    pub(super) fn db(&self) -> Result<Collections<'_>> {
        ensure!(self.catalog.term() == Some(self.term), "this proxy's lease lapsed during a job");
        self.catalog.upstream.ensure_no_election_since(self.primary.as_ref())?;
        Ok(Collections::new(&self.catalog.upstream, self.namespace.db()))
    }

    pub async fn change(&self, mut edit: impl FnMut(&mut Layout)) -> Result<Arc<Layout>> {
        let edit = |layout: &mut Layout| {
            ensure!(layout.owner == Some(self.catalog.id), Taken);
            edit(layout);
            Ok(())
        };
        self.catalog.try_change_on(self.primary.as_ref(), &self.namespace, edit).await
    }

    /// Waits until every write in flight knows the layout as it is now.
    pub(super) async fn settle(&self) -> Result<()> {
        self.catalog.settle(&self.namespace, self.layout()?.version, Level::Write, Duration::MAX).await.map(drop)
    }

    /// Pauses before another try, and tells the other proxies why, so that they drain transactions if need be.
    pub(super) async fn back_off(&self, cause: DelayCause) -> Result<()> {
        let now = self.catalog.upstream.now();
        self.change(|layout| layout.delay = Some(Delay::after(layout.delay, cause, now))).await?;
        self.catalog.announce().await?;
        tokio::time::sleep(2 * super::TICK).await;
        Ok(())
    }

    /// Repeats `attempt`, which needs a collection's lock, until it says that it got it.
    pub(super) async fn with_lock<F: Future<Output = Result<bool>>>(&self, attempt: impl Fn() -> F) -> Result<()> {
        while !attempt().await? {
            self.back_off(DelayCause::Transactions).await?;
        }
        Ok(())
    }

    /// Does what an interrupted job has left undone. With `skips_switch`, a roll that has been prepared is left as it is.
    pub(super) async fn finish_unfinished(&self, skips_switch: bool) -> Result<()> {
        self.finish_steps(|step| !(skips_switch && *step == Step::Switch)).await
    }

    /// Takes the steps that are left undone, up to the first that is not `wanted`.
    pub(super) async fn finish_steps(&self, wanted: impl Fn(&Step) -> bool) -> Result<()> {
        while let Some(step) = unfinished(&*self.layout()?).filter(&wanted) {
            if let Some(cause) = steps::delay_of(steps::perform(self, &step).await)? {
                self.back_off(cause).await?;
            }
        }
        Ok(())
    }
}
