//! The backend commands that carry a group of statements, all sent at once, and what their replies mean.
//!
//! The server runs a pipelined command whatever became of the one before, while an ordered bulk must stop at its first
//! error. So the statements of an ordered bulk are parted by gates: invalid statements under the id of the
//! one before. If the session has that id on record, the server answers from the record and goes on.
//! Otherwise the gate fails, and with it the rest of the bulk.

use super::{Expects, Route};
use crate::{
    doc,
    model::Period,
    plan::{Form, Statement, WriteContext},
    value::{DocBuf, ValueBuf},
    wire::WriteReply,
};

/// So many statements repay the round trip of a commit.
const WORTH_A_TRANSACTION: usize = 100;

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

    /// Whether `statements` are first tried in one transaction of the proxy's own, in the commands of
    /// [`Sequencing::ByPeriod`]. That is aborted if one misses, which saves each a command of its own, and the server writes
    /// faster in it. Each must name a unique key, so that no scan runs while it holds locks.
    pub fn suits_a_transaction<'s>(
        self,
        cx: WriteContext,
        mut statements: impl ExactSizeIterator<Item = &'s Statement<'s>>,
    ) -> bool {
        let is_quick =
            |statement: &Statement| !statement.is_delete() && statement.query().selector(cx.routing).is_point;
        self == Sequencing::InOrder
            && !cx.in_transaction
            && Sequencing::new(cx, true) == Sequencing::Gated
            && statements.len() >= WORTH_A_TRANSACTION
            && statements.all(is_quick)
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
                Sequencing::Gated => parts.last_mut().filter(|last| last.expects == Expects::Nothing || is_alike(last)),
                // A reply does not say which of several statements has missed.
                _ => parts.last_mut().filter(|last| is_alike(last) && *expects != Expects::Match),
            };
            let gate = at.checked_sub(1).filter(|_| self == Sequencing::Gated).map(Entry::Gate);
            match joined {
                Some(part) => {
                    // An error stops a command by itself, but a miss does not.
                    part.entries.extend(gate.filter(|_| part.expects == Expects::Match));
                    part.entries.push(Entry::Statement(at));
                    (part.period, part.expects) = (period, *expects);
                }
                None if self == Sequencing::OneCommand && at > 0 => break,
                None => {
                    let entries = gate.into_iter().chain([Entry::Statement(at)]).collect();
                    parts.push(Part { period, entries, expects: *expects });
                }
            }
        }
        parts
    }
}

/// One backend command.
#[derive(Debug)]
pub struct Part<'a> {
    pub period: &'a Period,
    pub entries: Vec<Entry>,
    /// That of its last statement.
    expects: Expects,
}

/// An entry of `updates` or `deletes`. Statements are given by their positions in the group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entry {
    Statement(usize),
    /// It fails unless this statement is on record.
    Gate(usize),
}

impl Entry {
    pub fn gate(form: Form) -> DocBuf {
        let entry = doc! { "q": doc! { "$mongorollEarlierStatementWroteNothing": 1 } };
        if form == Form::Delete { entry.with("limit", 1) } else { entry.with("u", doc! {}) }
    }

    /// The statement whose id it has.
    pub fn position(self) -> usize {
        let (Entry::Statement(at) | Entry::Gate(at)) = self;
        at
    }

    pub fn statement(self) -> Option<usize> {
        if let Entry::Statement(at) = self { Some(at) } else { None }
    }
}

/// What has come of a command.
#[derive(Debug, Default, PartialEq)]
pub struct PartResult {
    /// The statements whose results stand, and what they come to.
    pub ended: Vec<usize>,
    pub count: usize,
    pub modified: usize,
    pub upserted: Vec<(usize, ValueBuf)>,
    pub stop: Option<PartStop>,
}

/// Why some statements of a command have not ended.
#[derive(Debug, PartialEq)]
pub enum PartStop {
    Failed(usize, DocBuf),
    /// This one has missed its expected match.
    Missed(usize),
    /// One of them has, and the reply does not say which.
    SomeMissed,
    /// A statement before them has left no record.
    Gate,
}

impl Part<'_> {
    /// `id` gives the statement id of a position.
    pub fn result(&self, routes: &[Route], reply: WriteReply, id: impl Fn(usize) -> i32) -> PartResult {
        let failed = reply.errors().next().and_then(|(at, error)| Some((at, self.entries.get(at)?.statement(), error)));
        let passed = &self.entries[..failed.as_ref().map_or(self.entries.len(), |(at, ..)| *at)];
        let mut ended: Vec<_> = passed.iter().filter_map(|entry| entry.statement()).collect();
        let own = |(at, id): (usize, _)| Some((self.entries.get(at)?.statement()?, ValueBuf::new(id)));
        let (upserted, gates): (Vec<_>, _) = (reply.upserted().filter_map(own).collect(), passed.len() - ended.len());
        // The record counts for a gate what it counted for the statement: an upsert, or else a modification.
        let gates_modified = gates.saturating_sub(reply.upserted().count() - upserted.len());
        let (count, modified) = (reply.count().saturating_sub(gates), reply.modified().saturating_sub(gates_modified));

        let retried = || reply.0.array("retriedStmtIds").values().filter_map(|id| id.as_int());
        let is_sure_to_count = |at: &&usize| match routes[**at].expects {
            Expects::Match => true,
            Expects::Nothing => self.expects == Expects::Match && retried().any(|other| other == i64::from(id(**at))),
            Expects::Anything => false,
        };
        // Only the last can have missed if a gate follows each of the others.
        let mut unconfirmed =
            ended.iter().filter(|at| routes[**at].expects == Expects::Match && !passed.contains(&Entry::Gate(**at)));
        let stop = match failed {
            _ if count < ended.iter().filter(is_sure_to_count).count() => {
                match (unconfirmed.next(), unconfirmed.next()) {
                    (Some(&only), None) => {
                        ended.retain(|at| *at != only);
                        Some(PartStop::Missed(only))
                    }
                    _ => return PartResult { stop: Some(PartStop::SomeMissed), ..PartResult::default() },
                }
            }
            Some((_, Some(at), error)) => Some(PartStop::Failed(at, error)),
            Some((_, None, _)) => Some(PartStop::Gate),
            None => None,
        };
        PartResult { ended, count, modified, upserted, stop }
    }
}
