use std::slice::from_ref;

use bson::{Bson, Document, bson, doc};

use super::*;
use crate::plan::{Context, Planned, read::testing::*};

/// A split in short: what each period runs, and after the bar what becomes of their rows.
fn outline(pipeline: &[Document], collated: bool, has_sort_keys: bool) -> String {
    let (pipeline, context) = (stages(pipeline), if has_sort_keys { mongodb() } else { documentdb_5() });
    match split(&hoisted(&pipeline.as_doc().docs().collect::<Vec<_>>()), collated, context.can) {
        Ok(Split::Merge { branch, window, .. }) => {
            format!("{} | merge {} {:?}", names(branch.as_doc()), window.skip, window.limit)
        }
        Ok(Split::Count { branch, .. }) => format!("{} | sum", names(branch.as_doc())),
        Ok(Split::Partial(Partial { branch, combine })) => {
            format!("{} | combine {}", names(branch.as_doc()), names(combine.stages().as_doc()))
        }
        Ok(Split::Server(Divided { branch, tail })) => format!("{} | {}", names(branch.as_doc()), names(tail.as_doc())),
        Err(_) => "refused".into(),
    }
}

#[test]
fn periods_do_all_of_a_pipeline_that_they_can() {
    let (filter, sort, limit) = (doc! { "$match": { "n": 1 } }, doc! { "$sort": { "n": 1 } }, doc! { "$limit": 5 });
    let group = |accumulator: Document| doc! { "$group": { "_id": "$k", "n": accumulator } };
    let (set, score) = (doc! { "$set": { "a": 1 } }, doc! { "$meta": "textScore" });
    for (pipeline, expected) in [
        (vec![filter.clone(), set.clone()], "$match $set | merge 0 None"),
        (vec![sort.clone(), filter.clone()], "$match $sort | merge 0 None"),
        (vec![sort.clone(), doc! { "$skip": 2 }, limit.clone(), doc! { "$skip": 1 }], "$sort $limit | merge 3 Some(4)"),
        (vec![sort.clone(), set.clone(), limit.clone()], "$sort $limit | $sort $limit $set"),
        (vec![set.clone(), doc! { "$sort": { "a.b": 1 } }], "$set | $sort"),
        (vec![filter.clone(), doc! { "$count": "n" }], "$match $count | sum"),
        (vec![limit.clone(), doc! { "$group": { "_id": 1, "n": { "$sum": 1 } } }], "$limit $count | sum"),
        (vec![group(doc! { "$max": "$n" }), sort.clone()], "$group | combine $group $sort"),
        (vec![group(doc! { "$avg": "$n" })], "$group | combine $group $addFields $project"),
        (vec![filter, group(doc! { "$median": { "input": "$n" } })], "$match | $group"),
        (vec![group(doc! { "$addToSet": "$n" })], "$group | combine $group $addFields"),
        (vec![group(doc! { "$firstN": { "input": "$n", "n": "$k" } })], " | $group"),
        (vec![sort.clone(), group(doc! { "$last": "$a" })], "$sort $group | combine $group"),
        (
            vec![sort.clone(), set.clone(), group(doc! { "$push": "$a" })],
            "$sort $set $group | combine $group $addFields $unwind $project $sort $group $replaceRoot",
        ),
        // The periods' rows could not be put in order without the field.
        (vec![sort.clone(), doc! { "$unset": "n" }, group(doc! { "$last": "$a" })], " | $sort $unset $group"),
        (vec![sort.clone(), limit.clone(), group(doc! { "$sum": 1 })], "$sort $limit | $sort $limit $group"),
        (vec![doc! { "$sortByCount": "$k" }], "$group | combine $group $sort"),
        (vec![doc! { "$sortByCount": "k" }], " | $sortByCount"),
        (vec![doc! { "$bucket": { "groupBy": "$n", "boundaries": [0, 1] } }], "$bucket | combine $group $sort"),
        (vec![doc! { "$facet": { "a": [&sort, &limit], "b": [{ "$count": "n" }] } }], "$facet | combine $facet"),
        (vec![doc! { "$facet": { "a": [&sort], "b": [{ "$count": "n" }] } }], " | $facet"),
        (vec![doc! { "$geoNear": { "near": [0, 0] } }, limit], "$geoNear $limit $addFields | $sort $project $limit"),
        (vec![doc! { "$sample": {} }, group(doc! { "$max": &score })], "refused"),
        (vec![doc! { "$skip": 1 }, group(doc! { "$max": score })], "$addFields | $skip $group $project"),
    ] {
        assert_eq!(outline(&pipeline, false, true), expected, "{pipeline:?}");
    }
    // Only the server can compare collated strings, and only some servers say how.
    assert_eq!(outline(from_ref(&sort), true, true), "$sort $addFields | merge 0 None");
    assert_eq!(outline(from_ref(&sort), true, false), " | $sort");
    assert_eq!(outline(&[sort.clone(), group(doc! { "$first": "$a" })], false, false), " | $sort $group");
    assert_eq!(outline(&[set, sort], true, true), "$set | $sort");
}

