//! Whether a change stream has watched a collection, and which of its expired documents have had their delete event.
//!
//! An expired document is *reported* in one of two ways. It is deleted, so that the server gives the event. Or it stays
//! until its period is dropped, and its `_id` goes to the oplog in a *batch* that streams expand into events. A period's
//! [`Period::reported`] matches the documents of the second kind.

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};

use super::Layout;
use crate::{
    model::{DISABLED_TTL, Format, Namespace, Period, Retired, Rule, stored_ttl},
    value::{DocBuf, Millis},
};

/// How far one proxy's idea of the upstream's clock can be ahead of another's.
const CLOCK_SKEW: Millis = 100;

/// What a change stream watches.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Watched {
    Collection(Namespace),
    Database(String),
    #[default]
    Cluster,
}

impl Watched {
    /// All that cover `namespace`.
    pub fn around(namespace: &Namespace) -> [Self; 3] {
        [Watched::Collection(namespace.clone()), Watched::Database(namespace.db().to_owned()), Watched::Cluster]
    }

    pub fn covers(&self, namespace: &Namespace) -> bool {
        match self {
            Watched::Collection(own) => own == namespace,
            Watched::Database(db) => db == namespace.db(),
            Watched::Cluster => true,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    /// The version since which a write removes the expired holder of an `_id` from every period before it reuses that.
    pub since: i64,
    /// The time up to which expired documents were last looked for. None until events have started.
    pub checked_at: Option<Millis>,
    /// The latest time as of which a [`Period::reported`] was made. What had expired by then must never come back.
    pub reported_at: Option<Millis>,
    /// The collection to which batches are written.
    pub batches: Option<String>,
    /// The batches that are being written. Until they all are, no write can tell whether a document of their period is
    /// reported, so one that must remove such a document waits.
    pub unfinished: Option<BatchRun>,
}

/// The batches that take one period's [`Period::reported`] from one value to the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BatchRun {
    pub id: ObjectId,
    pub period: String,
}

impl Layout {
    /// Whether a stream on the collection must first call for delete events.
    pub fn lacks_delete_events(&self) -> bool {
        self.format >= Format::V2 && !self.has_delete_events()
    }

    pub fn has_delete_events(&self) -> bool {
        self.events_checked_at().is_some()
    }

    pub fn events_checked_at(&self) -> Option<Millis> {
        self.watch.as_ref()?.checked_at
    }

    pub fn reported_at(&self) -> Option<Millis> {
        self.watch.as_ref()?.reported_at
    }

    pub fn note_reported(&mut self, at: Millis) {
        self.watch.iter_mut().for_each(|watch| watch.reported_at = watch.reported_at.max(Some(at)));
    }

    pub fn batches(&self) -> Option<&String> {
        self.watch.as_ref()?.batches.as_ref()
    }

    pub fn unfinished_batches(&self) -> Option<&BatchRun> {
        self.watch.as_ref()?.unfinished.as_ref()
    }

    /// Whether the unreported documents of the period `name` must not be removed for now.
    pub fn is_batching(&self, name: &str) -> bool {
        self.unfinished_batches().is_some_and(|run| run.period == name)
    }

    /// Has writes prepare for delete events, which [`Layout::start_delete_events`] starts once that has settled.
    pub fn announce_watch(&mut self) {
        self.watch = Some(Watch { since: self.version, ..Watch::default() });
    }

    pub fn start_delete_events(&mut self, now: Millis) {
        let Some(watch) = self.watch.as_mut().filter(|watch| watch.checked_at.is_none()) else { return };
        watch.checked_at = Some(now);
        for period in self.periods.clone().iter() {
            self.pass_over_expired(period, now);
        }
    }

    /// Spares the events of what has expired in a period that nobody has watched until `now`. Under classes no filter can
    /// do that, since a live document would come to match it by changing its class.
    pub(super) fn pass_over_expired(&mut self, period: &Period, now: Millis) {
        if self.has_delete_events() && self.rule.retention_for.is_empty() && self.may_keep_reported(period, now) {
            let expired = self.timed_out(period, now + CLOCK_SKEW);
            self.edit(&period.name, |period| period.reported = expired);
            self.note_reported(now + CLOCK_SKEW);
        }
    }

