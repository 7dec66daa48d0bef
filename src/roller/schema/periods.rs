//! From the catalog to the periods: giving each the template's options and indexes.

use anyhow::Result;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};

use super::{client::ClientChange, duplicates::duplicates};
use crate::{
    doc,
    model::{Layout, Period, RefusedIndex, Template, UnlikePeriod},
    plan::schema::{base::replace_template, periods as plan},
    roller::{
        Job,
        aside::purge,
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

/// One period, and the indexes that it lacks.
struct Lacking<'a> {
    period: &'a str,
    indexes: Vec<DocBuf>,
}

impl<'a> Lacking<'a> {
    fn only(&self, is_wanted: impl Fn(&str) -> bool) -> Lacking<'a> {
        let indexes = self.indexes.iter().filter(|index| index.as_doc().str("name").is_some_and(&is_wanted));
        Lacking { period: self.period, indexes: indexes.cloned().collect() }
    }

    async fn build(&self, job: &Job<'_>, commit_quorum: Option<&ValueBuf>) -> Result<()> {
        let options = job.layout()?.template.options.clone();
        let Some(build) = create_indexes(self.period, options.as_doc(), self.indexes.iter().cloned()) else {
            return Ok(());
        };
        let build = build.with("commitQuorum", commit_quorum);
        match job.db()?.run(build.clone()).await {
            // The duplicate may be a document that has expired.
            Err(error) if failed_with(&error, Code::DuplicateKey) && purge(job, self.period).await? => {
                job.db()?.run(build).await.map(drop)
            }
            outcome => outcome.map(drop),
        }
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
        lacking.push(Lacking { period: name, indexes });
        unlike.extend(refusal.map(|refusal| UnlikePeriod { name: name.to_owned(), cause: refusal.to_string() }));
    }
    job.catalog.edit_conflicts(&job.namespace, |conflicts| conflicts.periods = unlike).await?;

    let (requested, mut failure) = (client.map_or(&[][..], |client| &client.indexes), None);
    for group in plan::new_indexes(&layout, requested) {
        let client = client.filter(|_| requested.contains(&group[0]));
        let Some(refusal) = build_everywhere(job, &lacking, &group, client).await? else { continue };
        for name in &group {
            withdraw(job, name, &refusal, client.is_some() && !retried.contains(name)).await?;
        }
        failure = client.map(|_| refusal).or(failure);
    }
    Ok(failure)
}

/// Awaits all of `work`, a few at a time, so that none runs on while a failure is undone.
async fn for_each<'a, T>(work: Vec<BoxFuture<'a, T>>) -> Vec<T> {
    stream::iter(work).buffered(CONCURRENT_BUILDS).collect().await
}

/// Does all to one period but to build the template's new indexes. Gives those, and what else the period refused.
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
    let lacking = Lacking { period: name, indexes: changes.build };
    for index in lacking.only(|index| layout.has_built(index)).indexes {
        errors.extend(Lacking { period: name, indexes: vec![index] }.build(job, None).await.err());
    }
    job.db()?.register(name, &layout.template).await?;
    let refusals = errors.into_iter().map(lasting).collect::<Result<Vec<_>>>()?;
    Ok((lacking.only(|index| !layout.has_built(index)).indexes, refusals.into_iter().next()))
}

/// Builds the indexes named in `group` on every period, or else on none and gives the reason.
async fn build_everywhere(
    job: &Job<'_>,
    lacking: &[Lacking<'_>],
    group: &[String],
    client: Option<&ClientChange>,
) -> Result<Option<Refusal>> {
    let is_in_group = |name: &str| group.iter().any(|other| other == name);
    let commit_quorum = client.and_then(|client| client.commit_quorum.as_ref());
    let lacking: Vec<_> = lacking.iter().map(|lacking| lacking.only(is_in_group)).collect();
    let outcomes = for_each(lacking.iter().map(|of| of.build(job, commit_quorum).boxed()).collect()).await;
    let (built, failed): (Vec<_>, Vec<_>) = lacking.iter().zip(outcomes).partition(|(_, outcome)| outcome.is_ok());
    let mut refusal = failed.into_iter().find_map(|(_, outcome)| outcome.err()).map(lasting).transpose()?;
    if refusal.is_none() {
        refusal = duplicates(job, &*job.layout()?, is_in_group).await?.into_iter().next();
    }
    // An index that a period had already is somebody else's, and stays.
    for (Lacking { period, indexes }, _) in if refusal.is_some() { built } else { Vec::new() } {
        for index in indexes {
            job.db()?.run(doc! { "dropIndexes": period, "index": index.as_doc().get("name") }).await?;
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
