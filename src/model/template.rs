//! The base's options and indexes, which every period copies.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::{Layout, UniqueIndex, is_fence, is_idle, open_validator};
use crate::{
    doc,
    value::{Doc, DocBuf, Value, path},
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Template {
    /// As `listCollections` gives them.
    pub options: DocBuf,
    /// As the application made them: a disabled index has its own `expireAfterSeconds` here.
    indexes: Vec<DocBuf>,
    /// The `key` and `unique` with which the base is sharded, if it is.
    pub sharding: Option<DocBuf>,
    /// Change streams have been switched on for the base, as Amazon DocumentDB needs.
    pub is_watched: bool,
    #[serde(skip)]
    unique: OnceLock<Vec<UniqueIndex>>,
}

impl PartialEq for Template {
    fn eq(&self, other: &Self) -> bool {
        (&self.options, &self.indexes, &self.sharding, self.is_watched)
            == (&other.options, &other.indexes, &other.sharding, other.is_watched)
    }
}

/// A `collation` argument that keeps a command from inheriting its collection's.
pub fn collation_or_simple(collation: Option<Doc>) -> DocBuf {
    collation.map_or_else(|| doc! { "locale": "simple" }, Doc::to_buf)
}

/// The options of a collection that say how its documents are validated.
pub const VALIDATION: [&str; 3] = ["validator", "validationLevel", "validationAction"];

fn validation_of(options: Doc) -> DocBuf {
    let options = if is_idle(options) { Doc::EMPTY } else { options };
    doc! {
        "validator": options.doc("validator").filter(|own| *own != open_validator().as_doc()).unwrap_or(Doc::EMPTY),
        "validationLevel": options.str("validationLevel").unwrap_or("strict"),
        "validationAction": options.str("validationAction").unwrap_or("error"),
    }
}

impl Template {
    pub fn new(options: DocBuf, indexes: Vec<DocBuf>) -> Self {
        Template { options, indexes, sharding: None, is_watched: false, unique: OnceLock::new() }
    }

    /// This template with other options and indexes.
    pub fn with(&self, options: DocBuf, indexes: Vec<DocBuf>) -> Self {
        Template { sharding: self.sharding.clone(), is_watched: self.is_watched, ..Template::new(options, indexes) }
    }

    /// A filter that a router sends to the shard of `doc`; empty if the collection is not sharded.
    pub fn shard_of(&self, doc: Doc) -> DocBuf {
        let key = self.sharding.as_ref().and_then(|sharding| sharding.as_doc().doc("key")).unwrap_or(Doc::EMPTY);
        let equal = |field| doc! { "$eq": path::sole(doc, field).unwrap_or(Value::NULL) };
        key.iter().map(|(field, _)| (field, equal(field))).collect()
    }

    /// Views, and capped, time-series and encrypted collections, are served as they are.
    pub fn can_roll(&self) -> bool {
        self.unrollable_kind().is_none()
    }

    /// What it is, if it is not an ordinary collection.
    pub fn unrollable_kind(&self) -> Option<&'static str> {
        let kinds = [
            ("timeseries", "a time-series collection"),
            ("viewOn", "a view"),
            ("capped", "a capped collection"),
            ("encryptedFields", "an encrypted collection"),
        ];
        kinds.into_iter().find_map(|(option, kind)| self.options.as_doc().flag(option).then_some(kind))
    }

    pub fn indexes(&self) -> impl Iterator<Item = Doc<'_>> {
        self.indexes.iter().map(DocBuf::as_doc)
    }

    pub fn index(&self, name: &str) -> Option<Doc<'_>> {
        self.indexes().find(|index| index.str("name") == Some(name))
    }

    pub fn index_names(&self) -> impl Iterator<Item = &str> {
        self.indexes().filter_map(|index| index.str("name"))
    }

    /// This template with only the indexes that pass `test`.
    pub fn retaining(&self, test: impl Fn(Doc) -> bool) -> Self {
        self.with(self.options.clone(), self.indexes().filter(|index| test(*index)).map(Doc::to_buf).collect())
    }

    /// Whether the server can find any range of `path` without a scan.
    pub fn has_index_on(&self, path: &str) -> bool {
        let is_full = |index: &Doc| !index.has("partialFilterExpression") && !index.has("collation");
        let usable = self.indexes().filter(|index| is_full(index) && !index.flag("hidden"));
        let mut first_fields = usable.filter_map(|index| index.doc("key")?.first());
        first_fields.any(|(field, how)| field == path.as_bytes() && how.as_f64().is_some())
    }

    pub fn collation(&self) -> Option<Doc<'_>> {
        self.options.as_doc().doc("collation")
    }

    /// The validator, if a document that fails it is refused.
    pub fn strict_validator(&self) -> Option<Doc<'_>> {
        let options = self.options.as_doc();
        let lenient = options.str("validationLevel") == Some("off") || options.str("validationAction") == Some("warn");
        options.doc("validator").filter(|_| !lenient)
    }

    /// The `collMod` options that give a collection this template's validation, and so lift a fence.
    pub fn validation(&self) -> DocBuf {
        validation_of(self.options.as_doc())
    }

    /// The base's `options` without a fence, or the defaults that lifting one leaves spelt out.
    pub fn unfenced(&self, options: Doc) -> DocBuf {
        if !is_fence(options) && validation_of(options) != self.validation() {
            return options.to_buf();
        }
        options.without(&VALIDATION).and(self.options.as_doc().only(&VALIDATION).as_doc())
    }

    /// Every unique index, `_id` first, in the order in which the server checks them.
    pub fn unique(&self) -> &[UniqueIndex] {
        self.unique.get_or_init(|| {
            let id = doc! { "name": "_id_", "key": doc! { "_id": 1 }, "collation": self.collation() };
            let others = self.secondary().filter(|index| index.flag("unique") || index.flag("prepareUnique"));
            [id.as_doc()].into_iter().chain(others).map(UniqueIndex::new).collect()
        })
    }

    /// The paths, other than `_id`, on which a unique key depends.
    pub fn key_paths(&self) -> impl Iterator<Item = &str> + Clone {
        self.unique()[1..].iter().flat_map(UniqueIndex::paths).filter(|path| *path != "_id")
    }

    /// The indexes that are not made with the collection.
    pub fn secondary(&self) -> impl Iterator<Item = Doc<'_>> {
        self.indexes().filter(|index| index.str("name") != Some("_id_") && !index.flag("clustered"))
    }
}

