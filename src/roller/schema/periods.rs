//! From the catalog to the periods: giving each the template's options and indexes.

use anyhow::Result;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};

use super::{base::purge_duplicates, client::ClientChange, duplicates::duplicates};
use crate::{
    catalog::Mark,
    doc,
    model::{Layout, Period, RefusedIndex, Template, UnlikePeriod},
    plan::schema::{base::replace_template, periods as plan},
    roller::{
        Job,
        collections::{create_indexes, failed_with},
    },
    value::{DocBuf, ValueBuf},
    wire::{Code, Refusal},
};

/// As many as the server builds at once.
const CONCURRENT_BUILDS: usize = 3;
/// Errors that say nothing about the index or the data: Unauthorized, LockTimeout, LockBusy, MaxTimeMSExpired,
/// WriteConcernFailed, ConflictingOperationInProgress, and another build in progress as MongoDB and DocumentDB say it.
const PASSING: [i64; 9] = [13, 24, 46, 50, 64, 117, 12586, 12587, 40333];

/// The server's refusal, if asking again would not help; otherwise the error.
fn lasting(error: anyhow::Error) -> Result<Refusal> {
    let refusal: Refusal = error.downcast()?;
    let is_passing =
        refusal.is_retryable() || refusal.0.as_doc().int("code").is_none_or(|code| PASSING.contains(&code));
    if is_passing { Err(refusal.into()) } else { Ok(refusal) }
}

fn name_of(index: &DocBuf) -> &str {
    index.as_doc().str("name").unwrap_or_default()
}

async fn build(job: &Job<'_>, period: &str, indexes: Vec<DocBuf>, commit_quorum: Option<&ValueBuf>) -> Result<()> {
    let Some(build) = create_indexes(period, job.layout()?.template.options.as_doc(), indexes.into_iter()) else {
        return Ok(());
    };
    let build = build.with("commitQuorum", commit_quorum);
    match job.db()?.run(build.clone()).await {
        Err(error) if failed_with(&error, Code::DuplicateKey) && purge_duplicates(job, period).await? => {
            job.db()?.run(build).await.map(drop)
        }
        outcome => outcome.map(drop),
    }
}

/// Makes every period like the template, as far as it can be, and records where not. Gives the reason why the `client`'s
/// indexes were refused, if they were. Those named in `retried` were on the base before it asked.
pub(super) async fn follow(
    job: &Job<'_>,
    client: Option<&ClientChange>,
    retried: &[String],
) -> Result<Option<Refusal>> {
    // From here on every writer probes for a new unique key, so no duplicate slips past the check.
    job.settle().await?;
    let layout = job.layout()?;
    if !layout.template.can_roll() {
        return Ok(None);
    }
    let periods: Vec<_> = layout.periods.iter().filter(|period| !layout.is_base(period)).collect();
    let updated = for_each(periods.iter().map(|period| update(job, &layout, &period.name).boxed()).collect()).await;
    let (mut lacking, mut unlike) = (Vec::new(), Vec::new());
    for (Period { name, .. }, outcome) in periods.into_iter().zip(updated) {
        let (indexes, refusal) = outcome?;
        lacking.push((name.as_str(), indexes));
        unlike.extend(refusal.map(|refusal| UnlikePeriod { name: name.to_owned(), cause: refusal.to_string() }));
    }
    job.catalog.edit_conflicts(&job.namespace, |conflicts| conflicts.periods = unlike).await?;

    let (requested, mut failure) = (client.map_or(&[][..], |client| &client.indexes), None);
    let groups = plan::new_indexes(&layout, requested);
    if groups.is_empty() || lacking.is_empty() {
        return Ok(None);
    }
    let is_resumed = client.is_none() && job.catalog.has_mark(Mark::IndexBuild, &job.namespace).await?;
    job.catalog.set_mark(Mark::IndexBuild, &job.namespace, true).await?;
    for group in groups {
        let client = client.filter(|_| requested.contains(&group[0]));
        let Some(refusal) = build_everywhere(job, &lacking, &group, client, is_resumed).await? else { continue };
        for name in &group {
            withdraw(job, name, &refusal, client.is_some() && !retried.contains(name)).await?;
        }
        failure = client.map(|_| refusal).or(failure);
    }
    job.catalog.set_mark(Mark::IndexBuild, &job.namespace, false).await?;
    for (name, _) in lacking.iter().filter(|(_, indexes)| !indexes.is_empty()) {
        job.db()?.register(name, &layout.template).await?;
    }
    Ok(failure)
}

