//! Which expired documents are due a delete event, and how they get it. `model/layout/watch.rs` has the terms.

use std::time::Duration;

use bson::oid::ObjectId;

use super::Routing;
use crate::{
    array, doc,
    model::{BatchRun, CLOCK_MARGIN, Layout, Period, Slot},
    upstream::{Capabilities, Events},
    value::{ArrayBuf, Doc, DocBuf, Millis, filter::both},
};

/// Half of the minute within which an event is promised.
const LONGEST_INTERVAL: Millis = 30_000;

/// The time between two looks for expired documents.
pub fn interval(layout: &Layout, lease: Duration) -> Millis {
    (3 * lease.as_millis() as Millis).min(layout.period_length().longest()).min(LONGEST_INTERVAL)
}

/// Filters for the documents of `period` that must get no event: reported ones, and old versions.
fn eventless(layout: &Layout, period: &Period) -> Option<ArrayBuf> {
    let filters: ArrayBuf = period.reported.iter().cloned().chain(layout.rule.old_versions()).collect();
    (!filters.is_empty()).then_some(filters)
}

/// `filter`, narrowed to the documents of `period` that have yet to get their event.
pub fn unreported(layout: &Layout, period: &Period, filter: Doc) -> DocBuf {
    both(filter, Some(doc! { "$nor": eventless(layout, period) }.as_doc()))
}

/// Splits a removal of the `expired` documents of the collection `name` into those that give an event, and the others.
pub fn split(layout: &Layout, name: &str, expired: Doc) -> Vec<(DocBuf, Events)> {
    let Some(period) = layout.period(name).filter(|_| layout.has_delete_events()) else {
        return vec![(expired.to_buf(), Events::Hidden)];
    };
    let hidden = eventless(layout, period).map(|filters| both(expired, Some(doc! { "$or": filters }.as_doc())));
    let shown = (unreported(layout, period, expired), Events::Expiry);
    [shown].into_iter().chain(hidden.map(|filter| (filter, Events::Hidden))).collect()
}

/// Whether a removal that a client's transaction calls for must stay out of it. Streams cannot hide what that transaction
/// deletes, and a second event for a reported document could meet a later holder of its `_id`. Old versions go only
/// with their document, so they must stay if the transaction is aborted.
pub fn leaves_transaction(layout: &Layout, events: Events) -> bool {
    layout.has_delete_events() && events == Events::Hidden && !layout.rule.lineage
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
        let is_cheap = is_range(expired.as_doc()) || !routing.may_hold_live(period);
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
        model::testing::{day, layout, noon},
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
        for (what, layout, today, expected) in [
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
    fn removal_gives_events_only_for_unreported_documents_of_a_watched_collection() {
        let (expired, unwatched) = (doc! { "n": 1 }, layout("", Vec::new(), 3));
        for (layout, name, expected) in [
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
