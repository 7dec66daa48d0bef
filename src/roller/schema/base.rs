//! From the base to the catalog: the template, and the rule that follows its TTL.

use anyhow::Result;

use super::{client::ClientChange, rule::set_rule};
use crate::{
    catalog::Mark,
    model::Template,
    plan::schema::base as plan,
    roller::{Job, purge},
    value::{Doc, Millis},
};

/// Takes in what was done to the base on a direct connection. Says whether the caller must plan its step again.
///
/// Call it after choosing the time up to which documents are to be destroyed, and before destroying any. A TTL takes
/// effect at once. The periods follow in the next step of maintenance, since an index build can take hours.
pub async fn take_in(job: &Job<'_>) -> Result<bool> {
    let layout = job.layout()?;
    if layout.altering.is_some() {
        return Ok(true);
    }
    let (found, conflicts) = tokio::try_join!(read(job), job.catalog.conflicts_of(&job.namespace))?;
    if plan::is_in_step(&layout, found.as_ref(), &conflicts) {
        return Ok(false);
    }
    let template = plan::next_template(&layout, found.as_ref(), &conflicts);
    if plan::changes_template_alone(&layout, &template) && template != layout.template {
        job.change(|layout| layout.template = template.clone()).await?;
    } else {
        follow(job, None).await?;
    }
    Ok(true)
}

async fn read(job: &Job<'_>) -> Result<Option<Template>> {
    job.db()?.template(job.namespace.collection()).await
}

/// Stores the base's definition as the template, and marks the periods as having to follow. Gives the names of the
/// indexes that the periods had refused before, and that the `client` has asked for again.
pub(super) async fn follow(job: &Job<'_>, client: Option<&ClientChange>) -> Result<Vec<String>> {
    let (layout, catalog) = (job.layout()?, job.catalog);
    // Read before the base, since a periodic check that ends in between would give too late a time.
    let since = if client.is_some() { catalog.upstream.now() } else { catalog.base_checked_at(&layout).await? };
    let is_marked = catalog.has_mark(Mark::DisabledTtl, &job.namespace);
    let (found, stored, is_marked) = tokio::try_join!(read(job), catalog.conflicts_of(&job.namespace), is_marked)?;
    let mut conflicts = plan::lasting_conflicts(&layout, found.as_ref(), &stored);
    let is_requested = |name: &str| client.is_some_and(|client| client.indexes.iter().any(|other| other == name));
    let retried = conflicts.indexes.extract_if(.., |refused| is_requested(refused.name()));
    let retried = retried.map(|refused| refused.name().to_owned()).collect();

    let mut before = client.map_or(&*layout, |client| &client.declared).clone();
    // A TTL that waits to be enabled again is still the proxy's doing, as it is during a pause.
    before.paused |= before.altering.is_some() && is_marked;
    let template = plan::next_template(&before, found.as_ref(), &conflicts);
    let layout = job.change(|layout| plan::set_template(layout, &template)).await?;
    if conflicts != stored {
        catalog.edit_conflicts(&job.namespace, |stored| *stored = conflicts).await?;
    }
    // A new TTL index must expire nothing until it is certain to stay.
    let built = template
        .retaining(|index| layout.is_base_only() || index.str("name").is_some_and(|name| layout.has_built(name)));
    let has_new_rule = follow_ttl(job, &built, since).await?;
    set_ttls(job, found, is_marked || has_new_rule).await.map(|()| retried)
}

/// Lets the rule follow a TTL index that the periods have just built.
pub(super) async fn follow_new_ttl(job: &Job<'_>) -> Result<()> {
    if follow_ttl(job, &job.layout()?.template, job.catalog.upstream.now()).await? {
        set_ttls(job, read(job).await?, true).await?;
        job.settle().await?;
    }
    Ok(())
}

/// Says whether the rule has changed. The TTL in `template` was not set before `since`.
async fn follow_ttl(job: &Job<'_>, template: &Template, since: Millis) -> Result<bool> {
    let has_data = has_data(job).await?;
    let Some(rule) = plan::followed_rule(&*job.layout()?, template, has_data) else { return Ok(false) };
    set_rule(job, &rule, has_data, Some(since)).await.map(|()| true)
}

/// Also clears [`Mark::DisabledTtl`] once no TTL is disabled, if the collection `may_be_marked`.
async fn set_ttls(job: &Job<'_>, found: Option<Template>, may_be_marked: bool) -> Result<()> {
    let layout = job.layout()?;
    for change in plan::ttl_changes(&layout, &found.unwrap_or_default()) {
        job.db()?.run(change).await?;
    }
    let is_outdated = may_be_marked && !layout.has_disabled_ttl();
    if is_outdated { job.catalog.set_mark(Mark::DisabledTtl, &job.namespace, false).await } else { Ok(()) }
}

/// Removes the expired documents of a collection that has refused a unique index. Says whether there were any.
///
/// A build takes long, and if the base's TTL was made longer meanwhile they have not expired after all.
pub async fn purge_duplicates(job: &Job<'_>, name: &str) -> Result<bool> {
    Ok(!plan::has_longer_ttl(&*job.layout()?, read(job).await?.as_ref()) && purge(job, name).await?)
}

pub async fn has_data(job: &Job<'_>) -> Result<bool> {
    let layout = job.layout()?;
    Ok(!layout.is_base_only()
        || (layout.template.can_roll() && job.db()?.has_match(job.namespace.collection(), Doc::EMPTY).await?))
}

/// The definition of a collection that is to take the base's place. It has the indexes that the template lacks too.
pub async fn base_twin(job: &Job<'_>) -> Result<Template> {
    let layout = job.layout()?;
    let declared = read(job).await?.map(|found| layout.declared_template(&found));
    Ok(layout.base_template(declared.as_ref().unwrap_or(&layout.template)))
}
