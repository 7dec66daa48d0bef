//! Removing expired documents one by one, and setting them aside where they may not be destroyed yet.

use anyhow::Result;

use super::{Job, Roller};
use crate::{
    array,
    catalog::Level,
    doc,
    route::{Aside, Contents, Namespace, both, by_ids},
    value::{Doc, DocBuf},
};

/// Documents removed with one command, and swept from one period in a second.
pub(super) const SWEEP_RATE: usize = 1000;

impl Roller {
    /// Gives `namespace` a collection in which writes can set expired holders of their keys aside.
    pub async fn open_aside(&self, namespace: &Namespace) -> Result<()> {
        let job = self.take(namespace).await?;
        job.aside().await?;
        job.release().await
    }
}

impl Job<'_> {
    async fn aside(&self) -> Result<String> {
        let layout = self.layout()?;
        if let Some(aside) = &layout.aside {
            // A job that died while it was closing the collection has left the fence up.
            if !self.is_fenced(&aside.name).await? {
                return Ok(aside.name.clone());
            }
            self.close_aside().await?;
        }
        let name = self.reserve(&layout.helper_name("aside")).await?;
        let uuid = self.db()?.create(&name, &Default::default()).await?;
        let aside = Aside { name: name.clone(), uuid, opened: self.catalog.upstream.now() };
        let listed = self.change(|layout| {
            layout.leftovers.retain(|left| left.name != name);
            layout.aside = Some(aside.clone());
        });
        self.catalog.settle(&self.namespace, listed.await?.version, Level::Seen, std::time::Duration::ZERO).await?;
        Ok(name)
    }

    /// Hands what has been set aside on, to be archived and dropped. The fence waits for transactions.
    pub(super) async fn close_aside(&self) -> Result<bool> {
        let Some(aside) = self.layout()?.aside.clone() else { return Ok(true) };
        if !self.raise_fence(&aside.name).await? {
            return Ok(false);
        }
        let now = self.catalog.upstream.now();
        self.change(|layout| {
            layout.aside = None;
            layout.leave(&aside.name, Some(aside.uuid), Contents::SetAside, now);
        })
        .await?;
        self.catalog.announce().await.map(|_| true)
    }

    /// Removes one batch of the documents that match `expired`, with no change events. Gives how many.
    pub(super) async fn remove_expired(&self, name: &str, expired: Doc<'_>) -> Result<usize> {
        let sets_aside = self.layout()?.sets_aside();
        let only_id = (!sets_aside).then(|| doc! { "_id": 1 });
        let find = doc! {
            "find": name,
            "filter": expired,
            "projection": only_id,
            "batchSize": SWEEP_RATE,
            "singleBatch": true,
        };
        let mut rows = self.db()?.rows(find).await?;
        if rows.is_empty() {
            return Ok(0);
        }
        if sets_aside {
            let (aside, kept) = (self.aside().await?, Contents::set_aside(rows.iter().map(DocBuf::as_doc)));
            rows.truncate(kept.len());
            self.db()?.run(doc! { "insert": aside, "documents": kept }).await?;
            metrics::counter!("mongoroll_set_aside_documents_total").increment(rows.len() as u64);
        }
        let entry = doc! { "q": both(by_ids(rows.iter().map(DocBuf::as_doc)).as_doc(), Some(expired)), "limit": 0 };
        self.db()?.run_unseen(vec![doc! { "delete": name, "deletes": array![entry] }]).await?;
        metrics::counter!("mongoroll_swept_documents_total").increment(rows.len() as u64);
        Ok(rows.len())
    }

    /// Removes all that has expired in one collection, since no unique key may see it. Says whether
    /// there was any.
    pub async fn purge(&self, name: &str) -> Result<bool> {
        let (layout, now) = (self.layout()?, self.catalog.upstream.now());
        let cutoff = layout.period(name).map_or(layout.rule.cutoff(now), |period| layout.cutoff(period, now));
        let Some(expired) = layout.rule.expired(cutoff) else { return Ok(false) };
        let mut any = false;
        while self.remove_expired(name, expired.as_doc()).await? > 0 {
            any = true;
        }
        Ok(any)
    }
}
