//! A period as the catalog lists it, and the list of a collection's periods.

use std::ops::Deref;

use bson::Uuid;
use serde::{Deserialize, Serialize};

use super::{AutomaticFilter, FormerRule, IndexDrop, Namespace, Placement, Zone};
use crate::value::{DocBuf, Millis};

/// The stretch of time that a period is named for, `start` included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Slot {
    pub start: Millis,
    pub end: Millis,
    /// Which value of `split_by` it is for, counted from one; zero for all others.
    pub part: u16,
}

impl Slot {
    pub fn holds(self, time: Millis) -> bool {
        (self.start..self.end).contains(&time)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    /// Announced: readers include it, writers do not use it yet.
    Next,
    #[default]
    Open,
    Closed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Period {
    /// The collection's name.
    pub name: String,
    pub uuid: Option<Uuid>,
    /// None for the base, and for a period of survivors unless those are the live documents of an adopted base.
    pub slot: Option<Slot>,
    state: State,
    pub closed_at: Option<Millis>,
    /// The fence of the roll that closed it may still be up.
    pub fenced: bool,
    /// It is being retired, and writes to it must wait.
    #[serde(rename = "held")]
    pub retiring: bool,
    /// Times at or before this expired under an earlier, shorter retention, and stay expired.
    /// A rule that has classes has none of these.
    #[serde(rename = "floor")]
    pub hidden_until: Option<Millis>,
    /// The same where one time cannot say it, because of classes or another time field. From format 2 on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_rules: Vec<FormerRule>,
    /// From this time on, every document in it that would ever expire has expired, because of `max_size` or `period drop`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_early_at: Option<Millis>,
    /// It has expired early but could not be retired, so it is swept and keeps its disk.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_swept_early: bool,
    pub zone: Option<Zone>,
    /// The last version that discarded the zone. A measurement that began before it is out of date.
    #[serde(rename = "disturbed")]
    pub zone_reset: i64,
    /// The version since which times may be changed in place, so that the zone no longer bounds them.
    #[serde(rename = "loose_since")]
    pub unbounded_since: Option<i64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub automatic_filters: Vec<AutomaticFilter>,
    /// The names of the template's indexes that it does without, by `index_retention`. From format 2 on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped_indexes: Vec<String>,
    /// Set while its collection may still have some of those.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index_drop: Option<IndexDrop>,
    /// It is the base, and what had expired in it at its adoption needs no further review. From format 2 on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_backlog_reviewed: bool,
    /// When to look again at a period that was due but could not be retired.
    pub review_at: Option<Millis>,
    /// How often a carry of its survivors has failed. From format 2 on.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub failed_carries: i32,
    /// The last version at which an unroll took documents out of it.
    #[serde(rename = "drained")]
    pub last_unrolled: i64,
    /// Until when a write may arrive that a dead proxy sent while the period was open.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub late_writes_until: Option<Millis>,
    /// A filter for its expired documents that need no further delete event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reported: Option<DocBuf>,
}

fn is_zero(count: &i32) -> bool {
    *count == 0
}

impl Period {
    /// An open period.
    pub fn new(name: String, uuid: Option<Uuid>, slot: Option<Slot>) -> Self {
        Period { name, uuid, slot, ..Period::default() }
    }

    /// The base of `namespace`, as an open period.
    pub fn base(namespace: &Namespace) -> Self {
        Period::new(namespace.collection().to_owned(), None, None)
    }

    pub fn closed(self, now: Millis) -> Self {
        Period { state: State::Closed, closed_at: Some(now), ..self }
    }

    pub(super) fn in_state(self, state: State) -> Self {
        Period { state, ..self }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn is_next(&self) -> bool {
        self.state == State::Next
    }

    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    /// Whether documents have expired in it under an earlier rule, or because of `max_size`.
    pub fn has_earlier_expiry(&self) -> bool {
        self.hidden_until.is_some() || !self.former_rules.is_empty() || self.expires_early_at.is_some()
    }

    /// To be called once all its expired documents have been removed.
    pub fn forget_earlier_expiry(&mut self) {
        (self.hidden_until, self.former_rules, self.expires_early_at) = (None, Vec::new(), None);
        (self.is_swept_early, self.reported) = (false, None);
    }

    /// Whether a write to it must wait.
    pub fn is_blocked(&self) -> bool {
        self.fenced || self.retiring
    }
}

/// A collection's periods, oldest first. Documents move only towards the end.
///
/// Under `placement = "current"` they are the closed ones, then one open period, then at most one next. Under `"time"`
/// the base comes first, and all but at most one next are open. [`Periods::new`] is the only way to make such a list,
/// and a period's state cannot be set from outside, so no other combination can arise.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Periods(Vec<Period>);

impl Periods {
    /// The last open and the last next period of `list` keep their states. Any others are closed: version 0.1.0 could
    /// store several of each, but wrote only to the last. None if no period is open.
    pub(super) fn new(mut list: Vec<Period>, placement: Placement, version: i64) -> Option<Self> {
        let (open, next) = (list.iter().rposition(Period::is_open)?, list.iter().rposition(Period::is_next));
        let others = list.iter_mut().enumerate().filter(|(at, _)| *at != open && Some(*at) != next);
        for (_, period) in others.filter(|(_, period)| !period.is_closed()) {
            period.state = State::Open;
            if placement == Placement::Current {
                (period.state, period.zone_reset) = (State::Closed, version);
                period.closed_at = Some(period.slot.map_or(0, |slot| slot.end));
            }
        }
        match placement {
            Placement::Current => list.sort_by_key(|period| (period.is_next(), period.is_open())),
            Placement::Time => list.sort_by_key(|period| period.slot),
        }
        Some(Periods(list))
    }

    pub(super) fn of_base(namespace: &Namespace) -> Self {
        Periods(vec![Period::base(namespace)])
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Period> {
        self.0.iter_mut()
    }
}

impl Deref for Periods {
    type Target = [Period];

    fn deref(&self) -> &[Period] {
        &self.0
    }
}
