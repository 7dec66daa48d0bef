//! Which inserts may share a backend command with those of other clients, and which must look for a receipt.

use super::WriteContext;
use crate::{
    model::{Cutoff, Format, GroupingPhase, RECORD_LIFE},
    value::{Doc, Millis, TimeFormat},
};

/// A larger batch has spread the cost of its command already.
pub const MOST_GROUPED_DOCUMENTS: usize = 32;
const MOST_BYTES: usize = 64 << 10;
/// How far a client's clock may be ahead for its ObjectIds to be grouped. For as long after the first delete, every new
/// ObjectId could be that of a grouped insert.
const CLOCK_LEAD: Millis = 5000;

/// How a group is sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupPlan<'a> {
    /// As one unordered batch, on a server without transactions.
    Batch,
    /// In a transaction, which fails at once on a key that another holds, where a batch would keep all members waiting.
    Transaction,
    /// In a transaction that also stores a receipt in this collection.
    WithReceipt(&'a str),
}

impl<'a> GroupPlan<'a> {
    /// None if the insert of `docs`, which are all of a client's command, must go alone.
    pub fn new(cx: WriteContext<'a>, docs: &[Doc], ordered: bool) -> Option<Self> {
        let (layout, bytes) = (cx.layout(), docs.iter().map(|doc| doc.bytes().len()).sum::<usize>());
        if !may_be_grouped(cx, docs) || bytes > MOST_BYTES || !layout.exists() {
            return None;
        }
        if !cx.can.has_transactions() {
            return (!cx.is_retryable && (docs.len() == 1 || !ordered)).then_some(GroupPlan::Batch);
        }
        if !cx.is_retryable {
            // An older proxy would show the transaction in its change events.
            return (layout.format >= Format::V2).then_some(GroupPlan::Transaction);
        }
        let GroupingPhase::On { at, .. } = layout.grouping.phase else { return None };
        let is_fresh = |doc: &Doc| id_time(*doc).is_some_and(|made| (at..=cx.routing.now + CLOCK_LEAD).contains(&made));
        let Some(ReceiptLookup::OnError(receipts)) = ReceiptLookup::new(cx, docs) else { return None };
        (docs.iter().all(is_fresh) && layout.suits_receipts()).then_some(GroupPlan::WithReceipt(receipts))
    }
}

/// The part of [`GroupPlan::new`] that is quick to tell.
pub fn may_be_grouped(cx: WriteContext, docs: &[Doc]) -> bool {
    docs.len() <= MOST_GROUPED_DOCUMENTS && !cx.in_transaction && cx.can.takes_grouped_inserts()
}

/// Whether inserts like this one could be grouped if the collection had receipts.
pub fn wants_receipts(cx: WriteContext, docs: &[Doc]) -> bool {
    cx.is_retryable && docs.iter().all(|doc| id_time(*doc).is_some()) && cx.layout().suits_receipts()
}

fn id_time(doc: Doc) -> Option<Millis> {
    TimeFormat::ObjectId.read(doc.get("_id")?)
}

