//! The backend commands that carry a group of statements, all sent at once, and what their replies mean.
//!
//! The server runs a pipelined command whatever became of the one before, while an ordered bulk must stop at its first
//! error. So each command of an ordered bulk begins with a gate: an invalid statement under the id of the
//! statement before it. If the session has that id on record, the server answers from the record and goes on.
//! Otherwise the gate fails, and with it the rest of the bulk.

use super::{Expects, Route};
use crate::{
    doc,
    model::Period,
    plan::{Form, WriteContext},
    value::{DocBuf, ValueBuf},
    wire::WriteReply,
};

/// How the commands of a group may follow each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sequencing {
    /// In any order. Should one of the statements that share a command miss, all are sent again, and the session's
    /// record answers for the others.
    ByPeriod,
    /// In the client's order. An error stops no later command, or else aborts the client's transaction.
    InOrder,
    /// In the client's order, each behind a gate. Unless the client's write is retryable, the proxy's own session keeps
    /// the record.
    Gated,
    /// Nothing could stop a second command.
    OneCommand,
}

impl Sequencing {
    pub fn new(cx: WriteContext, ordered: bool) -> Self {
        let keeps_records = cx.can.has_transactions() && cx.can.has_one_write_history() && cx.can.has_statement_ids();
        match (ordered, keeps_records) {
            _ if cx.in_transaction => Sequencing::InOrder,
            (false, true) if cx.is_retryable => Sequencing::ByPeriod,
            (false, _) => Sequencing::InOrder,
            (true, true) => Sequencing::Gated,
            (true, false) => Sequencing::OneCommand,
        }
    }

    /// The commands for `routes`. If they are `itemised`, each statement has its own.
    pub fn parts<'a>(self, routes: &[Route<'a, '_>], itemised: bool) -> Vec<Part<'a>> {
        // Of two statements that want one unique key, the first is to have it.
        let changes_keys = routes.iter().any(|route| route.expects == Expects::Match && route.claims.is_some());
        let mut parts: Vec<Part> = Vec::new();
        for (at, Route { period, expects, .. }) in routes.iter().enumerate() {
            let is_alike = |part: &Part| part.period.name == period.name && part.expects == *expects;
            let joined = match self {
                _ if itemised => None,
                Sequencing::ByPeriod if !changes_keys => parts.iter_mut().find(|part| is_alike(part)),
                // A miss leaves no record for a gate, so it goes in the command of the statement that follows it.
                Sequencing::Gated if parts.last().is_some_and(|last| last.expects == Expects::Nothing) => {
                    parts.last_mut()
                }
                // A reply does not say which of several statements has missed.
                _ => parts.last_mut().filter(|last| is_alike(last) && *expects != Expects::Match),
            };
            match joined {
                Some(part) => {
                    (part.period, part.expects) = (period, *expects);
                    part.members.push(at);
                }
                None if self == Sequencing::OneCommand && at > 0 => break,
                None => {
                    let gate = at.checked_sub(1).filter(|_| self == Sequencing::Gated);
                    parts.push(Part { period, gate, members: vec![at], expects: *expects });
                }
            }
        }
        parts
    }
}

/// One backend command. Statements are given by their positions in the group.
#[derive(Debug)]
pub struct Part<'a> {
    pub period: &'a Period,
    /// The statement that must be on record.
    pub gate: Option<usize>,
    pub members: Vec<usize>,
    /// That of its last statement.
    expects: Expects,
}

/// What has come of a command.
#[derive(Debug, Default, PartialEq)]
pub struct PartResult {
    /// How many of its first statements have run without an error.
    pub ran: usize,
    pub count: usize,
    pub modified: usize,
    pub upserted: Vec<(usize, ValueBuf)>,
    /// That of the statement after those.
    pub error: Option<DocBuf>,
    /// One of them has missed its expected match.
    pub has_missed: bool,
}

impl Part<'_> {
    pub fn gate_entry(form: Form) -> DocBuf {
        let entry = doc! { "q": doc! { "$mongorollEarlierStatementWroteNothing": 1 } };
        if form == Form::Delete { entry.with("limit", 1) } else { entry.with("u", doc! {}) }
    }

    /// None if its gate has failed. `id` gives the statement id of a position.
    pub fn result(&self, routes: &[Route], reply: WriteReply, id: impl Fn(usize) -> i32) -> Option<PartResult> {
        let (gates, failed) = (usize::from(self.gate.is_some()), reply.errors().next());
        let ran = failed.as_ref().map_or(Some(self.members.len()), |(at, _)| at.checked_sub(gates))?;
        let member = |(at, id): (usize, _)| Some((*self.members.get(at.checked_sub(gates)?)?, ValueBuf::new(id)));
        let upserted: Vec<_> = reply.upserted().filter_map(member).collect();
        // The record counts for the gate what it counted for the statement: an upsert, or else a modification.
        let gate_modified = gates.saturating_sub(reply.upserted().count() - upserted.len());
        let (count, modified) = (reply.count().saturating_sub(gates), reply.modified().saturating_sub(gate_modified));
        let is_retried =
            |at| reply.0.array("retriedStmtIds").values().any(|other| other.as_int() == Some(id(at).into()));
        let is_sure_to_count = |at: &&usize| match routes[**at].expects {
            Expects::Match => true,
            Expects::Nothing => self.expects == Expects::Match && is_retried(**at),
            Expects::Anything => false,
        };
        let has_missed = count < self.members.iter().take(ran).filter(is_sure_to_count).count();
        Some(PartResult { ran, count, modified, upserted, error: failed.map(|(_, error)| error), has_missed })
    }
}
