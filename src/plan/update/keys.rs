//! What a batch of an `updateMany` has done to the unique keys of its documents, and what follows from that.

use std::collections::HashMap;

use super::{DocumentPlan, Prediction, Relocation, many::Row};
use crate::{
    model::{UniqueIndex, compare_keys},
    plan::{Statement, WriteContext},
    value::{Doc, DocBuf, path},
};

#[derive(Debug, PartialEq)]
pub struct KeyChanges<'a, 'd> {
    /// The documents that may not be changed so in their closed periods.
    pub must_move: Vec<Row<'a>>,
    /// Those that have a new key, as they are afterwards.
    pub rekeyed: Vec<Doc<'d>>,
}

impl<'a, 'd> KeyChanges<'a, 'd> {
    /// Whether a batch can be tried out in a transaction of the proxy's own. Under `lineage`, each move leaves an old
    /// version, so a document moves only once its own update is known to pass. Without a snapshot, the moves of a batch
    /// would undo a change made since they read a document.
    pub fn can_be_tried(cx: WriteContext) -> bool {
        cx.can.has_transactions()
            && cx.can.has_snapshot_transactions()
            && !cx.in_transaction
            && !cx.places_by_time()
            && !cx.layout().rule.lineage
    }

    /// The projection with which documents must be read, before and after.
    pub fn fields(cx: WriteContext) -> DocBuf {
        let layout = cx.layout();
        path::projection(["_id"].into_iter().chain(layout.template.key_paths()).chain(layout.moving_paths()))
    }

    /// `before` is in the order in which a plain collection would update the documents. None if one is missing `after`,
    /// or if that order would meet a duplicate key which the batch has not.
    pub fn new(cx: WriteContext<'a>, statement: &Statement, before: &[Row<'a>], after: &[Doc<'d>]) -> Option<Self> {
        fn id_of(doc: Doc<'_>) -> Option<(u8, &[u8])> {
            doc.get("_id").map(|id| (id.tag as u8, id.bytes))
        }
        let by_id: HashMap<_, _> = after.iter().map(|doc| (id_of(*doc), *doc)).collect();
        // On a sharded collection, two documents can have one `_id`.
        let is_paired = by_id.len() == before.len() && after.len() == before.len();
        let after = before.iter().map(|(_, doc)| by_id.get(&id_of(doc.as_doc())).copied());
        let after: Vec<_> = after.collect::<Option<_>>().filter(|_| is_paired)?;
        if cx.layout().template.unique()[1..].iter().any(|index| takes_later_key(index, before, &after)) {
            return None;
        }
        let (mut changes, known) =
            (KeyChanges { must_move: Vec::new(), rekeyed: Vec::new() }, Prediction::DryRun { is_volatile: false });
        for (row @ (period, before), after) in before.iter().zip(after) {
            let plan = DocumentPlan::new(cx, statement, period, before.as_doc(), &known, Some(after));
            changes.must_move.extend((plan.relocation != Relocation::None).then(|| row.clone()));
            changes.rekeyed.extend(plan.probes_keys.then_some(after));
        }
        Some(changes)
    }
}

/// Whether a document gets a key that one after it has yet to give up. Under a collation only the server could tell, and
/// the batch's own order stands.
fn takes_later_key(index: &UniqueIndex, before: &[Row], after: &[Doc]) -> bool {
    let keys = before
        .iter()
        .enumerate()
        .flat_map(|(at, (_, doc))| index.keys(doc.as_doc()).into_iter().map(move |key| (key, at)));
    let mut held: Vec<_> = keys.collect();
    held.sort_by(|(a, _), (b, _)| compare_keys(a, b));
    let takes_one = |(at, doc): (usize, &Doc)| {
        let own = index.keys(before[at].1.as_doc());
        index.keys(*doc).iter().filter(|key| !own.contains(key)).any(|key| {
            // The sort is stable, so of several holders this is the last.
            let last = held[..held.partition_point(|(other, _)| compare_keys(other, key).is_le())].last();
            last.is_some_and(|(other, holder)| *holder > at && compare_keys(other, key).is_eq())
        })
    };
    after.iter().enumerate().any(takes_one)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        doc,
        plan::{Form, target::testing::Scene},
    };

    #[test]
    fn batch_stands_only_where_one_document_after_another_would() {
        let (scene, entry) = (Scene::new("key"), doc! { "q": doc! {}, "u": doc! { "$inc": doc! { "k": 1 } } });
        let statement = Statement::parse(Form::Update, entry.as_doc(), Doc::EMPTY, 0).unwrap();
        let rows =
            |keys: &[i32]| -> Vec<_> { keys.iter().zip(0..).map(|(key, id)| doc! { "_id": id, "k": key }).collect() };
        let before: Vec<_> = scene.periods("p0 p1 p2").into_iter().zip(rows(&[10, 20, 30])).collect();
        // How many must move, and how many have a new key.
        for (keys, expected) in [
            (&[11, 21, 31][..], Some((2, 3))),
            (&[10, 20, 31], Some((0, 1))),
            (&[10, 21, 20], Some((1, 2))),
            (&[20, 21, 31], None),
            (&[11, 21], None),
        ] {
            let after = rows(keys);
            let after: Vec<_> = after.iter().rev().map(DocBuf::as_doc).collect();
            let changes = KeyChanges::new(scene.context(), &statement, &before, &after);
            assert_eq!(changes.map(|changes| (changes.must_move.len(), changes.rekeyed.len())), expected, "{keys:?}");
        }
    }
}