/// When an insert asks the collection of receipts, which is named here, whether a group has made it before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReceiptLookup<'a> {
    /// If it is refused. Had it been made before, its documents would be in its way.
    OnError(&'a str),
    /// Before it is sent, since its documents may have gone.
    First(&'a str),
}

impl<'a> ReceiptLookup<'a> {
    /// None if no group can have had `docs`.
    pub fn new(cx: WriteContext<'a>, docs: &[Doc]) -> Option<Self> {
        let (layout, now) = (cx.layout(), cx.routing.now);
        let receipts = layout.grouping.receipts.as_deref()?;
        if !cx.is_retryable || docs.len() > MOST_GROUPED_DOCUMENTS {
            return None;
        }
        let (ended, cutoff) = (layout.grouping.ended_at, cx.routing.cutoff(layout.open()));
        let mut may_be_gone = false;
        for doc in docs {
            let earliest_try = id_time(*doc)? - CLOCK_LEAD;
            // Under `stamp`, the first try had an earlier time than this one.
            let age = if layout.rule.stamp { (now - earliest_try).max(0) } else { 0 };
            let cutoff = Cutoff { now: now + age, edge: cutoff.edge.map(|edge| edge + age), ..cutoff };
            may_be_gone |= ended.is_some_and(|ended| earliest_try <= ended && now <= ended + RECORD_LIFE)
                || layout.trimmed.is_some_and(|trimmed| earliest_try <= trimmed.written_until)
                || !layout.rule.is_live(*doc, cutoff);
        }
        Some(if may_be_gone { ReceiptLookup::First(receipts) } else { ReceiptLookup::OnError(receipts) })
    }
}

#[cfg(test)]
mod tests {
    use bson::oid::ObjectId;

    use super::{GroupPlan::*, ReceiptLookup::*, *};
    use crate::{
        doc,
        model::{Layout, testing::noon},
        plan::{Routing, target::testing::Scene},
        value::{DAY, Date, DocBuf},
    };

    const NOW: Millis = 2 * DAY + DAY / 2;

    /// Groups began a minute ago, and `edit` has changed the layout since.
    fn scene(words: &str, edit: impl FnOnce(&mut Layout)) -> Scene {
        let mut scene = Scene::new(words);
        let mut layout = Layout::clone(&scene.routing.layout);
        let phase = GroupingPhase::On { since: 1, at: NOW - 60_000 };
        (layout.grouping.phase, layout.grouping.receipts) = (phase, Some("r".into()));
        edit(&mut layout);
        scene.routing = Routing::new(layout.into(), NOW);
        scene
    }

    /// A document whose ObjectId is from so many seconds after now.
    fn made(seconds: i64) -> DocBuf {
        doc! { "_id": ObjectId::from_parts((NOW / 1000 + seconds) as u32, [0; 5], [0; 3]) }
    }

    #[test]
    fn group_is_sent_as_the_server_and_the_request_allow() {
        let large = made(0).with("text", "x".repeat(MOST_BYTES));
        for (words, doc, count, expected) in [
            ("standalone", doc! {}, 1, Some(Batch)),
            ("standalone", doc! {}, 2, None),
            ("", doc! {}, 2, Some(Transaction)),
            ("", doc! {}, MOST_GROUPED_DOCUMENTS + 1, None),
            ("", large, 1, None),
            ("transaction", made(0), 1, None),
            ("sharded", made(0), 1, None),
            ("documentdb", made(0), 1, None),
            ("retryable", made(0), 2, Some(WithReceipt("r"))),
            ("retryable time", made(0), 1, None),
            ("retryable", made(-61), 1, None),
            ("retryable", made(6), 1, None),
            ("retryable", doc! { "_id": 1 }, 1, None),
            ("retryable", doc! {}, 1, None),
            ("retryable", made(0).with("ts", Date(noon(-40))), 1, None),
        ] {
            let scene = scene(words, |_| {});
            assert_eq!(GroupPlan::new(scene.context(), &vec![doc.as_doc(); count], true), expected, "{words} {count}");
        }
    }

    #[test]
    fn only_a_standalone_server_has_groups_beside_an_older_proxy() {
        for (words, expected) in [("standalone", Some(Batch)), ("", None), ("retryable", None)] {
            let scene = scene(words, |layout| layout.format = Format::V1);
            assert_eq!(GroupPlan::new(scene.context(), &[made(0).as_doc()], true), expected, "{words}");
        }
    }

    #[test]
    fn receipts_come_first_for_a_document_that_max_size_may_have_taken() {
        let scene = scene("retryable", |layout| {
            layout.edit("p1", |period| period.closed_at = Some(NOW - 20_000));
            layout.trimming.surplus = vec!["p1".into()];
            layout.expire_surplus(NOW + 500);
        });
        let lookups = [-15, -14].map(|seconds| ReceiptLookup::new(scene.context(), &[made(seconds).as_doc()]));
        assert_eq!(lookups, [Some(First("r")), Some(OnError("r"))]);
    }

    #[test]
    fn receipts_come_first_for_a_document_that_may_have_gone() {
        let stamped = |seconds| made(seconds).with("ts", Date(NOW)).with("ttl", 20);
        // How long ago groups ended, and whether the rule has `stamp`.
        for (ago, stamp, doc, expected) in [
            (None, false, made(-9999), Some(OnError("r"))),
            (Some(10_000), false, made(-5), Some(First("r"))),
            (Some(10_000), false, made(-4), Some(OnError("r"))),
            (Some(RECORD_LIFE + 1), false, made(-9999), Some(OnError("r"))),
            (Some(10_000), false, doc! { "_id": 1 }, None),
            (None, false, made(0).with("ts", Date(noon(-40))), Some(First("r"))),
            (None, false, stamped(-15), Some(OnError("r"))),
            (None, true, stamped(-14), Some(OnError("r"))),
            (None, true, stamped(-15), Some(First("r"))),
        ] {
            let scene = scene("retryable", |layout| {
                (layout.rule.stamp, layout.rule.ttl_field) = (stamp, Some("ttl".into()));
                layout.grouping.ended_at = ago.map(|ago| NOW - ago);
            });
            assert_eq!(ReceiptLookup::new(scene.context(), &[doc.as_doc()]), expected, "{ago:?} {stamp} {doc:?}");
        }
    }
}
