//! Automatic key filters: those that a closed period gets for an indexed field because requests look the field up.
//!
//! An update of such a field stays in its period, so the filter must give way to it:
//!
//! ```text
//! none -> Building -> Built -> Withdrawn -> (after a pause) Building
//! ```
//!
//! A write that could make a filter wrong withdraws it first, also while it is being built.

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};

use super::{Format, KeyFilter, Layout, OLD_VERSION, Period, ProxyId};
use crate::value::{Doc, Millis, path};

/// Each time that a period's filter is built again, the pause before the next time grows by this factor.
const BACKOFF: Millis = 8;
const NEVER: Millis = Millis::MAX;

/// One period's filter of one field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AutomaticFilter {
    pub field: String,
    pub state: FilterState,
    /// How often building it has begun.
    builds: u32,
    /// The earliest time at which that may happen again.
    rebuild_at: Millis,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FilterState {
    /// That proxy reads the period's keys, and will store the filter under that id.
    Building {
        id: ObjectId,
        proxy: ProxyId,
    },
    Built(KeyFilter),
    /// The field may be updated once this version has settled. It is zero if there has never been a filter.
    Withdrawn {
        since: i64,
    },
}

impl AutomaticFilter {
    pub fn built(&self) -> Option<&KeyFilter> {
        if let FilterState::Built(filter) = &self.state { Some(filter) } else { None }
    }

    /// The `_id` under which it is stored, or is about to be.
    pub fn id(&self) -> Option<ObjectId> {
        match &self.state {
            FilterState::Building { id, .. } | FilterState::Built(KeyFilter { id, .. }) => Some(*id),
            FilterState::Withdrawn { .. } => None,
        }
    }

    pub(super) fn withdraw(&mut self, version: i64) {
        if self.id().is_some() {
            self.state = FilterState::Withdrawn { since: version };
        }
    }
}

impl Period {
    pub fn automatic_filter(&self, field: &str) -> Option<&AutomaticFilter> {
        self.automatic_filters.iter().find(|filter| filter.field == field)
    }

    fn automatic_filter_entry(&mut self, field: &str) -> &mut AutomaticFilter {
        let at = self.automatic_filters.iter().position(|filter| filter.field == field).unwrap_or_else(|| {
            let state = FilterState::Withdrawn { since: 0 };
            self.automatic_filters.push(AutomaticFilter { field: field.to_owned(), state, builds: 0, rebuild_at: 0 });
            self.automatic_filters.len() - 1
        });
        &mut self.automatic_filters[at]
    }

    /// Lists the filter as being built. Should it be withdrawn, the next build comes `first_pause` from `now`, or later.
    pub fn begin_filter(&mut self, field: &str, id: ObjectId, proxy: ProxyId, now: Millis, first_pause: Millis) {
        let filter = self.automatic_filter_entry(field);
        filter.state = FilterState::Building { id, proxy };
        filter.rebuild_at = now + first_pause * BACKOFF.pow(filter.builds.min(6));
        filter.builds += 1;
    }

    /// Lists the filter as built, unless it has been withdrawn since it was begun.
    pub fn finish_filter(&mut self, built: &KeyFilter) {
        if let Some(filter) = self.automatic_filters.iter_mut().find(|filter| filter.id() == Some(built.id)) {
            filter.state = FilterState::Built(built.clone());
        }
    }
}

/// The filters that a write could make wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Withdrawal {
    /// Each as a period's name and a field.
    pub filters: Vec<(String, String)>,
    /// The write is a transaction's. No build could tell when that has committed, so these periods never get a filter
    /// of these fields again, and that is recorded even where they have none yet.
    pub is_final: bool,
}

impl Withdrawal {
    /// The version since which `layout` has none of the filters.
    pub(super) fn since(&self, layout: &Layout) -> Option<i64> {
        let since = |(name, field): &(String, String)| {
            let Some(period) = layout.period(name) else { return Some(0) };
            let Some(filter) = period.automatic_filter(field) else { return (!self.is_final).then_some(0) };
            let FilterState::Withdrawn { since } = filter.state else { return None };
            (!self.is_final || filter.rebuild_at == NEVER).then_some(since)
        };
        self.filters.iter().try_fold(0, |latest, filter| Some(since(filter)?.max(latest)))
    }

    /// A read in flight may go on using the filters: all that it can miss is a write that began after it.
    pub(super) fn make(&self, layout: &mut Layout) {
        let version = layout.version;
        for (name, field) in &self.filters {
            layout.edit(name, |period| {
                let filter = period.automatic_filter_entry(field);
                filter.withdraw(version);
                filter.rebuild_at = if self.is_final { NEVER } else { filter.rebuild_at };
            });
        }
    }
}

/// The leading fields of `index` by whose values it finds documents.
pub fn searchable_fields(index: Doc<'_>) -> impl Iterator<Item = &str> {
    index.doc("key").unwrap_or(Doc::EMPTY).iter().map_while(|(field, how)| {
        let field = str::from_utf8(field).ok().filter(|field| !field.contains('$') && !path::has_position(field))?;
        (how.as_f64().is_some() || how.as_str() == Some("hashed")).then_some(field)
    })
}

/// The fields that automatic filters concern, gathered once for each version of a layout.
pub struct FilterFields {
    /// Those for which a period could get one.
    pub eligible: Vec<String>,
    /// Those for which some period lists one, in any state.
    pub listed: Vec<String>,
    /// Those for which some period has one to use.
    pub built: Vec<String>,
}

fn distinct<'a>(fields: impl Iterator<Item = &'a str>) -> Vec<String> {
    fields.collect::<std::collections::BTreeSet<_>>().into_iter().map(str::to_owned).collect()
}

impl Layout {
    /// Must not be called while the layout is being edited, since the result is kept.
    pub fn filter_fields(&self) -> &FilterFields {
        self.index.filter_fields.get_or_init(|| {
            let is_zoned = |field: &str| {
                self.rule.zoned_paths().any(|zoned| zoned == field)
                    || self.template.unique().iter().any(|index| index.fields == [field])
            };
            // A move sets the mark of an old version, and it is no client's statement.
            let is_own_mark = |field: &str| self.rule.lineage && path::root(field) == OLD_VERSION;
            let is_on = self.format >= Format::V2 && self.rule.closes_periods();
            let indexed = self.template.secondary().filter(|_| is_on).flat_map(searchable_fields);
            let filters = || self.periods.iter().flat_map(|period| &period.automatic_filters);
            FilterFields {
                eligible: distinct(indexed.filter(|field| !is_zoned(field) && !is_own_mark(field))),
                listed: distinct(filters().map(|filter| filter.field.as_str())),
                built: distinct(
                    filters().filter(|filter| filter.built().is_some()).map(|filter| filter.field.as_str()),
                ),
            }
        })
    }

    /// Whether `period` is one that automatic filters are for. The base is not, since clients that have yet to be
    /// pointed at the proxy may update it directly.
    pub fn takes_automatic_filters(&self, period: &Period) -> bool {
        period.is_closed() && !self.is_base(period)
    }

    /// Whether a build of the filter of `field` may begin in `period`, unless one is running.
    pub fn may_build_filter(&self, period: &Period, field: &str, now: Millis) -> bool {
        let is_steady = period.zone.is_some() && !period.is_blocked() && !self.is_unrolling() && !self.is_frozen();
        let is_due = |filter: &AutomaticFilter| filter.built().is_none() && filter.rebuild_at <= now;
        self.takes_automatic_filters(period) && is_steady && period.automatic_filter(field).is_none_or(is_due)
    }
}
