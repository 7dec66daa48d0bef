//! Reading a pipeline's rows batch by batch within one request.

use super::{FirstBatch, cursors, run};
use crate::{
    exec::{
        Call, Result,
        cursor::{BackendCursor, cursor_id_in},
    },
    plan::{
        pipeline,
        read::{Aggregation, Read},
    },
    upstream::Role,
    value::{ArrayBuf, Doc, DocBuf},
};

/// The most rows in a batch. It also has no more than 16 MB.
const BATCH: usize = 10_000;

/// A cursor that no client hears of.
pub enum Batches {
    /// The id of one that the proxy holds; zero once it has ended.
    Held(i64),
    /// The pipeline reads no rolling collection.
    Relayed(BackendCursor),
}

impl Batches {
    /// Starts `source`, and gives its first batch.
    pub async fn open(call: &mut Call<'_>, source: Aggregation, reads_rolling: bool) -> Result<(Self, ArrayBuf)> {
        if reads_rolling {
            let batch = run(call, &Read::Aggregate(source), &FirstBatch { size: BATCH, is_last: false }).await?;
            return Ok((Batches::Held(batch.cursor), batch.rows));
        }
        let command = pipeline::command(&source.target, &source.stages, BATCH).and(source.arguments.as_doc());
        let mut cursor = BackendCursor::default();
        let rows = fetch(call, &mut cursor, Role::Read, command).await?;
        Ok((Batches::Relayed(cursor), rows))
    }

    /// None once there are no more.
    pub async fn next(&mut self, call: &mut Call<'_>) -> Result<Option<ArrayBuf>> {
        let (deadline, left) = (call.exchange.deadline, call.exchange.time_left()?);
        match self {
            Batches::Held(0) | Batches::Relayed(BackendCursor { id: 0, .. }) => Ok(None),
            Batches::Held(id) => {
                let mut cursor = call.proxy.cursors.take(*id, &call.exchange.link.user().await?)?;
                // The time between two batches counts too.
                cursor.budget = left;
                let batch = cursors::more(call, *id, cursor, BATCH).await?;
                (*id, call.exchange.deadline) = (batch.cursor, deadline);
                Ok(Some(batch.rows))
            }
            Batches::Relayed(cursor) => {
                let command = cursor.get_more(Some(BATCH));
                fetch(call, cursor, Role::Cursor, command).await.map(Some)
            }
        }
    }

    /// Kills the cursors that are still open.
    pub async fn close(self, call: &mut Call<'_>) -> Result<()> {
        match self {
            Batches::Held(id) => match call.proxy.cursors.remove(id) {
                Some(mut cursor) => cursor.rows.close(&mut call.exchange).await,
                None => Ok(()),
            },
            Batches::Relayed(mut cursor) => cursor.kill(&mut call.exchange).await,
        }
    }
}

async fn fetch(call: &mut Call<'_>, cursor: &mut BackendCursor, role: Role, command: DocBuf) -> Result<ArrayBuf> {
    let reply = call.exchange.run(role, command).await?;
    let fields = reply.body().doc("cursor").unwrap_or(Doc::EMPTY);
    let (_, collection) = fields.str("ns").and_then(|namespace| namespace.split_once('.')).unwrap_or_default();
    *cursor = BackendCursor { id: cursor_id_in(&reply), collection: collection.to_owned() };
    let rows = fields.array(if role == Role::Cursor { "nextBatch" } else { "firstBatch" });
    Ok(ArrayBuf::copy_of(rows, rows.values().count()))
}
