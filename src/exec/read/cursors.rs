//! Keeping a cursor between batches, and reading its next batch.

use std::time::{Duration, Instant};

use crate::{
    catalog::Level,
    exec::{
        Call, Result, Scope,
        cursor::{IdleCursor, Rows, is_repeatable},
        lag, stream,
    },
    model::Namespace,
    upstream::{Exchange, Fault},
    value::{ArrayBuf, Doc, DocBuf, Value, ValueBuf},
    wire::Code,
};

const MAX_CURSORS: usize = 20_000;

/// What a cursor's reply says.
pub struct CursorBatch {
    pub rows: ArrayBuf,
    /// Zero if no rows are left.
    pub cursor: i64,
    pub namespace: Namespace,
    pub resume_token: Option<DocBuf>,
}

/// The number of the request's transaction, if it is in one.
pub fn transaction_of(call: &Call) -> Option<i64> {
    call.request().txn_number.and_then(Value::as_int).filter(|_| call.request().in_transaction())
}

/// The time that the next batch of the request's cursor may take.
fn next_budget(exchange: &Exchange) -> Option<Duration> {
    let left = exchange.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    if exchange.can().limits_time_per_batch() { left.and(exchange.time_limit) } else { left }
}

/// Gives `batch` a cursor, which keeps `rows` and the pins of `scopes` for the client's `getMore`s.
pub async fn keep(call: &mut Call<'_>, batch: CursorBatch, mut rows: Rows, scopes: Vec<Scope>) -> Result<CursorBatch> {
    if call.proxy.cursors.count() >= MAX_CURSORS {
        rows.close(&mut call.exchange).await?;
        let cause = format!("mongoroll has {MAX_CURSORS} cursors open; close those that are no longer read");
        return Err(Code::ExceededMemoryLimit.refuse(cause).into());
    }
    scopes.iter().for_each(|scope| scope.pin.lower_to_read());
    let cursor = IdleCursor {
        namespace: batch.namespace.clone(),
        _charge: call.proxy.catalog.upstream.budget.charge_if_large(rows.copied_bytes()),
        rows,
        pinned: scopes.into_iter().map(|scope| (scope.routing.layout, scope.pin)).collect(),
        client: call.exchange.link.client,
        session: call.request().session.map(ValueBuf::new),
        transaction: transaction_of(call),
        // Only the first command of a transaction may have one.
        read_concern: call.exchange.read_concern.clone().filter(|_| !call.request().in_transaction()),
        read_preference: call.request().read_preference.map(Doc::to_buf),
        budget: next_budget(&call.exchange),
        never_times_out: call.request().body().flag("noCursorTimeout"),
    };
    Ok(CursorBatch { cursor: call.proxy.cursors.add(call.exchange.link.user().await?, cursor), ..batch })
}

/// The next batch of a cursor that was taken from the table, to which it returns unless it has ended.
pub async fn more(call: &mut Call<'_>, mut id: i64, mut cursor: IdleCursor, size: usize) -> Result<CursorBatch> {
    cursor.client = call.exchange.link.client;
    call.exchange.read_concern = cursor.read_concern.clone();
    call.exchange.read_preference = cursor.read_preference.clone();
    call.exchange.time_limit = cursor.budget;
    call.exchange.deadline = cursor.budget.map(|budget| Instant::now() + budget);
    let rows = next_rows(call, &mut cursor, size).await;
    cursor.budget = next_budget(&call.exchange);
    let namespace = cursor.namespace.clone();
    let resume_token = rows.as_ref().ok().and_then(|rows| cursor.rows.resume_token(rows));
    let has_ended = rows.as_ref().map_or_else(|fault| !is_repeatable(fault), |_| cursor.rows.is_done());
    if let Some(mut ended) = if has_ended { Some(cursor) } else { call.proxy.cursors.put_back(id, cursor) } {
        call.proxy.cursors.remove(std::mem::take(&mut id));
        if !matches!(rows, Err(Fault::Io(_))) {
            ended.rows.close(&mut call.exchange).await?;
        }
    }
    Ok(CursorBatch { rows: rows?, cursor: id, namespace, resume_token })
}

async fn next_rows(call: &mut Call<'_>, cursor: &mut IdleCursor, size: usize) -> Result<ArrayBuf> {
    let unread = match &mut cursor.rows {
        Rows::Merged(merge) => merge.unread().filter(|_| cursor.pinned.len() == 1),
        Rows::Ready(_) => None,
        Rows::Stream(stream) => {
            call.exchange.deadline = None;
            stream::advance(call, stream, size).await.map(|()| None)?
        }
    };
    let batch = cursor.rows.batch(&mut call.exchange, size).await?;
    let (catalog, is_needed) = (&call.proxy.catalog, |at: &usize| unread.as_ref().is_none_or(|some| some.contains(at)));
    for (layout, _) in &cursor.pinned {
        let pin = call.pin_catalog(Some(&layout.namespace), Level::Read).await?;
        let latest = pin.snapshot.entry(layout.namespace.as_str());
        let Some(mut latest) = latest.filter(|latest| latest.version != layout.version).cloned() else { continue };
        if call.exchange.link.member.is_secondary {
            latest = lag::latest(call, layout).await?;
        }
        // A period that was dropped before it was opened has read as empty.
        let is_gone = |at: usize| !latest.still_has(&layout.periods[at], catalog.upstream.now());
        if (0..layout.periods.len()).filter(is_needed).any(is_gone) {
            let cause = "collection dropped, or part of it expired more than ten minutes ago; run the query again";
            return Err(Code::QueryPlanKilled.refuse(cause).into());
        }
    }
    Ok(batch)
}
