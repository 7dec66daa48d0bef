//! Removing what no client can see: expired holders of a key, and what a delete must erase.
//!
//! It happens under the client's rights, and where it can in transactions that change streams leave out.

use super::{
    Attempt, Stall,
    moves::error_of,
    statement::Statement,
    writer::{Writer, for_statement},
};
use crate::{
    array, doc,
    route::{Contents, Period, Selector, both, by_ids, collation_or_simple, is_fence_error},
    upstream::Role,
    value::{ArrayBuf, Doc, DocBuf},
};

/// Documents removed with one command.
pub const BATCH: usize = 1000;
const ROW: &str = "__mongoroll_row";

/// Documents to remove from one collection.
struct Removal<'r> {
    collection: &'r str,
    /// Whose holds it obeys.
    period: &'r Period,
    /// The command that gives the next batch.
    search: DocBuf,
    /// What must still be true of a document when it goes.
    guard: Option<DocBuf>,
    sets_aside: bool,
}

fn search(collection: &str, filter: DocBuf, options: Doc, whole: bool) -> DocBuf {
    let only_id = (!whole).then(|| doc! { "_id": 1 });
    doc! { "find": collection, "filter": filter, "projection": only_id, "batchSize": BATCH, "singleBatch": true }
        .and(options)
}

impl Writer<'_, '_> {
    /// Removes the expired documents of `period` that match `filter`; `within` the client's
    /// transaction, or apart. Says whether there were any.
    pub async fn remove_expired(
        &mut self,
        period: &Period,
        filter: Doc<'_>,
        collation: DocBuf,
        within: bool,
    ) -> Attempt<bool> {
        let (guard, sets_aside) =
            (self.view().layout.rule.expired(self.view().cutoff(period)), self.scope.current.sets_aside());
        let Some(expired) = &guard else { return Ok(false) };
        let options = doc! { "collation": collation };
        let search = search(&period.name, both(filter, Some(expired.as_doc())), options.as_doc(), sets_aside);
        self.remove(Removal { collection: &period.name, period, search, guard, sets_aside }, within).await
    }

    /// Whether anything that has expired can still be on disk.
    pub fn has_unseen(&self) -> bool {
        let (view, layout) = (self.view(), &self.scope.current);
        layout.aside.is_some()
            || !layout.leftovers.is_empty()
            || view.layout.periods.iter().any(|period| view.expired(period).is_some())
    }

    /// Deletes, uncounted, what a `deleteMany` would match if it had not expired.
    pub async fn erase_unseen(&mut self, statement: &Statement<'_>) -> Attempt<()> {
        let options = self.query(statement).arguments.as_doc().only(&["collation", "let"]);
        self.erase(statement.filter, options.as_doc()).await
    }

    /// Deletes the old versions of the documents that the filter `ids` names.
    pub async fn erase_versions(&mut self, ids: DocBuf) -> Attempt<()> {
        self.erase(ids.as_doc(), Doc::EMPTY).await
    }

    async fn erase(&mut self, filter: Doc<'_>, options: Doc<'_>) -> Attempt<()> {
        let (view, layout, within) = (self.view(), &self.scope.current, self.in_transaction());
        let (selector, open) = (Selector::new(&view.layout, filter, options.doc("collation")), view.layout.open());
        let removal =
            |collection, period, search, guard| Removal { collection, period, search, guard, sets_aside: false };
        for period in view.layout.periods.iter().filter(|period| selector.reaches(view, period)) {
            if let Some(expired) = view.expired(period) {
                let search = search(&period.name, both(filter, Some(expired.as_doc())), options, false);
                self.remove(removal(&period.name, period, search, Some(expired)), within).await?;
            }
        }

        // Those that wait to be archived or dropped, with their copies of survivors.
        let waiting = layout.leftovers.iter().filter(|left| left.since > 0 && view.layout.period(&left.name).is_none());
        let waiting = waiting
            .map(|left| (&left.name, left.was_aside))
            .chain(layout.aside.iter().map(|aside| (&aside.name, true)));
        for (name, is_aside) in waiting.collect::<Vec<_>>() {
            let search = if is_aside {
                let unwrapped =
                    doc! { "$mergeObjects": array![format!("${}", Contents::SET_ASIDE), doc! { ROW: "$_id" }] };
                let stages = array![
                    doc! { "$replaceRoot": doc! { "newRoot": unwrapped } },
                    doc! { "$match": filter },
                    doc! { "$limit": BATCH },
                    doc! { "$project": doc! { "_id": format!("${ROW}") } },
                ];
                let collation = options
                    .doc("collation")
                    .or(layout.template.collation())
                    .map(|given| collation_or_simple(Some(given)));
                doc! { "aggregate": name, "pipeline": stages, "cursor": doc! { "batchSize": BATCH + 1 } }
                    .and(options.set("collation", collation).as_doc())
            } else {
                search(name, filter.to_buf(), options, false)
            };
            self.remove(removal(name, open, search, None), within).await?;
        }
        Ok(())
    }

    async fn remove(&mut self, removal: Removal<'_>, within: bool) -> Attempt<bool> {
        let Removal { collection, period, search, guard, sets_aside } = removal;
        let mut any = false;
        loop {
            let found = self
                .call
                .exchange
                .run(if within { Role::Read } else { Role::Aside }, search.clone())
                .await
                .map_err(for_statement)?;
            let rows = found.body().doc("cursor").unwrap_or(Doc::EMPTY).array("firstBatch");
            if rows.is_empty() {
                return Ok(any);
            }
            let (mut commands, mut count) = (Vec::new(), BATCH);
            if sets_aside {
                let aside = self.scope.current.aside.as_ref().ok_or(Stall::OpenAside)?;
                let kept: ArrayBuf = Contents::set_aside(rows.docs());
                count = kept.len();
                commands.push(doc! { "insert": &aside.name, "documents": kept });
            }
            let doomed = both(by_ids(rows.docs().take(count)).as_doc(), guard.as_ref().map(DocBuf::as_doc));
            commands.push(doc! { "delete": collection, "deletes": array![doc! { "q": doomed, "limit": 0 }] });
            let removed = self.write_unseen(period, commands, within).await?;
            if sets_aside {
                metrics::counter!("mongoroll_set_aside_documents_total").increment(count as u64);
            }
            any = true;
            if removed == 0 {
                return Ok(any);
            }
        }
    }

    /// Runs `commands` in turn, and gives the last one's count.
    async fn write_unseen(&mut self, period: &Period, commands: Vec<DocBuf>, within: bool) -> Attempt<i64> {
        if self.has_transactions() && !within {
            return self.in_own_transaction(period, commands).await;
        }
        self.admit(period, false)?;
        let mut count = 0;
        for command in commands {
            let reply = self
                .call
                .exchange
                .run(if within { Role::Write } else { Role::Aside }, command)
                .await
                .map_err(for_statement)?;
            match error_of(&reply) {
                Some(error) if is_fence_error(error, || true) => return Err(self.blocked(None)),
                Some(error) => return Err(super::Stop::Failed(error.without(&["index"]))),
                None => count = reply.body().int("n").unwrap_or(0),
            }
        }
        Ok(count)
    }
}