/// Awaits all of `work`, a few at a time, so that none runs on while a failure is undone.
async fn for_each<'a, T>(work: Vec<BoxFuture<'a, T>>) -> Vec<T> {
    stream::iter(work).buffered(CONCURRENT_BUILDS).collect().await
}

/// Does all to one period that need not wait for the template's new indexes. Gives those, and what the period refused.
pub async fn update(job: &Job<'_>, layout: &Layout, name: &str) -> Result<(Vec<DocBuf>, Option<Refusal>)> {
    let Some(found) = job.db()?.describe(name).await? else { return Ok((Vec::new(), None)) };
    let changes = plan::changes(layout, &Template::new(found.options, job.db()?.indexes(name).await?));
    for index in changes.drop {
        job.db()?.run(doc! { "dropIndexes": name, "index": index }).await?;
    }
    let mut errors = Vec::new();
    for change in changes.modify {
        errors.extend(job.db()?.run(job.db()?.modification(name, change.as_doc()).await).await.err());
    }
    let (old, new): (Vec<_>, _) = changes.build.into_iter().partition(|index| layout.has_built(name_of(index)));
    for index in old {
        errors.extend(build(job, name, vec![index], None).await.err());
    }
    // Sharding needs an index on the shard key, which may be among the new ones.
    if new.is_empty() {
        job.db()?.register(name, &layout.template).await?;
    }
    Ok((new, errors.into_iter().map(lasting).collect::<Result<Vec<_>>>()?.into_iter().next()))
}

/// Builds the indexes named in `group` on every period, or else on none and gives the reason. `lacking` has each period
/// with the new indexes that it lacks.
async fn build_everywhere(
    job: &Job<'_>,
    lacking: &[(&str, Vec<DocBuf>)],
    group: &[String],
    client: Option<&ClientChange>,
    is_resumed: bool,
) -> Result<Option<Refusal>> {
    let is_in_group = |name: &str| group.iter().any(|other| other == name);
    let commit_quorum = client.and_then(|client| client.commit_quorum.as_ref());
    let builds = lacking.iter().map(|(period, indexes)| {
        let indexes = indexes.iter().filter(|index| is_in_group(name_of(index))).cloned().collect();
        build(job, period, indexes, commit_quorum).boxed()
    });
    let outcomes = for_each(builds.collect()).await;
    let mut built = Vec::new();
    for ((period, indexes), outcome) in lacking.iter().zip(&outcomes) {
        // An index that a period had already is somebody else's, unless an interrupted build has left it.
        let is_ours = |name: &&String| {
            if indexes.iter().any(|index| name_of(index) == *name) { outcome.is_ok() } else { is_resumed }
        };
        built.extend(group.iter().filter(is_ours).map(|name| doc! { "dropIndexes": period, "index": name }));
    }
    let refusal = match outcomes.into_iter().find_map(Result::err) {
        Some(error) => Some(lasting(error)?),
        None => duplicates(job, &*job.layout()?, is_in_group).await?.into_iter().next(),
    };
    for undo in if refusal.is_some() { built } else { Vec::new() } {
        match job.db()?.run(undo).await {
            Err(error) if !failed_with(&error, Code::NamespaceNotFound) => return Err(error),
            _ => {}
        }
    }
    Ok(refusal)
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
