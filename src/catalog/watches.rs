//! What change streams have watched. The record outlasts a stream, so that a collection which begins to roll while its
//! consumer is away has delete events too.

use std::time::Duration;

use anyhow::Result;
use bson::{Document, doc};
use futures_util::future::try_join_all;
use mongodb::Collection;

use super::{Catalog, Level, with_timeout};
use crate::model::{Announcement, Format, Namespace, Watched};

/// No database has an empty name or a dot in it, so the three kinds cannot be confused.
fn id_of(watched: &Watched) -> &str {
    match watched {
        Watched::Collection(namespace) => namespace.as_str(),
        Watched::Database(db) => db,
        Watched::Cluster => "",
    }
}

impl Catalog {
    fn watches(&self) -> Collection<Document> {
        self.db.collection("watches")
    }

    /// Whether a stream has ever covered `namespace`.
    pub async fn is_watched(&self, namespace: &Namespace) -> Result<bool> {
        let ids = Watched::around(namespace).map(|watched| id_of(&watched).to_owned());
        Ok(with_timeout(self.watches().find_one(doc! { "_id": { "$in": &ids[..] } })).await?.is_some())
    }

    /// Gives delete events to the collections that `watched` covers, and to those that it will. Each waits up to `limit`
    /// for the other proxies; after that, maintenance starts its events.
    pub async fn watch(&self, watched: &Watched, limit: Duration) -> Result<()> {
        let (watches, record) = (self.watches(), doc! { "_id": id_of(watched) });
        if self.snapshot().format() >= Format::V2 && with_timeout(watches.find_one(record.clone())).await?.is_none() {
            with_timeout(watches.replace_one(record.clone(), record).upsert(true)).await?;
            self.refresh().await?;
        }
        let lacking = self.lacking_delete_events(watched);
        try_join_all(lacking.iter().map(|namespace| self.start_delete_events(namespace, limit))).await.map(drop)
    }

    pub fn lacking_delete_events(&self, watched: &Watched) -> Vec<Namespace> {
        let snapshot = self.snapshot();
        let lacking = snapshot.layouts().filter(|layout| layout.lacks_delete_events());
        lacking.map(|layout| &layout.namespace).filter(|namespace| watched.covers(namespace)).cloned().collect()
    }

    /// Does nothing more than announce it, unless every proxy knows within `limit`.
    pub async fn start_delete_events(&self, namespace: &Namespace, limit: Duration) -> Result<()> {
        if !self.make_known(namespace, &Announcement::Watch, limit).await? {
            return Ok(());
        }
        let started = self.change(namespace, |layout| {
            // A rename can have made the announcement anew.
            if self.is_known(layout, &Announcement::Watch) {
                layout.start_delete_events(self.upstream.now());
            }
        });
        self.settle(namespace, started.await?.version, Level::Write, limit).await.map(drop)
    }
}
