use bson::{Bson, Document, bson, doc, oid::ObjectId};

use super::*;
use crate::{
    model::{
        Announcement, Format, KeyCollector, KeyFilter, Layout,
        testing::{layout, noon},
    },
    plan::{Form, Routing, Selector, Statement, read::testing::raw},
    value::{Doc, DocBuf, ValueBuf},
};

const PAUSE: i64 = 10_000;

fn index(key: Document) -> Document {
    doc! { "name": key.keys().cloned().collect::<Vec<_>>().join("_"), "key": key }
}

fn with(mut index: Document, option: &str, value: impl Into<Bson>) -> Document {
    index.insert(option, value);
    index
}

/// Closed periods `p0` to `p2` and the open `p3`, with indexes on `k`, on `a.b`, and on `host` and `metric`.
fn indexed() -> Layout {
    let keys = [doc! { "k": 1 }, doc! { "a.b": 1 }, doc! { "host": 1, "metric": 1, "ts": -1 }];
    layout("", keys.map(|key| raw(&index(key))).into(), 4)
}

fn begin(layout: &mut Layout, period: &str, field: &str) -> KeyFilter {
    let id = ObjectId::new();
    layout.edit(period, |period| period.begin_filter(field, id, ObjectId::new(), noon(3), PAUSE));
    KeyFilter { fields: vec![field.into()], id, bytes: 0, bits: Default::default() }
}

/// [`indexed`], in which each closed period has filters of `k` and `a.b` that hold only its name.
fn filtered() -> Layout {
    let mut layout = indexed();
    for (period, field) in ["p0", "p1", "p2"].into_iter().flat_map(|period| [(period, "k"), (period, "a.b")]) {
        let (filter, mut keys) = (begin(&mut layout, period, field), KeyCollector::default());
        keys.add(ValueBuf::new(period).as_value());
        filter.bits.get_or_init(|| keys.finish());
        layout.edit(period, |period| period.finish_filter(&filter));
    }
    layout
}

fn at_noon(layout: Layout) -> Routing {
    Routing::new(layout.into(), noon(3))
}

fn kept(routing: &Routing, filter: &Document, collation: Option<Doc>) -> String {
    let filter = raw(filter);
    let periods = routing.candidates(&Selector::new(&routing.layout, filter.as_doc(), collation));
    periods.iter().map(|period| period.name.as_str()).collect::<Vec<_>>().join(" ")
}

fn announcement(routing: &Routing, filter: Document, update: Bson, in_transaction: bool) -> Option<Announcement> {
    let entry = raw(&doc! { "q": filter, "u": update });
    let statement = Statement::parse(Form::Update, entry.as_doc(), Doc::EMPTY, 0).unwrap();
    withdrawal_for(routing, &routing.layout, &[statement], in_transaction).map(Announcement::WithdrawFilters)
}

fn withdrawn(routing: &Routing, filter: Document, update: Bson, in_transaction: bool) -> String {
    let Some(Announcement::WithdrawFilters(withdrawal)) = announcement(routing, filter, update, in_transaction) else {
        return String::new();
    };
    withdrawal.filters.iter().map(|(period, field)| format!("{period}:{field}")).collect::<Vec<_>>().join(" ")
}

/// The next version of the layout, which has the announcement.
fn announced(layout: &Layout, announcement: &Announcement) -> Layout {
    let mut next = layout.clone();
    next.version += 1;
    announcement.make(&mut next);
    next
}

#[test]
fn filter_prunes_only_for_values_that_it_can_judge() {
    let (routing, all, collation) = (at_noon(filtered()), "p0 p1 p2 p3", raw(&doc! { "locale": "en" }));
    for (filter, expected) in [
        (doc! { "k": "p1" }, "p1 p3"),
        (doc! { "a.b": { "$in": ["p0", "p2"] } }, "p0 p2 p3"),
        (doc! { "$and": [{ "k": { "$eq": "absent" } }] }, "p3"),
        (doc! { "k": null }, all),
        (doc! { "k": ["p1"] }, all),
        (doc! { "k": { "$gt": "p1" } }, all),
        (doc! { "k": { "$ne": "p1" } }, all),
        (doc! { "$or": [{ "k": "p1" }, { "n": 1 }] }, all),
    ] {
        assert_eq!(kept(&routing, &filter, None), expected, "{filter}");
    }
    let lookup = doc! { "k": "p1" };
    assert_eq!(kept(&routing, &lookup, Some(collation.as_doc())), all);
    assert_eq!(kept(&routing.clone().without_zones(), &lookup, None), all);
    let on_lagging_secondary = at_noon(Layout { version: 2, ..indexed() }).of_layout(routing.layout.clone());
    assert_eq!(kept(&on_lagging_secondary, &lookup, None), all);
    assert_eq!(kept(&routing.without_automatic_filters(), &lookup, None), all);
    let mut forgotten = filtered();
    forgotten.forget_zones(|period| period.name == "p0");
    assert_eq!(kept(&at_noon(forgotten), &lookup, None), "p0 p1 p3");
}

