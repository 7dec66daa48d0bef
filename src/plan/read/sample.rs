//! The plan for a `$sample` of the whole collection.
//!
//! The server's own random cursor reads 4 MB before it gives a row, so one in each period costs as much as a scan.
//! Instead the proxy draws record ids, which number a collection's documents in the order of their inserts, and asks
//! for the document that follows each. The server refuses an id whose document is gone. So exactly one id leads to each
//! document, and every live document is as likely to be drawn as any other.

use std::ops::Range;

use super::{Scan, Selection};
use crate::{
    array, doc,
    model::{Layout, Period, collation_or_simple},
    plan::{Routing, pipeline},
    upstream::Capabilities,
    value::{ArrayBuf, Doc, DocBuf, ValueBuf, filter::among_ids, path},
};

/// The largest sample that is drawn.
const LARGEST: i64 = 5000;
/// A draw costs the server more than so many documents of a scan.
const DOCUMENTS_PER_DRAW: usize = 50;

#[derive(Debug, PartialEq)]
pub struct SamplePlan {
    pub size: usize,
    pub periods: Vec<usize>,
    /// The `$sample`, which cuts the drawn documents to their number and shuffles them, and the stages after it.
    pub stages: ArrayBuf,
    /// The pipeline over all documents, for when those are few or too many draws miss.
    pub union: Scan,
}

/// The record ids that can be drawn in each period, by its position. The lowest id is the one before the first record.
#[derive(Debug, PartialEq)]
pub struct Records(Vec<(usize, Range<i64>)>);

impl SamplePlan {
    /// The size of the sample that `stages` start with, if it can be drawn. `options` are the command's.
    pub(super) fn size(stages: &[Doc], options: Doc, layout: &Layout, can: &Capabilities) -> Option<usize> {
        let first = stages.iter().find(|stage| pipeline::argument(Some(stage), "$match") != Some(Doc::EMPTY));
        let size = pipeline::argument(first, "$sample")?.get("size").and_then(pipeline::whole_number)?;
        // The documents are then fetched by `_id`, which needs the collation of its index.
        let own = collation_or_simple(layout.template.collation());
        let finds_ids = !options.has("hint") && options.doc("collation").is_none_or(|other| other == own.as_doc());
        let has_record_ids = can.seeks_record_ids() && !layout.template.options.as_doc().flag("clusteredIndex");
        (finds_ids && has_record_ids && (1..=LARGEST).contains(&size)).then_some(size as usize)
    }

    /// How many documents to find. A few are spare, since one may be deleted before it is fetched.
    pub fn wanted(&self) -> usize {
        self.size + self.size / 50 + 2
    }

    /// How many of `records` may be drawn before the union is the cheaper way.
    pub fn most_draws(&self, records: &Records) -> usize {
        (records.count() / DOCUMENTS_PER_DRAW).min(4 * self.wanted() + 32)
    }

    /// How many draws to make next, after `drawn` have led to `found` live documents.
    pub fn next_draws(&self, drawn: usize, found: usize) -> usize {
        let expected = self.wanted().saturating_sub(found) * (drawn + 1) / (found + 1);
        expected + expected / 10 + 4
    }

    /// The commands that find each period's last record. An adopted base may have lost its first records long ago, so
    /// it is then asked for its first too.
    pub fn ends(&self, routing: &Routing) -> Vec<DocBuf> {
        let end = |period: &Period, direction: i32| {
            first_record(period, direction, doc! { "_id": 1 }).with("showRecordId", true)
        };
        let ends = |period| [Some(end(period, -1)), period.slot.is_none().then(|| end(period, 1))];
        routing.periods(&self.periods).into_iter().flat_map(ends).flatten().collect()
    }

    /// Reads the `rows` of [`SamplePlan::ends`], in which an empty period has none.
    pub fn records<'a>(&self, routing: &Routing, mut rows: impl Iterator<Item = Option<Doc<'a>>>) -> Option<Records> {
        let mut next = || rows.next()?.map_or(Some(0), |row| row.int("$recordId"));
        let range = |at: &usize| {
            let last = next()?;
            let first = if routing.layout.periods[*at].slot.is_none() { next()?.max(1) } else { 1 };
            Some((*at, first - 1..last.max(first - 1)))
        };
        self.periods.iter().map(range).collect::<Option<_>>().map(Records)
    }

    /// The pipeline on the `drawn` documents, each given by its period's position and its `_id`.
    pub fn on_drawn(self, routing: &Routing, drawn: &[(usize, ValueBuf)]) -> Scan {
        let ids_in = |at: usize| drawn.iter().filter(move |(own, _)| *own == at).map(|(_, id)| id.as_value());
        let periods = routing.periods(self.periods.iter().filter(|at| ids_in(**at).next().is_some()));
        let branch = |period: &Period| {
            let filter = among_ids(ids_in(routing.layout.position(period)));
            array![doc! { "$match": routing.live(period, filter.as_doc()) }]
        };
        let stages = pipeline::union_of(&periods, &branch).and(self.stages.as_doc().values());
        let Some(first) = periods.first() else { return self.union };
        Scan { selection: Selection::Prepared(ValueBuf::new(&first.name), stages), ..self.union }
    }
}

impl Records {
    pub fn count(&self) -> usize {
        self.0.iter().map(|(_, ids)| (ids.end - ids.start) as usize).sum()
    }

    /// The period of the `nth` of all ids, and the command that gives the `_id` and the times of the document after it.
    pub fn draw(&self, routing: &Routing, nth: usize) -> Option<(usize, DocBuf)> {
        let mut left = nth as i64;
        let (at, ids) = self.0.iter().find(|(_, ids)| {
            left -= ids.end - ids.start;
            left < 0
        })?;
        let (id, fields) = (ids.end + left, path::projection(routing.expiry_paths(&routing.layout.periods[*at])));
        let find = first_record(&routing.layout.periods[*at], 1, fields);
        let resume = doc! { "$_requestResumeToken": true, "$_resumeAfter": doc! { "$recordId": id } };
        Some((*at, if id == ids.start { find } else { find.and(resume.as_doc()) }))
    }
}

fn first_record(period: &Period, direction: i32, projection: DocBuf) -> DocBuf {
    let hint = doc! { "$natural": direction };
    doc! { "find": &period.name, "hint": hint, "projection": projection, "limit": 1, "singleBatch": true }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::read::testing::still;

    #[test]
    fn each_record_id_of_each_period_has_one_draw() {
        let (routing, records) = (still(), Records(vec![(0, 6..9), (1, 0..0), (3, 0..2)]));
        let after = |find: DocBuf| find.as_doc().doc("$_resumeAfter")?.int("$recordId");
        let draws: Vec<_> =
            (0..).map_while(|nth| records.draw(&routing, nth)).map(|(at, find)| (at, after(find))).collect();
        assert_eq!(draws, [(0, None), (0, Some(7)), (0, Some(8)), (3, None), (3, Some(1))]);
        assert_eq!(records.count(), draws.len());
    }
}
