//! A job's I/O in the simulation. Each operation yields before and after its effect, where a fault can strike.

use std::{
    cell::{RefCell, RefMut},
    rc::Rc,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bson::Uuid;

use super::{
    database::{Collection, is_live},
    world::{LATE_WRITE, State},
};
use crate::{
    catalog::Level,
    doc,
    model::{Cutoff, Layout, Retired, Template, Times, Zone},
    plan::{audit::Described, maintenance::Now},
    roller::steps::Io,
    value::{ArrayBuf, Date, DocBuf, Millis, TimeFormat, ValueBuf},
};

pub struct SimulatedJob {
    pub state: Rc<RefCell<State>>,
    /// The proxy's place in [`State::proxies`].
    pub proxy: usize,
    pub term: u32,
}

async fn yield_once() {
    let mut has_yielded = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut has_yielded, true) { Poll::Ready(()) } else { Poll::Pending })
        .await
}

impl SimulatedJob {
    fn state(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    /// As on a real server, the effect can come long after the lease was checked, and its reply can be lost.
    async fn operate<T>(&self, effect: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        ensure!(self.state().term_of(self.proxy) == Some(self.term), "the lease lapsed");
        yield_once().await;
        let outcome = effect(&mut self.state());
        yield_once().await;
        ensure!(!self.state().fault(300), "the reply was lost");
        outcome
    }

    async fn on<T>(&self, name: &str, effect: impl FnOnce(&mut Collection, Millis) -> T) -> Result<T> {
        self.operate(|state| Ok(effect(state.collections.get_mut(name).context("no such collection")?, state.now)))
            .await
    }

    /// Takes the collection, unless a live proxy has it.
    pub async fn take(&self) -> Result<()> {
        self.operate(|state| {
            let own = state.proxies[self.proxy].id;
            let is_live =
                |id| (0..state.proxies.len()).any(|at| state.proxies[at].id == id && state.term_of(at).is_some());
            ensure!(state.layout.owner.is_none_or(|owner| owner == own || !is_live(owner)), "another has it");
            state.store(self.proxy, |layout| layout.owner = Some(own));
            Ok(())
        })
        .await
    }
}

impl Io for SimulatedJob {
    fn clock(&self) -> Now {
        Now { now: self.state().now, doubt: None }
    }

    fn instant(&self) -> Instant {
        self.state().instant()
    }

    fn layout(&self) -> Result<Arc<Layout>> {
        let proxy = &self.state().proxies[self.proxy];
        Some(proxy.layout.clone()).filter(|layout| layout.owner == Some(proxy.id)).context("another has taken over")
    }

    async fn change(&self, edit: impl FnMut(&mut Layout)) -> Result<Arc<Layout>> {
        self.operate(|state| {
            ensure!(state.layout.owner == Some(state.proxies[self.proxy].id), "another has taken over");
            Ok(state.store(self.proxy, edit))
        })
        .await
    }

    async fn announce(&self) -> Result<()> {
        self.operate(|_| Ok(())).await
    }

    async fn settle_within(&self, version: i64, _: Level, limit: Duration) -> Result<bool> {
        let end = self.instant() + limit;
        loop {
            let is_settled = self.operate(|state| Ok(state.is_settled(version))).await?;
            if is_settled || self.instant() > end {
                return Ok(is_settled);
            }
        }
    }

    async fn late_writes(&self) -> Result<Option<Millis>> {
        self.operate(|state| Ok((state.late_writes_until > state.now).then_some(LATE_WRITE))).await
    }

    async fn has_insert_fences(&self) -> Result<bool> {
        Ok(true)
    }

    async fn has_room_for_period(&self) -> Result<bool> {
        Ok(true)
    }

    async fn await_majority(&self) -> Result<bool> {
        self.operate(|state| Ok(!state.fault(50))).await
    }

    async fn delays_majority_reads(&self) -> bool {
        false
    }

    async fn describe(&self, name: &str) -> Result<Option<Described>> {
        let describe = |found: &Collection| Described { uuid: Some(found.uuid), options: found.options.clone() };
        self.operate(|state| Ok(state.collections.get(name).map(describe))).await
    }

    async fn free_name(&self, prefix: &str) -> Result<String> {
        let layout = self.layout()?;
        self.operate(|state| {
            layout.unused_names(prefix).find(|name| !state.collections.contains_key(name)).context("none")
        })
        .await
    }

