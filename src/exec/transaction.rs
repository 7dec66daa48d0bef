//! Client transactions. One keeps the layouts that it began with, and never rolls or moves.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use dashmap::DashMap;

use super::{Call, Result, write::through_election};
use crate::{
    catalog::{Level, Marked, Pin},
    model::{Layout, Namespace, Period, Slot},
    plan::Routing,
    value::{DocBuf, Millis, ValueBuf},
    wire::{Code, Refusal},
};

/// Twice the server's default limit on a transaction's life.
const ABANDONED_AFTER: Duration = Duration::from_secs(120);
/// How long a transaction waits for a roll or a retirement to end before it touches the collection.
const FENCE_WAIT: Duration = Duration::from_secs(1);

/// More than the server accepts.
const LONGEST_SESSION_ID: usize = 256;

struct Transaction {
    number: i64,
    pin: Pin,
    /// The layouts that were found to hold for this transaction's snapshot.
    touched: Vec<Arc<Layout>>,
    /// The periods that its writes would have rolled to.
    deferred_rolls: Vec<(Namespace, Slot)>,
    /// None until it writes to a rolling collection. Its marks must stay until it has ended.
    marks: Option<Vec<Marked>>,
    used: Instant,
    /// A statement has failed half way, and the server did not run the abort. It must never commit.
    is_doomed: bool,
}

impl Transaction {
    /// To be called when it can no longer commit, or has.
    fn end_marks(self) {
        self.marks.into_iter().flatten().for_each(Marked::end);
    }
}

/// By user and session, as the server has them.
#[derive(Default)]
pub struct Transactions(DashMap<Vec<u8>, Transaction>);

impl Transactions {
    pub fn expire(&self) {
        self.0.retain(|_, transaction| transaction.used.elapsed() < ABANDONED_AFTER);
    }
}

/// What the request's transaction is kept under, and its number.
pub type Key = (Vec<u8>, i64);

pub async fn key_of(call: &mut Call<'_>) -> Result<Option<Key>> {
    let (user, request) = (call.exchange.link.user().await?, call.request());
    let session = request.session.filter(|session| session.bytes.len() <= LONGEST_SESSION_ID);
    Ok(session
        .map(|session| [&user, session.bytes].concat())
        .zip(request.txn_number.and_then(|number| number.as_int())))
}

fn with<T>(call: &Call, use_it: impl FnOnce(&mut Transaction) -> T) -> Option<T> {
    let (key, number) = call.transaction.as_ref()?;
    let mut transaction = call.proxy.transactions.0.get_mut(key).filter(|transaction| transaction.number == *number)?;
    transaction.used = Instant::now();
    Some(use_it(&mut transaction))
}

fn remove(call: &Call) -> Option<Transaction> {
    let (key, number) = call.transaction.as_ref()?;
    Some(call.proxy.transactions.0.remove_if(key, |_, transaction| transaction.number == *number)?.1)
}

/// Notes a roll to make once the transaction has committed.
pub fn defer_roll(call: &Call, slot: Slot) {
    let roll = (call.namespace(), slot);
    with(call, |transaction| {
        transaction.deferred_rolls.extend((!transaction.deferred_rolls.contains(&roll)).then_some(roll))
    });
}

/// Notes that the transaction has written under `marks`, which may be none.
pub fn note_write(call: &Call, marks: Vec<Marked>) {
    with(call, |transaction| {
        let kept = transaction.marks.get_or_insert_default();
        for marked in marks {
            if kept.iter().any(|other| other.is(&marked)) { marked.end() } else { kept.push(marked) }
        }
    });
}

/// A statement that the user may not run leaves the transaction open, but must have no effect here.
/// One that fails to start a transaction leaves none.
pub fn refused(call: &Call) {
    if call.request().start_transaction.is_some() {
        remove(call).into_iter().for_each(Transaction::end_marks);
    }
    with(call, |transaction| transaction.deferred_rolls.clear());
}

/// Keeps a transaction that the proxy could not abort from going on.
pub fn doom(call: &Call) {
    with(call, |transaction| transaction.is_doomed = true);
}

/// Refuses all but the abort of a doomed transaction, as the server would had it been aborted.
pub fn check_not_doomed(call: &Call) -> Result<(), Refusal> {
    match call.request().name != "abortTransaction" && with(call, |transaction| transaction.is_doomed) == Some(true) {
        true => Err(Code::NoSuchTransaction.refuse("the transaction has been aborted").transient()),
        false => Ok(()),
    }
}

/// The error after which a driver runs the whole transaction again.
pub fn conflict(cause: &str) -> Refusal {
    Code::WriteConflict
        .refuse(format!("the transaction met a change to a rolling collection: {cause}. Retry the transaction."))
        .transient()
}

/// Pins the catalog for a transaction's first statement, whatever collection that is on.
pub async fn begin(call: &Call<'_>) -> Result<()> {
    let Some((key, number)) = call.transaction.clone() else { return Ok(()) };
    let pin = call.pin_catalog(None, Level::Read).await?;
    let transaction = Transaction {
        number,
        pin,
        touched: Vec::new(),
        deferred_rolls: Vec::new(),
        marks: None,
        used: Instant::now(),
        is_doomed: false,
    };
    let transactions = &call.proxy.transactions.0;
    // The server will refuse an old number, and the newer transaction goes on.
    if transactions.get(&key).is_none_or(|other| other.number <= number) {
        transactions.insert(key, transaction).into_iter().for_each(Transaction::end_marks);
    }
    Ok(())
}

