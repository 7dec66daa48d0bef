//! Inserts: probe the closed periods that may hold a key, then write to the target period.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bson::oid::ObjectId;

use super::{
    Attempt, Attempted, Executor, MOST_TRIES, Stop, WriteStep, find, group, receipts::was_grouped, unique::KeyProbe,
};
use crate::{
    doc,
    exec::{Call, Result},
    model::Period,
    plan::{InsertPlan, group::ReceiptLookup, independent_prefix, numbering, retry_record},
    upstream::{Role, accepted, refused_document},
    value::{Doc, DocBuf},
    wire::{BatchResult, Code, Refusal, WriteReply},
};

/// A client's batch of documents.
#[derive(Clone, Copy)]
pub struct Inserts<'d> {
    pub docs: &'d [Doc<'d>],
    /// The statement id of each.
    pub ids: &'d [i32],
    /// `bypassDocumentValidation` and the like.
    pub options: Doc<'d>,
    /// It ends at the first error.
    pub ordered: bool,
}

impl Inserts<'_> {
    pub async fn run(self, call: &mut Call<'_>) -> Result<BatchResult> {
        let (pending, (sent, duplicates, tries, result)) = ((0..self.docs.len()).collect(), Default::default());
        let mut batch = InsertProgress { inserts: self, pending, sent, duplicates, tries, result };
        let mut executor = Executor::new(call, &[]);
        while !batch.pending.is_empty() {
            match executor.run(&mut batch).await {
                Ok(()) => {}
                Err(Stop::Failed(error)) => batch.fail(Errors::from_iter(batch.pending.first().map(|at| (*at, error)))),
                Err(Stop::Fault(fault)) => return Err(fault),
            }
        }
        if !batch.result.errors.is_empty() {
            call.exchange.abort_transaction().await?;
        }
        Ok(batch.result)
    }

    /// For a collection that does not roll.
    pub async fn relay(self, call: &mut Call<'_>) -> Result<Errors> {
        let is_retryable = call.request().is_retryable_write();
        let command = self.command(call.namespace().collection(), 0..self.ids.len(), is_retryable);
        let reply = accepted(call.exchange.send(Role::Write, command, Some(("documents", self.docs))).await?)?;
        Ok(WriteReply(reply.body()).errors().collect())
    }

    fn command(self, collection: &str, positions: impl Iterator<Item = usize> + Clone, retryable: bool) -> DocBuf {
        let ids = numbering(retryable, positions.map(|at| self.ids[at]));
        doc! { "insert": collection, "ordered": self.ordered, "stmtIds": ids }.and(self.options)
    }
}

/// What has become of each document. Positions are the client's throughout.
struct InsertProgress<'d> {
    inserts: Inserts<'d>,
    pending: BTreeSet<usize>,
    /// The documents of the present backend command.
    sent: Vec<usize>,
    /// The errors of those of them whose keys other periods hold.
    duplicates: Errors,
    /// How often each has been tried again after a duplicate key.
    tries: HashMap<usize, usize>,
    result: BatchResult,
}

type Errors = BTreeMap<usize, DocBuf>;

