//! Keeping a collection's live views like its layout.
//!
//! They are brought up to date before each step of maintenance and at the end of each job. So a view has the next period
//! before that takes a write, and has lost a retired one before that is dropped or its survivors' copies can change.

use anyhow::{Result, bail, ensure};

use super::{Collections, Job, Roller};
use crate::{
    doc,
    model::{Layout, LiveView},
    plan::live_view::{Change, collection_of, definition},
    upstream::refusal_of,
    value::DocBuf,
    wire::Refusal,
};

/// A view that cannot be defined holds nothing else up. The failure is listed, and the periodic check has it tried again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Failure(&'static str);

const IS_TAKEN: Failure = Failure("another collection or view has that name");
const IS_UNSUPPORTED: Failure = Failure("the database has no views with `$unionWith` and `$$NOW`");
const IS_LOCKED: Failure = Failure("the database's views were locked");

pub(super) async fn update(job: &Job<'_>) -> Result<()> {
    let layout = job.layout()?;
    if !layout.has_outdated_views() {
        return Ok(());
    }
    let (mut wanted, digest) = (layout.wanted_views(), Some(layout.view_digest()));
    for gone in layout.live_views.iter().filter(|view| wanted.iter().all(|kept| kept.name != view.name)) {
        let found = job.db()?.describe(&gone.name).await?;
        if found.is_some_and(|found| collection_of(found.options.as_doc()) == Some(layout.namespace.collection())) {
            job.db()?.run(doc! { "drop": &gone.name }).await?;
        }
    }
    for view in wanted.iter_mut().filter(|view| view.digest != digest) {
        let is_lasting = |error: &anyhow::Error| {
            error.is::<Failure>() || refusal_of(error).is_some_and(|error| !Refusal(error.to_buf()).is_retryable())
        };
        view.failure = match define(job, &layout, view).await {
            Err(error) if !is_lasting(&error) => return Err(error),
            outcome => outcome.err().map(|error| error.to_string()),
        };
        view.digest = digest;
    }
    let store = |latest: &mut Layout| {
        // A request may have asked for another view meanwhile.
        latest.live_views.retain(|view| layout.live_views.iter().all(|known| known.name != view.name));
        latest.live_views.extend(wanted.iter().cloned());
    };
    job.change(store).await.map(drop)
}

async fn define(job: &Job<'_>, layout: &Layout, view: &mut LiveView) -> Result<()> {
    ensure!(job.can.has_live_views(), IS_UNSUPPORTED);
    let (change, definition) = change_for(job.db()?, layout, view).await?;
    let (name, create) = (&view.name, doc! { "create": &view.name }.and(definition.as_doc()));
    view.is_made = matches!(change, Change::None | Change::Modify | Change::Recreate);
    let commands = match change {
        Change::None => Vec::new(),
        Change::Create => vec![create],
        Change::Modify => vec![doc! { "collMod": name }.and(definition.as_doc().without(&["collation"]).as_doc())],
        Change::Recreate => vec![doc! { "drop": name }, create],
        Change::Refuse => bail!(IS_TAKEN),
    };
    for command in commands {
        // A server that only stalled for a moment gets a second try.
        ensure!(job.db()?.run_briefly(command.clone()).await? || job.db()?.run_briefly(command).await?, IS_LOCKED);
    }
    view.is_made = true;
    Ok(())
}

/// What it takes to give `view` its definition, and that definition.
async fn change_for(db: Collections<'_>, layout: &Layout, view: &LiveView) -> Result<(Change, DocBuf)> {
    let (found, definition) = (db.describe(&view.name).await?, definition(layout, view));
    let found = found.as_ref().map(|found| found.options.as_doc());
    Ok((Change::of(&layout.namespace, view, definition.as_doc(), found), definition))
}

/// Has those views defined again that somebody has dropped or changed, and those that failed and may not again.
pub(super) async fn check(roller: &Roller, layout: &Layout) -> Result<()> {
    let is_checked = !layout.has_outdated_views() && roller.catalog.upstream.can().await.has_live_views();
    for view in layout.live_views.iter().filter(|_| is_checked) {
        let is_due = match change_for(roller.collections(&layout.namespace), layout, view).await?.0 {
            Change::None => view.failure.is_some(),
            Change::Refuse => view.is_made,
            _ => true,
        };
        let outdate = |latest: &mut Layout| {
            latest.live_views.iter_mut().filter(|own| own.name == view.name).for_each(|own| own.digest = None);
        };
        if is_due {
            roller.catalog.change(&layout.namespace, outdate).await?;
        }
    }
    Ok(())
}
