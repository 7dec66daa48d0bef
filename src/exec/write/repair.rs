//! The repair after a late write. The period's zone no longer holds, and the keys that were written have not been
//! checked against the periods that opened since.

use std::time::Duration;

use super::{Attempt, Attempted, WriteStep, attempt::LateWrite, find, unique::KeyProbe, wait::through_election};
use crate::{
    array,
    catalog::Level,
    doc,
    exec::{Call, Result},
    plan::Conflict,
    upstream::Role,
    value::{DocBuf, filter::by_id},
    wire::WriteReply,
};

impl LateWrite {
    /// Has every proxy forget the period's zone.
    pub async fn distrust_zone(&self, call: &Call<'_>) -> Result<()> {
        let (namespace, proxy, period) = (call.namespace(), call.proxy, &self.period);
        tracing::warn!(%namespace, period = period.name, "wrote to a period that closed while this proxy had no lease; repairing");
        let distrust = || async {
            let relisted = proxy.roller.distrust(&namespace, period).await?;
            proxy.catalog.settle(&namespace, relisted, Level::Seen, Duration::MAX).await
        };
        Ok(through_election(distrust).await.map(drop)?)
    }
}

/// Takes back the documents whose keys were no longer free.
impl WriteStep for LateWrite {
    type Output = ();

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<()> {
        let layout = attempt.cx.layout();
        // If the period was retired, its fence is still up, and so the write came before that.
        let Some(period) = layout.period(&self.period.name) else { return Ok(()) };
        let mut added = self.inserted.clone();
        for (at, id) in &self.upserted {
            added.extend(find::by_own_id(attempt, period, id.as_value()).await?.map(|doc| (*at, doc)));
        }
        let docs: Vec<_> = added.iter().map(|(_, doc)| doc.as_doc()).collect();
        let others: Vec<_> = layout.periods.iter().filter(|other| other.name != period.name).collect();
        let mut probe = KeyProbe { attempt, docs: &docs, own: None };
        for (at, conflict) in probe.run_in(&others).await? {
            let error = probe.error(&conflict).await?;
            // The server gave the document an `_id` if it had none. It is the only holder of the key in its period.
            let own = Conflict { period, ..conflict };
            let stored = if docs[at].has("_id") { None } else { probe.holder(&own).await? };
            let Some(id) = stored.as_ref().map_or(docs[at], DocBuf::as_doc).get("_id") else { continue };
            probe.attempt.admit(period, false).await?;
            // If it is gone, or is an old version, the other holder is this very document, which has moved.
            let own = by_id(Some(id)).with("$nor", layout.rule.old_versions().map(|old| array![old]));
            let delete = doc! { "delete": &period.name, "deletes": array![doc! { "q": own, "limit": 1 }] };
            let delete = delete.with("writeConcern", doc! { "w": "majority", "wtimeout": 1000 });
            if WriteReply(probe.attempt.call.exchange.run(Role::NoSession, delete).await?.body()).count() == 1 {
                self.taken_back.insert(added[at].0, error);
            }
        }
        Ok(())
    }
}
