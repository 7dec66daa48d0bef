//! The repair after a late write. The period's zone no longer holds, and the keys that were written have not been
//! checked against the periods that opened since.

use std::{collections::BTreeMap, time::Duration};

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

/// Takes back the documents of a late write whose keys were no longer free.
pub struct Repair {
    late: LateWrite,
    pub taken_back: BTreeMap<usize, DocBuf>,
}

impl Repair {
    /// Has every proxy forget the period's zone.
    pub async fn begin(call: &Call<'_>, late: LateWrite) -> Result<Self> {
        let (namespace, proxy, period) = (call.namespace(), call.proxy, &late.period);
        tracing::warn!(%namespace, period = period.name, "wrote to a period that closed while this proxy had no lease; repairing");
        let distrust = || async {
            let relisted = proxy.roller.distrust(&namespace, period).await?;
            proxy.catalog.settle(&namespace, relisted, Level::Seen, Duration::MAX).await
        };
        through_election(distrust).await?;
        Ok(Repair { late, taken_back: BTreeMap::new() })
    }
}

impl WriteStep for Repair {
    type Output = ();

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<()> {
        let layout = attempt.cx.layout();
        // If the period was retired, its fence is still up, and so the write came before that.
        let Some(period) = layout.period(&self.late.period.name) else { return Ok(()) };
        let mut added = self.late.inserted.clone();
        for (at, id) in &self.late.upserted {
            added.extend(find::by_own_id(attempt, period, id.as_value()).await?.map(|doc| (*at, doc)));
        }
        let docs: Vec<_> = added.iter().map(|(_, doc)| doc.as_doc()).collect();
        let others: Vec<_> = layout.periods.iter().filter(|other| other.name != period.name).collect();
        let mut probe = KeyProbe { attempt, docs: &docs, own: None };
        for (at, conflict) in probe.run_in(&others).await? {
            let error = probe.error(&conflict).await?;
            // The server gave the document an `_id` if it had none. It is the only holder of the key in its period.
            let stored =
                if docs[at].has("_id") { None } else { probe.holder(&Conflict { period, ..conflict }).await? };
            let Some(id) = stored.as_ref().map_or(docs[at], DocBuf::as_doc).get("_id") else { continue };
            probe.attempt.admit(period, false)?;
            // If it is gone, or is an old version, the other holder is this very document, which has moved.
            let own = by_id(Some(id)).with("$nor", layout.rule.old_versions().map(|old| array![old]));
            let delete = doc! { "delete": &period.name, "deletes": array![doc! { "q": own, "limit": 1 }] };
            let delete = delete.with("writeConcern", doc! { "w": "majority" });
            if WriteReply(probe.attempt.call.exchange.run(Role::NoSession, delete).await?.body()).count() == 1 {
                self.taken_back.insert(added[at].0, error);
            }
        }
        Ok(())
    }
}
