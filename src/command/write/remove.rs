//! Removing what no client can see: expired holders of a key, and what a delete must erase.
//!
//! It happens under the client's rights, and where it can in transactions that change streams leave out.

use super::{
    Attempt, MOST_TRIES, Stall,
    many::ids_only,
    moves::error_of,
    statement::Statement,
    writer::{Writer, for_statement},
};
use crate::{
    array, doc,
    exec::unsupported,
    model::{Contents, Period, is_fence_error},
    plan::{Removal, Selector, pipeline::mentions},
    upstream::Role,
    value::{
        Doc, DocBuf,
        filter::{among_ids, both, no_match},
    },
};

/// Documents removed with one command.
pub const BATCH: usize = 1000;
const ROW: &str = "__mongoroll_row";
/// The field in which a row that was set aside gives the `_id` of its document.
const OWNER: &str = "owner";

/// The command that finds the rows in which matches of `filter` are set aside.
fn aside_search(name: &str, filter: Doc, options: Doc, collation: Option<Doc>, batch: usize) -> Attempt<DocBuf> {
    if mentions(filter.into(), &|value| value.as_doc().is_some_and(|doc| doc.has("$text") || doc.has("$where"))) {
        let cause =
            "deleteMany by $text or $where while expired documents are set aside; find the _ids, and delete by those";
        return Err(super::Stop::Failed(unsupported(cause).0));
    }
    let unwrapped = doc! { "$mergeObjects": array![format!("${}", Contents::SET_ASIDE), doc! { ROW: "$_id" }] };
    let stages = array![
        doc! { "$replaceRoot": doc! { "newRoot": unwrapped } },
        doc! { "$match": filter },
        doc! { "$project": doc! { "_id": format!("${ROW}"), OWNER: "$_id" } },
    ];
    let options = options.set("collation", options.doc("collation").or(collation));
    Ok(doc! { "aggregate": name, "pipeline": stages, "cursor": doc! { "batchSize": batch } }.and(options.as_doc()))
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
        let sets_aside = self.scope.current.sets_aside() || self.routing().is_clock_in_doubt();
        let (mut any, mut misses) = (false, 0);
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
        self.erase(statement.filter, options.as_doc()).await.map(drop)
    }

    /// Deletes the old versions of those documents that the filter `ids` names and that have been deleted.
    pub async fn erase_versions(&mut self, ids: Doc<'_>) -> Attempt<()> {
        if self.erase(ids, Doc::EMPTY).await? > 0 && !self.in_transaction() {
            // The client's delete came first, so its write concern does not cover these.
            let nothing = doc! {
                "delete": &self.routing().layout.open().name,
                "deletes": array![doc! { "q": no_match(), "limit": 0 }],
                "writeConcern": self.call.request().write_concern,
            };
            self.call.exchange.run(Role::Aside, nothing).await?;
        }
        Ok(())
    }

    async fn erase(&mut self, filter: Doc<'_>, options: Doc<'_>) -> Attempt<i64> {
        let (routing, layout) = (self.routing(), &self.scope.current);
        let (selector, open) =
            (Selector::new(&routing.layout, filter, options.doc("collation")), routing.layout.open());
        // Amazon DocumentDB has no `getMore` in a transaction.
        let batch = if self.in_transaction() { i32::MAX as usize } else { BATCH };
        // The delete goes by the `_id` index, which these would rule out. No client can change an expired document.
        let needs_index = |doc: Doc| ["$text", "$near", "$nearSphere", "$geoNear"].iter().any(|name| doc.has(name));
        let can_repeat =
            !options.has("collation") && !mentions(filter.into(), &|value| value.as_doc().is_some_and(needs_index));
        // Each collection, the period whose holds it obeys, its search, and what must still be true at the delete.
        let search = |name, period, expired: Option<Doc>| {
            let find = doc! { "find": name, "filter": both(filter, expired), "projection": doc! { "_id": 1 }, "batchSize": batch };
            (name, period, find.and(options), both(if can_repeat { filter } else { Doc::EMPTY }, expired))
        };
        let mut searches = Vec::new();
        for period in routing.layout.periods.iter().filter(|period| selector.reaches(routing, period)) {
            searches
                .extend(routing.expired(period).map(|expired| search(&period.name, period, Some(expired.as_doc()))));
        }
        // Those that wait to be archived or dropped, with their copies of survivors.
        let mut asides: Vec<_> = layout.aside.iter().map(|aside| &aside.name).collect();
        for left in layout.retired.iter().filter(|left| routing.layout.period(&left.name).is_none()) {
            match left.contents {
                Some(Contents::SetAside) => asides.push(&left.name),
                Some(_) => searches.push(search(&left.name, open, None)),
                None => {}
            }
        }
        for name in asides {
            searches.push((
                name,
                open,
                aside_search(name, filter, options, layout.template.collation(), batch)?,
                DocBuf::new(),
            ));
        }
        let mut erased = 0;
        for (name, period, search, guard) in searches {
            let mut reply = self.call.exchange.run(Role::Read, search).await.map_err(for_statement)?;
            loop {
                let cursor = reply.body().doc("cursor").unwrap_or(Doc::EMPTY);
                let rows: Vec<_> = cursor.array("firstBatch").docs().chain(cursor.array("nextBatch").docs()).collect();
                let removed = self.erase_rows(name, period, &rows, guard.as_doc(), options).await;
                let id = cursor.int("id").unwrap_or(0);
                if removed.is_err() && id != 0 {
                    self.call
                        .exchange
                        .send(Role::Cursor, doc! { "killCursors": name, "cursors": array![id] }, None)
                        .await?;
                }
                erased += removed?;
                if id == 0 {
                    break;
                }
                let more = doc! { "getMore": id, "collection": name, "batchSize": batch };
                reply = self.call.exchange.run(Role::Cursor, more).await.map_err(for_statement)?;
            }
        }
        Ok(erased)
    }

    async fn erase_rows(
        &mut self,
        name: &str,
        period: &Period,
        rows: &[Doc<'_>],
        guard: Doc<'_>,
        options: Doc<'_>,
    ) -> Attempt<i64> {
        let mut erased = 0;
        for chunk in rows.chunks(BATCH) {
            let mut rows = chunk.to_vec();
            if self.routing().layout.rule.lineage {
                // Old versions stay for as long as their document does.
                let owners = among_ids(chunk.iter().filter_map(|row| row.get(OWNER).or(row.get("_id"))));
                let (live, _) = self.unordered_ids(ids_only(owners.as_doc(), DocBuf::new())).await?;
                rows.retain(|row| live.iter().all(|id| Some(id.as_value()) != row.get(OWNER).or(row.get("_id"))));
            }
            if !rows.is_empty() {
                let removal = Removal::new(name, rows.into_iter(), guard, options.doc("let").unwrap_or(Doc::EMPTY));
                erased += self.write_unseen(period, removal, self.in_transaction()).await?;
            }
        }
        Ok(erased)
    }

    /// Gives how many documents went.
    async fn write_unseen(&mut self, period: &Period, removal: Removal, within: bool) -> Attempt<i64> {
        if self.has_transactions() && !within {
            return self.remove_in_own_transaction(period, removal).await;
        }
        self.admit(period, false)?;
        let mut count = 0;
        for command in removal.commands(self.call.exchange.can()) {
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
