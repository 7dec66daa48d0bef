//! `insert`: probe the closed periods that may hold a key, then write to the open one.

use std::collections::BTreeMap;

use bson::oid::ObjectId;

use super::{
    Attempt, MOST_TRIES,
    insertion::Insertion,
    probe::Conflicts,
    statement::{numbering, statement_ids},
    work::Work,
    writer::Writer,
};
use crate::{
    doc,
    exec::{Call, Result, refused_document},
    model::{Period, Placement},
    plan::Home,
    upstream::accepted,
    value::{Doc, DocBuf},
    wire::{Code, MAX_FRAME},
};

/// Leaves room in a message for the statement ids.
const RUN_BYTES: usize = MAX_FRAME - (4 << 20);
/// Bounds the work of ordering conflicts on several unique indexes.
const RUN_WITH_KEYS: usize = 1000;

pub async fn insert(call: &mut Call<'_>) -> Result<DocBuf> {
    let request = call.request();
    let docs = request.message.documents("documents").unwrap_or_default();
    let stamped: Option<Vec<_>> = call.stamp().map(|stamp| docs.iter().map(|doc| stamp.document(*doc)).collect());
    let docs = stamped.as_ref().map_or(docs, |stamped| stamped.iter().map(DocBuf::as_doc).collect());
    let Some(ids) = statement_ids(request.body(), docs.len()) else { return Err(Box::pin(call.malformed()).await) };
    let mut insertion = Insertion::new(&docs, &ids, super::batch::is_ordered(request));
    insertion.run(call, &mut Work::new(request.arguments(&["documents", "ordered", "stmtId", "stmtIds"]))).await?;
    Ok(doc! { "n": insertion.inserted, "writeErrors": super::batch::write_errors(call, &insertion.errors) })
}

