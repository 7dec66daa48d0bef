//! Copying survivors from the periods of a carry to its new period.

use std::{num::NonZeroU32, sync::Arc};

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use mongodb::Database;

use super::changes::Changes;
use crate::{
    archive::Scan,
    array,
    catalog::{Catalog, Level, Pin},
    doc,
    model::{Carry, Events, Layout, Namespace, Period},
    roller::{Collections, TICK},
    upstream::ElectedPrimary,
    value::{
        ArrayBuf, Doc, DocBuf, ValueBuf,
        filter::{both, by_id, by_ids},
    },
    wire::MAX_DOCUMENT,
};

const MB_PER_SECOND: u32 = 10;
/// The most documents in one command. A roll waits for the command that is under way.
pub const BATCH: usize = 1000;

pub struct Copier<'a> {
    pub catalog: &'a Catalog,
    pub namespace: &'a Namespace,
    pub carry: &'a Carry,
    /// The copies wait for no majority, so another primary may lack some.
    primary: Option<ElectedPrimary>,
}

/// A document's `_id` alone.
pub fn id_of(doc: Doc) -> DocBuf {
    doc.only(&["_id"])
}

impl<'a> Copier<'a> {
    pub async fn new(catalog: &'a Catalog, namespace: &'a Namespace, carry: &'a Carry) -> Self {
        Copier { catalog, namespace, carry, primary: catalog.upstream.elected_primary().await }
    }

    pub fn database(&self) -> Database {
        self.catalog.upstream.client().database(self.namespace.db())
    }

    /// Fails if the carry cannot go on.
    pub fn sources<'l>(&self, layout: &'l Layout) -> Result<Vec<&'l Period>> {
        self.catalog.upstream.ensure_no_election_since(self.primary.as_ref())?;
        layout.sources_of(self.carry).context("the collection has changed")
    }

    pub fn ensure_going_on(&self) -> Result<()> {
        self.sources(&*self.layout()?).map(drop)
    }

    fn layout(&self) -> Result<Arc<Layout>> {
        self.catalog.layout(self.namespace).context("the collection no longer rolls")
    }

    /// The name of each period, and a filter for its survivors.
    pub fn survivors(&self) -> Result<Vec<(String, DocBuf)>> {
        let layout = self.layout()?;
        let filter = |period| {
            doc! { "$nor": layout.rule.expired(layout.cutoff(period, self.carry.at)).map(|expired| array![expired]) }
        };
        Ok(self.sources(&layout)?.into_iter().map(|period| (period.name.clone(), filter(period))).collect())
    }

    /// A time from after every write so far, where the server has such times.
    pub async fn cluster_time(&self) -> Result<Option<ValueBuf>> {
        let reply = self.catalog.upstream.run(self.namespace.db(), doc! { "ping": 1 }).await?;
        Ok(reply.as_doc().get("operationTime").map(ValueBuf::new))
    }

    /// Secondaries that lag slow the carry down, and do not end it.
    pub async fn await_majority(&self) -> Result<()> {
        while !self.catalog.await_majority().await? {
            self.ensure_going_on()?;
            tokio::time::sleep(TICK).await;
        }
        Ok(())
    }

    /// A count with no filter would be an estimate.
    pub async fn count_copies(&self) -> Result<i64> {
        let (db, all) = (Collections::new(&self.catalog.upstream, self.namespace.db()), doc! { "$exists": true });
        db.count(&self.carry.into.name, doc! { "_id": all }.as_doc()).await
    }

    /// Keeps the new period from being dropped. A write that came after the drop would make it again.
    fn pin(&self) -> Result<Pin> {
        let pin = self.catalog.pin_if_leased(Some(self.namespace), Level::Write).context("the lease has lapsed")?;
        self.sources(pin.snapshot.layout(self.namespace).context("the collection no longer rolls")?)?;
        Ok(pin)
    }

    /// The start of a write to the new period, which no other collection of its name takes.
    async fn write(&self, command: &str) -> DocBuf {
        let by_uuid = self.catalog.upstream.can().await.writes_by_uuid();
        doc! { command: &self.carry.into.name, "collectionUUID": self.carry.into.uuid.filter(|_| by_uuid) }
    }

    /// Copies every survivor in the order of storage, and tells `changes` of it. Gives their number.
    pub async fn copy_all(&self, changes: &mut Changes) -> Result<u64> {
        // The scan reads what a majority has.
        self.await_majority().await?;
        let (insert, mut copied) = (self.write("insert").await, 0);
        for (name, filter) in self.survivors()? {
            let mut scan =
                Scan::whole(&self.database(), &name, filter.as_doc(), None, NonZeroU32::new(MB_PER_SECOND)).await?;
            while let Some(batch) = scan.next().await? {
                for docs in batch.docs().collect::<Vec<_>>().chunks(BATCH) {
                    let pin = self.pin()?;
                    let insert = insert.clone().with("documents", docs.iter().collect::<ArrayBuf>());
                    self.catalog.upstream.run_durably(self.namespace.db(), insert).await?;
                    drop(pin);
                    changes.note_copied(self, docs).await?;
                    copied += docs.len() as u64;
                }
            }
        }
        Ok(copied)
    }

    /// Makes the copies of the documents that have these `ids` like the originals, each in its place.
    pub async fn copy_again(&self, ids: &[DocBuf]) -> Result<()> {
        for ids in ids.chunks(BATCH) {
            let (layout, wanted) = (self.layout()?, by_ids(ids.iter().map(DocBuf::as_doc)));
            let (mut found, mut updates) = (Vec::new(), ArrayBuf::default());
            for (name, filter) in self.survivors()? {
                let find = doc! { "find": name, "filter": both(wanted.as_doc(), Some(filter.as_doc())), "hint": doc! { "_id": 1 } };
                let mut docs = std::pin::pin!(self.catalog.upstream.stream(self.namespace.db(), find).await?);
                while let Some(doc) = docs.try_next().await? {
                    if updates.size() + doc.size() > MAX_DOCUMENT / 4 {
                        self.change("update", "updates", std::mem::take(&mut updates)).await?;
                    }
                    let shard = layout.template.shard_of(doc.as_doc()).as_doc().without(&["_id"]);
                    updates.push(
                        doc! { "q": shard.and(by_id(doc.as_doc().get("_id")).as_doc()), "u": &doc, "upsert": true },
                    );
                    found.push(id_of(doc.as_doc()));
                }
            }
            self.change("update", "updates", updates).await?;
            // Only the server knows which `_id`s are equal, such as 1 and 1.0, or two strings under a collation.
            let gone = wanted.with("$nor", array![by_ids(found.iter().map(DocBuf::as_doc))]);
            self.change("delete", "deletes", array![doc! { "q": gone, "limit": 0 }]).await?;
        }
        Ok(())
    }

    async fn change(&self, command: &str, list: &str, statements: ArrayBuf) -> Result<()> {
        if statements.is_empty() {
            return Ok(());
        }
        let (command, _pin) = (self.write(command).await.with(list, statements), self.pin()?);
        self.catalog.upstream.transact(self.namespace.db(), Events::Hidden, vec![command], None).await.map(drop)
    }
}
