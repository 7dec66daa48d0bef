//! Mending what a proxy did while it was away for longer than its lease.
//!
//! It may have written to a period that had closed, and had its fence lifted, in the meantime. That
//! period's zone no longer holds, and the keys written were not checked against the newer periods.

use std::{collections::BTreeMap, time::Duration};

use super::{
    Attempt, Stop,
    probe::Conflicts,
    work::Work,
    writer::{self, Writer, in_doubt},
};
use crate::{
    array,
    catalog::Level,
    doc,
    exec::{Call, Result},
    model::Period,
    upstream::Role,
    value::{Doc, DocBuf, ValueBuf, filter::by_id},
};

/// What a write may have added.
pub enum Added<'a> {
    Nothing,
    Documents(&'a [Doc<'a>]),
    Upserted(&'a [ValueBuf]),
}

/// Repairs the periods that `work` is in doubt about. Gives the errors of those `added` documents
/// that took a key which was no longer free, and that have been taken out again.
pub async fn repair(call: &mut Call<'_>, work: &mut Work, added: Added<'_>) -> Result<BTreeMap<usize, DocBuf>> {
    let mut undone = BTreeMap::new();
    for period in std::mem::take(&mut work.doubts) {
        tracing::warn!(
            namespace = %call.namespace(),
            period = period.name,
            "wrote to a period that closed while this proxy had no lease; repairing"
        );
        let (namespace, proxy) = (call.namespace(), call.proxy);
        let distrust = || async {
            let relisted = proxy.roller.distrust(&namespace, &period).await?;
            proxy.catalog.settle(&namespace, relisted, Level::Seen, Duration::MAX).await
        };
        writer::persist(distrust).await?;
        loop {
            let scope = writer::scope(call, work).await.map_err(|_| in_doubt())?;
            let attempt = Writer { call, work, scope: &scope }.undo_duplicates(&period, &added, &mut undone).await;
            drop(scope);
            match attempt {
                Ok(()) => break,
                Err(stall @ Stop::Stall(_)) => work.recover(call, stall).await.map_err(|_| in_doubt())?,
                Err(_) => return Err(in_doubt().into()),
            };
        }
    }
    Ok(undone)
}

impl Writer<'_, '_> {
    async fn undo_duplicates(
        &mut self,
        period: &Period,
        added: &Added<'_>,
        undone: &mut BTreeMap<usize, DocBuf>,
    ) -> Attempt<()> {
        let layout = &self.routing().layout;
        // If it was retired, its fence is still up, and so the write came before that.
        let Some(period) = layout.period(&period.name) else { return Ok(()) };
        let mut upserted = Vec::new();
        if let Added::Upserted(ids) = added {
            for id in *ids {
                upserted.extend(self.read_back(period, id.as_value()).await?);
            }
        }
        let docs = match added {
            Added::Documents(docs) => docs.to_vec(),
            _ => upserted.iter().map(DocBuf::as_doc).collect(),
        };
        let others: Vec<_> = layout.periods.iter().filter(|other| other.name != period.name).collect();
        let mut conflicts = Conflicts::new();
        self.probe(&docs, &others, None, &mut conflicts).await?;
        for (at, conflict) in &conflicts {
            let error = self.duplicate(conflict).await?;
            // The server gave it an `_id` if it had none. The period's own index makes it the key's only holder there.
            let holder = if docs[*at].has("_id") { None } else { self.holder_in(period, conflict).await? };
            let Some(id) = holder.as_ref().map_or(docs[*at], DocBuf::as_doc).get("_id") else { continue };
            self.admit(period, false)?;
            // If it is gone, or is an old version, the other holder is this very document, which has moved.
            let own = by_id(Some(id)).with("$nor", layout.rule.old_versions().map(|old| array![old]));
            let delete = doc! {
                "delete": &period.name,
                "deletes": array![doc! { "q": own, "limit": 1 }],
                "writeConcern": doc! { "w": "majority" },
            };
            if self.call.exchange.run(Role::Aside, delete).await?.body().int("n") == Some(1) {
                undone.insert(*at, error);
            }
        }
        Ok(())
    }
}
