use std::slice::from_ref;

use bson::{Document, doc};

use super::{testing::*, *};
use crate::{
    model::{
        Template,
        testing::{layout, noon},
    },
    plan::{Context, Routing, UnionFor, pipeline::Sources},
    value::{Doc, ValueBuf},
};

fn aggregate(routing: Routing, context: Context, pipeline: &[Document], options: Document) -> ReadPlan {
    let sources = Sources { rolling: [("events".to_owned(), routing)].into(), ..Sources::default() };
    let aggregation =
        Aggregation { target: ValueBuf::new("events"), stages: stages(pipeline), arguments: raw(&options) };
    aggregation.expand(&sources, context).unwrap().plan().unwrap()
}

#[test]
fn union_is_allowed_only_where_it_gives_the_same_rows() {
    let sparse = doc! { "name": "sparse", "key": { "n": 1 }, "sparse": true };
    let layout = layout("", vec![raw(&sparse)], 4);
    for (context, options, size, expected) in [
        (mongodb(), doc! {}, 100, [true, true, true]),
        (mongodb(), doc! { "hint": "_id_" }, 100, [true, false, false]),
        (mongodb(), doc! { "hint": "sparse" }, 100, [false; 3]),
        (mongodb(), doc! { "hint": { "n": 1.0 } }, 100, [false; 3]),
        (mongodb(), doc! { "hint": { "$natural": -1 } }, 100, [false; 3]),
        (mongodb(), doc! {}, 7 << 20, [false; 3]),
        (transaction(), doc! {}, 100, [false; 3]),
        (documentdb_5(), doc! {}, 100, [false; 3]),
        (documentdb_8(), doc! {}, 100, [true, true, false]),
    ] {
        let allowed = [UnionFor::LaterStages, UnionFor::Totals, UnionFor::Rows]
            .map(|purpose| context.union_width(purpose, &layout, raw(&options).as_doc(), size) > 1);
        assert_eq!(allowed, expected, "{options} of {size} bytes on {:?}", context.can);
    }
}

#[test]
fn find_opens_periods_in_the_order_in_which_their_rows_can_come() {
    for (routing, command, periods) in [
        (still(), doc! {}, &[0, 1, 2, 3][..]),
        (still(), doc! { "sort": { "$natural": -1 } }, &[3, 2, 1, 0]),
        (still(), doc! { "sort": { "ts": -1 } }, &[3, 2, 1, 0]),
        // Nothing is known of the open period, so it could have the first row.
        (still(), doc! { "sort": { "ts": 1 } }, &[3, 0, 1, 2]),
        (still(), doc! { "sort": { "ts": 1 }, "collation": { "locale": "en" } }, &[3, 0, 1, 2]),
        (still(), doc! { "sort": { "n": 1 } }, &[0, 1, 2, 3]),
        (still(), doc! { "filter": { "_id": 150 } }, &[1, 3]),
        (moving(), doc! { "filter": { "_id": 150 } }, &[3, 1, 3]),
        (moving(), doc! { "sort": { "ts": -1 } }, &[0, 1, 2, 3]),
        (moving(), doc! { "sort": { "$natural": -1 } }, &[3, 2, 1, 0, 3]),
        // Without its `_id` a moved document cannot be recognised.
        (moving(), doc! { "sort": { "ts": -1 }, "projection": { "_id": "$n" } }, &[3, 2, 1, 0]),
    ] {
        assert_eq!(find(&routing, mongodb(), &command).periods, periods, "{command}");
    }
}

#[test]
fn later_batches_stop_allowing_for_moves() {
    for command in [doc! { "sort": { "ts": -1 } }, doc! { "sort": { "$natural": -1 } }] {
        let mut plan = find(&moving(), mongodb(), &command);
        plan.stop_allowing_for_moves(&moving());
        assert_eq!(plan, find(&still(), mongodb(), &command), "{command}");
    }
}

#[test]
fn proxy_drops_expired_rows_only_from_a_few_whole_documents() {
    for (command, expected) in [
        (doc! { "filter": { "_id": 150 } }, true),
        (doc! { "filter": { "_id": { "$in": [1, 150] } } }, true),
        (doc! { "sort": { "ts": -1 }, "limit": 50 }, true),
        (doc! { "sort": { "ts": -1 }, "limit": 500 }, false),
        (doc! { "sort": { "ts": 1 }, "limit": 50 }, false),
        (doc! { "filter": { "n": 1 } }, false),
        (doc! { "filter": { "_id": 150 }, "projection": { "n": 1 } }, false),
        (doc! { "filter": { "_id": 150, "$expr": true } }, false),
        // The server would skip expired documents in place of live ones.
        (doc! { "filter": { "_id": 350 }, "skip": 1 }, false),
    ] {
        assert_eq!(find(&still(), mongodb(), &command).drops_expired, expected, "{command}");
    }
}