    async fn create(&self, name: &str, template: &Template) -> Result<Uuid> {
        let new = Collection::new(template.options.clone());
        self.operate(|state| Ok(state.collections.entry(name.to_owned()).or_insert(new).uuid)).await
    }

    async fn set_validation(&self, name: &str, options: DocBuf) -> Result<bool> {
        self.on(name, |collection, now| (collection.locked_until < now).then(|| collection.options = options).is_some())
            .await
    }

    async fn destroy(&self, retired: &Retired, uuid: Option<Uuid>) -> Result<bool> {
        self.operate(|state| {
            let Some(found) = state.collections.get(&retired.name).filter(|found| Some(found.uuid) == uuid) else {
                return Ok(true);
            };
            let is_free = found.locked_until < state.now;
            if is_free {
                state.collections.remove(&retired.name);
                state.drops += 1;
            }
            Ok(is_free)
        })
        .await
    }

    async fn is_empty(&self, name: &str) -> Result<bool> {
        self.on(name, |collection, _| collection.documents.is_empty()).await
    }

    async fn survivors(&self, name: &str, cutoff: Cutoff<'_>, most: usize) -> Result<Option<ArrayBuf>> {
        let rows = |collection: &mut Collection, _| {
            collection.live(cutoff).map(|(id, ts)| doc! { "_id": id, "ts": Date(ts) }).collect()
        };
        Ok(Some(self.on(name, rows).await?).filter(|rows: &ArrayBuf| rows.len() <= most))
    }

    async fn count(&self, name: &str) -> Result<i64> {
        self.on(name, |collection, _| collection.documents.len() as i64).await
    }

    /// Its collections are smaller than a sample.
    async fn sample(&self, name: &str, _: Cutoff<'_>) -> Result<ArrayBuf> {
        let rows =
            |collection: &mut Collection, _| collection.documents.values().map(|ts| doc! { "ts": Date(*ts) }).collect();
        self.on(name, rows).await
    }

    async fn can_carry(&self, _: i64) -> bool {
        false
    }

    async fn insert(&self, name: &str, documents: ArrayBuf) -> Result<Option<ValueBuf>> {
        let rows =
            documents.as_doc().docs().filter_map(|row| row.int("_id").zip(TimeFormat::Date.read(row.get("ts")?)));
        self.on(name, |collection, _| collection.documents.extend(rows)).await.map(|()| None)
    }

    async fn sweep(&self, name: &str, cutoff: Cutoff<'_>) -> Result<(usize, bool)> {
        let sweep = |collection: &mut Collection, _| {
            collection.documents.extract_if(.., |_, time| !is_live(*time, cutoff)).count()
        };
        Ok((self.on(name, sweep).await?, false))
    }

    async fn measure(&self, name: &str) -> Result<Zone> {
        self.on(name, |collection, _| {
            let dated = || collection.documents.values().copied().filter(|time| *time != Millis::MAX);
            let times = dated().min().zip(dated().max()).map(|(earliest, latest)| Times { earliest, latest });
            Zone { times, undated: dated().count() < collection.documents.len(), ..Zone::default() }
        })
        .await
    }

    async fn ensure_base(&self) -> Result<()> {
        Ok(())
    }

    async fn follow_direct_changes(&self) -> Result<bool> {
        Ok(true)
    }

    async fn may_replace_base(&self) -> Result<bool> {
        Ok(true)
    }

    async fn audit(&self) -> Result<()> {
        // Only a job that has lost the collection can miss a period.
        self.change(|_| panic!("a listed period is not in the database")).await.map(drop)
    }

    async fn conform(&self) -> Result<()> {
        unreachable!("nothing alters the collection")
    }

    async fn drop_indexes(&self, _: &crate::plan::maintenance::IndexStep) -> Result<()> {
        unreachable!("its rules have no `index_retention`")
    }

    /// Its rules have no views.
    async fn update_views(&self) -> Result<()> {
        Ok(())
    }

    async fn unfreeze(&self) -> Result<()> {
        unreachable!("nothing is unrolled")
    }

    async fn send_delete_events(&self) -> Result<()> {
        unreachable!("nothing watches the collection")
    }

    async fn give_up_batches(&self) -> Result<()> {
        unreachable!("nothing watches the collection")
    }

    async fn catch_up_events(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn finish_events(&self, _: &str, _: DocBuf) -> Result<()> {
        Ok(())
    }
}
