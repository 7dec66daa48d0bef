//! Rules that are valid, but probably not what was meant: the config, held against what the database holds.

use std::{collections::BTreeSet, fmt};

use anyhow::Result;
use futures_util::{StreamExt, stream};

use super::times::{self, Sample};
use crate::{
    archive::Store,
    cli::{
        failure::describe,
        output::{counted, tame},
        sample::{SAMPLE, sample},
    },
    config::closest,
    doc,
    model::{DISABLED_TTL, Namespace, Retention, Rule, Span, Template, stored_ttl},
    plan::rules::{Action, Proposal},
    roller::Roller,
    value::{ArrayBuf, DAY, Doc, filter::both, path},
};

/// How many whole documents are read to learn the names of their fields.
const WHOLE_DOCUMENTS: usize = 20;
const CONCURRENT_COLLECTIONS: usize = 8;

pub enum Finding {
    /// Probably a mistake.
    Warning(String),
    /// Worth knowing, and may well be meant.
    Note(String),
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Finding::Warning(text) => write!(f, "Warning: {}", tame(text)),
            Finding::Note(text) => write!(f, "Note: {}", tame(text)),
        }
    }
}

pub async fn findings(roller: &Roller, proposals: &[Proposal]) -> Result<Vec<Finding>> {
    let (rules, snapshot) = (roller.rules.load(), roller.catalog.snapshot());
    let (existing, mut findings) = (namespaces(roller).await?, Vec::new());
    for (at, pattern) in rules.patterns().enumerate() {
        if let Some(earlier) = rules.shadowing(at) {
            findings.push(Finding::Warning(format!(
                "the rule for \"{pattern}\" is never used, because the one for \"{earlier}\" comes first and matches \
                 too. Put the more specific rule first."
            )));
            continue;
        }
        let matches: Vec<_> = existing.iter().filter(|namespace| rules.position(namespace) == Some(at)).collect();
        if matches.is_empty() {
            let free: Vec<_> = existing.iter().filter(|namespace| rules.find(namespace).is_none()).collect();
            findings.push(unmatched(&pattern, &free));
            continue;
        }
        let review = async |namespace| (namespace, Review { roller, namespace, proposals }.outcome().await);
        let outcomes = stream::iter(matches).map(review).buffered(CONCURRENT_COLLECTIONS).collect::<Vec<_>>().await;
        // A wildcard is meant to pass some collections over, but not all.
        let is_used = outcomes.iter().any(|(_, outcome)| matches!(outcome, Ok(Outcome::Rolls(_))));
        for (namespace, outcome) in outcomes {
            match outcome {
                Ok(Outcome::Rolls(found)) => findings.extend(found),
                Ok(Outcome::PassedOver(_)) if is_used => {}
                Ok(Outcome::PassedOver(cause)) => {
                    findings.push(Finding::Warning(format!("{namespace} will not roll, because {cause}")));
                }
                Err(error) => {
                    findings.push(Finding::Warning(format!("cannot examine {namespace}: {}", describe(&error))))
                }
            }
        }
    }
    let unruled = existing.iter().filter(|name| snapshot.rolling(name).is_some() && rules.find(name).is_none());
    findings.extend(unruled.map(|namespace| {
        Finding::Note(format!(
            "{namespace} has no rule in this config, but goes on rolling under the one in the catalog. To end that, \
             run `mongoroll unroll {namespace}`."
        ))
    }));
    if rules.is_empty() {
        findings.push(Finding::Note("the config has no [[collection]] rule. `mongoroll advise` suggests some.".into()));
    }
    Ok(findings)
}

/// The collections and views that applications see, as far as the proxy's user may list them.
async fn namespaces(roller: &Roller) -> Result<BTreeSet<Namespace>> {
    let (catalog, snapshot) = (&roller.catalog, roller.catalog.snapshot());
    let mut found: BTreeSet<_> = snapshot.layouts().map(|layout| layout.namespace.clone()).collect();
    let databases = catalog.upstream.client().list_database_names().authorized_databases(true).await?;
    for db in databases.iter().filter(|db| *db != catalog.name()) {
        let listed = match catalog.upstream.rows(db, doc! { "listCollections": 1, "nameOnly": true }).await {
            // Such a database is listed only to suggest a name from.
            Err(_) if !roller.rules.load().reach(db) => continue,
            listed => listed?,
        };
        let names = listed.iter().filter_map(|entry| Some(Namespace::new(db, entry.as_doc().str("name")?)));
        found.extend(names.filter(|name| !name.is_internal() && snapshot.owner_of(name).is_none()));
    }
    Ok(found)
}

