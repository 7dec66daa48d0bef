//! Runs the tasks of every collection that has an archive, retries those that fail, and reports how they stand.

use std::{
    cell::RefCell,
    collections::HashMap,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use metrics::gauge;
use strum::IntoEnumIterator;
use tokio::{sync::oneshot, task::LocalSet};

use super::{
    archiver::{Archiver, Shared, TICK},
    backlog, inventory, period, prune,
    store::{Store, StoreError, owner},
    stream,
    task::Task,
};
use crate::{
    catalog::Catalog,
    model::{FailureKind, Layout},
    value::Millis,
};

const LONGEST_PAUSE: Duration = Duration::from_secs(600);

fn needs_archiver(layout: &Layout) -> bool {
    layout.coming_rule().archive.is_some() || period::pending(layout).next().is_some()
}

/// Does this proxy's share of the archiving, for as long as it is polled.
///
/// All of it runs on threads of its own, which exist only once a rule has an archive.
pub async fn run(catalog: Arc<Catalog>) {
    while !catalog.snapshot().layouts().any(|layout| needs_archiver(layout)) {
        tokio::time::sleep(TICK).await;
    }
    let (mut running, stopped) = oneshot::channel::<()>();
    let work = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().thread_name("archive").build();
        let runtime = runtime.expect("the system allows one more runtime");
        LocalSet::new().block_on(&runtime, async {
            tokio::select! { _ = stopped => {}, () = supervise(catalog) => {} }
        });
    };
    std::thread::Builder::new().name("archive".into()).spawn(work).expect("the system allows one more thread");
    running.closed().await;
}

/// Makes `store`, as it is now, the right one for this catalog.
pub async fn take_over(store: &Store, catalog: &Catalog) -> Result<()> {
    owner::take_over(store, catalog).await?;
    stream::redo_snapshots(catalog, &store.url).await
}

async fn supervise(catalog: Arc<Catalog>) {
    let (shared, mut supervisors) = (Rc::new(Shared::new()), HashMap::new());
    loop {
        for layout in catalog.snapshot().layouts().filter(|layout| needs_archiver(layout)) {
            let start = || Supervisor::start(Archiver::new(&catalog, &shared, &layout.namespace));
            supervisors.entry(layout.namespace.clone()).or_insert_with(start);
        }
        supervisors.values().for_each(|supervisor| supervisor.report());
        tokio::time::sleep(TICK).await;
    }
}

struct Failure {
    message: String,
    /// The message without the ids and times that differ from try to try, so that a repeat is not logged again.
    gist: String,
    is_store_error: bool,
}

struct Supervisor {
    archiver: Archiver,
    /// How each task's last run ended; none if it succeeded.
    outcomes: RefCell<HashMap<Task, Option<Failure>>>,
}

impl Supervisor {
    fn start(archiver: Archiver) -> Rc<Self> {
        let supervisor = Rc::new(Supervisor { archiver, outcomes: RefCell::default() });
        for task in Task::iter() {
            tokio::task::spawn_local(supervisor.clone().repeat(task));
        }
        supervisor
    }

    async fn repeat(self: Rc<Self>, task: Task) {
        let (archiver, catalog, mut backoff) = (&self.archiver, &self.archiver.catalog, TICK);
        loop {
            catalog.await_lease().await;
            let started = Instant::now();
            // A task gives how long to wait before its next run.
            let outcome = match task {
                Task::Inventory => inventory::add_existing(archiver).await,
                Task::Backlog => backlog::watch(archiver).await,
                Task::Periods => period::archive_pending(archiver).await,
                Task::Changes => stream::store_changes(archiver).await,
                Task::Snapshot => stream::store_snapshot(archiver).await,
                Task::Prune => prune::prune(archiver).await,
            };
            self.record(task, outcome.as_ref().err());
            backoff = if outcome.is_ok() { TICK } else { catalog.lease_length().min(backoff * 2) };
            // Long work that fails at its end must not keep the database busy all the time.
            let is_heavy = matches!(task, Task::Periods | Task::Snapshot);
            let pause = if is_heavy { started.elapsed().clamp(backoff, LONGEST_PAUSE) } else { backoff };
            tokio::time::sleep(outcome.unwrap_or(pause)).await;
        }
    }

    fn record(&self, task: Task, error: Option<&anyhow::Error>) {
        let (mut outcomes, namespace, duty) =
            (self.outcomes.borrow_mut(), &self.archiver.namespace, <&str>::from(task));
        let last = outcomes.insert(task, None).flatten();
        if let Some(error) = error {
            let message = format!("{error:#}");
            let gist = message.replace(|c: char| c.is_ascii_hexdigit(), "");
            if last.is_none_or(|last| last.gist != gist) {
                tracing::warn!(%namespace, duty, "archiving failed and will be tried again: {message}");
            }
            self.archiver.failures.increment(1);
            outcomes.insert(task, Some(Failure { message, gist, is_store_error: error.is::<StoreError>() }));
        } else if last.is_some() {
            tracing::info!(%namespace, duty, "archiving works again");
        }
        let failures = &self.archiver.catalog.failures;
        match Task::iter().find_map(|task| outcomes.get(&task)?.as_ref()) {
            Some(failure) => failures.note(namespace, FailureKind::Archive, &failure.message),
            None => failures.clear(namespace, FailureKind::Archive),
        }
    }

    fn report(&self) {
        let (archiver, outcomes) = (&self.archiver, self.outcomes.borrow());
        let labels = [("namespace", archiver.namespace.to_string())];
        let age = |since: Option<Millis>| since.map_or(0.0, |since| (archiver.now() - since).max(0) as f64 / 1000.0);
        let pending = archiver.layout().map_or(0, |layout| period::pending(&layout).count());
        let streamed_until = archiver.archive().filter(|archive| archive.stream).map(|_| archiver.streamed_until.get());
        gauge!("mongoroll_archive_pending_periods", &labels).set(pending as f64);
        gauge!("mongoroll_archive_lag_seconds", &labels).set(age(archiver.waiting_since.get()));
        gauge!("mongoroll_archive_stream_lag_seconds", &labels).set(age(streamed_until));
        if outcomes.contains_key(&Task::Inventory) {
            let is_down = outcomes.values().flatten().any(|failure| failure.is_store_error);
            gauge!("mongoroll_archive_store_up", &labels).set(u8::from(!is_down));
        }
    }
}
