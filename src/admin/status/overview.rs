//! What the catalog knows beside the layouts: the proxies with their reports, and conflicts of definitions.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use serde::{Serialize, Serializer};

use super::{Notice, Time};
use crate::{
    model::{FailureKind, Format, LoadedRule, Namespace, ProxyId, ProxyReport, Rule, SchemaConflicts, WaitingRule},
    plan::maintenance::Now,
    roller::Roller,
};

#[derive(Clone, Serialize)]
pub struct Proxy {
    #[serde(serialize_with = "in_hex")]
    pub id: ProxyId,
    pub started: Time,
    /// None for this proxy while it has no lease.
    pub renewed: Option<Time>,
    /// Version 0.1.0 reports neither its host nor its connection string.
    pub host: Option<String>,
    pub version: Option<String>,
    pub connection_string: Option<String>,
    #[serde(skip)]
    report: ProxyReport,
}

fn in_hex<S: Serializer>(id: &ProxyId, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&id.to_hex())
}

impl Proxy {
    fn new(id: ProxyId, renewed: Option<Time>, report: ProxyReport) -> Self {
        let [host, version, connection_string] = [&report.host, &report.version, &report.connection_string]
            .map(|text| (!text.is_empty()).then(|| text.clone()));
        Proxy {
            id,
            started: Time(id.timestamp().timestamp_millis()),
            renewed,
            host,
            version,
            connection_string,
            report,
        }
    }

    /// Its host, or else its id.
    pub fn name(&self) -> String {
        self.host.clone().unwrap_or_else(|| self.id.to_hex())
    }
}

#[derive(Clone, Default)]
pub struct Overview {
    /// Oldest first.
    pub proxies: Vec<Proxy>,
    pub conflicts: HashMap<Namespace, SchemaConflicts>,
    /// What this process's config asks for, where `apply` has set another rule and no proxy reports it as waiting.
    overruled: HashMap<Namespace, Rule>,
    /// One failure of each kind from the proxies' reports: the proxy's name, and the cause.
    failures: HashMap<(Namespace, FailureKind), (String, String)>,
}

/// The rules of this process's config.
pub fn loaded_rules(roller: &Roller) -> Vec<LoadedRule> {
    let snapshot = roller.catalog.snapshot();
    roller.rules.load().describe(&snapshot.layouts().map(|layout| &layout.namespace).collect())
}

impl Overview {
    pub async fn read(roller: &Roller) -> Result<Self> {
        let catalog = &roller.catalog;
        let proxies = catalog.serving_proxies().await?.into_iter().map(|(lease, report)| {
            let version = if lease.format < Format::V2 { "0.1.0" } else { "" };
            let report = report.unwrap_or(ProxyReport { version: version.into(), ..ProxyReport::default() });
            Proxy::new(lease.id, Some(Time(lease.renewed.timestamp_millis())), report)
        });
        let proxies = proxies.collect();
        let (conflicts, overruled) = (catalog.schema_conflicts().await?, roller.rules.overruled().await?);
        Ok(Overview { proxies, conflicts, overruled, failures: HashMap::new() }.indexed())
    }

    /// With `report` in place of what the proxy `id` has stored.
    pub fn with_report(mut self, id: ProxyId, report: ProxyReport) -> Self {
        let stored = self.proxies.extract_if(.., |proxy| proxy.id == id).next();
        self.proxies.push(Proxy::new(id, stored.and_then(|stored| stored.renewed), report));
        self.proxies.sort_by_key(|proxy| proxy.id);
        self.indexed()
    }

    fn indexed(mut self) -> Self {
        self.failures.clear();
        for proxy in &self.proxies {
            for failure in &proxy.report.failures {
                let key = (failure.namespace.clone(), failure.kind);
                self.failures.entry(key).or_insert_with(|| (proxy.name(), failure.cause.clone()));
            }
        }
        let reported: Vec<_> = self.proxies.iter().flat_map(|proxy| &proxy.report.waiting).cloned().collect();
        self.with_waiting(&reported)
    }

    /// Without the conflicts that would only repeat one of `all`.
    pub fn with_waiting(mut self, all: &[WaitingRule]) -> Self {
        self.overruled.retain(|namespace, rule| {
            !all.iter().any(|waiting| waiting.namespace == *namespace && waiting.rule == *rule)
        });
        self
    }

    /// The name of a proxy that reports such a failure, and the cause.
    pub(super) fn failure(&self, namespace: &Namespace, kind: FailureKind) -> Option<&(String, String)> {
        self.failures.get(&(namespace.clone(), kind))
    }

    pub(super) fn conflicts_of(&self, namespace: &Namespace) -> Vec<String> {
        let overruled = self.overruled.get(namespace).map(|wanted| {
            format!(
                "The config asks to keep {wanted}. The rule that `mongoroll apply` set stays until it is run again."
            )
        });
        self.conflicts.get(namespace).into_iter().flat_map(SchemaConflicts::notices).chain(overruled).collect()
    }

    /// The rules that the proxies have loaded, each once, in the order of their configs.
    pub fn rules(&self) -> Vec<LoadedRule> {
        let (all, mut seen) = (self.proxies.iter().flat_map(|proxy| &proxy.report.rules), HashSet::new());
        all.filter(|rule| seen.insert((&rule.namespace, &rule.keeps))).cloned().collect()
    }

    /// One rule that is not in force for each collection that has some, by name. Those in `own` go before the proxies'.
    pub fn waiting(&self, roller: &Roller, own: &[WaitingRule]) -> Vec<WaitingRule> {
        let all = self.proxies.iter().flat_map(|proxy| &proxy.report.waiting).chain(own);
        let all = all.filter(|waiting| !roller.rules.is_in_force(waiting));
        all.map(|waiting| (&waiting.namespace, waiting)).collect::<BTreeMap<_, _>>().into_values().cloned().collect()
    }

    /// What concerns no one collection. `format` is the catalog's.
    pub fn notices(&self, format: Format, clock: &Now) -> Vec<Notice> {
        let no_proxy = self.proxies.is_empty().then(|| {
            let text = "No proxy has a lease, so nothing rolls, leaves the disk or is archived. Start `mongoroll serve`. \
                        If one runs, see that the database takes its writes.";
            Notice::new("no_proxy", text.into()).halting()
        });
        // A doubt that this process shares is shown with each collection.
        let doubts = self.proxies.iter().filter(|_| clock.doubt.is_none()).filter_map(|proxy| {
            let doubt = proxy.report.clock_doubt.as_ref()?;
            Some(Notice::new("doubtful_clock", format!("The proxy on {} doubts the clock: {doubt}.", proxy.name())))
        });
        let old_format = (format < Format::NEWEST).then(|| Notice::new("old_format", format_notice(format)));
        no_proxy.into_iter().chain(doubts).chain(old_format).collect()
    }
}

fn format_notice(format: Format) -> String {
    format!(
        "The catalog has {format}, so older proxies, which lack this version's safeguards, can still use it. \
         Delete events for expiry, retention by class, `max_size`, `compression`, `index_retention`, `direct_view`, \
         Parquet copies, grouped inserts, the cache, automatic key filters and whatever else the changelog marks \
         for format 2 are off. Once no older proxy is left, run `mongoroll apply --upgrade`."
    )
}