/// For a rule that matches nothing. No rule matches the `free` collections.
fn unmatched(pattern: &Namespace, free: &[&Namespace]) -> Finding {
    let nearest = || closest(pattern.as_str(), free.iter().map(|name| name.as_str())).map(str::to_owned);
    let elsewhere = || Some(free.iter().find(|name| name.collection() == pattern.collection())?.to_string());
    let in_similar_db = || {
        let dbs = || free.iter().map(|name| name.db());
        let db = closest(pattern.db(), dbs()).filter(|_| dbs().all(|db| db != pattern.db()))?;
        Some(Namespace::new(db, pattern.collection()).to_string())
    };
    let meant = if pattern.as_str().contains('*') { in_similar_db() } else { nearest().or_else(elsewhere) };
    match meant {
        Some(meant) => Finding::Warning(format!("no collection matches \"{pattern}\". Did you mean \"{meant}\"?")),
        None => Finding::Note(format!(
            "no collection matches \"{pattern}\" yet. If one should exist already, correct `namespace`."
        )),
    }
}

enum Outcome {
    Rolls(Vec<Finding>),
    /// For this reason, although a rule matches it.
    PassedOver(String),
}

/// The review of one collection that a rule matches.
struct Review<'a> {
    roller: &'a Roller,
    namespace: &'a Namespace,
    proposals: &'a [Proposal],
}

impl Review<'_> {
    async fn outcome(self) -> Result<Outcome> {
        let Review { roller, namespace, proposals } = self;
        let proposal = proposals.iter().find(|proposal| proposal.namespace == *namespace);
        if proposal.is_some_and(|proposal| matches!(proposal.action, Action::Refuse(_))) {
            // The refusal says what is wrong.
            return Ok(Outcome::Rolls(Vec::new()));
        }
        let layout = roller.catalog.layout(namespace);
        let template = match &layout {
            Some(layout) => layout.template.clone(),
            None => roller.collections(namespace).template(namespace.collection()).await?.unwrap_or_default(),
        };
        let rule = proposal.map(|proposal| &proposal.rule).or(layout.as_ref().map(|layout| layout.coming_rule()));
        let Some(rule) = rule else {
            let configured = roller.rules.rule_for(namespace).filter(|rule| !rule.follows.field);
            return Ok(Outcome::PassedOver(why_no_rule(configured.map(|rule| rule.time_field), &template)));
        };
        let stored = match &layout {
            Some(layout) => layout.periods.iter().map(|period| period.name.clone()).collect(),
            None => vec![namespace.collection().to_owned()],
        };
        let sample = self.sample_of_newest(rule, &stored).await?;
        let mut warnings = times::warnings(rule, &sample);
        let has_times = warnings.is_empty() && !sample.projected.is_empty();
        let note = missing_index(rule, &template).filter(|_| has_times);
        warnings.extend(other_ttl_indexes(rule, &template).chain(unknown_indexes(rule, &template)));
        if proposal.is_some_and(Proposal::risks_data) {
            warnings.extend(self.spared_by_partial_indexes(rule, &template, &stored).await?);
        }
        if let Some(proposal) = proposal.filter(|proposal| proposal.action != Action::Recover) {
            warnings.extend(self.taken_view_name(proposal).await?);
        }
        if let Some(archive) = rule.archive.as_ref().filter(|archive| archive.url.starts_with("file:")) {
            let error = Store::open(&archive.url).err();
            warnings.extend(error.map(|error| format!("its archive cannot be written on this host: {error:#}.")));
        }
        let warnings = warnings.into_iter().map(|text| Finding::Warning(format!("{namespace}: {text}")));
        Ok(Outcome::Rolls(warnings.chain(note.map(|text| Finding::Note(format!("{namespace}: {text}")))).collect()))
    }

    async fn taken_view_name(&self, Proposal { rule, from, .. }: &Proposal) -> Result<Option<String>> {
        let name_by = |rule: &Rule| rule.direct_view_of(self.namespace);
        let Some(name) = name_by(rule).filter(|name| from.as_ref().and_then(name_by).as_ref() != Some(name)) else {
            return Ok(None);
        };
        let holder = self.roller.collections(self.namespace).describe(&name).await?;
        Ok(holder.map(|_| format!("`direct_view` cannot be made, because {name} exists. Choose another name.")))
    }

    /// Samples the last of the `stored` collections that has documents, which shows what is being written now.
    async fn sample_of_newest(&self, rule: &Rule, stored: &[String]) -> Result<Sample> {
        let upstream = &self.roller.catalog.upstream;
        let fields = path::projection(times::named_paths(rule).map(|(_, path)| path));
        for namespace in stored.iter().rev().map(|name| self.namespace.sibling(name)) {
            let projected = sample(upstream, &namespace, SAMPLE, Some(fields.as_doc())).await?;
            if !projected.is_empty() {
                return Ok(Sample { projected, whole: sample(upstream, &namespace, WHOLE_DOCUMENTS, None).await? });
            }
        }
        Ok(Sample { projected: Vec::new(), whole: Vec::new() })
    }

    /// Counts exactly, since the documents that a partial index spares on purpose can be too few for a sample.
    async fn spared_by_partial_indexes(
        &self,
        rule: &Rule,
        template: &Template,
        stored: &[String],
    ) -> Result<Option<String>> {
        let ttls: Vec<_> = running_ttls(template).collect();
        let is_partial = |(index, _): &(Doc, i64)| index.has("partialFilterExpression");
        let in_a_thousand_years = self.roller.catalog.upstream.now() + 365_000 * DAY;
        let is_at_risk = !rule.follows.retention && !ttls.is_empty() && ttls.iter().all(is_partial);
        let Some(ever_expiring) = rule.expired(rule.cutoff(in_a_thousand_years)).filter(|_| is_at_risk) else {
            return Ok(None);
        };
        // An index that keeps its documents longer than any class of the rule spares them too.
        let deletes_in_time = |seconds| {
            let mut retentions = rule.retentions().filter(|kept| *kept != Retention::Forever);
            retentions.any(|kept| kept.covers(Retention::For(Span::Seconds(seconds))))
        };
        let deleting = ttls.iter().filter(|(_, seconds)| deletes_in_time(*seconds));
        let deleted: ArrayBuf = deleting.filter_map(|(index, _)| index.doc("partialFilterExpression")).collect();
        let others = (!deleted.is_empty()).then(|| doc! { "$nor": deleted });
        let (filter, mut spared) = (both(ever_expiring.as_doc(), others.as_ref().map(|others| others.as_doc())), 0);
        for name in stored {
            spared += self.roller.collections(self.namespace).count(name, filter.as_doc()).await?;
        }
        let names = ttls.iter().filter_map(|(index, _)| index.str("name")).collect::<Vec<_>>().join(", ");
        Ok((spared > 0).then(|| {
            format!(
                "the rule will expire {} that the partial TTL index {names} spares or keeps longer. Leave `retention` \
                 out to follow the index, or keep them with `retention_for`.",
                counted(spared, "document")
            )
        }))
    }
}