impl Layout {
    /// Whether a client would find the collection. A layout outlasts a `drop`.
    pub fn exists(&self) -> bool {
        self.template != Template::default() || !self.is_base_only()
    }

    /// Whether the base holds expired documents that wait to be removed, and so is fenced.
    pub fn has_retired_base(&self) -> bool {
        self.retired.iter().any(|retired| retired.name == self.namespace.collection())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Fence;

    fn index(field: &str) -> DocBuf {
        doc! { "key": doc! { field: 1 }, "name": field }
    }

    #[test]
    fn options_show_neither_a_fence_nor_what_lifting_it_leaves() {
        let own = doc! { "validator": doc! { "n": 1 } };
        let changed = doc! { "validator": doc! { "n": 2 } };
        for (declared, found, shown) in [
            (doc! {}, Fence::Full.options(), doc! {}),
            (own.clone(), Fence::Inserts.options(), own.clone()),
            (doc! {}, validation_of(Doc::EMPTY), doc! {}),
            (doc! {}, doc! { "validator": open_validator() }, doc! {}),
            (own, changed.clone(), changed),
        ] {
            assert_eq!(Template::new(declared, Vec::new()).unfenced(found.as_doc()), shown, "{found:?}");
        }
    }

    #[test]
    fn unique_keys_start_with_the_id_and_depend_on_partial_filters() {
        let partial = index("b").with("unique", true).with("partialFilterExpression", doc! { "c": 1 });
        let clustered = index("_id").with("unique", true).with("clustered", true);
        let template =
            Template::new(doc! {}, vec![clustered, index("a"), partial, index("d").with("prepareUnique", true)]);

        assert_eq!(template.unique().iter().map(UniqueIndex::name).collect::<Vec<_>>(), ["_id_", "b", "d"]);
        assert_eq!(template.key_paths().collect::<Vec<_>>(), ["b", "c", "d"]);
    }

    #[test]
    fn only_a_whole_visible_ordered_index_finds_every_range() {
        for (index, finds) in [
            (index("a"), true),
            (doc! { "key": doc! { "b": 1, "a": 1 } }, false),
            (doc! { "key": doc! { "a": "hashed" } }, false),
            (index("a").with("hidden", true), false),
            (index("a").with("collation", doc! { "locale": "fr" }), false),
            (index("a").with("partialFilterExpression", doc! { "b": 1 }), false),
        ] {
            assert_eq!(Template::new(doc! {}, vec![index.clone()]).has_index_on("a"), finds, "{index:?}");
        }
    }
}
