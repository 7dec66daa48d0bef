//! Runs a read up to its first batch, and again if the layout has changed under it.

pub mod cursors;
mod rows;
pub mod sources;

use self::cursors::Batch;
use super::{Call, Result, Scope, unsupported};
use crate::{
    catalog::Level,
    plan::read::{Read, ReadPlan},
    upstream::Fault,
    wire::Code,
};

/// How the client wants its first batch.
pub struct FirstBatch {
    pub size: usize,
    /// The client wants no cursor, even if rows are left.
    pub is_last: bool,
}

/// Pins the layouts that `read` needs, and plans it. There is at least one scope, and the plan is for the first.
pub async fn plan(call: &mut Call<'_>, read: &Read<'_>, level: Level) -> Result<(Vec<Scope>, ReadPlan)> {
    let query = match read {
        Read::Find(query) | Read::Count(query) | Read::Distinct(query) => query,
        Read::Aggregate(aggregation) => {
            let (scopes, sources) = Box::pin(sources::pin(call, aggregation, level)).await?;
            let plan = aggregation.expand(&sources, call.context()).and_then(|expanded| expanded.plan());
            return Ok((scopes, plan.map_err(unsupported)?));
        }
    };
    let scope = call.scope(level).await?;
    let plan = match read {
        Read::Count(_) => ReadPlan::Count(query.count(&scope.routing, call.context())),
        Read::Distinct(_) => query.distinct(&scope.routing, call.context()),
        _ => ReadPlan::Merge(query.find(&scope.routing, call.context(), false).map_err(unsupported)?),
    };
    Ok((vec![scope], plan))
}

/// The first batch of `read`, with a cursor for the rest. This is the one place where a read is repeated.
pub async fn run(call: &mut Call<'_>, read: &Read<'_>, first: &FirstBatch) -> Result<Batch> {
    let mut level = Level::Read;
    loop {
        let (scopes, plan) = plan(call, read, level).await?;
        let is_exact = plan.is_exact();
        let mut rows = rows::start(call, &scopes[0].routing, plan).await?;
        let outcome = async {
            let batch = rows.batch(&mut call.exchange, first.size).await?;
            let is_whole = first.is_last || rows.is_done();
            Ok(call.all_stand(&scopes, is_exact && is_whole).await?.then_some(batch))
        };
        let outcome = outcome.await;
        let keeps_cursor = matches!(outcome, Ok(Some(_))) && !first.is_last && !rows.is_done();
        if !keeps_cursor && !matches!(outcome, Err(Fault::Io(_))) {
            rows.close(&mut call.exchange).await?;
        }
        if let Some(batch) = outcome? {
            let batch = Batch { rows: batch, cursor: 0, namespace: call.namespace(), resume_token: None };
            return if keeps_cursor { Box::pin(cursors::keep(call, batch, rows, scopes)).await } else { Ok(batch) };
        }
        if matches!(read, Read::Aggregate(aggregation) if aggregation.writes()) {
            let cause = "part of the collection was dropped while the pipeline wrote its output; run it again";
            return Err(Code::QueryPlanKilled.refuse(cause).into());
        }
        // A pin at this level holds changes back, so the next attempt is not overtaken too.
        level = Level::Write;
    }
}
