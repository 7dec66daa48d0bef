//! Inserts: probe the closed periods that may hold a key, then write to the target period.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use bson::oid::ObjectId;

use super::{
    attempt::{Attempt, Step},
    executor::Executor,
    find,
    stop::{Attempted, MOST_TRIES, Stop},
    unique::{KeyProbe, duplicate_error},
};
use crate::{
    doc,
    exec::{Call, Result, refused_document},
    model::Period,
    plan::{
        insert::{InsertPlan, independent_prefix},
        numbering, retry_record, seeding,
        unique::{IndexProbe, probes_in},
    },
    upstream::{Role, accepted},
    value::{ArrayBuf, Doc, DocBuf, filter::no_match},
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
        let (pending, result) = ((0..self.docs.len()).collect(), BatchResult::default());
        let mut batch = Batch { inserts: self, pending, sent: Vec::new(), tries: HashMap::new(), result };
        let mut executor = Executor::new(call);
        while !batch.pending.is_empty() {
            match executor.run(&mut batch).await {
                Ok(()) => {}
                Err(Stop::Failed(error)) => batch.fail(batch.pending.front().map(|at| (*at, error))),
                Err(Stop::Fault(fault)) => return Err(fault),
            }
        }
        if !batch.result.errors.is_empty() {
            call.exchange.abort_transaction().await?;
        }
        Ok(batch.result)
    }

    fn command(self, collection: &str, ids: impl Iterator<Item = i32> + Clone, retryable: bool) -> DocBuf {
        doc! { "insert": collection, "ordered": self.ordered, "stmtIds": numbering(retryable, ids) }.and(self.options)
    }
}

/// Inserts into a collection that does not roll.
pub async fn relay_inserts(call: &mut Call<'_>, inserts: Inserts<'_>) -> Result<BatchResult> {
    let command = inserts.command(
        call.namespace().collection(),
        inserts.ids.iter().copied(),
        call.request().is_retryable_write(),
    );
    let reply = accepted(call.exchange.send(Role::Write, command, Some(("documents", inserts.docs))).await?)?;
    let reply = WriteReply(reply.body());
    Ok(BatchResult { count: reply.count(), errors: reply.errors().collect(), ..BatchResult::default() })
}

/// What has become of each document. Positions are the client's throughout.
struct Batch<'d> {
    inserts: Inserts<'d>,
    pending: VecDeque<usize>,
    /// The documents of the present backend command.
    sent: Vec<usize>,
    /// How often each has been tried again after a duplicate key.
    tries: HashMap<usize, usize>,
    result: BatchResult,
}

/// The errors of documents, by position.
type Errors = BTreeMap<usize, DocBuf>;

impl Step for Batch<'_> {
    type Output = ();

    /// Sends one backend command.
    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<()> {
        let (Inserts { docs, ids, ordered, .. }, cx) = (self.inserts, attempt.cx);
        let InsertPlan { rolls, target, positions, probes } =
            InsertPlan::new(cx, docs, self.pending.iter().copied(), ordered);
        attempt.request_rolls(rolls)?;
        self.sent = positions;
        let duplicates =
            if probes.is_empty() { Errors::new() } else { Box::pin(self.probe(attempt, &probes, target)).await? };
        if self.sent.is_empty() {
            return Ok(());
        }
        // The server refuses a stand-in where it would have refused the duplicate. So it still authorises the batch,
        // keeps its order, and waits for the write concern.
        let stand_in = (!duplicates.is_empty()).then(refused_document);
        let doc_at =
            |at: &usize| stand_in.as_ref().filter(|_| duplicates.contains_key(at)).map_or(docs[*at], DocBuf::as_doc);
        let sent: Vec<_> = self.sent.iter().map(doc_at).collect();
        let command = self.inserts.command(&target.name, self.sent.iter().map(|at| ids[*at]), cx.is_retryable());
        let reply = accepted(attempt.write(target, true, command, Some(("documents", &sent))).await?)?;

        let reply = WriteReply(reply.body());
        let errors: Errors = reply.errors().filter_map(|(at, error)| Some((*self.sent.get(at)?, error))).collect();
        let first_error = errors.keys().next().copied().filter(|_| ordered);
        let tried = first_error.map_or(self.sent.len(), |first| self.sent.partition_point(|at| *at <= first));
        self.result.count += reply.count();
        self.settle(&self.sent[..tried].iter().copied().filter(|at| !errors.contains_key(at)).collect::<Vec<_>>());
        if errors.is_empty() { Ok(()) } else { Box::pin(self.judge(attempt, target, errors, duplicates, tried)).await }
    }

    fn amend(&mut self, _: &mut Attempted<()>, taken_back: Errors, _: bool) {
        self.result.count -= taken_back.len();
        self.fail(taken_back.into_iter().map(|(at, error)| (self.sent[at], error)).collect::<Vec<_>>());
    }
}

