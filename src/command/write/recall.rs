//! Telling a retried write from a new one, by asking the server for a statement that changes nothing.
//!
//! A replica set answers a retry from its record whatever collection it names. In a sharded cluster
//! only the shard that did the write has the record, and each period has its keys on other shards.

use std::collections::{BTreeMap, HashSet};

use super::{
    Attempt,
    statement::{Outcome, Statement},
    upsert::seeding,
    writer::Writer,
};
use crate::{
    doc,
    model::Period,
    plan::Selector,
    upstream::Role,
    value::{ArrayBuf, Doc, Millis, filter::no_match},
    wire::Refusal,
};

/// How long the server keeps a session's record, and so how late a retry can come.
const RECORD_LIFE: Millis = 30 * 60_000;

impl<'w> Writer<'w, '_> {
    fn has_just_closed(&self, period: &Period) -> bool {
        period.closed_at.is_some_and(|closed| closed + RECORD_LIFE > self.routing().trusted_now())
    }

    /// Whether this is a retryable insert that only the period of its first try would know.
    pub fn has_local_records(&self) -> bool {
        let is_sharded = self.routing().layout.template.sharding.is_some();
        self.call.request().is_retryable_write()
            && (is_sharded || self.call.exchange.can().needs_session_per_insert_target())
    }

    /// The periods that may have taken a first try, if the shard that gets this one need not know of it.
    pub fn witnesses(&self, selector: &Selector) -> Vec<&'w Period> {
        let (routing, layout) = (self.routing(), &self.routing().layout);
        if layout.template.sharding.is_none() || !self.call.request().is_retryable_write() {
            return Vec::new();
        }
        // One that was measured since may have lost the document by then.
        let is_recent = |period: &Period| self.has_just_closed(period);
        let may_differ = !selector.is_point || layout.moves_since.is_some() || layout.periods.iter().any(is_recent);
        let periods = layout
            .periods
            .iter()
            .filter(|period| may_differ && (is_recent(period) || selector.reaches(routing, period)));
        Some(periods.collect::<Vec<_>>()).filter(|periods| periods.len() > 1).unwrap_or_default()
    }

    /// The first result of `statement`, if this is a retry that only one of its witnesses would know.
    pub async fn recall(&mut self, statement: &Statement<'_>, witnesses: Vec<&Period>) -> Attempt<Option<Outcome>> {
        for period in witnesses {
            let outcome = self.apply(statement, period, seeding(statement.filter).as_doc(), false).await?;
            if outcome.is_final() {
                return Ok(Some(outcome));
            }
        }
        Ok(None)
    }

    /// Of the statement ids of documents whose key is held in the given period, those that have been done.
    pub async fn inserted_before(&mut self, inserts: Vec<(i32, Doc<'_>, &str)>) -> Attempt<HashSet<i32>> {
        let layout = &self.routing().layout;
        let mut asked = BTreeMap::<_, (Vec<_>, ArrayBuf)>::new();
        let is_local = self.has_local_records();
        // The document may have moved to its holder since.
        let recent: Vec<_> = layout.periods.iter().filter(|period| is_local && self.has_just_closed(period)).collect();
        for (id, doc, holder) in inserts {
            let filter = match layout.template.sharding {
                Some(_) => seeding(layout.template.shard_of(doc).as_doc()),
                None => no_match(),
            };
            let others = recent.iter().map(|period| period.name.as_str()).filter(|name| *name != holder);
            for period in others.chain([if is_local { holder } else { &layout.open().name }]) {
                let (ids, updates) = asked.entry(period).or_default();
                ids.push(id);
                updates.push(doc! { "q": filter.as_doc(), "u": doc! { "$unset": doc! { "none": 1 } } });
            }
        }
        let mut done = HashSet::new();
        for (period, (ids, updates)) in asked {
            let update = doc! { "update": period, "updates": updates, "stmtIds": ids.iter().collect::<ArrayBuf>() };
            // The record of an insert reads as that of an upsert.
            let reply = self.call.exchange.run(Role::Recall, update).await?;
            if let Some(error) = reply.body().array("writeErrors").docs().next() {
                return Err(Refusal(doc! { "ok": 0.0 }.and(error.without(&["index"]).as_doc())).into());
            }
            done.extend(
                reply.body().array("upserted").docs().filter_map(|entry| ids.get(entry.int("index")? as usize)),
            );
        }
        Ok(done)
    }
}