#[test]
fn find_asks_for_what_the_merge_needs_and_hides_it() {
    let key = doc! { "$meta": "sortKey" };
    for (routing, context, command, projection, hidden) in [
        (still(), mongodb(), doc! { "sort": { "n": 1 } }, None, &[][..]),
        (still(), mongodb(), doc! { "sort": { "a.b": 1 } }, Some(doc! { Order::KEY: &key }), &[Order::KEY]),
        (still(), mongodb(), doc! { "sort": { "n": 1 }, "projection": { "n": 1 } }, Some(doc! { "n": 1 }), &[]),
        (
            still(),
            mongodb(),
            doc! { "sort": { "n": 1 }, "projection": { "n": 0 } },
            Some(doc! { "n": 0, Order::KEY: &key }),
            &[Order::KEY],
        ),
        (moving(), mongodb(), doc! { "projection": { "n": 1, "_id": 0 } }, Some(doc! { "n": 1 }), &["_id"]),
        (
            still(),
            documentdb_5(),
            doc! { "sort": { "a.b": 1 }, "projection": { "n": 1 } },
            Some(doc! { "n": 1, "a": 1 }),
            &["a"],
        ),
    ] {
        let plan = find(&routing, context, &command);
        assert_eq!(plan.scan.arguments.as_doc().doc("projection").map(Doc::to_buf), projection.as_ref().map(raw));
        assert_eq!(plan.hidden, hidden, "{command}");
    }
}

#[test]
fn count_reads_no_more_than_it_needs() {
    let some = doc! { "filter": { "n": 1 } };
    for (context, command, method, commands) in [
        (mongodb(), doc! {}, Counting::AllLessExpired, 4),
        (mongodb(), doc! { "filter": { "_id": 150 } }, Counting::UpTo(1), 2),
        (mongodb(), doc! { "skip": 2, "limit": 3 }, Counting::UpTo(5), 4),
        (mongodb(), some.clone(), Counting::Sum, 1),
        (documentdb_8(), some.clone(), Counting::Sum, 1),
        (documentdb_5(), some, Counting::Sum, 4),
        (mongodb(), doc! { "filter": { "n": 1 }, "hint": "_id_" }, Counting::Sum, 4),
        (mongodb(), doc! { "filter": { "ts": date(1) } }, Counting::Sum, 2),
    ] {
        let plan = planned(&command, |query| query.count(&still(), context));
        assert_eq!((plan.method, plan.parts.commands(&still(), 1).len()), (method, commands), "{command}");
    }
}

#[test]
fn count_of_all_subtracts_the_expired_only_where_there_can_be_some() {
    let routing = Routing::new(layout("", Vec::new(), 4).into(), noon(31));
    let plan = planned(&doc! {}, |query| query.count(&routing, mongodb()));
    let names = |counts: Vec<DocBuf>| counts.iter().filter_map(|count| count.as_doc().str("count")).collect::<String>();
    assert_eq!([plan.parts.commands(&routing, 1), plan.expired(&routing)].map(names), ["p1p2p3", "p1p3"]);
}

#[test]
fn pipeline_runs_where_it_costs_least() {
    let (group, sample) =
        (doc! { "$group": { "_id": "$k", "n": { "$max": "$n" } } }, doc! { "$sample": { "size": 1 } });
    let point = [doc! { "$match": { "_id": 150 } }, sample.clone()];
    let latest = [doc! { "$sort": { "ts": -1 } }, doc! { "$limit": 9 }, group.clone()];
    let all = vec![0, 1, 2, 3];
    for (routing, context, pipeline, options, expected) in [
        (still(), mongodb(), &[doc! { "$sort": { "ts": -1 } }][..], doc! {}, ("merge", vec![3, 2, 1, 0])),
        (still(), mongodb(), &[doc! { "$match": { "ts": date(3) } }, group.clone()], doc! {}, ("merge", vec![3])),
        (still(), mongodb(), &[doc! { "$count": "n" }], doc! {}, ("count", all.clone())),
        (still(), mongodb(), from_ref(&group), doc! {}, ("group", all.clone())),
        (still(), mongodb(), &[doc! { "$group": { "_id": "$$NOW" } }], doc! {}, ("union", all.clone())),
        (still(), mongodb(), from_ref(&group), doc! { "let": { "at": "$$NOW" } }, ("union", all.clone())),
        (still(), mongodb(), from_ref(&sample), doc! {}, ("sample", all.clone())),
        (still(), mongodb(), from_ref(&sample), doc! { "collation": { "locale": "en" } }, ("union", all.clone())),
        (still(), mongodb(), &latest, doc! {}, ("merge", vec![3, 2, 1, 0])),
        (still(), mongodb(), from_ref(&sample), doc! { "hint": { "$natural": -1 } }, ("gather", vec![3, 2, 1, 0])),
        (still(), transaction(), from_ref(&group), doc! {}, ("group", all.clone())),
        (still(), documentdb_5(), from_ref(&sample), doc! {}, ("gather", all)),
        (still(), mongodb(), &point, doc! {}, ("union", vec![1, 3])),
        (moving(), mongodb(), &point, doc! {}, ("merge", vec![3, 1, 3])),
        (still(), mongodb(), &[doc! { "$indexStats": {} }], doc! {}, ("statistics", vec![])),
    ] {
        assert_eq!(aggregate(routing, context, pipeline, options).outline(), expected, "{pipeline:?}");
    }
    assert!(aggregate(moving(), mongodb(), &point, doc! {}).is_exact());
}

