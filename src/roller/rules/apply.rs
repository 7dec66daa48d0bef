//! Putting a proposed rule into the catalog.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::propose::{proposals, propose};
use crate::{
    catalog::{BasesChecked, Level, Mark},
    doc,
    model::{Layout, Namespace, Slot},
    plan::{
        Routing, TargetPeriod,
        rules::{Action, Facts, Proposal},
    },
    roller::{Roller, audit, schema, steps::ACKNOWLEDGEMENT_WAIT},
    value::Millis,
};

/// Carries a proposal out, whether or not it [`Proposal::needs_apply`].
pub async fn apply(roller: &Roller, proposal: &Proposal) -> Result<()> {
    let namespace = &proposal.namespace;
    match proposal.action {
        Action::Start => return Ok(()),
        Action::Refuse(_) => bail!("{proposal}"),
        Action::Recover | Action::Adopt => list(roller, proposal).await?,
        Action::Change | Action::Overrule | Action::Shorten => change(roller, proposal).await?,
    }
    let slot = if proposal.action == Action::Adopt { first_slot(roller, namespace).await? } else { None };
    roller.finish(namespace, slot).await
}

/// Makes `namespace` roll, if it is absent or empty.
pub async fn start(roller: &Roller, namespace: &Namespace) -> Result<()> {
    match propose(roller, namespace.clone(), false).await? {
        Some(proposal) if proposal.action == Action::Start => list(roller, &proposal).await?,
        Some(proposal) if proposal.action == Action::Recover => apply(roller, &proposal).await?,
        Some(proposal) => {
            // Its data may be those of a proxy that started it a moment ago.
            roller.catalog.refresh().await?;
            roller.rules.decline(namespace).then(|| roller.rules.report(proposal));
        }
        // It has no TTL index to follow, or has just been started.
        None => _ = roller.rules.decline(namespace),
    }
    Ok(())
}

/// Makes the safe changes that the config asks for, and reports the others. A proxy does so once for each config, so
/// that proxies with different configs do not undo each other's work for ever.
pub async fn reconcile(roller: Arc<Roller>) {
    let catalog = &roller.catalog;
    catalog.await_lease().await;
    let attempt = || async {
        audit::everything(&roller).await?;
        for proposal in proposals(&roller, false).await? {
            match proposal.action {
                Action::Start | Action::Change | Action::Recover => apply(&roller, &proposal).await?,
                _ => roller.rules.report(proposal),
            }
        }
        anyhow::Ok(())
    };
    while let Err(error) = attempt().await {
        tracing::warn!("cannot yet compare the config with the catalog: {error:#}");
        tokio::time::sleep(catalog.lease_length() / 2).await;
    }
}

/// Gives a collection its first layout, in which the base is the open period unless others are recovered.
async fn list(roller: &Roller, Proposal { namespace, rule, action, .. }: &Proposal) -> Result<()> {
    let catalog = &roller.catalog;
    // The periodic check records nothing while no collection rolls.
    let checked = BasesChecked { at: catalog.upstream.now(), except: Vec::new() };
    let is_first = catalog.snapshot().layouts().next().is_none();
    let record = async { if is_first { catalog.record_bases_checked(&checked).await } else { Ok(()) } };
    let template = roller.collections(namespace).template(namespace.collection());
    let (paused, views) = (catalog.pauses_all(), schema::views_reading(catalog, namespace));
    let ((), template, paused, views, is_watched) =
        tokio::try_join!(record, template, paused, views, catalog.is_watched(namespace))?;
    let mut layout = Layout { paused, ..catalog.new_layout(namespace, rule, template.unwrap_or_default()).await };
    if is_watched && layout.lacks_delete_events() {
        // No write precedes the first layout, so there is nothing to wait for.
        layout.announce_watch();
        layout.start_delete_events(catalog.upstream.now());
    }
    if *action == Action::Recover
        && let Some(found) = audit::corrected(catalog, &layout).await?
    {
        layout = Layout { mismatch: Some("the catalog had no entry for its periods".into()), ..found };
        layout.note_aliases();
    }
    let must_conform = layout.mismatch.is_some() || layout.has_disabled_ttl();
    if must_conform {
        layout.alter();
    }
    layout.views = views;
    if catalog.snapshot().entry(namespace.as_str()).is_some_and(|entry| entry.is_unrolled()) {
        catalog.forget_records(namespace).await?;
    }
    if *action == Action::Adopt {
        catalog.set_mark(Mark::AppliedRule, namespace, true).await?;
    }
    catalog.add(layout).await?;
    catalog.settle(namespace, catalog.snapshot().version(namespace), Level::Seen, ACKNOWLEDGEMENT_WAIT).await?;
    // Taking a collection finishes its alteration.
    if must_conform { roller.take(namespace).await?.release().await } else { Ok(()) }
}

/// The slot of the period that follows an adopted base: that of the newest time in it, if it has any.
async fn first_slot(roller: &Roller, namespace: &Namespace) -> Result<Option<Slot>> {
    let layout = roller.catalog.layout(namespace).filter(|layout| layout.rule.closes_periods());
    let Some(layout) = layout else { return Ok(None) };
    let (rule, mut newest) = (&layout.rule, None);
    let (dated, newest_first) = (rule.dated_until(Millis::MAX), doc! { (&rule.time_field): -1 });
    let find = doc! { "find": namespace.collection(), "filter": dated, "sort": newest_first, "limit": 1 };
    for row in roller.collections(namespace).rows(find).await? {
        rule.each_time(row.as_doc(), |time| newest = newest.max(Some(time)));
    }
    let routing = Routing::new(layout, roller.catalog.upstream.now());
    Ok(if let TargetPeriod::New(slot) = routing.target_at(newest) { Some(slot) } else { None })
}

async fn change(roller: &Roller, proposal: &Proposal) -> Result<()> {
    let (Proposal { namespace, rule, .. }, catalog) = (proposal, &roller.catalog);
    let job = roller.take(namespace).await?;
    schema::catch_up(&job).await?;
    // Data may have arrived, or `apply` may have run, since the proposal was made.
    let (has_data, is_rule_applied) =
        (schema::has_data(&job).await?, catalog.has_mark(Mark::AppliedRule, namespace).await?);
    let facts = Facts { has_data, is_rule_applied, ..Facts::default() };
    if proposal.covers(&Action::of(namespace, rule, Some(job.layout()?.coming_rule()), facts)) {
        if proposal.risks_data() {
            catalog.set_mark(Mark::AppliedRule, namespace, true).await?;
        }
        schema::set_rule(&job, rule, has_data, None).await?;
        catalog.settle(namespace, job.layout()?.version, Level::Seen, ACKNOWLEDGEMENT_WAIT).await?;
    }
    job.release().await
}
