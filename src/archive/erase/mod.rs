//! Erasing the documents that match a filter from a store, and from what has expired in the database.
//!
//! An erasure holds the locks of the tasks that write archives and snapshots and that prune, so nothing that it has
//! searched changes under it. The stream of changes goes on, since it only adds files.

mod archives;
mod changes;
mod database;
mod history;

use std::{rc::Rc, sync::Arc};

use anyhow::{Result, bail};
use bson::Bson;

use self::{archives::Archives, changes::ChangeFiles, database::Database};
use super::{
    archiver::{Archiver, Shared},
    filter::Filter,
    period,
    progress::Progress,
    store::{Store, owner},
    stream,
    task::{Task, TaskLock},
};
use crate::{catalog::Catalog, model::Namespace, value::Doc};

/// How many matches there are in each place.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Matches {
    /// Documents in archives.
    pub archived: u64,
    /// Lines of change files.
    pub changes: u64,
    /// Documents that have expired and are still in the database.
    pub expired: u64,
}

pub struct Outcome {
    pub erased: Matches,
    /// How many matches had not expired. An erasure leaves those, and they will be archived in their turn.
    pub live: u64,
}

pub struct Erasure<'a> {
    archiver: Archiver,
    store: &'a Store,
    filter: Filter<'a>,
    progress: &'a dyn Progress,
}

impl<'a> Erasure<'a> {
    /// `catalog` must hold a lease for as long as the erasure runs.
    pub fn new(
        catalog: &'a Arc<Catalog>,
        store: &'a Store,
        namespace: &Namespace,
        query: Doc<'a>,
        progress: &'a dyn Progress,
    ) -> Self {
        let filter = Filter { upstream: &catalog.upstream, query, source: owner::records(catalog) };
        Erasure { archiver: Archiver::new(catalog, &Rc::new(Shared::new()), namespace), store, filter, progress }
    }

    fn database(&self) -> Database<'_> {
        Database { archiver: &self.archiver, filter: &self.filter }
    }

    /// Searches, and erases if `agree` allows it. It also finishes an erasure that was cut short.
    pub async fn run(&self, agree: impl AsyncFnOnce(Matches) -> Result<()>) -> Result<Outcome> {
        let archiver = &self.archiver;
        self.filter.check().await?;
        archiver.catalog.upstream.ensure_trusted_clock()?;
        owner::check(self.store, &archiver.catalog).await?;
        self.progress.begin("Waiting for the archiving that is under way", 0);
        stream::catch_up(archiver, self.store).await?;
        let with_locks = async |lock: &mut period::Lock| {
            period::discard_unfinished(archiver, lock).await?;
            self.search_and_erase(lock, agree).await
        };
        let without_pruning = async |_: &mut TaskLock<Bson>| TaskLock::wait(archiver, Task::Periods, with_locks).await;
        let without_snapshots =
            async |_: &mut TaskLock<Bson>| TaskLock::wait(archiver, Task::Prune, without_pruning).await;
        TaskLock::wait(archiver, Task::Snapshot, without_snapshots).await
    }

    async fn search_and_erase(
        &self,
        lock: &period::Lock,
        agree: impl AsyncFnOnce(Matches) -> Result<()>,
    ) -> Result<Outcome> {
        let Erasure { archiver, store, filter, progress } = self;
        let archives = Archives { archiver, store, lock, progress: *progress };
        let change_files = ChangeFiles { archiver, store, lock, progress: *progress };
        change_files.finish_plan().await?;
        // One damaged object must not keep the others from being erased.
        let mut unsearched = Vec::new();
        let in_archives = archives.search(filter, &mut unsearched).await?;
        let plan = change_files.search(filter, &mut unsearched).await?;
        // The live matches are counted first, so that one which expires meanwhile is in one count or the other.
        let live = self.database().count_live().await?;
        let mut matches = Matches {
            archived: in_archives.iter().map(|found| found.matches()).sum(),
            changes: plan.lines(),
            expired: self.database().count_expired().await?,
        };
        self.progress.end();
        if matches != Matches::default() {
            agree(matches).await?;
            matches.expired = self.database().erase().await?;
        }
        archives.erase(&in_archives).await?;
        change_files.erase(plan).await?;
        self.progress.end();
        if !unsearched.is_empty() {
            let causes: String = unsearched.iter().map(|error| format!("\n  {error:#}")).collect();
            bail!(
                "the erasure is not complete. Repair or delete what could not be searched, and run it again:{causes}"
            );
        }
        Ok(Outcome { erased: matches, live })
    }
}
