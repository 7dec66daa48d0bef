//! `$out` into a rolling collection. The server writes the rows to a new collection, which then takes the base's place as
//! if the client had renamed it, and the periods are dropped.

use super::{end_grouping, finish, replicated, take};
use crate::{
    doc,
    exec::{Call, Result, read::Batches, unavailable},
    model::Layout,
    plan::{pipeline::Output, read::Aggregation},
    roller::schema,
    upstream::Fault,
    value::DocBuf,
    wire::Refusal,
};

/// Replaces all documents of the target of `output` by the rows of `source`. The user must have been authorised. Gives the
/// fields that the reply gains: a write concern's error, or none.
pub async fn replace(
    call: &mut Call<'_>,
    mut source: Aggregation,
    reads_rolling: bool,
    output: &Output<'_>,
) -> Result<DocBuf> {
    let job = take(call, &output.target).await?;
    let twin = call.in_time(schema::begin_replacement(&job)).await?.map_err(unavailable)?;
    source.stages.push(output.redirected(&twin));
    let filled = job.maintaining(Batches::open(call, source, reads_rolling)).await.map_err(unavailable)?;
    if let Err(Fault::Io(error)) = filled {
        return Err(error.into());
    }
    let (before, deadline) = (job.layout().map_err(unavailable)?, call.exchange.deadline);
    let replaced = async {
        filled?;
        end_grouping(call, &output.target).await?;
        let is_replaced = schema::replace_base(&job, &twin, deadline).await.map_err(unavailable)?;
        if is_replaced { Ok(()) } else { Err(Fault::from(Refusal::out_of_time())) }
    };
    let replaced = replaced.await;
    // The new base has the old one's indexes, of which the catalog must remember each TTL as it was declared.
    let (declared, indexes, added) = (Layout::clone(&before), Vec::new(), Vec::new());
    finish(call, job, Some(&schema::ClientChange { before, declared, indexes, added, commit_quorum: None, deadline }))
        .await?;
    replaced?;
    Ok(replicated(call, doc! { "ok": 1.0 }).await?.as_doc().without(&["ok"]))
}
