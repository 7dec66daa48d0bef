//! How an update, delete or `findAndModify` finds its documents: which periods it tries, and in what order.

mod document;
mod group;
#[cfg(test)]
mod group_tests;
mod keys;
pub mod many;
mod parts;
#[cfg(test)]
mod tests;

pub use self::document::{DocumentPlan, Prediction, Relocation, UpsertPlan, Writes};
use self::many::Sending;
pub use self::{
    group::{Expects, Group, Route, Rows},
    keys::KeyChanges,
    parts::{Entry, Part, PartResult, PartStop, Sequencing},
};
use super::{Roll, Statement, WriteContext, removal::has_hidden_documents, retry_record};
use crate::model::Period;

#[derive(Debug, PartialEq)]
pub struct UpdatePlan<'a> {
    pub roll: Option<Roll>,
    /// The periods that must be asked first whether this is a retry.
    pub record_holders: Vec<&'a Period>,
    pub writes: Writes,
    /// What has expired and matches must be deleted too.
    pub erases_expired: bool,
    /// The old versions of what it deletes must be deleted afterwards.
    pub erases_versions: bool,
    pub method: Method<'a>,
}

#[derive(Debug, PartialEq)]
pub enum Method<'a> {
    /// Send it to these periods in turn, until one has a match.
    FirstMatch(Vec<&'a Period>, OnMiss),
    /// Read the document first, and go on by a [`DocumentPlan`].
    Locate,
    /// Send it to each of these periods. With `holds_moves`, no document may move while it goes to them in turn.
    EachPeriod { periods: Vec<&'a Period>, holds_moves: bool, sending: Sending },
    /// Read the `_id`s of the matches, and go through them in batches.
    ById,
    /// Write all matches in these periods or none, as the server does with one statement. That takes a transaction,
    /// unless one period has them all and the statement `is_one_command` there.
    Atomic { periods: Vec<&'a Period>, is_one_command: bool },
}

/// What follows when no period had a match.
#[derive(Debug, PartialEq)]
pub enum OnMiss {
    Nothing,
    /// Go on by an [`UpsertPlan`].
    Upsert,
    /// Upsert in the open period, which needs no roll and no probe.
    UpsertInOpen,
}

impl<'a> UpdatePlan<'a> {
    pub fn new(cx: WriteContext<'a>, statement: &Statement) -> Self {
        let (routing, writes, query) = (cx.routing, Writes::of(cx, statement), statement.query());
        let selector = query.selector(routing);
        // An update of the time counts as a write of the present.
        let present = (writes.time && !cx.places_by_time()).then(|| cx.target(routing.target_at(Some(routing.now))));
        let mut roll = present.and_then(|target| target.roll);
        let deletes = statement.is_delete() && !statement.is_part;
        let erases_versions = deletes && cx.layout().rule.lineage;
        let must_read = writes.needs_prediction(cx) || erases_versions;

        let method = if statement.multi {
            let periods = routing.candidates(&selector);
            // A duplicate key that an expired document causes would stop the statement half way.
            let may_meet_expired_key = writes.keys && periods.iter().any(|period| routing.expired(period).is_some());
            // An update must not meet a document twice. A transaction's snapshot holds every document still.
            let holds_moves = !statement.is_delete() && routing.moves_among(&periods) && !cx.in_transaction;
            let is_one_command = !must_read && !may_meet_expired_key;
            if cx.can.has_atomic_statements() && !cx.in_transaction && (periods.len() > 1 || !is_one_command) {
                Method::Atomic { periods, is_one_command }
            } else if !is_one_command {
                Method::ById
            } else {
                Method::EachPeriod {
                    sending: Sending::before_search(cx, statement, writes, &periods),
                    periods,
                    holds_moves,
                }
            }
        } else {
            let mut periods = routing.search_order(&selector, writes.time);
            let is_open = |period: &&Period| period.name == cx.layout().open().name;
            if must_read || (query.is_ordered() && periods.len() > 1 && !selector.is_point) {
                Method::Locate
            } else if statement.upsert && periods.last().is_some_and(is_open) {
                let is_second_look = periods.len() > 1 && is_open(&periods[0]);
                let free =
                    (!is_second_look).then(|| UpsertPlan::new(cx, statement)).filter(|upsert| upsert.is_free(cx));
                if is_second_look || free.is_some() {
                    // The upsert is itself the last look at the open period.
                    periods.pop();
                }
                roll = roll.or(free.as_ref().and_then(|upsert| upsert.target.roll));
                Method::FirstMatch(periods, if free.is_some() { OnMiss::UpsertInOpen } else { OnMiss::Upsert })
            } else {
                Method::FirstMatch(periods, if statement.upsert { OnMiss::Upsert } else { OnMiss::Nothing })
            }
        };
        let erases_expired = deletes && statement.multi && has_hidden_documents(cx);
        let record_holders = retry_record::holders_for(cx, &selector);
        UpdatePlan { roll, record_holders, writes, erases_expired, erases_versions, method }
    }

    /// The only period that `statement` needs, if it needs nothing else done before or after. Statements that have the
    /// same one can go in one command.
    pub fn sole_period(&self, cx: WriteContext<'a>, statement: &Statement) -> Option<&'a Period> {
        let is_upsert_free = || UpsertPlan::new(cx, statement).is_free(cx);
        let period = match &self.method {
            Method::FirstMatch(periods, OnMiss::UpsertInOpen) if periods.is_empty() => cx.layout().open(),
            Method::FirstMatch(periods, OnMiss::Nothing) if periods.len() == 1 => periods[0],
            // A fence or a duplicate key would stop it half way.
            Method::EachPeriod { .. } if self.writes.keys || cx.current.is_fencing() => return None,
            Method::EachPeriod { .. } if statement.upsert && !is_upsert_free() => return None,
            Method::EachPeriod { periods, .. } if periods.len() == 1 => periods[0],
            _ => return None,
        };
        let needs_more = matches!(self.roll, Some(Roll::First(_)))
            || !self.record_holders.is_empty()
            || self.erases_expired
            || (statement.upsert && cx.layout().rule.computes_expiry());
        (!needs_more).then_some(period)
    }
}
