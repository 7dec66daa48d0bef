//! Which expired documents are due a delete event, and how they get it. `model/layout/watch.rs` has the terms.

use std::time::Duration;

use bson::oid::ObjectId;

use super::{Routing, probes_in};
use crate::{
    array, doc,
    model::{BatchRun, CLOCK_MARGIN, Events, Layout, Period, Slot},
    upstream::Capabilities,
    value::{
        ArrayBuf, Doc, DocBuf, Millis, Tag, Value, compare,
        filter::{both, by_ids},
    },
};

/// Half of the minute within which an event is promised.
const LONGEST_INTERVAL: Millis = 30_000;

/// From this many ObjectIds on, it pays to ask a period first whether it has any in their range.
const MANY_IDS: usize = 100;

/// The time between two looks for expired documents.
pub fn interval(layout: &Layout, lease: Duration) -> Millis {
    (3 * lease.as_millis() as Millis).min(layout.period_length().longest()).min(LONGEST_INTERVAL)
}

/// Filters for the documents that must get no event: those that match `reported`, and old versions.
fn eventless(layout: &Layout, reported: Option<&DocBuf>) -> Option<ArrayBuf> {
    let filters: ArrayBuf = reported.cloned().into_iter().chain(layout.rule.old_versions()).collect();
    (!filters.is_empty()).then_some(filters)
}

/// `filter`, narrowed to the documents of `period` that have yet to get their event.
pub fn unreported(layout: &Layout, period: &Period, filter: Doc) -> DocBuf {
    both(filter, Some(doc! { "$nor": eventless(layout, period.reported.as_ref()) }.as_doc()))
}

/// Splits a removal of the `expired` documents of the collection `name` into those that give an event, and the others.
pub fn split(layout: &Layout, name: &str, expired: Doc) -> Vec<(DocBuf, Events)> {
    let Some(period) = layout.period(name).filter(|_| layout.has_delete_events()) else {
        return vec![(expired.to_buf(), Events::Hidden)];
    };
    // Where times change in place, a document that has been backdated looks like a reported one. A second event for one of
    // those does a mirror no harm, and a missing one does.
    let eventless = eventless(layout, period.reported.as_ref().filter(|_| period.unbounded_since.is_none()));
    let shown = (both(expired, Some(doc! { "$nor": &eventless }.as_doc())), Events::Expiry);
    let hidden = eventless.map(|filters| (both(expired, Some(doc! { "$or": filters }.as_doc())), Events::Hidden));
    [shown].into_iter().chain(hidden).collect()
}

/// Whether a removal that a client's transaction calls for must stay out of it. Streams cannot hide what that transaction
/// deletes, and a second event for a reported document could meet a later holder of its `_id`. Old versions go only
/// with their document, so they must stay if the transaction is aborted.
pub fn leaves_transaction(layout: &Layout, events: Events) -> bool {
    layout.has_delete_events() && events == Events::Hidden && !layout.rule.lineage
}

/// The search of one period for live documents that have the `_id`s of another's expired ones. Such a pair can date from
/// before the collection was watched, or come from an attached period or from `placement = "time"`.
#[derive(Debug, PartialEq)]
pub struct Replacements {
    /// A cheaper `find`. If that gives nothing, neither would the other.
    pub first_look: Option<DocBuf>,
    /// Gives its rows in one batch.
    pub find: DocBuf,
}

impl Replacements {
    /// Those for the expired `rows` of the period `name`, oldest period first, so that a moving document is met.
    pub fn searches(routing: &Routing, name: &str, rows: &[Doc]) -> Vec<Self> {
        let may_have = |other: &&Period| other.name != name && routing.may_hold_live(other);
        let others: Vec<_> = routing.layout.periods.iter().filter(may_have).collect();
        let probes = probes_in(routing, rows, &others);
        let asks = probes.iter().filter(|probe| probe.index_at == 0).flat_map(|probe| probe.asks());
        let searches = asks.map(|(period, claims)| {
            let find = |filter: DocBuf, limit: usize| {
                let find = doc! { "find": &period.name, "filter": filter, "projection": doc! { "_id": 1 } };
                find.with("limit", limit).with("batchSize", limit).with("singleBatch", true)
            };
            let wanted: Vec<_> = claims.iter().map(|(_, at)| rows[*at]).collect();
            let live = routing.live(period, by_ids(wanted.iter().copied()).as_doc());
            Replacements { first_look: range_of(&wanted).map(|range| find(range, 1)), find: find(live, wanted.len()) }
        });
        searches.collect()
    }

