//! The catalog as a secondary has it. Layouts and periods share one oplog, so a member's copy of a layout describes
//! that member's periods, however far it lags.

use std::sync::Arc;

use anyhow::Result;
use bson::{RawDocumentBuf, doc};
use mongodb::{
    Collection,
    options::{CollectionOptions, ReadConcern},
};

use super::{Catalog, Level, Pin, decode, with_timeout};
use crate::{
    model::{Layout, Namespace},
    upstream::Member,
};

impl Catalog {
    fn layouts_on(&self, member: &Member, concern: ReadConcern) -> Collection<RawDocumentBuf> {
        let options = CollectionOptions::builder().selection_criteria(member.selected()).read_concern(concern);
        self.db.collection_with_options(self.layouts().name(), options.build())
    }

    /// [`Catalog::pin`] for a request that runs on `member`. One on a secondary needs no primary.
    pub async fn pin_on(&self, member: &Member, namespace: Option<&Namespace>, level: Level) -> Result<Pin> {
        if !member.is_secondary {
            return self.pin(namespace, level).await;
        }
        let term = self.term();
        if term.is_none() {
            Box::pin(self.install_later(&self.layouts_on(member, ReadConcern::majority()))).await?;
        }
        Ok(self.pin_snapshot(term, namespace, level))
    }

    /// The version of `known` that `member` has. If it has none yet, only the base holds documents there.
    pub async fn layout_on(&self, member: &Member, known: &Arc<Layout>, concern: ReadConcern) -> Result<Arc<Layout>> {
        let (layouts, by_name) = (self.layouts_on(member, concern), doc! { "_id": known.namespace.as_str() });
        let fields = doc! { "version": 1, "revision": 1 };
        let stored = with_timeout(layouts.find_one(by_name.clone()).projection(fields)).await?;
        // `known` may have been rolled back, and its version given to another layout.
        let is_known = |stored: RawDocumentBuf| {
            stored.get_i64("version").ok() == Some(known.version)
                && stored.get_object_id("revision").ok() == known.revision
        };
        if stored.is_some_and(is_known) {
            return Ok(known.clone());
        }
        match with_timeout(layouts.find_one(by_name)).await? {
            Some(stored) => decode(&stored, &self.snapshot()),
            None => {
                let first = self.new_layout(&known.namespace, &known.rule, known.template.clone()).await;
                Ok(Arc::new(Layout { version: 0, ..first }))
            }
        }
    }
}
