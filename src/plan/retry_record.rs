//! Which periods can tell whether a retryable write has been done before.
//!
//! A replica set answers a retry from the session's record, whatever collection it names. In a sharded cluster only
//! the shard that did the write has the record, and each period has its keys on other shards.

use std::collections::BTreeMap;

use super::{Selector, WriteContext, seeding};
use crate::{
    doc,
    model::{Period, RECORD_LIFE},
    value::{ArrayBuf, Doc, DocBuf, filter::no_match},
};

fn has_just_closed(cx: WriteContext, period: &Period) -> bool {
    period.closed_at.is_some_and(|closed| closed + RECORD_LIFE > cx.routing.trusted_now())
}

/// Whether this is a retryable insert of which only the period of its first try would know.
pub fn is_per_period(cx: WriteContext) -> bool {
    cx.is_retryable && (cx.layout().template.sharding.is_some() || cx.can.needs_session_per_insert_target())
}

/// The commands that ask whether documents whose keys are `held` in the given periods were inserted by an earlier try,
/// each with the positions that it asks about. They are updates that change nothing, under the inserts' statement `ids`.
/// The server answers with the record of an insert as if that had been an upsert.
pub fn questions(cx: WriteContext, docs: &[Doc], ids: &[i32], held: &[(usize, &Period)]) -> Vec<(DocBuf, Vec<usize>)> {
    let (layout, mut asked) = (cx.layout(), BTreeMap::<&str, Vec<usize>>::new());
    for (at, holder) in held {
        // The document may have moved to its holder since.
        let may_know = |period: &&Period| match is_per_period(cx) {
            true => period.name == holder.name || has_just_closed(cx, period),
            false => period.name == layout.open().name,
        };
        layout.periods.iter().filter(may_know).for_each(|period| asked.entry(&period.name).or_default().push(*at));
    }
    let entry = |at: &usize| {
        let to_shard = layout.template.sharding.as_ref().map(|_| seeding(layout.template.shard_of(docs[*at]).as_doc()));
        doc! { "q": to_shard.unwrap_or_else(no_match), "u": doc! { "$unset": doc! { "none": 1 } } }
    };
    let question = |(period, positions): (&str, Vec<usize>)| {
        let command = doc! { "update": period, "updates": positions.iter().map(entry).collect::<ArrayBuf>() };
        (command.with("stmtIds", positions.iter().map(|at| ids[*at]).collect::<ArrayBuf>()), positions)
    };
    asked.into_iter().map(question).collect()
}

/// The periods to ask about an update or delete; none if the shard that gets it would know of a first try.
pub(super) fn holders_for<'a>(cx: WriteContext<'a>, selector: &Selector) -> Vec<&'a Period> {
    let layout = cx.layout();
    if layout.template.sharding.is_none() || !cx.is_retryable {
        return Vec::new();
    }
    // A period that was measured since the first try may have lost the document by then.
    let is_recent = |period: &Period| has_just_closed(cx, period);
    let may_differ = !selector.is_point || layout.moves_since.is_some() || layout.periods.iter().any(is_recent);
    // So may one that has got an automatic filter, which can happen at any time.
    let routing = cx.routing.clone().without_automatic_filters();
    let may_know = |period: &&Period| may_differ && (is_recent(period) || selector.reaches(&routing, period));
    let periods: Vec<_> = layout.periods.iter().filter(may_know).collect();
    if periods.len() > 1 { periods } else { Vec::new() }
}

/// Whether a statement must reach every period that may have had its match, because [`holders_for`] counts on that.
pub fn needs_every_period(cx: WriteContext, selector: &Selector) -> bool {
    cx.is_retryable && cx.layout().template.sharding.is_some() && holders_for(cx, selector).is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::testing::day,
        plan::{Routing, target::testing::Scene},
    };

    #[test]
    fn behind_a_router_the_holder_and_the_periods_that_just_closed_are_asked_about_an_insert() {
        for (words, minutes, asked) in [("", 1, "p2"), ("sharded", 1, "p0 p1"), ("sharded", 31, "p0")] {
            let (mut scene, doc) = (Scene::new(&format!("retryable {words}")), doc! { "_id": 1 });
            scene.routing = Routing::new(scene.routing.layout, day(2).start + minutes * 60_000);
            let questions = questions(scene.context(), &[doc.as_doc()], &[7], &[(0, scene.periods("p0")[0])]);
            let names: Vec<_> = questions.iter().filter_map(|(command, _)| command.as_doc().str("update")).collect();
            assert_eq!(names.join(" "), asked, "{words} {minutes}");
        }
    }
}