/// A transaction that has touched a period keeps a fence on it from being raised or lifted. So before it first touches
/// a collection, it waits for a fence to go by, and for the end of a drain.
pub async fn wait_for_maintenance(call: &Call<'_>) {
    let (namespace, catalog, started) = (call.namespace(), &call.proxy.catalog, Instant::now());
    let is_touched =
        |transaction: &mut Transaction| transaction.touched.iter().any(|layout| layout.namespace == namespace);
    if !call.exchange.is_before_transaction() && with(call, is_touched) != Some(false) {
        return;
    }
    let drains = |layout: &Layout| layout.delay.is_some_and(|delay| delay.drains_transactions(catalog.upstream.now()));
    let must_wait = |layout: &Arc<Layout>| {
        let is_fenced = layout.is_fencing() || layout.periods.iter().any(Period::is_blocked);
        // A transaction that another collection's drain waits for must go on, or two drains would wait for each other.
        let is_awaited = || {
            with(call, |own| {
                own.touched.iter().filter_map(|other| catalog.layout(&other.namespace)).any(|other| drains(&other))
            })
        };
        ((drains(layout) && is_awaited() != Some(true)) || (is_fenced && started.elapsed() < FENCE_WAIT))
            && call.exchange.time_left().is_ok()
    };
    while let Some(layout) = catalog.layout(&namespace).filter(must_wait) {
        call.in_time(catalog.changed(&namespace, layout.version, FENCE_WAIT / 10)).await.ok();
    }
}

/// The routing by which a statement of a transaction works, given the `current` layout.
pub async fn routing(call: &Call<'_>, current: &Arc<Layout>, now: Millis) -> Result<Routing> {
    let is_first = call.exchange.is_before_transaction();
    if is_first {
        begin(call).await?;
    }
    let pinned = with(call, |transaction| {
        if let Some(layout) = transaction.touched.iter().find(|layout| layout.namespace == current.namespace) {
            return Some(if layout.is_base_only() && current.is_base_only() { current } else { layout }.clone());
        }
        let layout = match transaction.pin.snapshot.layout(&current.namespace) {
            _ if is_first || current.is_base_only() => current,
            layout => layout.filter(|layout| layout.routing_version == current.routing_version)?,
        };
        transaction.touched.push(layout.clone());
        Some(layout.clone())
    });
    let unknown = || {
        Code::NoSuchTransaction
            .refuse("this proxy has no such transaction in progress; all its statements must go through one proxy")
            .transient()
    };
    let layout = pinned.ok_or_else(unknown)?.ok_or_else(|| conflict("it rolled since the transaction began"))?;
    // Without a snapshot, the transaction would see documents move in ways that its layout does not allow for.
    let is_outdated = || layout.open().name != current.open().name || layout.moves_since != current.moves_since;
    if !call.exchange.can().has_snapshot_transactions() && is_outdated() {
        return Err(conflict("it rolled, or documents began to move, since the transaction began").into());
    }
    // The transaction itself may have changed times in a period whose zone bounded them when it began.
    let is_unbounded = current.periods.iter().any(|period| period.unbounded_since > Some(layout.version));
    let routing = Routing::new(layout, now);
    Ok(if is_unbounded { routing.without_zones() } else { routing })
}

/// Commits or aborts, and then makes the rolls that the transaction put off. Gives the reply, unless the request
/// has only to be relayed.
pub async fn end(call: &mut Call<'_>) -> Result<Option<DocBuf>> {
    let request = call.request();
    let (session, number) = (request.session.map(ValueBuf::new), request.txn_number.and_then(|number| number.as_int()));
    let user = call.exchange.link.user().await?;
    call.proxy.cursors.forget(|owner, cursor| {
        number.is_some() && cursor.transaction == number && cursor.session == session && *owner == user
    });
    let has_written = |transaction: &Transaction| transaction.marks.is_some() || !transaction.deferred_rolls.is_empty();
    let Some(mut transaction) = remove(call).filter(has_written) else { return Ok(None) };
    let (reply, catalog) = (call.exchange.forward().await?, &call.proxy.catalog);
    let has_committed = reply.is_ok() && request.name == "commitTransaction";
    if has_committed && !catalog.covers(&transaction.pin) {
        let marks = transaction.marks.as_deref().unwrap_or_default();
        for layout in transaction.touched.iter().filter(|layout| layout.may_be_cached()) {
            through_election(|| catalog.mark_afterwards(layout, &transaction.pin, marks)).await?;
        }
    }
    let deferred_rolls = std::mem::take(&mut transaction.deferred_rolls);
    // After any other error it may yet commit. Either way its pin goes before the rolls, which may wait for it.
    if reply.is_ok() || Code::NoSuchTransaction.is_in(reply.body()) {
        transaction.end_marks()
    } else {
        drop(transaction)
    }
    for (namespace, slot) in deferred_rolls.into_iter().filter(|_| has_committed) {
        call.in_time(call.proxy.roller.request_roll(&namespace, slot, true)).await.ok();
    }
    Ok(Some(reply.body().to_buf()))
}
