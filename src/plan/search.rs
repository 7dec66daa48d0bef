//! The one read that tells a write which closed periods have a match, and so are worth a command of their own.

use std::collections::VecDeque;

use super::{Claim, Context, Statement, UnionFor, WriteContext, pipeline};
use crate::{
    array, doc,
    model::{Period, UniqueIndex, collation_or_simple},
    value::{Doc, DocBuf, Value},
};

/// For fewer periods the read costs as much as it saves.
const FEWEST: usize = 3;
pub const MOST_SEARCHED: usize = 32;
/// Keys asked for in one command.
pub const MOST_KEYS: usize = 1000;

#[derive(Debug, PartialEq)]
pub struct SearchPlan<'a> {
    pub periods: Vec<&'a Period>,
    /// Gives a row for each period with a match, whose `_id` is its name. For one document, it stops at the first.
    pub command: DocBuf,
}

fn width(cx: WriteContext, options: Doc, filter_size: usize) -> usize {
    let context = Context { can: cx.can, in_transaction: cx.in_transaction };
    context.union_width(UnionFor::Rows, cx.layout(), options, filter_size).min(MOST_SEARCHED)
}

impl<'a> SearchPlan<'a> {
    /// For the first of the periods that a statement has `left` to try.
    pub fn for_statement(cx: WriteContext, statement: &Statement, left: &VecDeque<&'a Period>) -> Option<Self> {
        // These can match other documents each time.
        let varies = |value: Value| value.as_doc().is_some_and(|doc| doc.has("$expr") || doc.has("$sampleRate"));
        // Only a shard that gets the write can answer its retry, or wait for its write concern.
        if !cx.can.has_one_write_history() || pipeline::mentions(statement.filter.into(), &varies) {
            return None;
        }
        let options = statement.query().arguments.as_doc().without(&["sort"]);
        // Documents move into the periods that are not closed. And a write must come last, to wait for the write concern.
        let most = width(cx, options.as_doc(), statement.filter.bytes().len()).min(left.len().saturating_sub(1));
        let closed = left.iter().take(most).take_while(|period| period.is_closed());
        let branches = closed.map(|period| (*period, cx.routing.live(period, statement.filter)));
        SearchPlan::new(branches.collect(), options.as_doc(), !statement.multi)
    }

    /// For the first of `periods` in which `statement` has a match. None if one command cannot read them all.
    pub fn for_first_match(cx: WriteContext, statement: &Statement, periods: &[&'a Period]) -> Option<Self> {
        let options = statement.query().arguments.as_doc().without(&["sort"]);
        let context = Context { can: cx.can, in_transaction: cx.in_transaction };
        let most = context.union_width(UnionFor::Rows, cx.layout(), options.as_doc(), statement.filter.bytes().len());
        let branches = || periods.iter().map(|period| (*period, cx.routing.live(period, statement.filter))).collect();
        (periods.len() <= most).then(|| SearchPlan::new(branches(), options.as_doc(), true))?
    }

    /// For periods that are to be probed, each for some keys of `index`.
    pub fn for_keys(cx: WriteContext, index: &UniqueIndex, asks: &[(&'a Period, Vec<&Claim>)]) -> Option<Self> {
        let keys: usize = asks.iter().map(|(_, claims)| claims.len()).sum();
        // A holder can move to a period that is not closed, after the read and before the probe.
        if asks.len() < FEWEST || keys > MOST_KEYS || !asks.iter().all(|(period, _)| period.is_closed()) {
            return None;
        }
        let holders = |claims: &[&Claim]| index.holders_of(&claims.iter().map(|(key, _)| key).collect::<Vec<_>>());
        let branches: Vec<_> = asks.iter().map(|(period, claims)| (*period, holders(claims))).collect();
        let options = doc! { "collation": collation_or_simple(index.collation()) };
        let longest = branches.iter().map(|(_, filter)| filter.size()).max()?;
        SearchPlan::new(branches, options.as_doc(), false)
            .filter(|_| width(cx, options.as_doc(), longest) >= asks.len())
    }

    fn new(branches: Vec<(&'a Period, DocBuf)>, options: Doc, only_first: bool) -> Option<Self> {
        let (periods, one): (Vec<_>, _) = (branches.iter().map(|(period, _)| *period).collect(), doc! { "$limit": 1 });
        let branch = |period: &Period| {
            let filter = branches.iter().find(|(own, _)| std::ptr::eq(*own, period)).map(|(_, filter)| filter);
            let name = doc! { "_id": doc! { "$literal": &period.name } };
            array![doc! { "$match": filter }, &one, doc! { "$project": name }]
        };
        let command = doc! {
            "aggregate": &periods.first().filter(|_| periods.len() >= FEWEST)?.name,
            "pipeline": pipeline::union_of(&periods, &branch).with(only_first.then_some(&one)),
            "cursor": doc! { "batchSize": periods.len() + 1 },
        };
        Some(SearchPlan { periods, command: command.and(options) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::testing::{layout, noon},
        plan::{Form, Routing, probes_for, target::testing::Scene},
    };

    fn six_periods(words: &str) -> Scene {
        let mut scene = Scene::new(words);
        scene.routing = Routing::new(layout("", Vec::new(), 6).into(), noon(5));
        scene
    }

    #[test]
    fn statement_searches_the_closed_periods_before_its_last_where_a_read_can_tell() {
        let plain = doc! { "q": doc! { "n": 1 }, "limit": 1 };
        for (words, entry, left, searched) in [
            ("", &plain, "p0 p1 p2 p3 p5", "p0 p1 p2 p3"),
            ("", &plain, "p3 p2 p1 p0", "p3 p2 p1"),
            ("", &plain, "p0 p1 p5", ""),
            ("", &plain, "p5 p0 p1 p2 p3", ""),
            ("", &plain.clone().with("hint", "n"), "p0 p1 p2 p5", ""),
            ("", &doc! { "q": doc! { "$sampleRate": 0.5 }, "limit": 1 }, "p0 p1 p2 p5", ""),
            ("transaction", &plain, "p0 p1 p2 p5", ""),
            ("sharded", &plain, "p0 p1 p2 p5", ""),
        ] {
            let (scene, statement) =
                (six_periods(words), Statement::parse(Form::Delete, entry.as_doc(), Doc::EMPTY, 0));
            let plan = SearchPlan::for_statement(scene.context(), &statement.unwrap(), &scene.periods(left).into());
            assert_eq!(
                plan.map_or(Vec::new(), |plan| plan.periods),
                scene.periods(searched),
                "{words} {entry:?} {left}"
            );
        }
    }

    #[test]
    fn keys_are_searched_for_if_several_periods_may_hold_them() {
        for (words, ids, is_searched) in
            [("", [1, 101, 201], true), ("", [1, 2, 201], false), ("documentdb", [1, 101, 201], false)]
        {
            let (scene, docs) = (six_periods(words), ids.map(|id| doc! { "_id": id }));
            let (cx, docs) = (scene.context(), docs.each_ref().map(DocBuf::as_doc));
            let probes = probes_for(cx, &docs, cx.layout().open());
            let plan = SearchPlan::for_keys(cx, &cx.layout().template.unique()[0], &probes[0].asks());
            assert_eq!(plan.is_some(), is_searched, "{words} {ids:?}");
        }
    }
}
