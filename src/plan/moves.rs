//! Moving documents from closed periods to the open one, and when that is not worth its cost.
//!
//! A move writes the whole document to the oplog, where an update of its time writes a few hundred bytes. A store of
//! large sessions, each touched in every period, would copy them all in every period. Such a period therefore takes new
//! times in place for a while after it has closed. Later touches move its documents out again, so that it still ends
//! up wholly expired, and is dropped.

use super::{WriteContext, maintenance::PATIENCE_IN_PERIODS};
use crate::{
    array, doc,
    model::{Layout, OLD_VERSION, Period, hash_key},
    value::{ArrayBuf, Doc, DocBuf, Millis, filter::by_ids},
};

/// For how many period lengths after it has closed a period takes new times in place.
const IN_PLACE_PERIODS: Millis = 8;
/// From this size on, a move writes over four times the oplog of the update that causes it.
const COSTLY_TO_MOVE: usize = 512;
/// A period gives up its bounds on times once about one in so many of its documents has moved out,
const MOVED_SHARE: u64 = 50;
/// or about so many if that is more.
const FEWEST_MOVED: u64 = 16;

/// Whether a document of `period` is to get a new time in place, provided that its times are unbounded.
pub fn prefers_in_place(cx: WriteContext, period: &Period) -> bool {
    let rule = &cx.layout().rule;
    let until = period
        .slot
        .and(period.closed_at)
        .map(|closed| closed + IN_PLACE_PERIODS * cx.layout().period_length().longest());
    // `lineage` needs the old versions that moves leave, and `lookup_keys` the filters that unbounded times cost.
    // Under `max_size`, a document that stayed would expire early with its period, however new its time.
    until.is_some_and(|until| cx.routing.now < until)
        && !rule.lineage
        && rule.max_size.is_none()
        && rule.lookup_keys.is_empty()
        && !period.has_earlier_expiry()
        && has_room_to_linger(cx.layout())
}

/// Whether the move of `doc` is the one after which the times of `period` are to be unbounded.
///
/// A log in which a few times are corrected must keep its pruning, and no proxy sees all moves. So a sample of the
/// documents, drawn by the hash of `_id`, stands in for a count of those that have moved.
pub fn ends_moves(cx: WriteContext, period: &Period, doc: Doc) -> bool {
    let Some((zone, id)) = period.zone.as_ref().zip(doc.get("_id")) else { return false };
    let one_in = (zone.documents.unsigned_abs() / MOVED_SHARE).max(FEWEST_MOVED);
    let (rule, closed) = (&cx.layout().rule, period.closed_at.unwrap_or(0));
    // Times that lie far ahead, and are pushed further in place, would outlast the wait before a period is swept.
    let latest = closed + (PATIENCE_IN_PERIODS - IN_PLACE_PERIODS) * cx.layout().period_length().longest();
    doc.bytes().len() >= COSTLY_TO_MOVE
        && prefers_in_place(cx, period)
        && rule.time_of(doc).is_none_or(|time| time < latest)
        && (hash_key(&[id]) ^ closed.unsigned_abs()).is_multiple_of(one_in)
}

/// Whether to put the retirement of `period` off, as of the retention `edge`, and not copy its `survivors`. Where
/// documents move, these will soon have moved out or expired, and a move would copy each for a second time.
/// They are none if they are too many to have been read.
pub fn outlasts_survivors(
    layout: &Layout,
    period: &Period,
    edge: Option<Millis>,
    survivors: Option<&ArrayBuf>,
) -> bool {
    let until = period
        .slot
        .and(period.closed_at)
        .map(|closed| closed + (IN_PLACE_PERIODS + 2) * layout.period_length().longest());
    let are_costly = |few: &ArrayBuf| few.len() as u64 > FEWEST_MOVED && few.size() >= few.len() * COSTLY_TO_MOVE;
    layout.moves_since.is_some()
        && edge.zip(until).is_some_and(|(edge, until)| edge < until)
        && survivors.map_or(period.unbounded_since.is_some(), are_costly)
        && has_room_to_linger(layout)
}

fn has_room_to_linger(layout: &Layout) -> bool {
    layout.room() as Millis > 2 * IN_PLACE_PERIODS
}

