//! The order in which the operations of an unordered `bulkWrite` are run.

use std::collections::{BTreeMap, HashSet};

use super::{Form, named_id};
use crate::{
    model::{Namespace, Template, hash_key},
    value::Doc,
};

/// The positions of `writes`, with those that can share a command together. Each is a collection, a form (none for an
/// insert), and the document or statement. The result is that of the client's order, in which the server runs them.
pub fn batched_order<'t>(
    writes: &[(&Namespace, Option<Form>, Doc)],
    template_of: impl Fn(&Namespace) -> Option<&'t Template>,
) -> Vec<usize> {
    let mut by_collection = BTreeMap::<_, Vec<_>>::new();
    for (at, (namespace, ..)) in writes.iter().enumerate() {
        by_collection.entry(namespace.as_str()).or_default().push(at);
    }
    for positions in by_collection.values_mut() {
        // Writes to different documents can meet only in a unique index.
        let template = template_of(writes[positions[0]].0);
        let has_only_ids =
            template.is_some_and(|template| template.unique().len() == 1 && template.collation().is_none());
        let mut ids = HashSet::new();
        let has_own_id = |at: &usize| {
            let id = match writes[*at] {
                (_, None, doc) => doc.get("_id"),
                (_, _, entry) => entry.doc("q").and_then(named_id).filter(|_| !entry.has("collation")),
            };
            id.is_some_and(|id| ids.insert(hash_key(&[id])))
        };
        if has_only_ids && positions.iter().all(has_own_id) {
            positions.sort_by_key(|at| writes[*at].1.map(|form| form == Form::Delete));
        }
    }
    by_collection.into_values().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{doc, value::DocBuf};

    #[test]
    fn writes_change_places_only_if_they_cannot_affect_each_other() {
        let (events, other) = (Namespace::new("app", "events"), Namespace::new("app", "other"));
        let unique = doc! { "name": "k", "key": doc! { "k": 1 }, "unique": true };
        let by_id = |id: i32| doc! { "q": doc! { "_id": id } };
        for (indexes, last, expected) in [
            (vec![], by_id(3), [2, 0, 4, 3, 1]),
            (vec![], by_id(2), [0, 2, 3, 4, 1]),
            (vec![], doc! { "q": doc! { "n": 3 } }, [0, 2, 3, 4, 1]),
            (vec![unique], by_id(3), [0, 2, 3, 4, 1]),
        ] {
            let (template, entries) = (Template::new(DocBuf::new(), indexes), [by_id(0), doc! { "_id": 2 }, by_id(1)]);
            let writes = [
                (&events, Some(Form::Update), entries[0].as_doc()),
                (&other, None, entries[1].as_doc()),
                (&events, None, entries[1].as_doc()),
                (&events, Some(Form::Delete), entries[2].as_doc()),
                (&events, Some(Form::Update), last.as_doc()),
            ];
            assert_eq!(batched_order(&writes, |_| Some(&template)), expected, "{last:?}");
        }
    }
}