#[test]
fn update_withdraws_a_filter_unless_that_passes_all_that_it_can_write() {
    let routing = at_noon(filtered());
    for (update, expected) in [
        (bson!({ "$set": { "n": 1, "kk": 1, "a.c": 1 }, "$setOnInsert": { "k": 1 } }), ""),
        (bson!({ "$set": { "k": "p1", "a": [{ "b": ["p1", null] }] } }), ""),
        (bson!({ "$unset": { "k": 1, "a": 1 } }), ""),
        (bson!({ "k": ["p1"], "n": 1 }), ""),
        (bson!([{ "$set": { "n": "$k" } }]), ""),
        (bson!({ "$set": { "k": "new" } }), "p1:k"),
        (bson!({ "$set": { "k": ["p1", "new"] } }), "p1:k"),
        (bson!({ "$set": { "k.0": "p1" } }), "p1:k"),
        (bson!({ "$unset": { "k.part": 1 } }), "p1:k"),
        (bson!({ "$push": { "k": "new" } }), "p1:k"),
        (bson!({ "$rename": { "n": "k" } }), "p1:k"),
        (bson!({ "$set": { "a": [{ "b": "new" }] } }), "p1:a.b"),
        (bson!({ "$set": { "a.0": { "b": "new" } } }), "p1:a.b"),
        (bson!({ "$set": { "a.$[].b": "new" } }), "p1:a.b"),
        (bson!({ "k": "p1", "a": { "b": "new" } }), "p1:a.b"),
        (bson!([{ "$set": { "k": "p1" } }]), "p1:k"),
        (bson!([{ "$replaceWith": "$other" }]), "p1:a.b p1:k"),
    ] {
        assert_eq!(withdrawn(&routing, doc! { "_id": 150 }, update.clone(), false), expected, "{update}");
    }
    let rekey = bson!({ "$set": { "k": "p2" } });
    assert_eq!(withdrawn(&routing, doc! { "k": "p0" }, rekey.clone(), false), "p0:k");
    assert_eq!(withdrawn(&routing, doc! { "n": 1 }, rekey.clone(), false), "p0:k p1:k");
    assert_eq!(withdrawn(&at_noon(indexed()), doc! { "n": 1 }, rekey, false), "");
}

#[test]
fn build_that_a_write_overtakes_is_not_listed_and_the_next_comes_later_each_time() {
    let mut layout = indexed();
    for pause in [PAUSE, 8 * PAUSE] {
        let (built, rekey) = (begin(&mut layout, "p1", "k"), bson!({ "$set": { "k": 1 } }));
        let withdrawal = announcement(&at_noon(layout.clone()), doc! { "_id": 150 }, rekey, false).unwrap();
        assert_eq!(withdrawal.since(&layout), None);

        layout = announced(&layout, &withdrawal);
        layout.edit("p1", |period| period.finish_filter(&built));

        assert_eq!(withdrawal.since(&layout), Some(layout.version));
        let may_build = |after| layout.may_build_filter(&layout.periods[1], "k", noon(3) + after);
        assert!(!may_build(pause - 1) && may_build(pause));
    }
}

#[test]
fn transaction_bars_the_filters_that_it_could_make_wrong_before_there_are_any() {
    let (routing, rekey) = (at_noon(indexed()), bson!({ "$set": { "k": "p1", "n": 1 } }));
    assert_eq!(withdrawn(&routing, doc! { "_id": 150 }, rekey.clone(), true), "p1:k");
    assert_eq!(withdrawn(&at_noon(filtered()), doc! { "_id": 150 }, rekey.clone(), true), "p1:k");

    let withdrawal = announcement(&routing, doc! { "_id": 150 }, rekey, true).unwrap();
    let barred = announced(&routing.layout, &withdrawal);
    // No reader has had a filter, so nothing has to settle.
    assert_eq!((withdrawal.since(&routing.layout), withdrawal.since(&barred)), (None, Some(0)));
    let may_build = |at: usize| barred.may_build_filter(&barred.periods[at], "k", noon(9999));
    assert_eq!([0, 1, 3].map(may_build), [true, false, false]);
}

