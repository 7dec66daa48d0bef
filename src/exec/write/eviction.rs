//! Removing expired documents that hold a unique key which a write wants.

use super::{Attempt, Attempted, MOST_TRIES, Retry, Stop, find, own_transaction::remove};
use crate::{
    doc,
    exec::transaction,
    model::{Key, Period, UniqueIndex, collation_or_simple},
    plan::{ERASURE_BATCH, Removal},
    upstream::Role,
    value::{Doc, DocBuf, filter::both},
    wire::Code,
};

/// The removal of the expired documents of `period` that match `holders`.
pub struct Eviction<'e> {
    pub period: &'e Period,
    pub holders: DocBuf,
    pub collation: Option<Doc<'e>>,
    /// It is part of the client's transaction. After a duplicate key it cannot be, since that has ended the transaction.
    pub within: bool,
}

impl Eviction<'_> {
    /// Says whether there were any.
    pub async fn run(&self, attempt: &mut Attempt<'_, '_>) -> Attempted<bool> {
        let (routing, current, name) = (attempt.cx.routing, attempt.cx.current, &self.period.name);
        let Some(expired) = routing.expired(self.period) else { return Ok(false) };
        let sets_aside = attempt.cx.sets_aside();
        let search = doc! {
            "find": name,
            "filter": both(self.holders.as_doc(), Some(expired.as_doc())),
            "projection": (!sets_aside).then(|| doc! { "_id": 1 }),
            "collation": collation_or_simple(self.collation),
            "batchSize": ERASURE_BATCH,
            "singleBatch": true,
        };
        let (role, mut any, mut misses) = (if self.within { Role::Read } else { Role::NoSession }, false, 0);
        while misses < MOST_TRIES {
            let found = attempt.call.exchange.run(role, search.clone()).await.map_err(Stop::of_read)?;
            let rows = found.body().doc("cursor").unwrap_or(Doc::EMPTY).array("firstBatch");
            let removal = match &current.aside {
                _ if rows.is_empty() => return Ok(any),
                _ if !sets_aside => Removal::new(name, rows.docs(), expired.as_doc(), Doc::EMPTY),
                Some(aside) => Removal::to_aside(name, rows.docs(), &aside.name),
                None => return Err(Stop::Retry(Retry::OpenAside)),
            };
            let removed = remove(attempt, self.period, removal, self.within).await?;
            if sets_aside {
                metrics::counter!("mongoroll_set_aside_documents_total").increment(removed as u64);
            }
            (any, misses) = (true, misses + usize::from(removed == 0));
        }
        Ok(false)
    }
}

/// Removes the expired holder in `period` of the key in a duplicate-key `error`, and says whether there was one. Where
/// the key cannot be searched for, all that has expired goes.
pub async fn evict_named(attempt: &mut Attempt<'_, '_>, period: &Period, error: Doc<'_>) -> Attempted<bool> {
    let holders = holders_named(error).unwrap_or_default();
    Eviction { period, holders, collation: None, within: false }.run(attempt).await
}

/// Ends the attempt for a retry, unless `error` is no duplicate key or a live document holds that key. The first
/// duplicate is retried even then, since it may be that of a racing upsert.
pub async fn retry_false_duplicate(attempt: &mut Attempt<'_, '_>, period: &Period, error: Doc<'_>) -> Attempted<()> {
    if !Code::DuplicateKey.is_in(error) {
        return Ok(());
    }
    let evicted = evict_named(attempt, period, error).await?;
    if attempt.cx.in_transaction {
        return if evicted { Err(transaction::conflict("an expired document held its key").into()) } else { Ok(()) };
    }
    attempt.progress.duplicates += usize::from(!evicted);
    let (routing, tries) = (attempt.cx.routing, attempt.progress.duplicates);
    let mut is_false = evicted || tries == 1;
    // Another writer may have just removed an expired holder.
    if let Some(holders) =
        holders_named(error).filter(|_| !is_false && tries < MOST_TRIES && routing.expired(period).is_some())
    {
        let find = doc! { "find": &period.name, "filter": routing.live(period, holders.as_doc()), "limit": 1 };
        is_false = find::rows(attempt, find.with("projection", doc! { "_id": 1 })).await?.is_empty();
    }
    if is_false { Err(Stop::AGAIN) } else { Ok(()) }
}

/// A filter for the holders of the key in a duplicate-key error, unless that is a collation key or is not told.
fn holders_named(error: Doc) -> Option<DocBuf> {
    let index = UniqueIndex::new(doc! { "key": error.get("keyPattern") }.as_doc());
    let key: Key = error.doc("keyValue")?.values().collect();
    let is_collated = error.str("errmsg").is_some_and(|message| message.contains(" collation: "));
    (!key.is_empty() && key.len() == index.fields.len() && !is_collated).then(|| index.holders_of(&[&key]))
}
