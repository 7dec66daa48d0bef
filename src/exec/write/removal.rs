//! Removing what no client can see, uncounted: an erasure removes what matches a delete, and an eviction the expired
//! holders of a unique key that a write wants. Only a document that is still due its delete event gives one.

use super::{Attempt, Attempted, MOST_TRIES, Retry, Stop, WriteStep};
use super::{find, own_transaction::OwnTransaction, pages::matching_ids, search::has_no_rows, search::read_all};
use crate::{
    array, doc,
    exec::{cursor::Source, transaction},
    model::{Events, Key, Period, UniqueIndex, collation_or_simple, is_fence_error},
    plan::delete_events::{Replacements, leaves_transaction, split},
    plan::{ERASURE_BATCH, ErasurePlan, Removal, Statement, owner_of, read::Query},
    upstream::{Role, backend_concern},
    value::filter::{among_ids, both, no_match},
    value::{Doc, DocBuf},
    wire::{Code, Reply, WriteReply},
};

/// The erasure of the expired documents and old versions that match `filter`.
pub struct Erasure<'e> {
    pub filter: Doc<'e>,
    /// The collation and `let`.
    pub options: DocBuf,
}

/// As a step of its own it follows the client's delete.
impl WriteStep for Erasure<'_> {
    type Output = ();

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<()> {
        // The write concern of that delete does not cover what comes after it.
        let must_wait = self.run(attempt).await? > 0 && !attempt.cx.in_transaction;
        attempt.progress.writes += usize::from(must_wait);
        if must_wait && !attempt.progress.defers_concern {
            let nothing = doc! {
                "delete": &attempt.cx.layout().open().name,
                "deletes": array![doc! { "q": no_match(), "limit": 0 }],
                "writeConcern": backend_concern(attempt.call.request(), attempt.cx.can),
            };
            attempt.call.exchange.run(Role::NoSession, nothing).await?;
        }
        Ok(())
    }
}

impl<'e> Erasure<'e> {
    pub fn of(delete: &Statement<'e>) -> Self {
        Erasure { filter: delete.filter, options: delete.query().arguments.as_doc().only(&["collation", "let"]) }
    }

    /// Gives how many documents went.
    pub async fn run(&self, attempt: &mut Attempt<'_, '_>) -> Attempted<usize> {
        Ok(self.run_beside(attempt, &[]).await?.0)
    }

    /// Also gives the replies to `reads`. They go in one round trip with a first look at each collection, most of which
    /// have nothing to erase.
    pub async fn run_beside(&self, attempt: &mut Attempt<'_, '_>, reads: &[DocBuf]) -> Attempted<(usize, Vec<Reply>)> {
        let plans = ErasurePlan::all(attempt.cx, self.filter, self.options.as_doc()).map_err(Stop::unsupported)?;
        let looks =
            if plans.len() + reads.len() > 1 { plans.iter().map(ErasurePlan::first_look).collect() } else { vec![] };
        let mut replies = read_all(attempt, &[&looks[..], reads].concat()).await?;
        let (others, mut erased) = (replies.split_off(looks.len().min(replies.len())), 0);
        for (at, plan) in plans.iter().enumerate() {
            if replies.get(at).map(has_no_rows).transpose()? == Some(true) {
                continue;
            }
            let opened = Source::open(&mut attempt.call.exchange, 0, plan.search.clone(), false).await;
            let mut source = opened.map_err(Stop::of_read)?;
            let removed = erase_rows(attempt, plan, &mut source).await;
            source.cursor.kill(&mut attempt.call.exchange).await?;
            erased += removed?;
        }
        Ok((erased, others))
    }
}

async fn erase_rows(attempt: &mut Attempt<'_, '_>, plan: &ErasurePlan<'_>, source: &mut Source) -> Attempted<usize> {
    let (variables, mut erased) = (plan.search.as_doc().doc("let").unwrap_or(Doc::EMPTY), 0);
    let (current, in_transaction) = (attempt.cx.current, attempt.cx.in_transaction);
    loop {
        for chunk in source.batch().docs().collect::<Vec<_>>().chunks(ERASURE_BATCH) {
            let mut rows = chunk.to_vec();
            if attempt.cx.layout().rule.lineage {
                // Old versions stay for as long as their document does.
                let owners = among_ids(chunk.iter().copied().filter_map(owner_of));
                let (live, _) = matching_ids(attempt, Query::new(owners.as_doc(), doc! {}), 2 * ERASURE_BATCH).await?;
                rows.retain(|row| live.iter().all(|id| Some(id.as_value()) != owner_of(*row)));
            }
            for (rows, events) in split_replaced(attempt, plan.collection, rows, plan.events, in_transaction).await? {
                let removal = Removal::new(plan.collection, rows.into_iter(), plan.guard.as_doc(), variables);
                let within = in_transaction && !leaves_transaction(current, events);
                erased += remove(attempt, plan.period, removal, events, within).await?;
            }
        }
        if !source.is_open() {
            return Ok(erased);
        }
        source.refill(&mut attempt.call.exchange, Some(ERASURE_BATCH)).await.map_err(Stop::of_read)?;
    }
}

