//! Removing expired documents one by one, and setting them aside where they may not be destroyed yet.

use anyhow::{Result, bail, ensure};
use futures_util::TryStreamExt;

use super::{Job, Roller};
use crate::{
    catalog::Level,
    doc,
    model::{Aside, Contents, Namespace},
    plan::Removal,
    value::{Doc, DocBuf},
    wire::MAX_DOCUMENT,
};

/// Documents removed with one command, and swept from one period in a second.
pub(super) const SWEEP_RATE: usize = 1000;
/// A batch is given up if a writer takes one of its documents first, and then it takes another pass.
const PURGE_PASSES: usize = 16;

impl Roller {
    /// Gives `namespace` a collection in which writes can set expired holders of their keys aside.
    pub async fn open_aside(&self, namespace: &Namespace) -> Result<()> {
        let job = self.take(namespace).await?;
        job.aside().await?;
        job.release().await
    }
}

impl Job<'_> {
    fn sets_aside(&self) -> Result<bool> {
        Ok(self.layout()?.sets_aside() || self.catalog.upstream.clock_doubt().is_some())
    }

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
            layout.retired.retain(|left| left.name != name);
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
            layout.retire(&aside.name, Some(aside.uuid), Contents::SetAside, Some(now));
        })
        .await?;
        self.catalog.announce().await.map(|_| true)
    }

    /// Removes the documents that match `expired`, or the first `most`, with no change events. Gives how many it
    /// found, and whether all of those went.
    pub(super) async fn remove_expired(
        &self,
        name: &str,
        expired: Doc<'_>,
        most: Option<usize>,
    ) -> Result<(usize, bool)> {
        let sets_aside = self.sets_aside()?;
        let only_id = (!sets_aside).then(|| doc! { "_id": 1 });
        let find =
            doc! { "find": name, "filter": expired, "projection": only_id, "limit": most, "batchSize": SWEEP_RATE + 1 };
        let mut rows = std::pin::pin!(self.catalog.upstream.stream(self.namespace.db(), find).await?);
        let (mut found, mut is_complete) = (0, true);
        let mut next = rows.try_next().await?;
        while next.is_some() {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some(row) = next
                .take_if(|row| batch.is_empty() || (batch.len() < SWEEP_RATE && bytes + row.size() < MAX_DOCUMENT / 4))
            {
                bytes += row.size();
                batch.push(row);
                next = rows.try_next().await?;
            }
            is_complete &= self.remove_batch(name, expired, &batch, sets_aside).await?;
            found += batch.len();
        }
        Ok((found, is_complete))
    }

    async fn remove_batch(&self, name: &str, expired: Doc<'_>, rows: &[DocBuf], sets_aside: bool) -> Result<bool> {
        ensure!(sets_aside || !self.sets_aside()?, "destruction was stopped meanwhile");
        let docs = rows.iter().map(DocBuf::as_doc);
        let removal = match sets_aside {
            true => Removal::to_aside(name, docs, &self.aside().await?),
            false => Removal::new(name, docs, expired, Doc::EMPTY),
        };
        let set_aside = removal.copies.unwrap_or(0);
        let is_done = self.db()?.remove(removal).await?;
        if is_done {
            metrics::counter!("mongoroll_set_aside_documents_total").increment(set_aside as u64);
            metrics::counter!("mongoroll_swept_documents_total").increment(rows.len() as u64);
        }
        Ok(is_done)
    }

    /// Removes all that has expired in one collection, since no unique key may see it. Says whether
    /// there was any.
    pub async fn purge(&self, name: &str) -> Result<bool> {
        let (layout, now) = (self.layout()?, self.catalog.upstream.now());
        let cutoff = layout.period(name).map_or(layout.rule.cutoff(now), |period| layout.cutoff(period, now));
        let Some(expired) = layout.rule.expired(cutoff) else { return Ok(false) };
        for pass in 0..PURGE_PASSES {
            if let (found, true) = self.remove_expired(name, expired.as_doc(), None).await? {
                return Ok(found > 0 || pass > 0);
            }
        }
        bail!("the expired documents of {} kept changing while they were set aside", self.namespace)
    }
}