#[test]
fn distinct_is_collated_by_the_command_or_the_collection() {
    let collation = doc! { "collation": { "locale": "en" } };
    let collated = four_days(|layout| layout.template = Template::new(raw(&collation), Vec::new()));
    for (routing, command, expected) in
        [(still(), doc! {}, false), (still(), collation, true), (collated, doc! {}, true)]
    {
        let plan = planned(&command, |query| query.distinct(&routing, mongodb()));
        assert!(matches!(plan, ReadPlan::Distinct { collated, .. } if collated == expected), "{plan:?}");
    }
}

#[test]
fn read_of_a_view_becomes_the_servers_pipeline() {
    let command = doc! { "filter": { "n": 1 }, "sort": { "n": 1 }, "skip": 1, "limit": 2, "projection": { "n": 1 } };
    let view = ValueBuf::new("view");
    let on_view = |read: Read| names(read.on_view(view.as_value()).stages.as_doc());
    assert_eq!(planned(&command, |query| on_view(Read::Find(query))), "$match $sort $skip $limit $project");
    assert_eq!(planned(&doc! { "limit": 2 }, |query| on_view(Read::Count(query))), "$limit $count");
    assert_eq!(
        planned(&doc! { "key": "a.b" }, |query| on_view(Read::Distinct(query))),
        "$unwind $match $unwind $group"
    );
}

#[test]
fn projection_is_widened_to_the_sort_or_refused() {
    for (projection, expected) in [
        (doc! {}, Some((doc! {}, ""))),
        (doc! { "a": 1 }, Some((doc! { "a": 1 }, ""))),
        (doc! { "a.b": 1 }, Some((doc! { "a.b": 1 }, ""))),
        (doc! { "n": 1 }, Some((doc! { "n": 1, "a": 1 }, "a"))),
        (doc! { "a": 0, "n": 0 }, Some((doc! { "n": 0 }, "a"))),
        (doc! { "a.c": 0 }, Some((doc! { "a.c": 0 }, ""))),
        (doc! { "a.c": 1 }, None),
        (doc! { "a.b": 0 }, None),
    ] {
        let wide = query::widened(raw(&projection).as_doc(), raw(&doc! { "a.b": 1 }).as_doc());
        let wide = wide.map(|(wide, hidden)| (wide, hidden.concat()));
        assert_eq!(wide, expected.map(|(wide, hidden)| (raw(&wide), hidden.to_owned())), "{projection}");
    }
}

#[test]
fn projection_keeps_hides_or_alters_the_id() {
    for (projection, expected) in [
        (doc! { "n": 1 }, Some(true)),
        (doc! { "_id": true }, Some(true)),
        (doc! { "_id": 0.0 }, Some(false)),
        (doc! { "_id.a": 1 }, None),
        (doc! { "_id": "$n" }, None),
    ] {
        assert_eq!(query::keeps_id(raw(&projection).as_doc()), expected, "{projection}");
    }
}

#[test]
fn statistics_add_up_by_index_under_the_logical_name() {
    let row = |name: &str, ns: &str, ops: i64| doc! { "name": name, "ns": ns, "accesses": { "ops": ops } };
    let rows = stages(&[row("a", "app.events", 1), row("b", "app.events", 2), row("a", "app.p0", 4)]);
    let totals = stages(&[row("a", "app.events", 5), row("b", "app.events", 2)]);
    assert_eq!(statistics::total_rows(&still().layout, rows.as_doc()), totals);
}