fn combine(pipeline: &[Document], collated: bool) -> Combine {
    Partial::of(&stages(pipeline).as_doc().docs().collect::<Vec<_>>(), collated, mongodb().can).unwrap().combine
}

#[test]
fn merged_partial_rows_can_be_merged_again() {
    let ranked = |ts: i32, value: &str| doc! { "k": { "ts": ts }, "v": value };
    let deviation = |deviation: f64, count: i32, mean: f64| {
        doc! { "a": deviation, "__mongoroll_count_a": count, "__mongoroll_mean_a": mean, "__mongoroll_greatest_a": mean }
    };
    let each = |values: [Bson; 3]| values.map(|value| doc! { "a": value });
    for (accumulator, periods, expected) in [
        (doc! { "$sum": "$n" }, each([i32::MAX.into(), 1.into(), 1.into()]), bson!(i64::from(i32::MAX) + 2)),
        (doc! { "$sum": "$n" }, each([1.into(), 1_i64.into(), 0.5.into()]), bson!(2.5)),
        (doc! { "$min": "$n" }, each([Bson::Null, "a".into(), 7.into()]), bson!(7)),
        (doc! { "$addToSet": "$n" }, each([bson!([1]), bson!([1.0, null]), bson!([null, "a"])]), bson!([1, null, "a"])),
        (doc! { "$maxN": { "input": "$n", "n": 2 } }, each([bson!([3, 1]), bson!([]), bson!([4, 2])]), bson!([4, 3])),
        (doc! { "$last": "$n" }, each([ranked(2, "b"), ranked(3, "c"), ranked(1, "a")].map(Bson::from)), bson!("c")),
        (
            doc! { "$push": "$n" },
            each([bson!([ranked(2, "b")]), bson!([{ "k": {} }, ranked(2, "c")]), bson!([ranked(1, "a")])]),
            bson!(["a", "b", "c"]),
        ),
        // Of 1; 1; and 5, 5.
        (
            doc! { "$stdDevPop": "$n" },
            [deviation(0.0, 1, 1.0), deviation(0.0, 1, 1.0), deviation(0.0, 2, 5.0)],
            bson!(2.0),
        ),
    ] {
        let combine =
            combine(&[doc! { "$sort": { "ts": 1 } }, doc! { "$group": { "_id": 0, "a": &accumulator } }], false);
        let periods = periods.map(|fields| doc! { "_id": 0 }.into_iter().chain(fields).collect::<Document>());
        let (whole, run) = (stages(&periods), combine.merge(stages(&periods[..2]).as_doc()).unwrap());
        for rows in [whole, run.with(raw(&periods[2]))] {
            let result = stages(&[doc! { "_id": 0, "a": &expected }]);
            assert_eq!(combine.conclude(rows), (result, ArrayBuf::default()), "{accumulator}");
        }
    }
}

