//! Whether the upstream can keep a retryable write on a rolling collection from being applied twice.

use crate::exec::{Call, Result, unavailable, unsupported};

/// Refuses a retryable write on a server without `stmtIds`, unless that has shown that positions can stand in for them.
pub async fn check_retryable(call: &mut Call<'_>) -> Result<()> {
    let catalog = call.proxy.catalog.clone();
    if call.exchange.can().may_record_by_position() {
        if ["stmtId", "stmtIds"].iter().any(|field| call.request().body().has(field)) {
            return Err(unsupported("`stmtId` or `stmtIds` on Amazon DocumentDB; leave them out").into());
        }
        if !catalog.upstream.has_tried_retry_records() {
            call.authorise_write().await?;
            let own = catalog.clone();
            call.detached(async move { own.upstream.keeps_retry_records(own.name()).await.map(drop) }).await?;
        }
        if catalog.upstream.keeps_retry_records(catalog.name()).await.map_err(unavailable)? {
            return Ok(());
        }
    }
    let cause = "a retryable write on this database, which cannot keep the record of one that is spread over \
                 periods; add retryWrites=false to the connection string";
    Err(unsupported(cause).into())
}