    /// Splits expired `rows` by the rows that the searches have `found`. The event of one that has been replaced would take
    /// the live document from a mirror. Neither part is empty.
    pub fn split<'d>(rows: &[Doc<'d>], mut found: Vec<DocBuf>) -> Vec<(Vec<Doc<'d>>, Events)> {
        found.sort_by(|a, b| compare(id_of(a.as_doc()), id_of(b.as_doc())));
        let is_replaced = |row: &Doc| found.binary_search_by(|live| compare(id_of(live.as_doc()), id_of(*row))).is_ok();
        let (replaced, others): (Vec<_>, Vec<_>) = rows.iter().copied().partition(is_replaced);
        [(replaced, Events::Hidden), (others, Events::Expiry)]
            .into_iter()
            .filter(|(rows, _)| !rows.is_empty())
            .collect()
    }
}

fn id_of(row: Doc<'_>) -> Value<'_> {
    row.get("_id").unwrap_or(Value::NULL)
}

/// A filter for the range of the `_id`s of `rows`, if they are many ObjectIds.
fn range_of(rows: &[Doc]) -> Option<DocBuf> {
    let ids = || rows.iter().map(|row| id_of(*row));
    let (least, greatest) = (ids().min_by(|a, b| compare(*a, *b))?, ids().max_by(|a, b| compare(*a, *b))?);
    let suits = rows.len() >= MANY_IDS && least.tag == Tag::ObjectId && greatest.tag == Tag::ObjectId;
    suits.then(|| doc! { "_id": doc! { "$gte": least, "$lte": greatest } })
}

/// The documents of one period that are due their event.
#[derive(Debug, PartialEq)]
pub struct Due {
    pub filter: DocBuf,
    pub way: Way,
}

#[derive(Debug, PartialEq)]
pub enum Way {
    /// Write their `_id`s in batches, and then store this as the period's `reported`.
    Batches {
        reported: DocBuf,
    },
    /// If they are many, first roll to this slot, so that they can go in batches. Otherwise delete them.
    CloseIfMany(Slot),
    Deletes,
}

impl Due {
    /// What has expired in `period` by every proxy's idea of the time; none if nothing can have.
    pub fn of(routing: &Routing, period: &Period, can: &Capabilities) -> Option<Self> {
        let (layout, now) = (&routing.layout, routing.now);
        routing.expired(period)?;
        let expired = layout.timed_out(period, now - CLOCK_MARGIN)?;
        let filter = unreported(layout, period, expired.as_doc());
        let images = layout.template.options.as_doc().doc("changeStreamPreAndPostImages");
        // Only a delete has a pre-image, and only one oplog keeps a batch before the writes that follow it.
        let may_batch = can.has_one_oplog() && !images.is_some_and(|images| images.flag("enabled"));
        // No index leads past the documents that any other filter matches, so each look would read them all again.
        let is_last_look =
            !routing.may_hold_live(period) || period.expires_early_at.is_some_and(|at| at <= now - CLOCK_MARGIN);
        let is_cheap = is_range(expired.as_doc()) || is_last_look;
        let has_ended = period.slot.is_none_or(|slot| slot.end <= now);
        let may_close = layout.closing() == Some(period) && has_ended && layout.may_roll() && layout.next().is_none();
        let way = match layout.period_length().slot(now) {
            _ if !may_batch || !is_cheap || layout.has_running_ttl(period) => Way::Deletes,
            // A reported document may have a copy already, which would be reported again.
            _ if layout.is_carried(period) => Way::Deletes,
            _ if layout.may_keep_reported(period, now) => Way::Batches { reported: expired },
            Some(slot) if may_close && layout.altering.is_none() => Way::CloseIfMany(slot),
            _ => Way::Deletes,
        };
        Some(Due { filter, way })
    }
}

fn is_range(filter: Doc) -> bool {
    let tests: Vec<_> = filter.docs().flat_map(Doc::iter).collect();
    filter.iter().count() == 1 && matches!(tests[..], [(b"$lte", _)])
}

/// The document that takes `ids` to the oplog.
pub fn batch(run: &BatchRun, ids: &ArrayBuf) -> DocBuf {
    doc! { "_id": ObjectId::new(), "run": run.id, "period": &run.period, "ids": ids }
}

/// The command that deletes the batches that match `filter`.
pub fn forgetting(batches: &str, filter: Doc) -> DocBuf {
    doc! { "delete": batches, "deletes": array![doc! { "q": filter, "limit": 0 }] }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{
            Carry,
            testing::{day, layout, noon},
        },
        upstream::Topology,
    };

    fn watched(keys: &str) -> Layout {
        let mut layout = layout(keys, Vec::new(), 3);
        layout.announce_watch();
        layout.start_delete_events(noon(30));
        layout
    }

    /// The way of each period at noon of `today`, by its first letter.
    fn ways(layout: Layout, today: i64, can: &Capabilities) -> String {
        let routing = Routing::new(layout.into(), noon(today));
        let letter = |period| match Due::of(&routing, period, can).map(|due| due.way) {
            None => '-',
            Some(Way::Batches { .. }) => 'b',
            Some(Way::CloseIfMany(slot)) if slot == day(today) => 'c',
            Some(Way::CloseIfMany(_)) => '?',
            Some(Way::Deletes) => 'd',
        };
        routing.layout.periods.iter().map(letter).collect()
    }

    #[test]
    fn batches_serve_only_periods_whose_times_are_fixed() {
        let edited = |edit: fn(&mut Layout)| {
            let mut layout = watched("");
            edit(&mut layout);
            layout
        };
        let with_images = edited(|layout| {
            layout.template.options = doc! { "changeStreamPreAndPostImages": doc! { "enabled": true } };
        });
        let mut capped = watched("retention_for = [{ match.audit = true, retention = 'forever' }]");
        capped.expire_early("p0", noon(30));
        let mut carried = watched("");
        carried.carry = Some(Carry { proxy: ObjectId::new(), from: vec!["p0".into()], into: Period::default(), at: 0 });
        for (what, layout, today, expected) in [
            ("classes, and one period has expired early", capped, 31, "bdd"),
            ("survivors are being copied", carried, 31, "dbc"),
            ("nothing closed has expired", watched(""), 2, "--d"),
            ("the oldest expires", watched(""), 30, "b-c"),
            ("times change in place", edited(|layout| layout.edit("p0", |p0| p0.unbounded_since = Some(1))), 31, "dbc"),
            ("pre-images", with_images, 31, "ddd"),
            ("no range tells what has expired", watched("time_format = 'iso8601'"), 31, "bdd"),
            ("no period closes", watched("placement = 'time'"), 31, "ddd-"),
        ] {
            assert_eq!(ways(layout, today, &Capabilities::replica_set()), expected, "{what}");
        }
        assert_eq!(ways(watched(""), 31, &Capabilities::mongodb(Topology::Router)), "ddd");
    }

    #[test]
    fn expired_document_gives_no_event_if_a_live_one_has_its_id() {
        let (routing, rows) = (Routing::new(watched("").into(), noon(30)), [5, 150].map(|id| doc! { "_id": id }));
        let rows = rows.each_ref().map(DocBuf::as_doc);
        let searches = Replacements::searches(&routing, "p0", &rows);
        let searched: Vec<_> = searches.iter().filter_map(|search| search.find.as_doc().str("find")).collect();
        assert_eq!(searched, ["p1", "p2"]);
        let parts = Replacements::split(&rows, vec![doc! { "_id": 7 }, doc! { "_id": 5.0 }]);
        assert_eq!(parts, [(vec![rows[0]], Events::Hidden), (vec![rows[1]], Events::Expiry)]);

        let rising: Vec<_> = (0..MANY_IDS).map(|_| doc! { "_id": ObjectId::new() }).collect();
        let mut rising: Vec<_> = rising.iter().map(DocBuf::as_doc).collect();
        assert!(range_of(&rising).is_some());
        rising.push(rows[0]);
        assert_eq!(range_of(&rising), None, "a range matches only one type");
    }

    #[test]
    fn removal_gives_events_only_for_unreported_documents_of_a_watched_collection() {
        let (expired, unwatched) = (doc! { "n": 1 }, layout("", Vec::new(), 3));
        let mut backdated = watched("");
        backdated.edit("p0", |p0| p0.unbounded_since = Some(1));
        for (layout, name, expected) in [
            (backdated, "p0", vec![Events::Expiry]),
            (unwatched, "p0", vec![Events::Hidden]),
            (watched(""), "retired", vec![Events::Hidden]),
            (watched(""), "p0", vec![Events::Expiry, Events::Hidden]),
            (watched(""), "p2", vec![Events::Expiry]),
            (watched("lineage = true"), "p2", vec![Events::Expiry, Events::Hidden]),
        ] {
            let parts = split(&layout, name, expired.as_doc());
            assert_eq!(parts.iter().map(|(_, events)| *events).collect::<Vec<_>>(), expected, "{name}");
        }
    }
}
