//! Removing what no client can see: expired holders of a key, and what a delete must erase.
//!
//! It happens under the client's rights, and where it can in transactions that change streams leave out.

use super::{
    Attempt, MOST_TRIES, Stall,
    moves::error_of,
    statement::Statement,
    writer::{Writer, for_statement},
};
use crate::{
    array, doc,
    exec::{cursor::drain, unsupported},
    model::{Contents, Period, is_fence_error},
    plan::{Removal, Selector, pipeline::mentions},
    upstream::Role,
    value::{Doc, DocBuf, filter::both},
};

/// Documents removed with one command.
pub const BATCH: usize = 1000;
const ROW: &str = "__mongoroll_row";

/// The command that finds the rows in which matches of `filter` are set aside.
fn aside_search(name: &str, filter: Doc, options: Doc, collation: Option<Doc>) -> Attempt<DocBuf> {
    if mentions(filter.into(), &|value| value.as_doc().is_some_and(|doc| doc.has("$text") || doc.has("$where"))) {
        let cause =
            "deleteMany by $text or $where while expired documents are set aside; find the _ids, and delete by those";
        return Err(super::Stop::Failed(unsupported(cause).0));
    }
    let unwrapped = doc! { "$mergeObjects": array![format!("${}", Contents::SET_ASIDE), doc! { ROW: "$_id" }] };
    let stages = array![
        doc! { "$replaceRoot": doc! { "newRoot": unwrapped } },
        doc! { "$match": filter },
        doc! { "$project": doc! { "_id": format!("${ROW}") } },
    ];
    let options = options.set("collation", options.doc("collation").or(collation));
    Ok(doc! { "aggregate": name, "pipeline": stages, "cursor": doc! { "batchSize": i32::MAX } }.and(options.as_doc()))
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
        let Some(expired) = self.routing().layout.rule.expired(self.routing().cutoff(period)) else { return Ok(false) };
        let (sets_aside, mut any, mut misses) = (self.scope.current.sets_aside(), false, 0);
        let search = doc! {
            "find": &period.name,
            "filter": both(filter, Some(expired.as_doc())),
            "projection": (!sets_aside).then(|| doc! { "_id": 1 }),
            "collation": collation,
            "batchSize": BATCH,
            "singleBatch": true,
        };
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
            let removal = match sets_aside {
                true => {
                    let aside = self.scope.current.aside.as_ref().ok_or(Stall::OpenAside)?;
                    Removal::to_aside(&period.name, rows.docs(), &aside.name)
                }
                false => Removal::new(&period.name, rows.docs(), expired.as_doc(), Doc::EMPTY),
            };
            let removed = self.write_unseen(period, removal, within).await?;
            if sets_aside {
                metrics::counter!("mongoroll_set_aside_documents_total").increment(removed.unsigned_abs());
            }
            (any, misses) = (true, misses + usize::from(removed == 0));
            if misses == MOST_TRIES {
                return Ok(false);
            }
        }
    }

    /// Whether anything that has expired can still be on disk.
    pub fn has_unseen(&self) -> bool {
        let (routing, layout) = (self.routing(), &self.scope.current);
        layout.aside.is_some()
            || !layout.retired.is_empty()
            || routing.layout.periods.iter().any(|period| routing.expired(period).is_some())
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
        let (routing, layout) = (self.routing(), &self.scope.current);
        let (selector, open) =
            (Selector::new(&routing.layout, filter, options.doc("collation")), routing.layout.open());
        // Each collection, the period whose holds it obeys, its search, and what must still be true at the delete.
        let search = |name, period, filter: DocBuf| {
            let find = doc! { "find": name, "filter": &filter, "projection": doc! { "_id": 1 }, "batchSize": i32::MAX };
            (name, period, find.and(options), filter)
        };
        let mut searches = Vec::new();
        for period in routing.layout.periods.iter().filter(|period| selector.reaches(routing, period)) {
            let expired = routing.expired(period).map(|expired| both(filter, Some(expired.as_doc())));
            searches.extend(expired.map(|expired| search(&period.name, period, expired)));
        }
        // Those that wait to be archived or dropped, with their copies of survivors.
        let mut asides: Vec<_> = layout.aside.iter().map(|aside| &aside.name).collect();
        for left in layout.retired.iter().filter(|left| routing.layout.period(&left.name).is_none()) {
            match left.contents {
                Some(Contents::SetAside) => asides.push(&left.name),
                Some(_) => searches.push(search(&left.name, open, filter.to_buf())),
                None => {}
            }
        }
        for name in asides {
            searches.push((
                name,
                open,
                aside_search(name, filter, options, layout.template.collation())?,
                DocBuf::new(),
            ));
        }
        for (name, period, search, guard) in searches {
            for rows in drain(&mut self.call.exchange, search).await.map_err(for_statement)?.chunks(BATCH) {
                let removal = Removal::new(name, rows.iter().map(DocBuf::as_doc), guard.as_doc(), options);
                self.write_unseen(period, removal, self.in_transaction()).await?;
            }
        }
        Ok(())
    }

    /// Gives how many documents went.
    async fn write_unseen(&mut self, period: &Period, removal: Removal, within: bool) -> Attempt<i64> {
        if self.has_transactions() && !within {
            return self.remove_in_own_transaction(period, removal).await;
        }
        self.admit(period, false)?;
        let mut count = 0;
        for command in removal.commands {
            if self.call.proxy.catalog.has_lapsed(&self.scope.pin) {
                return Err(Stall::Again.into());
            }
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
