//! Finding out how the catalog differs from the config.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::{
    catalog::Mark,
    model::{Format, Layout, Namespace, Template},
    plan::{
        Routing,
        rules::{Action, Facts, Proposal, differing_rule, exceeded_limit},
    },
    roller::{Collections, Roller, audit, schema},
    value::Doc,
};

/// The proposal for each collection that has one. With `count`, this reads every document that would expire.
pub async fn proposals(roller: &Roller, count: bool) -> Result<Vec<Proposal>> {
    let (catalog, rules) = (&roller.catalog, roller.rules.load());
    let mut namespaces: BTreeSet<_> =
        catalog.snapshot().layouts().map(|layout| layout.namespace.clone()).chain(rules.named()).collect();
    let databases = catalog.upstream.client().list_database_names().authorized_databases(true).await?;
    for db in databases.iter().filter(|db| rules.reach(db)) {
        let listed = Collections::new(&catalog.upstream, db).of_type("collection", true).await?;
        namespaces.extend(listed.iter().filter_map(|entry| Some(Namespace::new(db, entry.as_doc().str("name")?))));
    }
    catalog.refresh().await?;
    let mut proposals = Vec::new();
    for namespace in namespaces {
        proposals.extend(propose(roller, namespace, count).await?);
    }
    Ok(proposals)
}

pub async fn propose(roller: &Roller, namespace: Namespace, count: bool) -> Result<Option<Proposal>> {
    let (catalog, db, base) = (&roller.catalog, roller.collections(&namespace), namespace.collection());
    let (Some(configured), listed) = (roller.rules.rule_for(&namespace), catalog.layout(&namespace)) else {
        return Ok(None);
    };
    if listed.as_ref().is_some_and(|layout| differing_rule(&configured, layout).is_none()) {
        return Ok(None);
    }
    let (found, from) = (db.template(base).await?, listed.as_ref().map(|layout| layout.coming_rule().clone()));
    let (exists, unrollable_kind) = (found.is_some(), found.as_ref().and_then(Template::unrollable_kind));
    // The catalog's template has a disabled TTL as the application declared it.
    let template = listed.as_ref().map_or(found.unwrap_or_default(), |layout| layout.template.clone());
    let has_data = listed.as_ref().is_some_and(|layout| !layout.is_base_only())
        || (exists && unrollable_kind.is_none() && db.has_match(base, Doc::EMPTY).await?);
    let format = listed.as_ref().map_or(catalog.snapshot().format(), |layout| layout.format);
    let rule = configured.following(&template, from.as_ref(), has_data, format);
    let Some(rule) = rule.filter(|rule| Some(rule) != from.as_ref()) else { return Ok(None) };
    let layout = match listed {
        Some(layout) => layout,
        None => catalog.new_layout(&namespace, &rule, template).await.into(),
    };

    let mut facts = Facts { has_data, ..Facts::default() };
    let exceeded = exceeded_limit(&rule, from.is_none().then_some(&layout), &catalog.upstream.can().await);
    if let Some(kind) = unrollable_kind {
        facts.obstacle = Some(format!("it is {kind}, and only ordinary collections roll"));
    } else if rule.needs_format_2() && format < Format::V2 {
        facts.obstacle = Some("it has a key that needs `mongoroll apply --upgrade` first".into());
    } else if exceeded.is_some() {
        facts.obstacle = exceeded;
    } else if rule.compression.is_some() && !catalog.upstream.can().await.has_block_compressors() {
        facts.obstacle = Some("`compression` needs MongoDB's own storage engine; take it out of the rule".into());
    } else if from.is_some() {
        facts.is_rule_applied = catalog.has_mark(Mark::AppliedRule, &namespace).await?;
    } else if exists {
        facts.has_unlisted_periods = audit::corrected(catalog, &layout).await?.is_some();
        facts.obstacle = schema::search_obstacle(&catalog.upstream, &namespace).await;
    }
    if facts.obstacle.is_none() && !rule.index_retention.is_empty() {
        facts.obstacle = Layout { rule: rule.clone(), ..Layout::clone(&layout) }.needed_index();
    }
    let (mut expiring, routing) = (0, Routing::new(layout.clone(), catalog.upstream.now()));
    if let Some(expired) = rule.expired(rule.cutoff(routing.now)).filter(|_| count && has_data) {
        for period in layout.periods.iter() {
            let filter = if from.is_some() { routing.live(period, expired.as_doc()) } else { expired.clone() };
            expiring += db.count(&period.name, filter.as_doc()).await?;
        }
    }
    let action = Action::of(&namespace, &rule, from.as_ref(), facts);
    Ok(Some(Proposal { namespace, action, rule, from, expiring }))
}