impl WriteStep for InsertProgress<'_> {
    type Output = ();

    /// Sends one backend command.
    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<()> {
        let Inserts { docs, ordered, .. } = self.inserts;
        if let Some(ReceiptLookup::First(receipts)) = ReceiptLookup::new(attempt.cx, docs)
            && Box::pin(self.count_grouped(attempt, receipts)).await?
        {
            return Ok(());
        }
        let mut plan = InsertPlan::new(attempt.cx, docs, &self.pending, ordered);
        attempt.request_rolls(plan.rolls.iter().copied())?;
        (self.sent, self.duplicates) = (std::mem::take(&mut plan.positions), Errors::new());
        if !plan.probes.is_empty() {
            Box::pin(self.probe(attempt, &plan)).await?;
        }
        if self.sent.is_empty() {
            return Ok(());
        }
        // The server refuses a stand-in where it would have refused the duplicate. So it still authorises the batch,
        // keeps its order, and waits for the write concern.
        let stand_in = (!self.duplicates.is_empty()).then(refused_document);
        let replaced = |at: &usize| stand_in.as_ref().filter(|_| self.duplicates.contains_key(at));
        let sent: Vec<_> = self.sent.iter().map(|at| replaced(at).map_or(docs[*at], DocBuf::as_doc)).collect();
        let command = self.inserts.command(&plan.target.name, self.sent.iter().copied(), attempt.cx.is_retryable);
        let reply = accepted(match sent.len() == docs.len() && stand_in.is_none() {
            true => group::write(attempt, plan.target, command, self.inserts).await?,
            false => attempt.write(plan.target, true, command, Some(("documents", &sent))).await?,
        })?;

        let reply = WriteReply(reply.body());
        let errors: Errors = reply.errors().filter_map(|(at, error)| Some((*self.sent.get(at)?, error))).collect();
        let end = errors.keys().next().filter(|_| ordered).map_or(usize::MAX, |first| *first);
        self.result.count += reply.count();
        if errors.is_empty() && self.sent.len() == self.pending.len() {
            self.pending.clear();
            return Ok(());
        }
        self.sent.iter().filter(|at| **at < end && !errors.contains_key(at)).for_each(|at| _ = self.pending.remove(at));
        if errors.is_empty() { Ok(()) } else { Box::pin(self.judge(attempt, plan.target, errors)).await }
    }

    fn take_back(&mut self, errors: Errors) -> Option<DocBuf> {
        self.result.count -= errors.len();
        self.fail(errors.into_iter().map(|(at, error)| (self.sent[at], error)).collect());
        None
    }
}

impl<'d> InsertProgress<'d> {
    fn fail(&mut self, errors: Errors) {
        errors.keys().for_each(|at| _ = self.pending.remove(at));
        self.result.errors.extend(errors);
        if self.inserts.ordered && !self.result.errors.is_empty() {
            self.pending.clear();
        }
    }

    /// Finds the `duplicates`, and leaves in `sent` the documents that can go now.
    async fn probe<'w>(&mut self, attempt: &mut Attempt<'w, '_>, plan: &InsertPlan<'w, 'd>) -> Attempted<()> {
        let (Inserts { options, ordered, .. }, cx, layout) = (self.inserts, attempt.cx, attempt.cx.layout());
        let docs: Vec<_> = self.sent.iter().map(|at| self.inserts.docs[*at]).collect();
        let mut probe = KeyProbe { attempt, docs: &docs, own: None };
        let conflicts = probe.reported(&plan.probes, plan.target).await?;
        let held = conflicts.iter().map(|(at, conflict)| (self.sent[*at], conflict.period)).collect();
        if cx.is_retryable && !self.count_retried(probe.attempt, held).await?.is_empty() {
            self.sent.clear();
        }
        self.sent.truncate(independent_prefix(layout.template.unique(), &docs, &conflicts));