/// Splits the expired `rows` of the collection `name`, which would give `events`, as [`Replacements::split`] does.
/// It searches `within` the client's transaction, or outside the session.
async fn split_replaced<'d>(
    attempt: &mut Attempt<'_, '_>,
    name: &str,
    rows: Vec<Doc<'d>>,
    events: Events,
    within: bool,
) -> Attempted<Vec<(Vec<Doc<'d>>, Events)>> {
    if events != Events::Expiry {
        return Ok(if rows.is_empty() { Vec::new() } else { vec![(rows, events)] });
    }
    let (role, mut found) = (if within { Role::Read } else { Role::NoSession }, Vec::new());
    for search in Replacements::searches(attempt.cx.routing, name, &rows) {
        let reply = attempt.call.exchange.run(role, search.find).await.map_err(Stop::of_read)?;
        found.extend(first_batch(&reply).docs().map(Doc::to_buf));
    }
    Ok(Replacements::split(&rows, found))
}

fn first_batch(reply: &Reply) -> Doc<'_> {
    reply.body().doc("cursor").unwrap_or(Doc::EMPTY).array("firstBatch")
}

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
        let Some(expired) = attempt.cx.routing.expired(self.period) else { return Ok(false) };
        let mut any = false;
        for (part, events) in split(attempt.cx.current, &self.period.name, expired.as_doc()) {
            any |= self.remove_matching(attempt, part, events).await?;
        }
        Ok(any)
    }

    async fn remove_matching(&self, attempt: &mut Attempt<'_, '_>, expired: DocBuf, events: Events) -> Attempted<bool> {
        let (current, name, sets_aside) = (attempt.cx.current, &self.period.name, attempt.cx.sets_aside());
        let within = self.within && !leaves_transaction(current, events);
        let search = doc! {
            "find": name,
            "filter": both(self.holders.as_doc(), Some(expired.as_doc())),
            "projection": (!sets_aside).then(|| doc! { "_id": 1 }),
            "collation": collation_or_simple(self.collation),
            "batchSize": ERASURE_BATCH,
            "singleBatch": true,
        };
        let (role, mut any, mut misses) = (if within { Role::Read } else { Role::NoSession }, false, 0);
        while misses < MOST_TRIES {
            let found = attempt.call.exchange.run(role, search.clone()).await.map_err(Stop::of_read)?;
            let (rows, mut removed): (Vec<_>, _) = (first_batch(&found).docs().collect(), 0);
            if rows.is_empty() {
                return Ok(any);
            }
            for (rows, events) in split_replaced(attempt, name, rows, events, within).await? {
                let removal = match &current.aside {
                    _ if !sets_aside => Removal::new(name, rows.into_iter(), expired.as_doc(), Doc::EMPTY),
                    Some(aside) => Removal::to_aside(name, rows.into_iter(), &aside.name),
                    None => return Err(Stop::Retry(Retry::OpenAside)),
                };
                let within = within && !leaves_transaction(current, events);
                removed += remove(attempt, self.period, removal, events, within).await?;
            }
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
    if evicted || tries == 1 {
        return Err(Stop::AGAIN);
    }
    // Another writer may have just removed an expired holder.
    let may_be_gone = tries < MOST_TRIES && routing.expired(period).is_some();
    let Some(holders) = holders_named(error).filter(|_| may_be_gone) else { return Ok(()) };
    let find = doc! { "find": &period.name, "filter": routing.live(period, holders.as_doc()), "limit": 1 };
    let live = find::rows(attempt, find.with("projection", doc! { "_id": 1 })).await?;
    if live.is_empty() { Err(Stop::AGAIN) } else { Ok(()) }
}

/// A filter for the holders of the key in a duplicate-key error, unless that is a collation key or is not told.
fn holders_named(error: Doc) -> Option<DocBuf> {
    let index = UniqueIndex::new(doc! { "key": error.get("keyPattern") }.as_doc());
    let key: Key = error.doc("keyValue")?.values().collect();
    let is_collated = error.str("errmsg").is_some_and(|message| message.contains(" collation: "));
    (!key.is_empty() && key.len() == index.fields.len() && !is_collated).then(|| index.holders_of(&[&key]))
}

/// Removes `rows` from `period`: `within` the client's transaction, or else in one of the proxy's own where there are
/// such. Gives how many documents went: none if another writer has set one of them aside first.
async fn remove(
    attempt: &mut Attempt<'_, '_>,
    period: &Period,
    rows: Removal,
    events: Events,
    within: bool,
) -> Attempted<usize> {
    if events == Events::Expiry && attempt.cx.current.is_batching(&period.name) {
        return Err(attempt.blocked(None));
    }
    attempt.admit(period, false).await?;
    let mut commands = rows.commands(attempt.cx.can).into_iter();
    if attempt.cx.can.has_transactions() && !within {
        let first = [(period, commands.next().unwrap_or_default(), None)];
        let mut transaction = OwnTransaction::begin_all(attempt, events, &first).await?;
        for command in commands {
            transaction = transaction.write(period, command, None).await?;
        }
        let removed = WriteReply(transaction.reply().body()).count();
        return match rows.copies.is_none_or(|copies| copies == removed) {
            true => transaction.commit().await.map(|()| removed),
            false => transaction.abort().await.map(|()| 0),
        };
    }
    let (role, mut removed) = (if within { Role::Write } else { Role::NoSession }, 0);
    for command in commands {
        attempt.check_lease()?;
        let reply = attempt.call.exchange.run(role, command).await.map_err(Stop::of_read)?;
        match WriteReply(reply.body()).first_error() {
            Some(error) if is_fence_error(error.as_doc(), || true) => return Err(attempt.blocked(None)),
            Some(error) => return Err(Stop::Failed(error)),
            None => removed = WriteReply(reply.body()).count(),
        }
    }
    Ok(removed)
}