impl<'w> Writer<'w, '_> {
    /// The next documents that go to one period.
    fn next_run(&self, batch: &Insertion) -> Attempt<(&'w Period, Vec<usize>)> {
        let (routing, layout) = (self.routing(), &self.routing().layout);
        let home_of = |at: &usize| routing.home_of(batch.docs[*at]);
        let home = self.settle_on(batch.pending.front().map_or(Home::In(layout.open()), home_of))?;
        let belongs = |at: &usize| self.settle_on(home_of(at)).is_ok_and(|period| period.name == home.name);
        let most = if layout.template.unique().len() > 1 && self.has_rivals(home) { RUN_WITH_KEYS } else { usize::MAX };
        let mut bytes = 0;
        let fits = |at: &usize| {
            let is_first = bytes == 0;
            bytes += batch.docs[*at].bytes().len();
            is_first || bytes <= RUN_BYTES
        };
        let pending = batch.pending.iter().copied();
        let run = match batch.ordered || layout.rule.placement == Placement::Current {
            true => pending.take_while(belongs).take(most).take_while(fits).collect(),
            false => pending.take(10 * RUN_WITH_KEYS).filter(belongs).take(most).take_while(fits).collect(),
        };
        Ok((home, run))
    }

    /// Sends the next run of `batch`, and settles what comes of it.
    pub async fn insert(&mut self, batch: &mut Insertion<'_>) -> Attempt<()> {
        batch.landed.clear();
        let (home, mut run) = self.next_run(batch)?;
        let mut docs: Vec<_> = run.iter().map(|at| batch.docs[*at]).collect();
        let conflicts = self.conflicts(&docs, home, None).await?;
        if self.call.request().is_retryable_write() && !conflicts.is_empty() {
            // A retry finds its own documents.
            let holders = conflicts.iter().map(|(place, conflict)| (run[*place], conflict.period.as_str()));
            if !Box::pin(self.settle_recalled(batch, holders.collect())).await?.is_empty() {
                return Ok(());
            }
        }
        let mut duplicates = BTreeMap::new();
        if !conflicts.is_empty() {
            run.truncate(self.unentangled(&docs, &conflicts));
            docs.truncate(run.len());
            duplicates = Box::pin(self.duplicates(batch, &run, conflicts)).await?;
        }
        if !duplicates.is_empty() && !self.call.exchange.can().has_exact_errors() {
            // No document is known that this server always refuses, so the duplicates are left out.
            let first = duplicates.keys().next().copied().filter(|_| batch.ordered).unwrap_or(0);
            if first == 0 {
                self.call.authorise_write().await?;
                batch.fail(duplicates.into_iter().map(|(place, error)| (run[place], error)).collect());
                return Ok(());
            }
            run.truncate(first);
            docs.truncate(first);
            duplicates.clear();
        }
        // The server refuses a stand-in where it would have refused the duplicate. So it still
        // authorises the batch, keeps its order, and waits for the write concern.
        let stand_in = (!duplicates.is_empty()).then(refused_document).unwrap_or_default();
        duplicates.keys().for_each(|place| docs[*place] = stand_in.as_doc());
        let ids = numbering(self.call.request().is_retryable_write(), run.iter().map(|at| batch.ids[*at]));
        let command =
            doc! { "insert": &home.name, "ordered": batch.ordered, "stmtIds": ids }.and(self.work.options.as_doc());
        let reply = accepted(self.write(home, true, command, Some(("documents", &docs))).await?)?;

        let errors =
            reply.body().array("writeErrors").docs().filter_map(|error| Some((error.int("index")? as usize, error)));
        let mut errors: BTreeMap<_, _> = errors.filter(|(place, _)| *place < run.len()).collect();
        let tried = errors.keys().next().filter(|_| batch.ordered).map_or(run.len(), |place| place + 1);
        batch.inserted += reply.body().int("n").unwrap_or(0) as usize;
        batch.landed = (0..tried).filter(|place| !errors.contains_key(place)).map(|place| run[place]).collect();
        batch.settle(&batch.landed.clone());

        if !errors.is_empty() && self.has_local_records() {
            // A retry meets its own document, which has moved here.
            let clashing = errors.iter().filter(|(_, error)| Code::DuplicateKey.is_in(**error));
            let holders = clashing.map(|(place, _)| (run[*place], home.name.as_str())).collect();
            let own = Box::pin(self.settle_recalled(batch, holders)).await?;
            errors.retain(|place, _| own.binary_search(&run[*place]).is_err());
        }
        let may_have_expired = !self.in_transaction() && self.routing().expired(home).is_some();
        let (mut clashes, mut refused, mut is_fenced) = (Vec::new(), Vec::new(), false);
        for (place, error) in errors {
            match duplicates.remove(&place) {
                Some(duplicate) => refused.push((run[place], duplicate)),
                None if self.met_fence(home, error) => is_fenced = true,
                None if may_have_expired && Code::DuplicateKey.is_in(error) => {
                    clashes.push((run[place], error.without(&["index"])))
                }
                None => refused.push((run[place], error.without(&["index"]))),
            }
        }
        batch.fail(refused);
        if !clashes.is_empty() {
            Box::pin(self.judge_clashes(batch, home, clashes, &run[tried..])).await?;
        }
        if is_fenced { Err(self.blocked(Some(home))) } else { Ok(()) }
    }

    /// Of documents whose key is held in the given period, counts and gives those that this write has inserted before.
    async fn settle_recalled(&mut self, batch: &mut Insertion<'_>, holders: Vec<(usize, &str)>) -> Attempt<Vec<usize>> {
        let inserts = holders.iter().map(|(at, holder)| (batch.ids[*at], batch.docs[*at], *holder));
        let done = self.inserted_before(inserts.collect()).await?;
        let own: Vec<_> = holders.iter().map(|(at, _)| *at).filter(|at| done.contains(&batch.ids[*at])).collect();
        batch.inserted += own.len();
        batch.settle(&own);
        Ok(own)
    }

    /// Fails the documents whose duplicate in `home` is live. The others stay pending, and expired holders of their
    /// keys and of those of the `untried` go.
    async fn judge_clashes(
        &mut self,
        batch: &mut Insertion<'_>,
        home: &Period,
        mut clashes: Vec<(usize, DocBuf)>,
        untried: &[usize],
    ) -> Attempt<()> {
        let suspects: Vec<_> = clashes.iter().map(|(at, _)| at).chain(untried).map(|at| batch.docs[*at]).collect();
        let evicted = self.evict_for(home, &suspects).await?;
        // Another writer may have just deleted an expired holder, so a clash stands only if a live one is found.
        let mut held = Conflicts::new();
        if !evicted {
            self.probe(&suspects[..clashes.len()], &[home], None, &mut held).await?;
        }
        let mut places = 0..;
        clashes.retain(|(at, _)| {
            let tries = batch.retried.entry(*at).or_default();
            *tries += usize::from(!evicted);
            places.next().is_some_and(|place| held.contains_key(&place)) || *tries == MOST_TRIES
        });
        batch.fail(clashes);
        Ok(())
    }

    /// How many of `docs` can go in one command. One whose conflict the server might not report
    /// first, because an earlier one takes another of its keys, waits for the next.
    fn unentangled(&self, docs: &[Doc], conflicts: &Conflicts) -> usize {
        let indexes = self.routing().layout.template.unique();
        if indexes.len() == 1 {
            return docs.len();
        }
        let keys: Vec<Vec<_>> = indexes.iter().map(|index| docs.iter().map(|doc| index.keys(*doc)).collect()).collect();
        let is_entangled = |place: usize, rank: usize| {
            let earlier = |keys: &[Vec<_>]| {
                (0..place)
                    .filter(|other| !conflicts.contains_key(other))
                    .flat_map(|other| keys[other].clone())
                    .collect::<Vec<_>>()
            };
            indexes[..=rank].iter().zip(&keys).any(|(index, keys)| {
                earlier(keys).iter().any(|other| keys[place].iter().any(|key| index.may_equal(key, other)))
            })
        };
        conflicts
            .iter()
            .find(|(place, conflict)| conflict.rank > 0 && is_entangled(**place, conflict.rank))
            .map_or(docs.len(), |(place, _)| *place)
    }

    /// The errors of the conflicts that stand. One that fails the validator gets that error first,
    /// which is left to the server.
    async fn duplicates(
        &mut self,
        batch: &Insertion<'_>,
        run: &[usize],
        mut conflicts: Conflicts<'_>,
    ) -> Attempt<BTreeMap<usize, DocBuf>> {
        conflicts.retain(|place, _| *place < run.len());
        let layout = &self.routing().layout;
        let validates = layout.altering.is_none() && !self.work.options.as_doc().flag("bypassDocumentValidation");
        let validator = layout.template.strict_validator().filter(|_| validates);
        let mut errors = BTreeMap::new();
        for (place, conflict) in conflicts.iter().take(if batch.ordered { 1 } else { usize::MAX }) {
            let doc = batch.docs[run[*place]];
            // The validator sees the `_id` that the server adds.
            let stored = doc.to_buf().with("_id", (!doc.has("_id")).then(ObjectId::new));
            if self.satisfies(stored.as_doc(), validator, layout.template.collation()).await? {
                errors.insert(*place, self.duplicate(conflict).await?);
            }
        }
        Ok(errors)
    }
}
