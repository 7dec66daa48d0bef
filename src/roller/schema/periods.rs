//! From the catalog to the periods: giving each the template's options and indexes.

use std::time::Instant;

use anyhow::Result;
use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;

use super::{base::purge_duplicates, client::ClientChange, duplicates::duplicates};
use crate::{
    catalog::{Level, Mark},
    doc,
    model::{Layout, Period, RefusedIndex, Template, UnlikePeriod},
    plan::{
        audit::Described,
        schema::{base::replace_template, periods as plan},
    },
    roller::{Job, collections::failed_with, concurrently, steps::BRIEF_WAIT},
    upstream::refusal_of,
    value::DocBuf,
    wire::{Code, Refusal, is_duplicate},
};

/// Errors that say nothing about the index or the data: Unauthorized, LockTimeout, LockBusy, MaxTimeMSExpired,
/// WriteConcernFailed, ConflictingOperationInProgress, and another build in progress as MongoDB and DocumentDB say it.
const PASSING: [i64; 9] = [13, 24, 46, 50, 64, 117, 12586, 12587, 40333];

/// The server's refusal, if asking again would not help; otherwise the error.
fn lasting(error: &anyhow::Error) -> Result<Refusal> {
    let is_lasting = |refusal: &&Refusal| {
        !refusal.is_retryable() && refusal.0.as_doc().int("code").is_some_and(|code| !PASSING.contains(&code))
    };
    error.downcast_ref().filter(is_lasting).cloned().ok_or_else(|| anyhow::anyhow!("{error:#}"))
}

fn name_of(index: &DocBuf) -> &str {
    index.as_doc().str("name").unwrap_or_default()
}

async fn build(job: &Job<'_>, period: &Period, indexes: &[DocBuf], client: Option<&ClientChange>) -> Result<()> {
    let options = || {
        let left = client.and_then(|client| client.deadline).map(|end| end.saturating_duration_since(Instant::now()));
        let quorum = client.and_then(|client| client.commit_quorum.as_ref());
        doc! { "commitQuorum": quorum, "maxTimeMS": left.map(|left| left.as_millis() as i64 + 1) }
    };
    despite_expired(job, period, || job.build(period, indexes, options)).await
}

/// Runs `change` of an index of `period`, and again if expired documents that shared a key have stood in its way.
async fn despite_expired<F: Future<Output = Result<()>>>(
    job: &Job<'_>,
    period: &Period,
    change: impl Fn() -> F,
) -> Result<()> {
    match change().await {
        Err(error) if refusal_of(&error).is_some_and(is_duplicate) && purge_duplicates(job, &period.name).await? => {
            change().await
        }
        outcome => outcome,
    }
}

/// A period on its way to being like the template.
struct Update<'p> {
    period: &'p Period,
    /// The indexes that it lacks: those that the other periods have, and the template's new ones.
    old: Vec<DocBuf>,
    new: Vec<DocBuf>,
    /// The names of the indexes that it goes on doing without.
    without: Vec<String>,
    refusal: Option<Refusal>,
}

impl<'p> Update<'p> {
    /// Does all to a period that takes no build. It was `found` with these options, unless it is missing.
    async fn begin(
        job: &Job<'_>,
        layout: &Layout,
        period: &'p Period,
        found: Option<&Described>,
    ) -> Result<Option<Self>> {
        let (name, Some(found)) = (&period.name, found) else { return Ok(None) };
        let outlived = layout.outlived_indexes(period, job.catalog.upstream.now());
        let without: Vec<_> = outlived.filter(|index| period.dropped_indexes.contains(*index)).cloned().collect();
        let found = Template::new(found.options.clone(), job.db()?.indexes(name).await?);
        let changes = plan::changes(layout, &found, &without);
        for index in changes.drop {
            job.db()?.run(doc! { "dropIndexes": name, "index": index }).await?;
        }
        let (old, new) = changes.build.into_iter().partition(|index| layout.has_built(name_of(index)));
        let mut update = Update { period, old, new, without, refusal: None };
        for change in changes.modify {
            let command = job.modification(name, change.as_doc());
            update.note(
                despite_expired(job, period, || async { job.db()?.run(command.clone()).await.map(drop) }).await,
            )?;
        }
        Ok(Some(update))
    }

    fn note(&mut self, outcome: Result<()>) -> Result<()> {
        let refusal = outcome.as_ref().err().map(lasting).transpose()?;
        self.refusal = self.refusal.take().or(refusal);
        Ok(())
    }

