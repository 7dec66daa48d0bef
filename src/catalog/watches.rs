//! What change streams have watched. The record outlasts a stream, so that a collection which begins to roll while its
//! consumer is away has delete events too.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use bson::{Document, doc};
use futures_util::future::try_join_all;
use mongodb::Collection;

use super::{Catalog, Level, with_timeout};
use crate::{
    model::{Announcement, Events, Format, Layout, Namespace, Watched},
    plan::{Routing, delete_events::Replacements},
    value::Doc,
};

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

    /// Splits the expired `rows` of the period `name`, which would give `events`, as [`Replacements::split`] does.
    pub async fn split_replaced<'d>(
        &self,
        layout: Arc<Layout>,
        name: &str,
        rows: &[Doc<'d>],
        events: Events,
    ) -> Result<Vec<(Vec<Doc<'d>>, Events)>> {
        if events != Events::Expiry {
            return Ok(vec![(rows.to_vec(), events)]);
        }
        let (routing, mut found) = (Routing::new(layout, self.upstream.now()), Vec::new());
        let db = routing.layout.namespace.db();
        for Replacements { first_look, find } in Replacements::searches(&routing, name, rows) {
            if let Some(look) = first_look
                && self.upstream.rows(db, look).await?.is_empty()
            {
                continue;
            }
            found.extend(self.upstream.rows(db, find).await?);
        }
        Ok(Replacements::split(rows, found))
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