#[test]
fn only_indexed_fields_without_another_means_of_pruning_are_eligible() {
    let indexes = [
        index(doc! { "a": 1, "ts": -1, "b": "hashed" }),
        index(doc! { "c": 1, "_fts": "text", "_ftsx": 1, "d": 1 }),
        index(doc! { "$**": 1 }),
        index(doc! { "e.0": 1 }),
        index(doc! { "declared": 1, "isArchived": 1 }),
        with(index(doc! { "f": 1 }), "unique", true),
        with(index(doc! { "g": 1, "h": 1 }), "unique", true),
    ];
    let make = |rule| layout(rule, indexes.iter().map(raw).collect(), 2);
    assert_eq!(make("lookup_keys = ['declared']\nlineage = true").filter_fields().eligible, ["a", "b", "c", "g", "h"]);
    assert!(make("placement = 'time'").filter_fields().eligible.is_empty());
    assert!(Layout { format: Format::V1, ..make("") }.filter_fields().eligible.is_empty());
}

/// How many such requests it takes until periods are due, and which those are.
fn lookups_until_due(demand: &mut Demand, routing: &Routing, filter: &Document) -> Option<(usize, Wanted)> {
    let count = (1..1000).find(|_| demand.note(routing, raw(filter).as_doc(), None))?;
    Some((count, std::iter::from_fn(|| demand.take_due(&routing.layout)).last()?))
}

#[test]
fn period_is_due_once_its_lookups_have_cost_as_much_as_a_scan() {
    let mut layout = indexed();
    layout.edit("p0", |period| period.zone.as_mut().unwrap().documents = 25_000);
    let (routing, mut demand) = (at_noon(layout), Demand::default());
    let mut next = || {
        let (count, wanted) = lookups_until_due(&mut demand, &routing, &doc! { "k": 7 }).unwrap();
        (count, wanted.periods.join(" "))
    };
    // Periods that were considered in vain take four times as many.
    assert_eq!([next(), next(), next()], [(16, "p2 p1".into()), (34, "p0".into()), (30, "p2 p1".into())]);
}

#[test]
fn only_lookups_that_an_index_serves_and_a_filter_would_spare_count() {
    for (layout, filter, expected) in [
        (indexed(), doc! { "k": 1, "_id": { "$gte": 200 } }, Some("p2")),
        (indexed(), doc! { "host": { "$in": [1, 2] } }, Some("p2 p1 p0")),
        (indexed(), doc! { "metric": 1 }, None),
        (indexed(), doc! { "k": 1, "_id": 150 }, None),
        (indexed(), doc! { "k": { "$gt": 1 }, "n": 1 }, None),
        (filtered(), doc! { "k": "p1" }, None),
    ] {
        let due = lookups_until_due(&mut Demand::default(), &at_noon(layout), &filter);
        assert_eq!(due.map(|(_, wanted)| wanted.periods.join(" ")).as_deref(), expected, "{filter}");
    }
}

#[test]
fn keys_are_read_from_an_index_only_if_that_has_them_all() {
    let plain = || index(doc! { "k": 1 });
    for (indexes, hint) in [
        (vec![index(doc! { "k": 1, "n": 1 }), with(plain(), "sparse", true)], Some("k")),
        (vec![index(doc! { "k": -1, "n": 1 })], Some("k_n")),
        (vec![index(doc! { "n": 1, "k": 1 }), index(doc! { "k": 1, "at": "2dsphere" })], None),
        (vec![with(plain(), "partialFilterExpression", doc! { "n": 1 })], None),
        (vec![with(plain(), "collation", doc! { "locale": "en" })], None),
        (vec![with(plain(), "hidden", true)], None),
    ] {
        let scan = scan_for_keys("k", &indexes.iter().map(raw).collect::<Vec<DocBuf>>());
        assert_eq!(scan.as_doc().str("hint"), hint, "{indexes:?}");
    }
}