    /// Does the rest that need not wait for the template's new indexes.
    async fn build_old(&mut self, job: &Job<'_>, layout: &Layout) -> Result<()> {
        for index in std::mem::take(&mut self.old) {
            self.note(build(job, self.period, &[index], None).await)?;
        }
        // Sharding needs an index on the shard key, which may be among the new ones.
        if self.new.is_empty() { job.db()?.register(&self.period.name, &layout.template).await } else { Ok(()) }
    }
}

/// Lets requests hint the indexes that periods have got back, and forgets those that the template has lost.
async fn update_dropped_indexes(job: &Job<'_>, updates: &[Update<'_>]) -> Result<()> {
    let is_changed = |update: &&Update| update.without.len() != update.period.dropped_indexes.len();
    let changed: Vec<_> = updates.iter().filter(is_changed).collect();
    if changed.is_empty() {
        return Ok(());
    }
    let edit = |layout: &mut Layout| {
        let template = layout.template.clone();
        for Update { period, without, refusal, .. } in &changed {
            let is_lacking =
                |name: &String| without.contains(name) || (refusal.is_some() && template.index(name).is_some());
            layout.edit(&period.name, |period| {
                period.dropped_indexes.retain(is_lacking);
                period.index_drop.take_if(|_| without.is_empty());
            });
        }
    };
    job.change(edit).await.map(drop)
}

/// Makes a collection that is about to be listed like the template. Gives what it refused.
pub async fn update(job: &Job<'_>, layout: &Layout, name: &str) -> Result<Option<Refusal>> {
    let (period, found) = (Period::new(name.to_owned(), None, None), job.db()?.describe(name).await?);
    let Some(mut update) = Update::begin(job, layout, &period, found.as_ref()).await? else { return Ok(None) };
    update.build_old(job, layout).await.map(|()| update.refusal)
}

/// Makes every period like the template, as far as it can be, and records where not. Gives the reason why the `client`'s
/// indexes were refused, if they were. Those named in `retried` were on the base before it asked.
pub(super) async fn follow(
    job: &Job<'_>,
    client: Option<&ClientChange>,
    retried: &[String],
) -> Result<Option<Refusal>> {
    let layout = job.layout()?;
    if client.is_some_and(|client| plan::differs_in_plain_indexes(&client.before, &layout)) {
        let settled = job.catalog.settle(&job.namespace, layout.version, Level::Seen, BRIEF_WAIT);
        let (settled, failure) = tokio::join!(settled, update_all(job, client, retried));
        return settled.and(failure);
    }
    // From here on every writer probes for a new unique key, so no duplicate slips past the check.
    job.settle().await?;
    update_all(job, client, retried).await
}

async fn update_all(job: &Job<'_>, client: Option<&ClientChange>, retried: &[String]) -> Result<Option<Refusal>> {
    let layout = job.layout()?;
    if !layout.template.can_roll() {
        return Ok(None);
    }
    let periods: Vec<_> = layout.periods.iter().filter(|period| !layout.is_base(period)).collect();
    let (requested, mut failure) = (client.map_or(&[][..], |client| &client.indexes), None);
    let groups = if periods.is_empty() { Vec::new() } else { plan::new_indexes(&layout, requested) };
    let mark = async {
        let is_resumed = client.is_none() && job.catalog.has_mark(Mark::IndexBuild, &job.namespace).await?;
        if !groups.is_empty() {
            job.catalog.set_mark(Mark::IndexBuild, &job.namespace, true).await?;
        }
        anyhow::Ok(is_resumed)
    };
    let found = job.db()?.describe_all(periods.iter().map(|period| &*period.name));
    let (is_resumed, found, conflicts) = tokio::try_join!(mark, found, job.catalog.conflicts_of(&job.namespace))?;
    let begun = periods.iter().map(|period| Update::begin(job, &layout, period, found.get(&period.name)).boxed());
    let mut updates: Vec<_> = concurrently::try_all(job, begun.collect()).await?.into_iter().flatten().collect();
    let old = updates.iter_mut().map(|update| update.build_old(job, &layout).boxed()).collect();
    job.maintaining(concurrently::try_all(job, old)).await??;
    update_dropped_indexes(job, &updates).await?;

    let unlike = |update: &Update| {
        Some(UnlikePeriod { name: update.period.name.clone(), cause: update.refusal.as_ref()?.to_string() })
    };
    let unlike: Vec<_> = updates.iter().filter_map(unlike).collect();
    if unlike != conflicts.periods {
        job.catalog.edit_conflicts(&job.namespace, |conflicts| conflicts.periods = unlike).await?;
    }
    if groups.is_empty() {
        return Ok(None);
    }
    for group in groups {
        let client = client.filter(|_| requested.contains(&group[0]));
        let Some(refusal) = build_everywhere(job, &updates, &group, client, is_resumed).await? else { continue };
        for name in &group {
            withdraw(job, name, &refusal, client.is_some() && !retried.contains(name)).await?;
        }
        failure = client.map(|_| refusal).or(failure);
    }
    let (db, latest) = (job.db()?, job.layout()?);
    let built = updates.iter().filter(|update| !update.new.is_empty() && latest.period(&update.period.name).is_some());
    let registered = built.map(|update| db.register(&update.period.name, &layout.template).boxed()).collect();
    job.catalog.set_mark(Mark::IndexBuild, &job.namespace, false).await?;
    concurrently::try_all(job, registered).await.map(|_| failure)
}

