//! All layouts, as one proxy knew them at one moment.

use std::{collections::HashMap, sync::Arc};

use crate::{
    route::{Layout, Namespace},
    value::{Doc, DocBuf},
};

#[derive(Clone, Default)]
pub struct Snapshot {
    layouts: HashMap<Namespace, Arc<Layout>>,
    /// The definition of each view that reads a rolling collection.
    views: HashMap<Namespace, DocBuf>,
    renames: Vec<Arc<Layout>>,
}

impl Snapshot {
    pub fn layout(&self, namespace: &Namespace) -> Option<&Arc<Layout>> {
        self.layout_named(namespace.as_str())
    }

    pub(super) fn layout_named(&self, namespace: &str) -> Option<&Arc<Layout>> {
        self.layouts.get(namespace)
    }

    /// The layout of `namespace`, unless its name now belongs to something that cannot roll.
    pub fn rolling(&self, namespace: &Namespace) -> Option<&Arc<Layout>> {
        self.layout(namespace).filter(|layout| layout.template.can_roll())
    }

    pub fn layouts(&self) -> impl Iterator<Item = &Arc<Layout>> {
        self.layouts.values()
    }

    pub fn in_db(&self, db: &str) -> impl Iterator<Item = &Arc<Layout>> {
        self.layouts().filter(move |layout| layout.namespace.db() == db)
    }

    /// The rolling collection that `namespace` is a period of.
    pub fn owner_of(&self, namespace: &Namespace) -> Option<&Arc<Layout>> {
        self.namesake_of(namespace).filter(|layout| layout.hidden_names().any(|name| name == namespace.collection()))
    }

    /// The rolling collection whose periods are named like `namespace`.
    pub fn namesake_of(&self, namespace: &Namespace) -> Option<&Arc<Layout>> {
        self.layout_named(namespace.as_str().rsplit_once("_p")?.0)
    }

    /// A view that reads a rolling collection, as `listCollections` gives it.
    pub fn view(&self, namespace: &Namespace) -> Option<Doc<'_>> {
        self.views.get(namespace).map(DocBuf::as_doc)
    }

    /// The collection that is being renamed from or to `namespace`.
    pub fn renaming(&self, namespace: &Namespace) -> Option<&Arc<Layout>> {
        self.renames.iter().find(|layout| layout.namespace == *namespace || layout.renamed_to() == Some(namespace))
    }

    /// Zero for a collection that is not listed.
    pub fn version(&self, namespace: &Namespace) -> i64 {
        self.layout(namespace).map_or(0, |layout| layout.version)
    }

    /// A copy that has those of `layouts` that are newer than its own.
    pub(super) fn with(&self, layouts: &[Arc<Layout>]) -> Self {
        let mut next = self.clone();
        let newer = layouts.iter().filter(|layout| layout.version > self.version(&layout.namespace));
        next.layouts.extend(newer.map(|layout| (layout.namespace.clone(), layout.clone())));
        let named =
            |layout: &Layout, view: &DocBuf| layout.namespace.sibling(view.as_doc().str("name").unwrap_or_default());
        let views = next
            .layouts()
            .filter(|layout| layout.template.can_roll())
            .flat_map(|layout| layout.views.iter().map(|view| (named(layout, view), view.clone())));
        next.views = views.collect();
        next.renames = next.layouts().filter(|layout| layout.renamed_to().is_some()).cloned().collect();
        next
    }
}