    /// A filter for the documents of `period` whose time has come at `now`; none if there can be none.
    pub fn timed_out(&self, period: &Period, now: Millis) -> Option<DocBuf> {
        Rule { lineage: false, ..self.rule.clone() }.expired(self.cutoff(period, now))
    }

    /// Whether reported documents may stay in `period`. It must gain no document and no time, so that its filter goes on
    /// matching only those.
    pub fn may_keep_reported(&self, period: &Period, now: Millis) -> bool {
        let gains =
            !period.is_closed() || period.unbounded_since.is_some() || (self.is_base(period) && self.base_gains(now));
        !gains && !self.has_running_ttl(period)
    }

    /// Whether documents that have had no event may have come to match the [`Period::reported`] of `period`.
    pub fn has_outdated_report(&self, period: &Period, now: Millis) -> bool {
        period.reported.is_some() && !self.may_keep_reported(period, now)
    }

    /// Whether the server deletes from `period` by itself, which would give a reported document a second event.
    pub fn has_running_ttl(&self, period: &Period) -> bool {
        let runs = |seconds: i64| seconds < i64::from(DISABLED_TTL);
        let mut on_base = self.template.indexes().filter_map(|index| stored_ttl(self.base_index(index).as_doc()));
        self.has_other_ttl() || (self.is_base(period) && (on_base.any(runs) || self.base_expiry().is_some_and(runs)))
    }

    /// Whether `period` may stay for its cursors once its survivors have been copied. A TTL index would delete some of
    /// the originals meanwhile, and so give their live copies a delete event.
    pub fn may_keep_originals(&self, period: &Period) -> bool {
        !(self.has_delete_events() && self.has_running_ttl(period))
    }

    /// Marks the collection of batches to be dropped.
    pub fn discard_batches(&mut self) {
        let Some(watch) = &mut self.watch else { return };
        watch.unfinished = None;
        self.retired.extend(watch.batches.take().map(|name| Retired::discarded(&name, None, self.version)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        doc,
        model::{
            TTL,
            testing::{layout, noon},
        },
    };

    #[test]
    fn only_what_has_expired_where_times_are_fixed_is_passed_over_at_the_start() {
        let mut layout = layout("", Vec::new(), 3);
        layout.edit("p1", |period| period.unbounded_since = Some(1));
        layout.start_delete_events(noon(30));
        assert!(layout.lacks_delete_events(), "no writer knows yet");

        layout.announce_watch();
        layout.start_delete_events(noon(30));
        layout.start_delete_events(noon(31));
        let reported: Vec<_> = layout.periods.iter().map(|period| period.reported.clone()).collect();
        assert_eq!(reported, [layout.timed_out(&layout.periods[0], noon(30) + CLOCK_SKEW), None, None]);
        assert_eq!((layout.events_checked_at(), layout.reported_at()), (Some(noon(30)), Some(noon(30) + CLOCK_SKEW)));
    }

    #[test]
    fn nothing_is_passed_over_under_classes() {
        let mut layout = layout("retention_for = [{ match.audit = true, retention = '90d' }]", Vec::new(), 3);
        layout.announce_watch();
        layout.start_delete_events(noon(30));
        assert!(layout.has_delete_events() && layout.periods.iter().all(|period| period.reported.is_none()));
    }

    #[test]
    fn reported_and_copied_documents_stay_only_where_no_ttl_index_will_delete_them() {
        let ttl = |field: &str, days: i32| doc! { "name": "ttl", "key": doc! { field: 1 }, TTL: days * 86_400 };
        // For the base and for a period. The rule keeps 30 days, so it disables the second index.
        for (index, expected) in
            [(ttl("ts", 30), [false, true]), (ttl("ts", 1), [true, true]), (ttl("other", 30), [false, false])]
        {
            let mut layout = layout("", vec![index], 2);
            let periods = [&Period::base(&layout.namespace).closed(0), &layout.periods[0].clone()];
            assert_eq!(periods.map(|period| layout.may_keep_reported(period, noon(2))), expected);
            assert_eq!(periods.map(|period| layout.may_keep_originals(period)), [true, true], "nobody watches");
            layout.announce_watch();
            layout.start_delete_events(noon(2));
            assert_eq!(periods.map(|period| layout.may_keep_originals(period)), expected);
        }
    }

    #[test]
    fn catalog_of_format_1_has_no_delete_events() {
        assert!(!Layout { format: Format::V1, ..layout("", Vec::new(), 1) }.lacks_delete_events());
    }
}
