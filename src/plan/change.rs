//! What an update can do to the fields that routing depends on.
//!
//! The server runs every update. This only tells which paths one may write, and the values that it
//! plainly assigns.

use super::{
    pipeline::{mentions, parts},
    prune::equality,
};
use crate::{
    array, doc,
    value::{Doc, DocBuf, Tag, Value, ValueBuf, compare, path},
};

/// Expressions whose value can differ between two commands on the same document.
const VOLATILE_OPERATORS: [&str; 6] = ["$rand", "$function", "$meta", "$currentDate", "$createUUID", "$createObjectId"];
pub(super) const VOLATILE_VARIABLES: [&str; 2] = ["$$NOW", "$$CLUSTER_TIME"];

#[derive(Clone, Copy)]
pub enum Change<'a> {
    Delete,
    Replace(Doc<'a>),
    Operators(Doc<'a>),
    Pipeline(Doc<'a>),
}

impl<'a> Change<'a> {
    pub fn of_update(update: Value<'a>) -> Option<Self> {
        if let Some(stages) = update.as_array() {
            return Some(Change::Pipeline(stages));
        }
        let doc = update.as_doc()?;
        let operators = doc.first().is_some_and(|(name, _)| name.starts_with(b"$"));
        Some(if operators { Change::Operators(doc) } else { Change::Replace(doc) })
    }

    /// The stages of a pipeline that has only those which an update may have, so that it is safe to run as a read.
    pub fn reshaping_stages(self) -> Option<Doc<'a>> {
        let Change::Pipeline(stages) = self else { return None };
        let allowed = ["$set", "$addFields", "$unset", "$project", "$replaceRoot", "$replaceWith"].map(str::as_bytes);
        let reshapes = |stage: Doc| allowed.contains(&parts(stage).0);
        stages.values().all(|stage| stage.as_doc().is_some_and(reshapes)).then_some(stages)
    }

    /// Whether this may change what `path` reaches in an existing document.
    pub fn writes(self, path: &str) -> bool {
        path::root(path) != "_id" && self.assigns(path, false)
    }

    fn assigns(self, path: &str, inserting: bool) -> bool {
        let hits = |written: &[u8]| path::overlap(written, path.as_bytes());
        let named = |value: Value| value.tag == Tag::String && hits(value.text());
        // Setting `a.b` in a pipeline turns a scalar `a` into a document, so only roots tell.
        let stage_assigns = |(stage, spec): (&[u8], Value)| match (stage, spec.nested()) {
            (b"$set" | b"$addFields", Some(fields)) => fields.iter().any(|(field, _)| hits(path::split(field).0)),
            (b"$unset", Some(fields)) => fields.values().any(named),
            (b"$unset", None) => named(spec),
            _ => true,
        };
        match self {
            Change::Delete => false,
            Change::Replace(_) => true,
            Change::Operators(operators) => operators.iter().any(|(operator, fields)| {
                let mut fields = fields.as_doc().unwrap_or(Doc::EMPTY).iter();
                (inserting || operator != b"$setOnInsert")
                    && fields.any(|(field, value)| hits(field) || (operator == b"$rename" && named(value)))
            }),
            Change::Pipeline(stages) => stages.docs().filter_map(Doc::first).any(stage_assigns),
        }
    }

    /// A document that agrees at `paths` with what this makes of `before`.
    /// `None` if a value there is computed.
    pub fn applied_to(self, before: Doc, paths: &[&str]) -> Option<DocBuf> {
        self.predict(before, paths, false)
    }

    /// A document that agrees at `paths` with the one that an upsert by `filter` inserts.
    /// `None` if a value there is computed.
    pub fn upserted_by(self, filter: Doc, paths: &[&str]) -> Option<DocBuf> {
        self.predict(seed(DocBuf::new(), filter, paths)?.as_doc(), paths, true)
    }

    /// Whether two runs on the same document, with these `let` variables, may give different values at `paths`.
    pub fn is_volatile(self, variables: Doc, paths: &[&str]) -> bool {
        let varies = |value: Value| match value.as_str() {
            Some(text) => VOLATILE_VARIABLES.contains(&path::root(text)),
            None => value.as_doc().is_some_and(|doc| VOLATILE_OPERATORS.iter().any(|operator| doc.has(operator))),
        };
        match self {
            Change::Pipeline(stages) => mentions(stages.into(), &varies) || mentions(variables.into(), &varies),
            Change::Operators(operators) => {
                let mut dated = operators.doc("$currentDate").unwrap_or(Doc::EMPTY).iter();
                dated.any(|(field, _)| paths.iter().any(|path| path::overlap(field, path.as_bytes())))
            }
            Change::Delete | Change::Replace(_) => false,
        }
    }

    /// An update of the same kind that computes nothing, and turns `before` into `after`.
    pub fn with_result(self, before: Doc, after: Doc) -> ValueBuf {
        if let Change::Pipeline(_) = self {
            // Unchanged fields are not repeated, so a write to one that the server takes for equal is not undone.
            let field = |(name, value): (&[u8], Value)| match before.get(name) == Some(value) {
                true => (name.to_vec(), ValueBuf::new(format!("${}", String::from_utf8_lossy(name)))),
                false => (name.to_vec(), ValueBuf::new(doc! { "$literal": value })),
            };
            let is_path = |name: &str| !(name.is_empty() || name.starts_with('$') || name.contains('.'));
            let has_paths = after.iter().all(|(name, _)| str::from_utf8(name).is_ok_and(is_path));
            let result = has_paths.then(|| after.iter().map(field).collect());
            let result: DocBuf = result.unwrap_or_else(|| doc! { "$literal": after });
            return ValueBuf::new(array![doc! { "$replaceWith": result }]);
        }
        // With `_id` in it, `$set` is never empty.
        let set: DocBuf =
            after.iter().filter(|(name, value)| *name == b"_id" || before.get(name) != Some(*value)).collect();
        let unset: DocBuf =
            before.iter().filter(|(name, _)| after.get(name).is_none()).map(|(name, _)| (name, 1)).collect();
        ValueBuf::new(doc! { "$set": set, "$unset": (!unset.as_doc().is_empty()).then_some(unset) })
    }

    fn predict(self, before: Doc, paths: &[&str], inserting: bool) -> Option<DocBuf> {
        // An `_id` cannot change, so once there is one the update's word on it does not matter.
        let free = paths.iter().filter(|path| !(path::root(path) == "_id" && before.has("_id")));
        match self {
            Change::Replace(doc) if doc.has("_id") => Some(doc.to_buf()),
            Change::Replace(doc) => Some(before.only(&["_id"]).and(doc)),
            Change::Operators(operators) => {
                let mut after = before.to_buf();
                for (operator, fields) in operators.iter() {
                    for (field, value) in fields.as_doc()?.iter() {
                        let hits = |written: &[u8]| free.clone().any(|path| path::overlap(written, path.as_bytes()));
                        after = match operator {
                            b"$rename" if hits(value.text()) => return None,
                            _ if !hits(field) => continue,
                            b"$setOnInsert" if !inserting => continue,
                            b"$set" | b"$setOnInsert" => path::assign(after.as_doc(), field, Some(value))?,
                            b"$unset" => path::assign(after.as_doc(), field, None)?,
                            _ => return None,
                        };
                    }
                }
                Some(after)
            }
            _ => (!free.clone().any(|path| self.assigns(path, inserting))).then(|| before.to_buf()),
        }
    }
}

/// Adds to `doc` the equalities of `filter` that reach `paths`, as the server seeds an upsert.
fn seed(mut doc: DocBuf, filter: Doc, paths: &[&str]) -> Option<DocBuf> {
    for (name, value) in filter.iter() {
        let clauses = value.as_array().unwrap_or(Doc::EMPTY).docs();
        if name == b"$and" || (name == b"$or" && clauses.clone().count() == 1) {
            doc = clauses.into_iter().try_fold(doc, |doc, clause| seed(doc, clause, paths))?;
        } else if name == b"$or" && may_imply_equality(value.as_array()?, paths) {
            return None;
        } else if paths.iter().any(|path| path::overlap(name, path.as_bytes())) {
            match equality(value) {
                Some(value) => doc = path::assign(doc.as_doc(), name, Some(value))?,
                // The server turns some of these into equalities.
                None if value.as_doc().is_some_and(|tests| tests.has("$in") || tests.has("$all")) => return None,
                None => {}
            }
        }
    }
    Some(doc)
}

/// Whether every clause of an `$or` that can match demands the same value at one of `paths`. MongoDB 8.0 may then
/// simplify the filter and seed the upsert with that value, while 7.0 does not.
fn may_imply_equality(clauses: Doc, paths: &[&str]) -> bool {
    let is_unmet = |(name, operand): (&[u8], Value)| match name {
        b"$in" | b"$all" => operand.as_array().is_some_and(Doc::is_empty),
        b"$expr" => !operand.is_truthy(),
        _ => name == b"$alwaysFalse",
    };
    let is_impossible = |value: Value| value.as_doc().is_some_and(|tests| tests.iter().any(is_unmet));
    let possible = clauses.docs().filter(|clause| !mentions((*clause).into(), &is_impossible));
    let seeds: Vec<_> = possible.map(|clause| seed(DocBuf::new(), clause, paths)).collect();
    let is_shared = |path: &&str| {
        let mut values = seeds.iter().map(|seed| path::sole(seed.as_ref()?.as_doc(), path.as_bytes()));
        let first = values.next().flatten();
        first.is_some_and(|first| values.all(|value| value.is_some_and(|value| compare(first, value).is_eq())))
    };
    matches!(seeds[..], [None]) || paths.iter().any(is_shared)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_updates_that_reach_a_path_write_it() {
        let writes = |update: ValueBuf| Change::of_update(update.as_value()).unwrap().writes("m.ts");
        assert!(writes(ValueBuf::new(doc! { "$rename": doc! { "x": "m" } })));
        assert!(writes(ValueBuf::new(array![doc! { "$project": doc! { "x": 1 } }])));
        assert!(!writes(ValueBuf::new(doc! { "$inc": doc! { "m.n": 1 }, "$setOnInsert": doc! { "m.ts": 1 } })));
        assert!(!writes(ValueBuf::new(array![doc! { "$set": doc! { "n": "$m.ts" } }])));
    }

    #[test]
    fn update_is_volatile_if_chance_or_the_clock_can_reach_a_key() {
        let set = |value: &dyn Fn(&str) -> DocBuf| ValueBuf::new(array![doc! { "$set": value("k") }]);
        let (none, random) = (doc! {}, doc! { "r": doc! { "$rand": doc! {} } });
        for (update, variables, is_volatile) in [
            (set(&|k| doc! { k: doc! { "$add": array![1, doc! { "$rand": doc! {} }] } }), &none, true),
            (set(&|k| doc! { k: "$$NOW" }), &none, true),
            (set(&|k| doc! { k: "$$CLUSTER_TIME" }), &none, true),
            (set(&|k| doc! { k: "$$r" }), &random, true),
            (set(&|k| doc! { k: "$$NOWHERE" }), &none, false),
            (ValueBuf::new(doc! { "$currentDate": doc! { "k.at": true } }), &none, true),
            (ValueBuf::new(doc! { "$currentDate": doc! { "at": true }, "$inc": doc! { "k": 1 } }), &random, false),
        ] {
            let change = Change::of_update(update.as_value()).unwrap();
            assert_eq!(change.is_volatile(variables.as_doc(), &["k"]), is_volatile, "{update:?}");
        }
    }

    #[test]
    fn result_of_a_pipeline_repeats_only_what_has_changed() {
        let result =
            |before: DocBuf, after: &DocBuf| Change::Pipeline(Doc::EMPTY).with_result(before.as_doc(), after.as_doc());
        let replace = |with: DocBuf| ValueBuf::new(array![doc! { "$replaceWith": with }]);
        let (after, odd) = (doc! { "k": 2, "name": "bob" }, doc! { "a.b": 1 });
        let changes = doc! { "k": doc! { "$literal": 2 }, "name": "$name" };
        assert_eq!(result(doc! { "name": "bob", "k": 1, "gone": 1 }, &after), replace(changes));
        assert_eq!(result(odd.clone(), &odd), replace(doc! { "$literal": &odd }));
    }

    #[test]
    fn key_that_a_simplified_or_would_seed_is_unknown() {
        let update = doc! { "$set": doc! { "n": 1 } };
        for (other, is_known) in [
            (doc! { "k": 1.0, "a": 2 }, false),
            (doc! { "a": doc! { "$in": array![] } }, false),
            (doc! { "k": 2 }, true),
            (doc! { "a": 1 }, true),
        ] {
            let filter = doc! { "$or": array![doc! { "k": 1 }, other] };
            let predicted = Change::Operators(update.as_doc()).upserted_by(filter.as_doc(), &["k"]);
            assert_eq!(predicted, is_known.then(DocBuf::new), "{filter:?}");
        }
    }

    #[test]
    fn upsert_takes_its_keys_from_the_filter_and_the_update() {
        let filter = doc! { "$and": array![doc! { "_id": doc! { "$eq": 7 } }], "n": 1 };
        let set = doc! { "$setOnInsert": doc! { "a.k": "x" }, "$inc": doc! { "n": 1 } };
        let predicted = Change::Operators(set.as_doc()).upserted_by(filter.as_doc(), &["_id", "a.k"]);
        assert_eq!(predicted, Some(doc! { "_id": 7, "a": doc! { "k": "x" } }));
        assert_eq!(Change::Operators(set.as_doc()).upserted_by(filter.as_doc(), &["n"]), None);
    }
}
