//! What the catalog records about definitions outside the layouts, whose unknown fields an older proxy would erase.

use std::collections::HashMap;

use anyhow::Result;
use bson::{DateTime, Document, doc};
use mongodb::Collection;
use serde::{Deserialize, Serialize};

use super::{Catalog, find_all, with_timeout};
use crate::{
    model::{Conflicts, Namespace},
    value::Millis,
};

#[derive(Serialize, Deserialize)]
struct StoredConflicts {
    _id: Namespace,
    conflicts: Conflicts,
}

fn by_name(namespace: &Namespace) -> Document {
    doc! { "_id": namespace.as_str() }
}

impl Catalog {
    fn stored_conflicts(&self) -> Collection<StoredConflicts> {
        self.db.collection("schema_conflicts")
    }

    pub async fn conflicts_of(&self, namespace: &Namespace) -> Result<Conflicts> {
        let stored = with_timeout(self.stored_conflicts().find_one(by_name(namespace))).await?;
        Ok(stored.map(|stored| stored.conflicts).unwrap_or_default())
    }

    /// The conflicts of every rolling collection that has some.
    pub async fn schema_conflicts(&self) -> Result<HashMap<Namespace, Conflicts>> {
        let all = find_all(self.stored_conflicts().find(doc! {})).await?;
        let rolling = all.into_iter().filter(|stored| self.layout(&stored._id).is_some());
        Ok(rolling.map(|stored| (stored._id, stored.conflicts)).collect())
    }

    /// Stores what `edit` makes of a collection's conflicts, and logs the new ones. Only its owner may call this.
    pub async fn edit_conflicts(&self, namespace: &Namespace, edit: impl FnOnce(&mut Conflicts)) -> Result<()> {
        let before = self.conflicts_of(namespace).await?;
        let mut stored = StoredConflicts { _id: namespace.clone(), conflicts: before.clone() };
        edit(&mut stored.conflicts);
        for notice in stored.conflicts.notices().iter().filter(|notice| !before.notices().contains(notice)) {
            tracing::warn!(%namespace, "{notice}");
        }
        let (all, own) = (self.stored_conflicts(), by_name(namespace));
        match &stored.conflicts {
            after if *after == before => Ok(()),
            after if *after == Conflicts::default() => with_timeout(all.delete_one(own)).await.map(drop),
            _ => with_timeout(all.replace_one(own, &stored).upsert(true)).await.map(drop),
        }
    }

    fn applied_rules(&self) -> Collection<Document> {
        self.db.collection("applied_rules")
    }

    /// Whether a change of this collection's rule has needed `mongoroll apply`, so that no config may undo it.
    pub async fn is_rule_applied(&self, namespace: &Namespace) -> Result<bool> {
        Ok(with_timeout(self.applied_rules().find_one(by_name(namespace))).await?.is_some())
    }

    pub async fn record_applied_rule(&self, namespace: &Namespace) -> Result<()> {
        let record = doc! { "$currentDate": { "at": true } };
        with_timeout(self.applied_rules().update_one(by_name(namespace), record).upsert(true)).await.map(drop)
    }

    /// Lets a collection that was unrolled start afresh.
    pub async fn forget_records(&self, namespace: &Namespace) -> Result<()> {
        with_timeout(self.applied_rules().delete_one(by_name(namespace))).await?;
        self.edit_conflicts(namespace, |conflicts| *conflicts = Conflicts::default()).await
    }

    /// A time before which no TTL was changed on a direct connection without the catalog knowing of it.
    pub async fn bases_checked_at(&self) -> Result<Millis> {
        Ok(self.state_value("bases_checked").await?.as_datetime().map_or(0, |time| time.timestamp_millis()))
    }

    pub async fn record_bases_checked(&self, time: Millis) -> Result<()> {
        self.set_state_value("bases_checked", DateTime::from_millis(time).into()).await
    }
}