        let validates = layout.altering.is_none() && !options.flag("bypassDocumentValidation");
        let validator = layout.template.strict_validator().filter(|_| validates);
        for (at, conflict) in conflicts.range(..self.sent.len()).take(if ordered { 1 } else { usize::MAX }) {
            // The validator's error comes first, and is left to the server. It sees the `_id` that the server adds.
            let stored = docs[*at].to_buf().with("_id", (!docs[*at].has("_id")).then(ObjectId::new));
            if find::satisfies(probe.attempt, stored.as_doc(), validator, layout.template.collation()).await? {
                self.duplicates.insert(self.sent[*at], probe.error(conflict).await?);
            }
        }
        // No stand-in is known that this server always refuses, so the duplicates are left out.
        if let Some(first) = self.duplicates.keys().next().copied().filter(|_| !cx.can.has_exact_errors()) {
            self.sent.retain(|at| ordered && *at < first);
            if self.sent.is_empty() {
                attempt.call.authorise_write().await?;
                self.fail(self.duplicates.clone());
            }
        }
        Ok(())
    }

    /// Fails the documents whose `errors` stand, and leaves the others pending.
    async fn judge<'w>(&mut self, attempt: &mut Attempt<'w, '_>, target: &'w Period, errors: Errors) -> Attempted<()> {
        let (cx, is_duplicate) = (attempt.cx, |error: &DocBuf| Code::DuplicateKey.is_in(error.as_doc()));
        if let Some(ReceiptLookup::OnError(receipts) | ReceiptLookup::First(receipts)) =
            ReceiptLookup::new(cx, self.inserts.docs)
            && !errors.values().all(|error| attempt.met_fence(target, error.as_doc()))
            && self.count_grouped(attempt, receipts).await?
        {
            return Ok(());
        }
        // A retry meets its own document, which has moved here.
        let clashing = errors.iter().filter(|(_, error)| is_duplicate(error) && retry_record::is_per_period(cx));
        let own = self.count_retried(attempt, clashing.map(|(at, _)| (*at, target)).collect()).await?;
        let may_have_expired = !cx.in_transaction && cx.routing.expired(target).is_some();
        let (mut clashes, mut refused, mut is_fenced) = (Errors::new(), Errors::new(), false);
        for (at, error) in errors.into_iter().filter(|(at, _)| !own.contains(at)) {
            match self.duplicates.remove(&at) {
                None if attempt.met_fence(target, error.as_doc()) => is_fenced = true,
                None if may_have_expired && is_duplicate(&error) => drop(clashes.insert(at, error)),
                duplicate => drop(refused.insert(at, duplicate.unwrap_or(error))),
            }
        }
        self.fail(refused);
        if let Some(first) = clashes.keys().next().copied() {
            // Remove expired documents that hold these keys, and those of an ordered batch's later documents.
            let untried = self.sent.iter().filter(|at| self.inserts.ordered && **at > first);
            let suspects: Vec<_> = clashes.keys().chain(untried).map(|at| self.inserts.docs[*at]).collect();
            let evicted = KeyProbe { attempt, docs: &suspects, own: None }.evict(target).await?;
            // Another writer may have just removed an expired holder, so a clash stands only if a live one is found.
            let docs = if evicted { &[] } else { &suspects[..clashes.len()] };
            let (held, mut suspects) = (KeyProbe { attempt, docs, own: None }.run_in(&[target]).await?, 0..);
            clashes.retain(|at, _| {
                let tries = self.tries.entry(*at).or_default();
                *tries += usize::from(!evicted);
                suspects.next().is_some_and(|suspect| held.contains_key(&suspect)) || *tries == MOST_TRIES
            });
            self.fail(clashes);
        }
        if is_fenced { Err(attempt.blocked(Some(target))) } else { Ok(()) }
    }

    /// Counts the whole batch as inserted if an earlier try of it was part of a group, and says so.
    async fn count_grouped(&mut self, attempt: &mut Attempt<'_, '_>, receipts: &str) -> Attempted<bool> {
        let is_retry = was_grouped(attempt, receipts).await?;
        if is_retry {
            self.result = BatchResult { count: self.inserts.docs.len(), ..BatchResult::default() };
            self.pending.clear();
        }
        Ok(is_retry)
    }

    /// Of documents whose key is `held` in the given period, counts and gives those that an earlier try has inserted.
    async fn count_retried(
        &mut self,
        attempt: &mut Attempt<'_, '_>,
        held: Vec<(usize, &Period)>,
    ) -> Attempted<BTreeSet<usize>> {
        let mut own = BTreeSet::new();
        for (question, positions) in retry_record::questions(attempt.cx, self.inserts.docs, self.inserts.ids, &held) {
            let reply = attempt.call.exchange.run(Role::RetryLookup, question).await?;
            if let Some(error) = WriteReply(reply.body()).first_error() {
                return Err(Refusal::of_write_error(error.as_doc()).into());
            }
            own.extend(WriteReply(reply.body()).upserted().filter_map(|(at, _)| positions.get(at)));
        }
        self.result.count += own.len();
        own.iter().for_each(|at| _ = self.pending.remove(at));
        Ok(own)
    }
}
