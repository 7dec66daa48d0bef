//! Where an automatic key filter would pay.
//!
//! A filter costs one scan of an index, and each lookup that goes to a period without one costs a search. So a period is
//! considered once its lookups have cost about as much as the scan would, and gets a filter if it lacks most of the keys
//! that were last looked up.

use std::collections::{HashMap, VecDeque};

use crate::{
    doc,
    model::{Layout, Period, collation_or_simple, searchable_fields},
    plan::{Routing, Selector},
    value::{ArrayBuf, Doc, DocBuf, path},
};

/// Scanning this many keys costs about as much as searching an index that is not in memory.
const KEYS_PER_SEARCH: i64 = 500;
/// Fewer lookups do not repay the changes to the catalog.
const FEWEST_LOOKUPS: i64 = 16;
/// Each time that a period is considered in vain, it takes this many times as many lookups.
const BACKOFF: i64 = 4;
/// How many lookups of a field are kept, and how many values of each.
const SAMPLES: usize = 8;
const LARGEST_SAMPLE: usize = 2048;

/// The lookups that one proxy has sent to those periods of a collection that have no filter for them.
#[derive(Default)]
pub struct Demand {
    fields: HashMap<String, FieldDemand>,
    is_due: bool,
}

#[derive(Default)]
struct FieldDemand {
    samples: VecDeque<DocBuf>,
    periods: HashMap<String, PeriodDemand>,
}

#[derive(Default)]
struct PeriodDemand {
    lookups: i64,
    /// How often it has been considered.
    rounds: u32,
}

/// Periods to consider for a filter of one field.
#[derive(Debug, PartialEq)]
pub struct Wanted {
    pub field: String,
    /// Newest first.
    pub periods: Vec<String>,
    /// The latest lookups, each as the arguments of a `find` that tells whether a period has a match.
    pub samples: Vec<DocBuf>,
}

impl PeriodDemand {
    fn is_due(&self, period: &Period) -> bool {
        // Without its index, each lookup costs a scan itself.
        let zone = period.zone.as_ref().filter(|_| period.dropped_indexes.is_empty());
        let scan = zone.map_or(0, |zone| zone.documents / KEYS_PER_SEARCH);
        self.lookups >= scan.max(FEWEST_LOOKUPS) * BACKOFF.pow(self.rounds.min(10))
    }
}

impl Demand {
    /// Counts a request that had this filter and collation. Says whether a period is due to be considered.
    pub fn note(&mut self, routing: &Routing, filter: Doc, collation: Option<Doc>) -> bool {
        let layout = &*routing.layout;
        let eligible = &layout.filter_fields().eligible;
        let selector = Selector::with_fields(layout, filter, collation, eligible);
        let mut candidates = None;
        for field in eligible.iter().filter(|field| !selector.is_point && selector.values_of(field).is_some()) {
            let Some(sample) = layout.template.secondary().find_map(|index| sample(&selector, index, field)) else {
                continue;
            };
            let demand = self.fields.entry(field.clone()).or_default();
            demand.samples.truncate(SAMPLES - 1);
            demand.samples.push_front(sample);
            let periods = candidates.get_or_insert_with(|| routing.candidates(&selector)).iter();
            for period in periods.filter(|period| layout.may_build_filter(period, field, routing.now)) {
                let counted = match demand.periods.get_mut(&period.name) {
                    Some(counted) => counted,
                    None => demand.periods.entry(period.name.clone()).or_default(),
                };
                counted.lookups += 1;
                self.is_due |= counted.is_due(period);
            }
            if demand.periods.len() > 2 * layout.periods.len() {
                demand.periods.retain(|name, _| layout.period(name).is_some());
            }
        }
        self.is_due
    }

    pub fn is_due(&self) -> bool {
        self.is_due
    }

    /// Takes the periods that are due for one field, if any are, and starts their counts again.
    pub fn take_due(&mut self, layout: &Layout) -> Option<Wanted> {
        let wanted = self.fields.iter_mut().find_map(|(field, demand)| {
            let mut periods = Vec::new();
            for period in layout.periods.iter().rev() {
                if let Some(counted) = demand.periods.get_mut(&period.name).filter(|counted| counted.is_due(period)) {
                    *counted = PeriodDemand { lookups: 0, rounds: counted.rounds + 1 };
                    periods.push(period.name.clone());
                }
            }
            let samples = demand.samples.iter().cloned();
            (!periods.is_empty()).then(|| Wanted { field: field.clone(), periods, samples: samples.collect() })
        });
        self.is_due = wanted.is_some();
        wanted
    }

    /// Forgets the lookups of every field in a period that has got a filter, since the same requests may have named several.
    pub fn forget(&mut self, period: &str) {
        self.fields.values_mut().for_each(|demand| _ = demand.periods.remove(period));
    }
}

/// The lookup of `field` in `index`, if the request confines that field and all before it to some values.
fn sample(selector: &Selector, index: Doc, field: &str) -> Option<DocBuf> {
    let last = searchable_fields(index).position(|own| own == field).filter(|_| !index.flag("hidden"))?;
    let mut filter = DocBuf::new();
    for field in searchable_fields(index).take(last + 1) {
        filter.push(field, doc! { "$in": selector.values_of(field)?.iter().take(SAMPLES).collect::<ArrayBuf>() });
    }
    let (hint, collation) = (index.get("name"), collation_or_simple(index.doc("collation")));
    (filter.size() <= LARGEST_SAMPLE).then(|| doc! { "filter": filter, "hint": hint, "collation": collation })
}

/// The arguments of a `find` that gives every value of `field` in a period that has these `indexes`.
///
/// It reads only an index if one starts with the field and leaves out no document that has it. The server fetches the
/// documents all the same if that index is multikey.
pub fn scan_for_keys(field: &str, indexes: &[DocBuf]) -> DocBuf {
    fn key(index: Doc<'_>) -> Doc<'_> {
        index.doc("key").unwrap_or(Doc::EMPTY)
    }
    let has_all_keys = |index: &Doc| {
        searchable_fields(*index).next() == Some(field)
            && key(*index).values().all(|how| how.as_f64().is_some())
            && !["partialFilterExpression", "collation", "hidden"].iter().any(|option| index.flag(option))
    };
    let index = indexes.iter().map(DocBuf::as_doc).filter(has_all_keys).min_by_key(|index| key(*index).iter().count());
    doc! {
        "projection": doc! { field: 1, "_id": (path::root(field) != "_id").then_some(0) },
        "hint": index.and_then(|index| index.get("name")),
    }
}