#[test]
fn proxy_leaves_to_the_server_what_it_cannot_do_exactly() {
    let (group, decimal) =
        (doc! { "$group": { "_id": "$k", "a": { "$sum": "$n" } } }, bson::Decimal128::from_bytes([0; 16]));
    let pipeline = [group, doc! { "$sort": { "_id": 1 } }, doc! { "$limit": 1 }];
    for (row, collated, left) in [
        (doc! { "_id": "a", "a": 1 }, false, ""),
        (doc! { "_id": 1, "a": 1 }, true, ""),
        (doc! { "_id": { "k": "a" }, "a": 1 }, true, "$group $sort $limit"),
        (doc! { "_id": 1, "a": decimal }, false, "$group $sort $limit"),
        (doc! { "_id": [1], "a": 1 }, false, "$sort $limit"),
    ] {
        let (_, later) = combine(&pipeline, collated).conclude(stages(&[row.clone(), row.clone()]));
        assert_eq!(names(later.as_doc()), left, "{row}");
    }
}

/// `pipeline` on the plain collection `users`, where `events` rolls and `view` computes a field `k` for it.
fn rewritten(context: Context, pipeline: &[Document]) -> Planned<ArrayBuf> {
    let view = raw(&doc! { "viewOn": "events", "pipeline": [{ "$set": { "k": "$n" } }] });
    let (rolling, views) = ([("events".into(), still())].into(), [("view".into(), view)].into());
    let sources = Sources { rolling, views, ..Sources::default() };
    sources.rewrite("users", &stages(pipeline).as_doc().docs().collect::<Vec<_>>(), context)
}

#[test]
fn stage_that_names_a_rolling_collection_reads_its_periods() {
    let lookup = |pipeline: &[Document]| doc! { "$lookup": { "from": "events", "as": "a", "pipeline": pipeline } };
    let join = |from, field| doc! { "$lookup": { "from": from, "localField": "n", "foreignField": field, "as": "a" } };
    let in_each = "$lookup $lookup $lookup $lookup $addFields $project";
    for (context, stage, expected, periods) in [
        (mongodb(), doc! { "$unionWith": "others" }, "$unionWith", ""),
        (mongodb(), doc! { "$unionWith": "view" }, "$unionWith", "0123"),
        (mongodb(), doc! { "$facet": { "a": [{ "$unionWith": "events" }] } }, "$facet", "0123"),
        (mongodb(), lookup(&[]), "$lookup", "0123"),
        (mongodb(), lookup(&[doc! { "$planCacheStats": {} }]), "$lookup", "0123"),
        (mongodb(), lookup(&[doc! { "$match": { "ts": date(1) } }]), "$lookup", "13"),
        (transaction(), lookup(&[]), in_each, "0123"),
        (mongodb(), join("events", "n"), in_each, "0123"),
        (mongodb(), join("view", "n"), in_each, "0123"),
        // The join must wait for the view to compute its field, so it becomes a stage of the union.
        (mongodb(), join("view", "k"), "$lookup", "0123"),
    ] {
        let pipeline = rewritten(context, from_ref(&stage)).unwrap();
        let text = pipeline.as_doc().to_string();
        let read: String = ('0'..='3').filter(|number| text.contains(&format!("\"p{number}\""))).collect();
        assert_eq!((&*names(pipeline.as_doc()), &*read), (expected, periods), "{stage}");
    }
}

#[test]
fn stage_that_cannot_read_periods_is_refused_by_name() {
    let inside = |stage: Document| doc! { "$unionWith": { "coll": "view", "pipeline": [stage] } };
    let nest = |inner, _| doc! { "$lookup": { "from": "events", "as": "a", "pipeline": [inner] } };
    for (context, stage, cause) in [
        (mongodb(), inside(doc! { "$vectorSearch": {} }), "$vectorSearch"),
        (transaction(), doc! { "$graphLookup": { "from": "events" } }, "$graphLookup from it in a transaction"),
        (mongodb(), (0..18).fold(doc! { "$limit": 1 }, nest), "a pipeline that exceeds 12 MB"),
        (documentdb_5(), doc! { "$lookup": { "from": "events", "as": "a", "pipeline": [] } }, "a $lookup"),
    ] {
        let refusal = rewritten(context, &[stage]).unwrap_err();
        assert!(refusal.starts_with(cause), "{refusal}");
    }
}