/// Builds the indexes named in `group` on every period, or else on none and gives the reason.
async fn build_everywhere(
    job: &Job<'_>,
    updates: &[Update<'_>],
    group: &[String],
    client: Option<&ClientChange>,
    is_resumed: bool,
) -> Result<Option<Refusal>> {
    let is_in_group = |name: &str| group.iter().any(|other| other == name);
    // A roll must abort the open period's build. So that one waits until another has shown that builds end at all.
    let has_ended = CancellationToken::new();
    let has_closed = updates.iter().any(|update| update.period.is_closed());
    let builds = updates.iter().map(|Update { period, new, .. }| {
        let indexes: Vec<_> = new.iter().filter(|index| is_in_group(name_of(index))).cloned().collect();
        let has_ended = &has_ended;
        Box::pin(async move {
            if has_closed && !period.is_closed() {
                has_ended.cancelled().await;
            }
            (build(job, period, &indexes, client).await, has_ended.cancel()).0
        }) as _
    });
    let outcomes: Vec<Result<()>> = job.maintaining(concurrently::all(job, builds.collect())).await?;
    let is_ours = |period: &Period, name: &str| match updates.iter().position(|other| other.period.name == period.name)
    {
        Some(at) if updates[at].new.iter().any(|index| name_of(index) == name) => outcomes[at].is_ok(),
        // An index that a period had already is somebody else's, unless an interrupted build has left it.
        Some(_) => is_resumed,
        // It was made meanwhile, with the template's indexes.
        None => period.name != job.namespace.collection(),
    };
    let refusal = match outcomes.iter().find_map(|outcome| outcome.as_ref().err()) {
        Some(error) => lasting(error)?,
        None => {
            // The pin keeps a period that is retired meanwhile for the search.
            let (_pin, layout) = (job.catalog.pin(Some(&job.namespace), Level::Read).await?, job.layout()?);
            let Some(first) = job.maintaining(duplicates(job, &layout, is_in_group)).await??.into_iter().next() else {
                return Ok(None);
            };
            first
        }
    };
    let (db, layout) = (job.db()?, job.layout()?);
    let built = layout.periods.iter().flat_map(|period| group.iter().map(move |name| (period, name)));
    let undo = built.filter(|(period, name)| is_ours(period, name));
    let undo = undo.map(|(period, name)| db.run(doc! { "dropIndexes": &period.name, "index": name }).boxed()).collect();
    let is_gone =
        |error: &anyhow::Error| failed_with(error, Code::NamespaceNotFound) || failed_with(error, Code::IndexNotFound);
    let failed = concurrently::all(job, undo).await.into_iter().filter_map(Result::err).find(|error| !is_gone(error));
    failed.map_or(Ok(Some(refusal)), Err)
}

/// Takes a refused index out of the template. The base loses it too only if it `is_clients`, whose command fails.
async fn withdraw(job: &Job<'_>, name: &str, refusal: &Refusal, is_clients: bool) -> Result<()> {
    let template = job.layout()?.template.clone();
    if is_clients {
        job.db()?.run(doc! { "dropIndexes": job.namespace.collection(), "index": name }).await?;
    } else {
        let refused = template.index(name).map(|spec| RefusedIndex { spec: spec.to_buf(), cause: refusal.to_string() });
        job.catalog.edit_conflicts(&job.namespace, |conflicts| conflicts.indexes.extend(refused)).await?;
    }
    job.change(|layout| replace_template(layout, template.retaining(|index| index.str("name") != Some(name)))).await?;
    job.settle().await
}
