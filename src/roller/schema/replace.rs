//! Putting another collection in the base's place, for `$out`.

use std::time::Instant;

use anyhow::Result;

use super::{base::base_twin, client::begin_alteration};
use crate::{
    doc,
    model::{Alteration, DelayCause, names::OUTPUT_PREFIX},
    roller::{Job, steps::create_reserved},
};

/// Makes an empty collection that is defined like the base, and gives its name. It is dropped when the alteration ends,
/// unless it has become the base by then.
pub async fn begin_replacement(job: &Job<'_>) -> Result<String> {
    begin_alteration(job, &[], |_| None).await?;
    let name = [OUTPUT_PREFIX, &job.layout()?.prefix].concat();
    create_reserved(job, &name, &base_twin(job).await?).await.map(|(name, _)| name)
}

/// Renames `twin` over the base, under a mark that has the periods dropped if that succeeds. Says whether it did before
/// the `deadline`; open transactions can keep it waiting.
pub async fn replace_base(job: &Job<'_>, twin: &str, deadline: Option<Instant>) -> Result<bool> {
    begin_alteration(job, &[], |base| Some(Alteration::Drop { base, is_replaced: true })).await?;
    let (from, to) = (job.namespace.sibling(twin), &job.namespace);
    let rename = doc! { "renameCollection": from.as_str(), "to": to.as_str(), "dropTarget": true };
    while !job.db()?.run_briefly(rename.clone()).await? {
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Ok(false);
        }
        job.back_off(DelayCause::Transactions).await?;
    }
    Ok(true)
}