/// The commands that move documents, in the transaction that has read them. Should one have changed since, the server
/// aborts that transaction for a write conflict.
pub struct MovePlan<'a, 'd> {
    /// The documents, by the period that they leave.
    pub sources: Vec<(&'a Period, Vec<Doc<'d>>)>,
    pub bypasses_validation: bool,
}

impl<'a, 'd> MovePlan<'a, 'd> {
    pub fn new(moving: &[(&'a Period, Doc<'d>)], bypasses_validation: bool) -> Self {
        let mut sources: Vec<(&Period, Vec<_>)> = Vec::new();
        for (period, doc) in moving {
            match sources.iter_mut().find(|(source, _)| source.name == period.name) {
                Some((_, docs)) => docs.push(*doc),
                None => sources.push((period, vec![*doc])),
            }
        }
        MovePlan { sources, bypasses_validation }
    }

    /// The command that takes the documents as its sequence.
    pub fn insert(&self, cx: WriteContext) -> DocBuf {
        doc! { "insert": &cx.layout().open().name, "bypassDocumentValidation": self.bypasses_validation.then_some(true) }
    }

    pub fn removals(&self, cx: WriteContext) -> impl Iterator<Item = DocBuf> {
        self.sources.iter().map(move |(period, docs)| {
            let entry = doc! { "q": by_ids(docs.iter().copied()) };
            if !cx.layout().rule.lineage {
                return doc! { "delete": &period.name, "deletes": array![entry.with("limit", 0)] };
            }
            let entry = entry.with("u", doc! { "$set": doc! { OLD_VERSION: true } }).with("multi", true);
            let update = doc! { "update": &period.name, "updates": array![entry] };
            update.with("bypassDocumentValidation", self.bypasses_validation.then_some(true))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::testing::{layout, noon},
        plan::{Routing, target::testing::Scene},
    };

    /// How many of 10,000 documents of `size` bytes would unbound `p0`, which has `documents`, by moving on day `today`.
    fn drawn(keys: &str, size: usize, documents: i64, today: i64) -> usize {
        let (mut scene, mut layout) = (Scene::new(""), layout(keys, Vec::new(), 3));
        layout.edit("p0", |period| period.zone.iter_mut().for_each(|zone| zone.documents = documents));
        scene.routing = Routing::new(layout.into(), noon(today));
        let doc = |id: i32| doc! { "_id": id, "text": "x".repeat(size) };
        (0..10_000).filter(|id| ends_moves(scene.context(), scene.periods("p0")[0], doc(*id).as_doc())).count()
    }

    #[test]
    fn only_a_young_period_that_loses_many_large_documents_gives_up_its_bounds() {
        assert!((30..70).contains(&drawn("", 4000, 10_000, 2)));
        assert!((500..750).contains(&drawn("", 4000, 20, 8)));
        assert!(drawn("", 4000, 10_000_000, 2) <= 1, "a log loses its pruning to a few corrections");
        for (keys, size, today) in [
            ("", 100, 2),
            ("", 4000, 9),
            ("lineage = true", 4000, 2),
            ("max_size = '1GB'", 4000, 2),
            ("lookup_keys = ['k']", 4000, 2),
            ("retention = '5d'\nmax_periods = 16", 4000, 2),
        ] {
            assert_eq!(drawn(keys, size, 10_000, today), 0, "{keys} {size} {today}");
        }
    }

    #[test]
    fn retirement_waits_only_for_many_large_survivors_that_may_yet_move() {
        for (moves, count, size, edge, waits) in [
            (true, 100, 4000, 1, true),
            (true, 100, 4000, 10, true),
            (true, 100, 4000, 11, false),
            (true, 10, 4000, 1, false),
            (true, 100, 100, 1, false),
            (false, 100, 4000, 1, false),
        ] {
            let mut layout = layout("", Vec::new(), 3);
            layout.moves_since = moves.then_some(1);
            let survivors = (0..count).map(|id| doc! { "_id": id, "text": "x".repeat(size) }).collect();
            let found = outlasts_survivors(&layout, &layout.periods[0], Some(noon(edge)), Some(&survivors));
            assert_eq!(found, waits, "{moves} {count} {size} {edge}");
        }
    }
}
