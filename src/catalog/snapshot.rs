//! All layouts, as one proxy knew them at one moment.

use std::{collections::HashMap, sync::Arc};

use crate::{
    model::{Format, Layout, Namespace, names::split_period_name},
    value::{Doc, DocBuf},
};

#[derive(Clone, Default)]
pub struct Snapshot {
    /// The latest layout of each collection, also of those that have been unrolled.
    entries: HashMap<Namespace, Arc<Layout>>,
    /// For each name in a layout's `aliases`, the rolling collection that it belongs to.
    aliases: HashMap<Namespace, Namespace>,
    /// The definition of each view that reads a rolling collection.
    views: HashMap<Namespace, DocBuf>,
    /// The layouts on which requests must wait, because of a rename or an unroll.
    frozen: Vec<Arc<Layout>>,
    /// The format that new layouts get, and that an upgrade in progress gives the others.
    pub(super) target_format: Format,
}

impl Snapshot {
    /// The format that the whole catalog has reached.
    pub fn format(&self) -> Format {
        self.layouts().map(|layout| layout.format).fold(self.target_format, Format::min)
    }

    pub(super) fn with_target_format(&self, format: Format) -> Self {
        Snapshot { target_format: self.target_format.max(format), ..self.clone() }
    }

    pub fn layout(&self, namespace: &Namespace) -> Option<&Arc<Layout>> {
        self.entry(namespace.as_str()).filter(|layout| !layout.is_unrolled())
    }

    /// The last layout of that name, even if the collection has been unrolled.
    pub fn entry(&self, namespace: &str) -> Option<&Arc<Layout>> {
        self.entries.get(namespace)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Arc<Layout>> {
        self.entries.values()
    }

    /// The layout of `namespace`, unless its name now belongs to something that cannot roll.
    pub fn rolling(&self, namespace: &Namespace) -> Option<&Arc<Layout>> {
        self.layout(namespace).filter(|layout| layout.template.can_roll())
    }

    pub fn layouts(&self) -> impl Iterator<Item = &Arc<Layout>> {
        self.entries().filter(|layout| !layout.is_unrolled())
    }

    pub fn in_db(&self, db: &str) -> impl Iterator<Item = &Arc<Layout>> {
        self.layouts().filter(move |layout| layout.namespace.db() == db)
    }

    /// The rolling collection that has `namespace` as a period or as another of its hidden collections.
    pub fn owner_of(&self, namespace: &Namespace) -> Option<&Arc<Layout>> {
        self.namesake_of(namespace).filter(|layout| layout.hidden_names().any(|name| name == namespace.collection()))
    }

    /// The collection that `namespace` is, was or could be a period of, going by the name alone.
    pub fn namesake_of(&self, namespace: &Namespace) -> Option<&Arc<Layout>> {
        match self.aliases.get(namespace) {
            Some(owner) => self.entry(owner.as_str()),
            None => self.entry(split_period_name(namespace.as_str())?.0),
        }
    }

    /// If `collection` is or was a period, the name of its rolling collection, which change events show instead.
    pub fn logical_name(&self, db: &str, collection: &str) -> Option<&str> {
        self.namesake_of(&Namespace::new(db, collection)).map(|layout| layout.namespace.collection())
    }

    /// A view that reads a rolling collection, as `listCollections` gives it.
    pub fn view(&self, namespace: &Namespace) -> Option<Doc<'_>> {
        self.views.get(namespace).map(DocBuf::as_doc)
    }

    /// The frozen layout that keeps requests on `namespace` waiting: its own, or one that is being renamed to it.
    pub fn freezing(&self, namespace: &Namespace) -> Option<&Arc<Layout>> {
        self.frozen.iter().find(|layout| layout.namespace == *namespace || layout.renamed_to() == Some(namespace))
    }

    /// Zero for a collection that has never been listed.
    pub fn version(&self, namespace: &Namespace) -> i64 {
        self.entry(namespace.as_str()).map_or(0, |layout| layout.version)
    }

    /// A copy in which each of `layouts` replaces any earlier version of itself.
    pub(super) fn with(&self, layouts: &[Arc<Layout>]) -> Self {
        let mut next = self.clone();
        for layout in layouts.iter().filter(|layout| layout.version > self.version(&layout.namespace)) {
            let owner = &layout.namespace;
            let old = next.entries.insert(owner.clone(), layout.clone());
            if old.as_ref().is_none_or(|old| old.aliases != layout.aliases) {
                for gone in old.iter().flat_map(|old| &old.aliases).map(|name| owner.sibling(name)) {
                    if next.aliases.get(&gone) == Some(owner) {
                        next.aliases.remove(&gone);
                    }
                }
                // Two collections can have had one name. It belongs to the one that still uses it.
                for name in &layout.aliases {
                    if next.owner_of(&owner.sibling(name)).is_none() || layout.hidden_names().any(|own| own == name) {
                        next.aliases.insert(owner.sibling(name), owner.clone());
                    }
                }
            }
        }
        let named =
            |layout: &Layout, view: &DocBuf| layout.namespace.sibling(view.as_doc().str("name").unwrap_or_default());
        let views = next
            .layouts()
            .filter(|layout| !layout.views.is_empty() && layout.template.can_roll())
            .flat_map(|layout| layout.views.iter().map(|view| (named(layout, view), view.clone())));
        next.views = views.collect();
        next.frozen = next.layouts().filter(|layout| layout.is_frozen()).cloned().collect();
        next
    }
}