impl<'d> Batch<'d> {
    /// Takes documents, given in order, off the pending ones.
    fn settle(&mut self, done: &[usize]) {
        let reached = self.pending.partition_point(|at| Some(at) <= done.last());
        let kept: Vec<_> = self.pending.drain(..reached).filter(|at| done.binary_search(at).is_err()).collect();
        kept.into_iter().rev().for_each(|at| self.pending.push_front(at));
    }

    fn fail(&mut self, errors: impl IntoIterator<Item = (usize, DocBuf)>) {
        let errors: Errors = errors.into_iter().collect();
        self.settle(&errors.keys().copied().collect::<Vec<_>>());
        self.result.errors.extend(errors);
        if self.inserts.ordered && !self.result.errors.is_empty() {
            self.pending.clear();
        }
    }

    /// Gives the errors of the documents whose keys other periods hold, and leaves in `sent` those that can go now.
    async fn probe<'w>(
        &mut self,
        attempt: &mut Attempt<'w, '_>,
        probes: &[IndexProbe<'w, 'd>],
        target: &'w Period,
    ) -> Attempted<Errors> {
        let (Inserts { options, ordered, .. }, layout) = (self.inserts, attempt.cx.layout());
        let docs: Vec<_> = self.sent.iter().map(|at| self.inserts.docs[*at]).collect();
        let conflicts = KeyProbe::new(&docs, None).before_writing(attempt, probes, target).await?;
        let holders = conflicts.iter().map(|(at, conflict)| (self.sent[*at], conflict.period)).collect();
        if attempt.cx.is_retryable() && !self.settle_retried(attempt, holders).await?.is_empty() {
            self.sent.clear();
        }
        self.sent.truncate(independent_prefix(layout.template.unique(), &docs, &conflicts));

        let validates = layout.altering.is_none() && !options.flag("bypassDocumentValidation");
        let (validator, mut errors) = (layout.template.strict_validator().filter(|_| validates), Errors::new());
        for (at, conflict) in conflicts.range(..self.sent.len()).take(if ordered { 1 } else { usize::MAX }) {
            // The validator's error comes first, and is left to the server. It sees the `_id` that the server adds.
            let stored = docs[*at].to_buf().with("_id", (!docs[*at].has("_id")).then(ObjectId::new));
            if find::satisfies(attempt, stored.as_doc(), validator, layout.template.collation()).await? {
                errors.insert(self.sent[*at], duplicate_error(attempt, conflict).await?);
            }
        }
        let Some(first) = errors.keys().next().filter(|_| !attempt.cx.can.has_exact_errors()) else {
            return Ok(errors);
        };
        // No stand-in is known that this server always refuses, so the duplicates are left out.
        self.sent.retain(|at| ordered && at < first);
        if self.sent.is_empty() {
            attempt.call.authorise_write().await?;
            self.fail(errors);
        }
        Ok(Errors::new())
    }

    /// Fails the documents whose `errors` stand, and leaves the others pending. The first `tried` of those sent were tried.
    async fn judge<'w>(
        &mut self,
        attempt: &mut Attempt<'w, '_>,
        target: &'w Period,
        mut errors: Errors,
        mut duplicates: Errors,
        tried: usize,
    ) -> Attempted<()> {
        let is_duplicate = |error: &DocBuf| Code::DuplicateKey.is_in(error.as_doc());
        if retry_record::is_per_period(attempt.cx) {
            // A retry meets its own document, which has moved here.
            let clashing =
                errors.iter().filter(|(_, error)| is_duplicate(error)).map(|(at, _)| (*at, target)).collect();
            let own = self.settle_retried(attempt, clashing).await?;
            errors.retain(|at, _| !own.contains(at));
        }
        let may_have_expired = !attempt.cx.in_transaction() && attempt.cx.routing.expired(target).is_some();
        let (mut clashes, mut refused, mut is_fenced) = (Vec::new(), Vec::new(), false);
        for (at, error) in errors {
            match duplicates.remove(&at) {
                Some(duplicate) => refused.push((at, duplicate)),
                None if attempt.met_fence(target, error.as_doc()) => is_fenced = true,
                None if may_have_expired && is_duplicate(&error) => clashes.push((at, error)),
                None => refused.push((at, error)),
            }
        }
        self.fail(refused);
        if !clashes.is_empty() {
            // Expired holders go, also those of the keys that an ordered batch has not come to.
            let suspects = clashes.iter().map(|(at, _)| at).chain(&self.sent[tried..]);
            let suspects: Vec<_> = suspects.map(|at| self.inserts.docs[*at]).collect();
            let evicted = KeyProbe::new(&suspects, None).evict(attempt, target).await?;
            // Another writer may have just removed an expired holder, so a clash stands only if a live one is found.
            let clashing = if evicted { &[] } else { &suspects[..clashes.len()] };
            let held =
                KeyProbe::new(clashing, None).run(attempt, &probes_in(attempt.cx.routing, clashing, &[target])).await?;
            for (suspect, (at, error)) in clashes.into_iter().enumerate() {
                let tries = self.tries.entry(at).or_default();
                *tries += usize::from(!evicted);
                if held.contains_key(&suspect) || *tries == MOST_TRIES {
                    self.fail([(at, error)]);
                }
            }
        }
        if is_fenced { Err(attempt.blocked(Some(target))) } else { Ok(()) }
    }

    /// Of documents whose key is held in the given period, counts and gives those that an earlier try has inserted.
    /// An update under the same statement id changes nothing, and is answered from the record of that insert.
    async fn settle_retried(
        &mut self,
        attempt: &mut Attempt<'_, '_>,
        holders: Vec<(usize, &Period)>,
    ) -> Attempted<BTreeSet<usize>> {
        let (template, mut asked) = (&attempt.cx.layout().template, BTreeMap::<&str, Vec<usize>>::new());
        for (at, holder) in holders {
            retry_record::holders_of_insert(attempt.cx, holder)
                .iter()
                .for_each(|period| asked.entry(&period.name).or_default().push(at));
        }
        let mut own = BTreeSet::new();
        for (period, positions) in asked {
            let entry = |at: &usize| {
                let to_shard =
                    template.sharding.as_ref().map(|_| seeding(template.shard_of(self.inserts.docs[*at]).as_doc()));
                doc! { "q": to_shard.unwrap_or_else(no_match), "u": doc! { "$unset": doc! { "none": 1 } } }
            };
            let update = doc! {
                "update": period,
                "updates": positions.iter().map(entry).collect::<ArrayBuf>(),
                "stmtIds": positions.iter().map(|at| self.inserts.ids[*at]).collect::<ArrayBuf>(),
            };
            let reply = attempt.call.exchange.run(Role::RetryLookup, update).await?;
            if let Some(error) = WriteReply(reply.body()).first_error() {
                return Err(Refusal::of_write_error(error.as_doc()).into());
            }
            // The record of an insert reads as that of an upsert.
            own.extend(WriteReply(reply.body()).upserted().filter_map(|(at, _)| positions.get(at)));
        }
        self.result.count += own.len();
        self.settle(&own.iter().copied().collect::<Vec<_>>());
        Ok(own)
    }
}
