//! The work under the proxy's own rights that comes before and after a client's command on the base.

use std::time::{Duration, Instant};

use anyhow::Result;
use bson::Uuid;

use super::{conform, ensure_base, has_retired_base, take_in};
use crate::{
    catalog::{Catalog, Level},
    doc,
    model::{Alteration, Namespace, Retired, Template, with_valid_ttl},
    plan::schema::base::set_template,
    roller::{
        Job, TICK,
        steps::{delay_of, drop_retired, lower_fence, reserve},
    },
    value::{Doc, DocBuf},
    wire::Refusal,
};

/// Finishes taking in direct changes, so that they are not mistaken for a part of the client's command.
pub async fn catch_up(job: &Job<'_>) -> Result<()> {
    while take_in(job).await? {
        conform(job).await?;
    }
    Ok(())
}

/// Runs the command `name` on an empty collection that has the declared options and indexes, where no TTL can do
/// harm. Gives the reply of a plain collection, and the template that results.
pub async fn dry_run(job: &Job<'_>, name: &str, arguments: Doc<'_>) -> Result<(DocBuf, Template)> {
    let layout = job.layout()?;
    let scratch = reserve(job, &layout.helper_name("empty")).await?;
    let indexes = layout.template.indexes().map(with_valid_ttl);
    job.db()?.create(&scratch, &Template::new(layout.template.options.clone(), indexes.collect())).await?;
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
    if !layout.is_base_only() {
        ensure_base(job).await?;
    }
    while has_retired_base(&layout) && !lower_fence(job, base).await? {}
    let mark = mark(job.db()?.describe(base).await?.and_then(|base| base.uuid));
    let indexes = layout.template.indexes().chain(disabled.iter().copied()).map(Doc::to_buf);
    let template = layout.template.with(layout.template.options.clone(), indexes.collect());
    let marked = job.change(|layout| match &mark {
        Some(mark) => layout.altering = Some(mark.clone()),
        None => set_template(layout, &template),
    });
    if marked.await?.renamed_to().is_some() { job.settle().await } else { Ok(()) }
}

/// Waits, for `limit` at most, for the roll after which a longer retention keeps late documents too.
pub async fn await_rule(catalog: &Catalog, namespace: &Namespace, limit: Duration) -> Result<()> {
    let (started, mut has_waited) = (Instant::now(), false);
    while let Some(layout) = catalog.layout(namespace).filter(|_| started.elapsed() < limit) {
        if layout.next_rule.is_none() {
            let left = limit.saturating_sub(started.elapsed());
            return if has_waited {
                catalog.settle(namespace, layout.version, Level::Seen, left).await.map(drop)
            } else {
                Ok(())
            };
        }
        has_waited = true;
        catalog.changed(namespace, layout.version, TICK).await;
    }
    Ok(())
}
