//! Whether a collection's retryable inserts may be grouped, and where their receipts are.
//!
//! A grouped insert leaves no record in its client's session. Its retry is known by meeting its own document, and a
//! receipt then tells that from a true duplicate. So groups and deletes exclude each other: the first delete ends
//! grouping, and from then on an insert that might be a retry looks for a receipt before it is sent.

use serde::{Deserialize, Serialize};

use super::{Announcement, Layout};
use crate::{
    model::{Format, Placement, Retired, TTL},
    value::Millis,
};

/// How long the server keeps a session's record of a write, and so how late a retry can come.
pub const RECORD_LIFE: Millis = 30 * 60_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grouping {
    pub phase: GroupingPhase,
    /// The collection that holds the receipts.
    pub receipts: Option<String>,
    /// When groups last gave way to a delete or a drop.
    pub ended_at: Option<Millis>,
}

/// The phases follow each other in a circle, except that a delete leads from `Idle` straight to `Off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GroupingPhase {
    /// No groups and no deletes. Groups may begin at `ready_at`, when no insert from before the last delete can be retried.
    Idle { ready_at: Millis },
    /// Groups are formed once the version `since` has settled, of ObjectIds from the time `at` on.
    On { since: i64, at: Millis },
    /// No further group is formed. Those in flight have ended once `since` has settled.
    Ending { since: i64 },
    /// Documents may be deleted once `since` has settled, which ends the inserts that looked for no receipt.
    Off { since: i64, at: Millis },
}

impl Default for GroupingPhase {
    fn default() -> Self {
        GroupingPhase::Idle { ready_at: 0 }
    }
}

impl Grouping {
    pub(super) fn is_default(&self) -> bool {
        *self == Grouping::default()
    }

    /// Takes in that the collection was dropped. Its successor has had no deletes.
    pub(super) fn start_afresh(&mut self) {
        if matches!(self.phase, GroupingPhase::Idle { .. } | GroupingPhase::Off { .. }) {
            self.phase = GroupingPhase::default();
        }
    }

    /// Goes from `Idle` or `Ending` to `Off`, in the layout's `version`.
    pub(super) fn allow_deletes(&mut self, version: i64, at: Millis) {
        let had_groups = matches!(self.phase, GroupingPhase::Ending { .. });
        self.ended_at = had_groups.then_some(at).or(self.ended_at);
        self.phase = GroupingPhase::Off { since: if had_groups { version } else { 0 }, at };
    }

    /// Whether deletes were allowed so long ago that it is worth finding out if any still come.
    pub fn may_watch_for_deletes(&self, now: Millis) -> bool {
        matches!(self.phase, GroupingPhase::Off { at, .. } if at + RECORD_LIFE < now)
    }

    /// Whether there is a collection of receipts that no retry can need any more.
    pub fn has_outdated_receipts(&self, now: Millis) -> bool {
        self.receipts.is_some()
            && matches!(self.phase, GroupingPhase::Idle { .. } | GroupingPhase::Off { .. })
            && self.ended_at.is_none_or(|ended| ended + RECORD_LIFE < now)
    }
}

impl Layout {
    /// Whether every proxy knows about groups, and a retry is sure to meet its document: `_id` is unique across periods,
    /// and documents leave only through a proxy or by the rule.
    pub fn suits_receipts(&self) -> bool {
        let has_other_ttl = self.template.indexes().any(|index| index.has(TTL) && self.rule.ttl_of(index).is_none())
            || (self.template.options.as_doc().has(TTL) && self.own_expiry().is_none());
        self.format >= Format::V2
            && self.rule.placement == Placement::Current
            && self.exists()
            && !self.is_unrolling()
            && !has_other_ttl
    }

    pub fn may_begin_grouping(&self, now: Millis) -> bool {
        matches!(self.grouping.phase, GroupingPhase::Idle { ready_at } if ready_at <= now) && self.suits_receipts()
    }

    /// What must be known, in this order, before a document is deleted at `now`.
    pub fn before_deletes(&self, now: Millis) -> [Announcement; 2] {
        [Announcement::EndOfGroups, Announcement::Deletes { from: self.grouping.phase, at: now }]
    }

    /// Marks the collection of receipts to be dropped.
    pub fn discard_receipts(&mut self) {
        let version = self.version;
        self.retired.extend(self.grouping.receipts.take().map(|name| Retired::discarded(&name, None, version)));
        self.grouping.ended_at = None;
    }
}

#[cfg(test)]
mod tests {
    use super::{GroupingPhase::*, *};
    use crate::{doc, model::testing::layout};

    /// Makes the announcements of a delete at the time 7, and gives the versions that it has had to wait for.
    fn delete(layout: &mut Layout) -> Vec<i64> {
        let mut awaited = Vec::new();
        while let Some(missing) = layout.before_deletes(7).into_iter().find(|one| one.since(layout).is_none()) {
            layout.version += 1;
            missing.make(layout);
            awaited.extend(missing.since(layout).filter(|since| *since > 0));
        }
        awaited
    }

    #[test]
    fn delete_waits_for_other_proxies_only_if_there_have_been_groups() {
        for (phase, awaited, ended_at) in [
            (Idle { ready_at: 0 }, vec![], None),
            (On { since: 1, at: 0 }, vec![2, 3], Some(7)),
            (Ending { since: 1 }, vec![2], Some(7)),
        ] {
            let mut layout = layout("", Vec::new(), 1);
            layout.grouping.phase = phase;
            assert_eq!((delete(&mut layout), layout.grouping.ended_at), (awaited, ended_at), "{phase:?}");
            assert!(matches!(layout.grouping.phase, Off { at: 7, .. }) && !layout.may_begin_grouping(Millis::MAX));
        }
    }

    #[test]
    fn delete_does_not_skip_groups_that_began_since_it_looked() {
        let mut layout = layout("", Vec::new(), 1);
        let [_, deletes] = layout.before_deletes(7);
        layout.grouping.phase = On { since: 1, at: 0 };
        deletes.make(&mut layout);
        assert_eq!(deletes.since(&layout), None);
    }

    #[test]
    fn receipts_outlast_a_drop_for_as_long_as_a_retry_can_come() {
        let mut layout = layout("", Vec::new(), 1);
        layout.grouping = Grouping { phase: On { since: 1, at: 0 }, receipts: Some("r".into()), ended_at: None };
        assert!(!layout.grouping.has_outdated_receipts(Millis::MAX));
        delete(&mut layout);
        layout.clear_all();
        assert_eq!(layout.grouping.phase, GroupingPhase::default());
        assert_eq!([7, 8].map(|at| layout.grouping.has_outdated_receipts(at + RECORD_LIFE)), [false, true]);
    }

    #[test]
    fn ttl_index_that_the_rule_does_not_replace_rules_receipts_out() {
        let ttl = |field: &str| doc! { "name": "ttl", "key": doc! { field: 1 }, TTL: 60 };
        let partial = ttl("ts").with("partialFilterExpression", doc! { "done": true });
        for (index, suits) in [(ttl("ts"), true), (ttl("other"), false), (partial, false)] {
            assert_eq!(layout("", vec![index], 1).suits_receipts(), suits);
        }
    }
}
