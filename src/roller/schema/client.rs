//! The work under the proxy's own rights that comes before and after a client's command on the base.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use bson::Uuid;

use crate::{
    catalog::{Catalog, Level, Mark},
    doc,
    model::{Alteration, Layout, Namespace, Retired, Template, with_valid_ttl},
    plan::schema::base::set_template,
    roller::{
        Job, TICK,
        steps::{create_reserved, delay_of, drop_retired, lower_fence},
    },
    value::{ArrayBuf, Doc, DocBuf, ValueBuf},
    wire::Refusal,
};

/// What a client has just done to the base.
pub struct ClientChange {
    pub before: Arc<Layout>,
    /// The layout from before the command, with each TTL as the command declared it.
    pub declared: Layout,
    /// The indexes that it asked for.
    pub indexes: Vec<String>,
    /// Those of them that the base did not have before.
    pub added: Vec<String>,
    pub commit_quorum: Option<ValueBuf>,
    /// When its `maxTimeMS` has passed.
    pub deadline: Option<Instant>,
}

/// Makes the base like the template of `layout`, if there is no base.
pub async fn ensure_base(job: &Job<'_>, layout: &Layout) -> Result<()> {
    let base = job.namespace.collection();
    if job.db()?.describe(base).await?.is_none() {
        job.db()?.create(base, &layout.base_template(&layout.template)).await?;
    }
    Ok(())
}

/// Runs the command `name` on an empty collection that has the declared options and indexes, where no TTL can do
/// harm. Gives the reply of a plain collection, and the template that results.
pub async fn dry_run(job: &Job<'_>, name: &str, arguments: Doc<'_>) -> Result<(DocBuf, Template)> {
    let layout = job.layout()?;
    let indexes = layout.template.indexes().map(with_valid_ttl);
    let declared = Template::new(layout.template.options.clone(), indexes.collect());
    let (scratch, _) = create_reserved(job, &layout.helper_name("empty"), &declared).await?;
    let reply = match job.db()?.run(doc! { name: &scratch }.and(arguments)).await {
        Ok(reply) => reply,
        Err(error) => {
            let Refusal(error) = error.downcast()?;
            let message = error.as_doc().str("errmsg").map(|text| text.replace(&scratch, job.namespace.collection()));
            error.as_doc().set("errmsg", message)
        }
    };
    let template = job.db()?.template(&scratch).await?.unwrap_or_default();
    delay_of(drop_retired(job, &Retired::reserved(&scratch)).await)?;
    Ok((reply, template))
}

/// Readies the base for a client's command, and marks the alteration that `mark` makes of the base's UUID. No mark
/// stands for a change of indexes or options.
///
/// The base is about to get the indexes in `disabled` without their TTLs. They go into the template now, so that the
/// TTLs are not lost if this proxy dies.
pub async fn begin_alteration(
    job: &Job<'_>,
    disabled: &[Doc<'_>],
    mark: impl Fn(Option<Uuid>) -> Option<Alteration>,
) -> Result<()> {
    let (layout, base) = (job.layout()?, job.namespace.collection());
    if layout.has_retired_base() {
        job.with_lock(|| lower_fence(job, base)).await?;
    }
    let uuid = async {
        let mut found = job.db()?.describe(base).await?;
        if found.is_none() && !layout.is_base_only() {
            ensure_base(job, &layout).await?;
            found = job.db()?.describe(base).await?;
        }
        anyhow::Ok(found.and_then(|base| base.uuid))
    };
    if mark(None).is_some() {
        let mark = mark(uuid.await?);
        let marked = job.change(|layout| layout.altering.clone_from(&mark)).await?;
        return if marked.is_swapping_base() { job.settle().await } else { Ok(()) };
    }
    let indexes = layout.template.indexes().chain(disabled.iter().copied()).map(Doc::to_buf);
    let template = layout.template.with(layout.template.options.clone(), indexes.collect());
    tokio::try_join!(uuid, job.change(|layout| set_template(layout, &template))).map(drop)
}

/// Takes from the base the indexes of a client whose time has run out. The periods follow in the background.
pub async fn abandon(job: &Job<'_>, client: Option<&ClientChange>) -> Result<()> {
    let Some(client) = client.filter(|client| !client.added.is_empty()) else { return Ok(()) };
    let added: ArrayBuf = client.added.iter().map(String::as_str).collect();
    job.db()?.run_briefly(doc! { "dropIndexes": job.namespace.collection(), "index": added }).await?;
    job.catalog.set_mark(Mark::IndexBuild, &job.namespace, false).await
}

/// Waits, for `limit` at most, for the roll after which a longer retention keeps late documents too.
pub async fn await_rule(catalog: &Catalog, namespace: &Namespace, limit: Duration) -> Result<()> {
    let pending = || catalog.layout(namespace).filter(|layout| layout.next_rule.is_some());
    let (deadline, Some(_)) = (Instant::now() + limit, pending()) else { return Ok(()) };
    while let Some(layout) = pending().filter(|_| Instant::now() < deadline) {
        catalog.changed(namespace, layout.version, TICK).await;
    }
    let left = deadline.saturating_duration_since(Instant::now());
    catalog.settle(namespace, catalog.snapshot().version(namespace), Level::Seen, left).await.map(drop)
}
