//! Copying survivors from the periods of a carry to its new period.

use std::{collections::HashSet, num::NonZeroU32};

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use mongodb::Database;

use crate::{
    archive::Scan,
    array,
    catalog::{Catalog, Level, Pin},
    doc,
    model::{Carry, Layout, Namespace, Period},
    upstream::{ElectedPrimary, Events},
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

    /// The name of each period, and a filter for its survivors.
    pub fn survivors(&self) -> Result<Vec<(String, DocBuf)>> {
        let layout = self.catalog.layout(self.namespace).context("the collection no longer rolls")?;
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

    pub async fn await_majority(&self) -> Result<()> {
        ensure!(self.catalog.await_majority().await?, "no majority takes writes");
        Ok(())
    }

    /// Keeps the new period from being dropped. A write that came after the drop would make it again.
    async fn pin(&self) -> Result<Pin> {
        let pin = self.catalog.pin_if_leased(Some(self.namespace), Level::Write).context("the lease has lapsed")?;
        self.sources(pin.snapshot.layout(self.namespace).context("the collection no longer rolls")?)?;
        Ok(pin)
    }

    /// The start of a write to the new period, which no other collection of its name takes.
    async fn write(&self, command: &str) -> DocBuf {
        let by_uuid = self.catalog.upstream.can().await.writes_by_uuid();
        doc! { command: &self.carry.into.name, "collectionUUID": self.carry.into.uuid.filter(|_| by_uuid) }
    }

    /// Copies every survivor in the order of storage, and shows it to `each`. Gives their number.
    pub async fn copy_all(&self, mut each: impl FnMut(Doc)) -> Result<u64> {
        // The scan reads what a majority has.
        self.await_majority().await?;
        let (insert, mut copied) = (self.write("insert").await, 0);
        for (name, filter) in self.survivors()? {
            let mut scan =
                Scan::whole(&self.database(), &name, filter.as_doc(), None, NonZeroU32::new(MB_PER_SECOND)).await?;
            while let Some(batch) = scan.next().await? {
                for docs in batch.docs().collect::<Vec<_>>().chunks(BATCH) {
                    let _pin = self.pin().await?;
                    let insert = insert.clone().with("documents", docs.iter().collect::<ArrayBuf>());
                    self.catalog.upstream.run_durably(self.namespace.db(), insert).await?;
                    docs.iter().copied().for_each(&mut each);
                    copied += docs.len() as u64;
                }
            }
        }
        Ok(copied)
    }

    /// Makes the copies of the documents that have these `ids` like the originals, each in its place.
    pub async fn copy_again(&self, ids: &[DocBuf]) -> Result<()> {
        for ids in ids.chunks(BATCH) {
            let (wanted, mut found) = (by_ids(ids.iter().map(DocBuf::as_doc)), HashSet::new());
            let (template, mut updates) = (
                self.catalog.layout(self.namespace).map(|layout| layout.template.clone()).unwrap_or_default(),
                ArrayBuf::default(),
            );
            for (name, filter) in self.survivors()? {
                let find = doc! { "find": name, "filter": both(wanted.as_doc(), Some(filter.as_doc())), "hint": doc! { "_id": 1 } };
                let mut docs = std::pin::pin!(self.catalog.upstream.stream(self.namespace.db(), find).await?);
                while let Some(doc) = docs.try_next().await? {
                    if updates.size() + doc.size() > MAX_DOCUMENT / 4 {
                        self.change("update", "updates", std::mem::take(&mut updates)).await?;
                    }
                    let shard = template.shard_of(doc.as_doc()).as_doc().without(&["_id"]);
                    updates.push(
                        doc! { "q": shard.and(by_id(doc.as_doc().get("_id")).as_doc()), "u": &doc, "upsert": true },
                    );
                    found.insert(id_of(doc.as_doc()).as_doc().bytes().to_vec());
                }
            }
            self.change("update", "updates", updates).await?;
            let gone: Vec<_> = ids.iter().map(DocBuf::as_doc).filter(|id| !found.contains(id.bytes())).collect();
            let delete = (!gone.is_empty()).then(|| doc! { "q": by_ids(gone.into_iter()), "limit": 0 });
            self.change("delete", "deletes", array![delete]).await?;
        }
        Ok(())
    }

    async fn change(&self, command: &str, list: &str, statements: ArrayBuf) -> Result<()> {
        if statements.is_empty() {
            return Ok(());
        }
        let (command, _pin) = (self.write(command).await.with(list, statements), self.pin().await?);
        self.catalog.upstream.transact(self.namespace.db(), Events::Hidden, vec![command], None).await.map(drop)
    }
}
