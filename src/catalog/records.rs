//! What the catalog records about definitions outside the layouts, whose unknown fields an older proxy would erase.

use std::collections::HashMap;

use anyhow::Result;
use bson::{Document, doc};
use mongodb::Collection;
use serde::{Deserialize, Serialize};

use super::{Catalog, find_all, with_timeout};
use crate::{
    model::{Layout, Namespace, SchemaConflicts},
    value::Millis,
};

/// A fact about a rolling collection. Each kind is a collection of the catalog, with a document for each that has it.
#[derive(Clone, Copy, strum::IntoStaticStr)]
pub enum Mark {
    /// Its rule has needed `mongoroll apply`, so no config changes the rule by itself.
    #[strum(serialize = "applied_rules")]
    AppliedRule,
    /// A proxy has disabled the base's TTL, and has yet to enable it again.
    #[strum(serialize = "disabled_ttls")]
    DisabledTtl,
    /// A proxy has begun to build indexes on the periods, and has neither kept nor dropped them yet.
    #[strum(serialize = "index_builds")]
    IndexBuild,
}

/// When the TTL of every base was last seen to be the one that the catalog knows.
#[derive(Default, Serialize, Deserialize)]
pub struct BasesChecked {
    pub at: Millis,
    /// The earlier time of each base that could not be checked then.
    pub except: Vec<(Namespace, Millis)>,
}

#[derive(Serialize, Deserialize)]
struct StoredConflicts {
    _id: Namespace,
    conflicts: SchemaConflicts,
}

fn by_name(namespace: &Namespace) -> Document {
    doc! { "_id": namespace.as_str() }
}

impl Catalog {
    fn stored_conflicts(&self) -> Collection<StoredConflicts> {
        self.db.collection("schema_conflicts")
    }

    pub async fn conflicts_of(&self, namespace: &Namespace) -> Result<SchemaConflicts> {
        let stored = with_timeout(self.stored_conflicts().find_one(by_name(namespace))).await?;
        Ok(stored.map(|stored| stored.conflicts).unwrap_or_default())
    }

    /// The conflicts of every rolling collection that has some.
    pub async fn schema_conflicts(&self) -> Result<HashMap<Namespace, SchemaConflicts>> {
        let all = find_all(self.stored_conflicts().find(doc! {})).await?;
        let rolling = all.into_iter().filter(|stored| self.layout(&stored._id).is_some());
        Ok(rolling.map(|stored| (stored._id, stored.conflicts)).collect())
    }

    /// Stores what `edit` makes of a collection's conflicts, and logs the new ones. Only its owner may call this.
    pub async fn edit_conflicts(&self, namespace: &Namespace, edit: impl FnOnce(&mut SchemaConflicts)) -> Result<()> {
        let before = self.conflicts_of(namespace).await?;
        let mut stored = StoredConflicts { _id: namespace.clone(), conflicts: before.clone() };
        edit(&mut stored.conflicts);
        for notice in stored.conflicts.notices().iter().filter(|notice| !before.notices().contains(notice)) {
            tracing::warn!(%namespace, "{notice}");
        }
        let (all, own) = (self.stored_conflicts(), by_name(namespace));
        match &stored.conflicts {
            after if *after == before => Ok(()),
            after if *after == SchemaConflicts::default() => with_timeout(all.delete_one(own)).await.map(drop),
            _ => with_timeout(all.replace_one(own, &stored).upsert(true)).await.map(drop),
        }
    }

    pub async fn has_mark(&self, mark: Mark, namespace: &Namespace) -> Result<bool> {
        Ok(with_timeout(self.db.collection::<Document>(mark.into()).find_one(by_name(namespace))).await?.is_some())
    }

    pub async fn set_mark(&self, mark: Mark, namespace: &Namespace, is_set: bool) -> Result<()> {
        let (marks, own) = (self.db.collection::<Document>(mark.into()), by_name(namespace));
        match is_set {
            true => with_timeout(marks.replace_one(own.clone(), own).upsert(true)).await.map(drop),
            false => with_timeout(marks.delete_one(own)).await.map(drop),
        }
    }

    /// Lets a collection that was unrolled start afresh.
    pub async fn forget_records(&self, namespace: &Namespace) -> Result<()> {
        self.set_mark(Mark::AppliedRule, namespace, false).await?;
        self.edit_conflicts(namespace, |conflicts| *conflicts = SchemaConflicts::default()).await
    }

    /// A time before which the catalog knows of every change of the base's TTL.
    pub async fn base_checked_at(&self, layout: &Layout) -> Result<Millis> {
        let stored = self.state_value("bases_checked").await?;
        let checked = bson::deserialize_from_bson::<Option<BasesChecked>>(stored)?;
        let recorded = checked.map(|checked| {
            checked.except.iter().find(|(other, _)| *other == layout.namespace).map_or(checked.at, |(_, at)| *at)
        });
        // An older proxy records nothing, but it looks at the base before each roll.
        Ok(recorded.or(layout.periods.iter().filter_map(|period| period.closed_at).max()).unwrap_or(0))
    }

    pub async fn record_bases_checked(&self, checked: &BasesChecked) -> Result<()> {
        self.set_state_value("bases_checked", bson::serialize_to_bson(checked)?).await
    }
}