/// The indexes that delete, each with its `expireAfterSeconds`.
fn running_ttls(template: &Template) -> impl Iterator<Item = (Doc<'_>, i64)> {
    let ttls = template.indexes().filter_map(|index| Some((index, stored_ttl(index)?)));
    ttls.filter(|(_, seconds)| *seconds != i64::from(DISABLED_TTL))
}

fn first_field(index: Doc) -> String {
    index.doc("key").and_then(Doc::first).map(|(name, _)| String::from_utf8_lossy(name).into()).unwrap_or_default()
}

/// Why a rule that leaves `retention` or `time_field` to a TTL index gives nothing for a collection.
fn why_no_rule(time_field: Option<String>, template: &Template) -> String {
    if let Some(kind) = template.unrollable_kind() {
        return format!("it is {kind}. Only ordinary collections can, so remove the rule.");
    }
    let ttls: Vec<_> = running_ttls(template).map(|(index, _)| first_field(index)).collect();
    match (ttls.first(), time_field) {
        (None, _) => "it has no TTL index to follow. Give the rule both `time_field` and `retention`.".into(),
        (Some(indexed), Some(field)) if !ttls.contains(&field) => format!(
            "its TTL index is on \"{indexed}\", not on \"{field}\". Correct `time_field`, or give the rule a `retention`."
        ),
        _ => "no rule can follow its TTL index. A partial one needs `mongoroll apply --upgrade`, the default \
              `placement`, and a filter that `retention_for` would take. Or give the rule both `time_field` and \
              `retention`."
            .into(),
    }
}

fn other_ttl_indexes(rule: &Rule, template: &Template) -> impl Iterator<Item = String> {
    let is_replaced =
        |index: Doc| rule.ttl_of(index).is_some() || (index.flag("clustered") && rule.time_field == "_id");
    running_ttls(template).filter(move |(index, _)| !is_replaced(*index)).map(|(index, _)| {
        format!(
            "its TTL index {} goes on deleting documents one by one, since the rule does not replace it. Drop the \
             index, or leave `time_field` and `retention` out to follow it.",
            index.str("name").unwrap_or_default()
        )
    })
}

fn unknown_indexes(rule: &Rule, template: &Template) -> impl Iterator<Item = String> {
    rule.index_retention.iter().filter(|entry| template.index(&entry.index).is_none()).map(|entry| {
        let names = template.index_names().collect::<Vec<_>>().join(", ");
        format!("`index_retention` names the index \"{}\", but its indexes are {names}.", entry.index)
    })
}

fn missing_index(rule: &Rule, template: &Template) -> Option<String> {
    let field = &rule.time_field;
    (!rule.keeps_forever() && template.indexes().all(|index| first_field(index) != *field)).then(|| {
        format!("without an index on \"{field}\", each period is scanned when it closes and before it is dropped.")
    })
}
