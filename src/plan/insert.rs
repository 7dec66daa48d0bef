//! Which documents of an `insert` go next, to which period, and after which probes.

use std::collections::BTreeSet;

use super::{Conflicts, Probes, Roll, WriteContext, probes_for, unique::may_probe};
use crate::{
    model::{Period, UniqueIndex},
    value::Doc,
    wire::MAX_FRAME,
};

/// Leaves room in a message for the statement ids.
const MOST_BYTES: usize = MAX_FRAME - (4 << 20);
/// With several unique indexes, [`independent_prefix`] takes time in the square of this.
const MOST_WITH_KEYS: usize = 1000;
/// How far an unordered batch is searched for further documents of one period.
const LOOKAHEAD: usize = 10_000;

/// One backend `insert`. A batch takes as many plans as it has target periods.
#[derive(Debug, PartialEq)]
pub struct InsertPlan<'a, 'd> {
    pub rolls: Vec<Roll>,
    pub target: &'a Period,
    /// The positions in the batch of the documents that it sends.
    pub positions: Vec<usize>,
    /// These name a document by its place in `positions`, and not in the batch.
    pub probes: Probes<'a, 'd>,
}

impl<'a, 'd> InsertPlan<'a, 'd> {
    /// The plan for the first of the `pending` positions of `batch`, and those that can go with it.
    pub fn new(cx: WriteContext<'a>, batch: &[Doc<'d>], pending: &BTreeSet<usize>, ordered: bool) -> Self {
        let target_of = |at: usize| cx.target(cx.routing.target_of(batch[at]));
        let first = target_of(pending.first().copied().unwrap_or(0));
        let (target, mut rolls) = (first.period, Vec::from_iter(first.roll));
        let has_keys = cx.layout().template.unique().len() > 1 && may_probe(cx, target);
        // Under `placement = "current"` a later document would otherwise overtake the roll that one before it needs.
        let may_skip = !ordered && cx.places_by_time();
        let (mut positions, mut bytes) = (Vec::new(), 0);
        for at in pending.iter().copied().take(if may_skip { LOOKAHEAD } else { usize::MAX }) {
            let own = target_of(at);
            if own.is(target) {
                bytes += batch[at].bytes().len();
                if (bytes > MOST_BYTES && !positions.is_empty()) || (has_keys && positions.len() == MOST_WITH_KEYS) {
                    break;
                }
                positions.push(at);
                rolls.extend(own.roll.filter(|roll| !rolls.contains(roll)));
            } else if !may_skip || positions.is_empty() {
                break;
            }
        }
        let docs: smallvec::SmallVec<[_; 1]> = positions.iter().map(|at| batch[*at]).collect();
        InsertPlan { rolls, target, positions, probes: probes_for(cx, &docs, target) }
    }
}

/// How many of `docs` can go in one command, given their `conflicts` with other periods. If an earlier document takes
/// another key of one that has a conflict, the server might report that key instead, so it waits for the next command.
pub fn independent_prefix(indexes: &[UniqueIndex], docs: &[Doc], conflicts: &Conflicts) -> usize {
    let shares_key = |at: usize, index: &UniqueIndex| {
        let keys = index.keys(docs[at]);
        let mut earlier =
            (0..at).filter(|other| !conflicts.contains_key(other)).flat_map(|other| index.keys(docs[other]));
        earlier.any(|other| keys.iter().any(|key| index.may_equal(key, &other)))
    };
    let mut later_keys = conflicts.iter().filter(|(_, conflict)| conflict.index_at > 0);
    let dependent =
        later_keys.find(|(at, conflict)| indexes[..=conflict.index_at].iter().any(|index| shares_key(**at, index)));
    dependent.map_or(docs.len(), |(at, _)| *at)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        doc,
        model::testing::{day, noon},
        plan::{target::testing::Scene, unique::Conflict},
        value::{Date, DocBuf},
    };

    #[test]
    fn batch_is_cut_where_the_target_period_changes() {
        let (first, later) = (Roll::First(day(3)), Roll::AfterCommit(day(3)));
        // The days of the documents and whether they are ordered; then the rolls, the target and the positions.
        for (words, days, ordered, rolls, target, positions) in [
            ("", vec![2, 0, 9], true, vec![], "p2", vec![0, 1, 2]),
            ("tomorrow", vec![2, 3, 2], false, vec![], "p2", vec![0]),
            ("tomorrow", vec![3, 2], true, vec![first], "p2", vec![]),
            ("tomorrow transaction", vec![2, 3, 3], true, vec![later], "p2", vec![0, 1, 2]),
            ("time", vec![0, 1, 0], true, vec![], "p0", vec![0]),
            ("time", vec![0, 1, 0], false, vec![], "p0", vec![0, 2]),
            ("time", vec![-40, 1], false, vec![], "events", vec![0]),
            ("time tomorrow", vec![3, -40], false, vec![first], "events", vec![]),
        ] {
            let scene = Scene::new(words);
            let docs: Vec<_> = days.iter().map(|day| doc! { "ts": Date(noon(*day)) }).collect();
            let docs: Vec<_> = docs.iter().map(DocBuf::as_doc).collect();
            let plan = InsertPlan::new(scene.context(), &docs, &(0..docs.len()).collect(), ordered);
            let expected = InsertPlan { rolls, target: scene.periods(target)[0], positions, probes: Vec::new() };
            assert_eq!(plan, expected, "{words} {days:?}");
        }
    }

    #[test]
    fn command_is_limited_in_bytes_and_where_keys_are_probed() {
        let (small, large) = (doc! { "k": 1 }, doc! { "text": "x".repeat(15 << 20) });
        for (words, doc, sent) in
            [("", &small, 1500), ("key", &small, 1000), ("key expired", &small, 1500), ("", &large, 2)]
        {
            let (scene, docs) = (Scene::new(words), vec![doc.as_doc(); 1500]);
            assert_eq!(
                InsertPlan::new(scene.context(), &docs, &(0..1500).collect(), true).positions.len(),
                sent,
                "{words}"
            );
        }
    }

    #[test]
    fn conflict_waits_if_an_earlier_document_takes_another_of_its_keys() {
        let scene = Scene::new("key");
        for (ids, index_at, prefix) in [([1, 1], 1, 1), ([1, 2], 1, 2), ([1, 1], 0, 2)] {
            let docs = [doc! { "_id": ids[0], "k": "free" }, doc! { "_id": ids[1], "k": "taken" }];
            let conflicts = [(1, Conflict { index_at, key: Vec::new(), period: scene.periods("p0")[0] })].into();
            let indexes = scene.routing.layout.template.unique();
            assert_eq!(independent_prefix(indexes, &docs.each_ref().map(DocBuf::as_doc), &conflicts), prefix);
        }
    }
}
