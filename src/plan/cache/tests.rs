use bson::{Document, doc};

use super::*;
use crate::{
    model::{
        Format, Range,
        testing::{day, layout, noon},
    },
    plan::read::testing::{date, documentdb_8, four_days, mongodb, raw, stages, still, transaction},
    value::{Value, ValueBuf},
};

const READER: Reader = Reader { user: b"ann", member: "a:1", concern: Doc::EMPTY, term: 1 };

type Keys = Vec<Result<Key, Uncached>>;

fn keys(routing: &Routing, context: Context, plan: &FanOut, reader: &Reader) -> Result<Keys, Uncached> {
    Ok(pieces(routing, context, plan, reader)?.iter().map(|piece| piece.keys.map(|keys| keys.result)).collect())
}

fn plan(selection: Selection, arguments: &Document) -> FanOut {
    FanOut { scan: Scan { selection, arguments: raw(arguments) }, periods: (0..4).collect(), unites: false }
}

fn count(filter: &Document) -> FanOut {
    plan(Selection::Count(raw(filter)), &doc! {})
}

fn keys_of(routing: &Routing, plan: &FanOut) -> Keys {
    keys(routing, mongodb(), plan, &READER).unwrap_or_default()
}

/// The periods that have a key, and the same in both.
fn shared(one: &Keys, other: &Keys) -> Vec<usize> {
    (0..one.len().min(other.len())).filter(|at| one[*at].is_ok() && one[*at] == other[*at]).collect()
}

#[test]
fn moving_window_keeps_the_keys_of_the_periods_inside_it() {
    let at = |millis: i64| bson::DateTime::from_millis(millis);
    let since = |operator: &str, millis| doc! { "ts": { operator: at(millis) } };
    for (one, other, expected) in [
        (since("$gte", noon(0)), since("$gte", noon(0) + 1), &[1, 2][..]),
        (since("$gte", noon(0)), since("$gte", day(1).start), &[1, 2]),
        (since("$gt", noon(0)), since("$gt", day(1).start), &[2]),
        (since("$lt", noon(3)), since("$lt", day(1).end - 1), &[0]),
        (since("$lte", noon(3)), since("$lte", day(1).end - 1), &[0, 1]),
        (since("$gte", noon(1)), since("$gte", noon(1)), &[0, 1, 2]),
        (since("$gte", -1), since("$lte", noon(9)), &[]),
        (since("$ne", -1), since("$ne", -2), &[]),
        (doc! { "$and": [since("$gt", -1), { "n": 1 }] }, doc! { "$and": [since("$gt", -2), { "n": 1 }] }, &[0, 1, 2]),
        (doc! { "$and": [since("$gt", -1), { "n": 1 }] }, doc! { "$and": [since("$gt", -1), { "n": 2 }] }, &[]),
        (doc! { "$nor": [since("$gt", -1)] }, doc! { "$nor": [since("$gt", -2)] }, &[]),
        (doc! { "_id": { "$gte": 50 } }, doc! { "_id": { "$gte": 99.5 } }, &[1, 2]),
        (doc! { "n": { "$gte": 1 } }, doc! { "n": { "$gte": 2 } }, &[]),
        // Every date sorts above every number, and yet none is greater.
        (since("$gte", -1), doc! { "ts": { "$gte": 5 } }, &[]),
        (since("$gte", -1), doc! { "ts": { "$gte": null } }, &[]),
        (doc! { "_id": { "$gte": -1 } }, doc! { "_id": { "$gte": f64::NAN } }, &[]),
        (doc! { "ts": { "a": 1, "$gte": at(-1) } }, doc! { "ts": { "a": 1, "$gte": at(-2) } }, &[]),
    ] {
        let [one_keys, other_keys] = [&one, &other].map(|filter| keys_of(&still(), &count(filter)));
        assert_eq!(shared(&one_keys, &other_keys), expected, "{one} and {other}");
    }
}

#[test]
fn bound_stays_in_the_key_unless_every_document_is_known_to_meet_it() {
    let from = |min: ValueBuf, max: ValueBuf| {
        let ranges = vec![Range { path: "_id".into(), min, max }];
        four_days(|layout| layout.edit("p1", |period| period.zone.as_mut().unwrap().ranges = ranges))
    };
    let (words, collated) = (from(ValueBuf::new("a"), ValueBuf::new("b")), doc! { "collation": { "locale": "en" } });
    for (routing, bounds, options, is_shared) in [
        (from(ValueBuf::new(1), ValueBuf::new(2.5)), bson::bson!([8, 9]), doc! {}, true),
        (from(ValueBuf::new(Value::NULL), ValueBuf::new(2)), bson::bson!([8, 9]), doc! {}, false),
        (from(ValueBuf::new(f64::NAN), ValueBuf::new(2)), bson::bson!([8, 9]), doc! {}, false),
        (words.clone(), bson::bson!(["x", "y"]), doc! {}, true),
        (words, bson::bson!(["x", "y"]), collated, false),
    ] {
        let below = |bound| plan(Selection::Count(raw(&doc! { "_id": { "$lt": bound } })), &options);
        let keys: Vec<_> = bounds.as_array().unwrap().iter().map(|bound| keys_of(&routing, &below(bound))).collect();
        assert_eq!(shared(&keys[0], &keys[1]).contains(&1), is_shared, "{bounds} with {options}");
    }
}

#[test]
fn period_in_which_a_window_starts_is_read_as_a_sliver_and_a_rest_that_stays_the_same() {
    let indexed = Routing::new(layout("", vec![raw(&doc! { "name": "ts", "key": { "ts": 1 } })], 4).into(), noon(3));
    let at = |minutes: i64| bson::DateTime::from_millis(noon(0) + minutes * 60_000);
    let since = |minutes| Selection::Distinct(raw(&doc! { "ts": { "$gt": at(minutes) }, "n": 1 }));
    let of = |routing, selection, options: Document| {
        pieces(routing, mongodb(), &plan(selection, &options), &READER).unwrap()
    };
    let [one, later, next_step] = [1, 89, 91].map(|minutes| of(&indexed, since(minutes), doc! {}));

    let sliver = Selection::Distinct(raw(&doc! { "ts": { "$gt": at(1), "$not": { "$gt": at(90) } }, "n": 1 }));
    let scans: Vec<_> = one.iter().map(|piece| (piece.period, piece.scan.clone().map(|scan| scan.selection))).collect();
    assert_eq!(scans, [(0, Some(sliver)), (0, Some(since(90))), (1, None), (2, None), (3, None)]);
    let same = |other: &[Piece]| (0..4).map(|at| one[at].keys == other[at].keys).collect::<Vec<_>>();
    assert_eq!([same(&later), same(&next_step)], [[false, true, true, true], [false, false, true, true]]);
    let sightings: Vec<_> = one.iter().filter_map(|piece| Some(piece.keys.ok()?.sighting)).collect();
    assert!(sightings[1] != sightings[2] && sightings[2] == sightings[3]);

    let (unindexed, counted) = (still(), Selection::Count(raw(&doc! { "ts": { "$gt": at(1) } })));
    for (case, whole) in [
        ("a round start", of(&indexed, since(90), doc! {})),
        ("a hint", of(&indexed, since(1), doc! { "hint": "_id_" })),
        ("a count", of(&indexed, counted, doc! {})),
        ("no index", of(&unindexed, since(1), doc! {})),
    ] {
        assert_eq!(whole.len(), 4, "{case}");
    }
}

#[test]
fn only_leading_filters_are_windows() {
    let (total, shift) = (doc! { "$count": "n" }, doc! { "$set": { "ts": "$other" } });
    for (first, expected) in [(doc! { "$match": { "n": 1 } }, &[1, 2][..]), (shift, &[])] {
        let [one, other] = [0, -1].map(|day| {
            let all = [first.clone(), doc! { "$match": { "ts": { "$gte": date(day) } } }, total.clone()];
            keys_of(&still(), &plan(Selection::Pipeline(stages(&all)), &doc! {}))
        });
        assert_eq!(shared(&one, &other), expected, "{first}");
    }
}

#[test]
fn nothing_is_cached_that_depends_on_more_than_the_documents() {
    let by = |key: bson::Bson| vec![doc! { "$group": { "_id": key, "n": { "$sum": 1 } } }];
    let after = |stage: Document| [vec![stage], by("$a".into())].concat();
    for (pipeline, options, is_cached) in [
        (by(doc! { "$dateTrunc": { "date": "$$ROOT.ts", "unit": "hour" } }.into()), doc! {}, true),
        (by("$$own".into()), doc! { "let": { "own": 1 } }, true),
        (by("$$own".into()), doc! { "let": { "own": "$$NOW" } }, false),
        (by("$$CLUSTER_TIME".into()), doc! {}, false),
        (by("$$USER_ROLES.role".into()), doc! {}, false),
        (by(doc! { "$floor": { "$rand": {} } }.into()), doc! {}, false),
        (by(doc! { "$function": { "body": "f", "args": [], "lang": "js" } }.into()), doc! {}, false),
        (by(doc! { "$ofALaterServer": {} }.into()), doc! {}, false),
        (after(doc! { "$match": { "$sampleRate": 0.5 } }), doc! {}, false),
        (after(doc! { "$match": { "$expr": { "$lt": ["$ts", "$$NOW"] } } }), doc! {}, false),
        (after(doc! { "$lookup": { "from": "users", "pipeline": [], "as": "u" } }), doc! {}, false),
        (vec![doc! { "$match": { "a": 1 } }], doc! {}, false),
    ] {
        let keys = keys_of(&still(), &plan(Selection::Pipeline(stages(&pipeline)), &options));
        assert_eq!(!keys.is_empty(), is_cached, "{pipeline:?} with {options}");
    }
}

#[test]
fn only_periods_that_change_under_a_mark_alone_have_keys() {
    let with_index = |index: Document| Routing::new(layout("", vec![raw(&index)], 4).into(), noon(3));
    let under = |rule, now| Routing::new(layout(rule, Vec::new(), 4).into(), now);
    let second = |change: fn(&mut Period)| four_days(|layout| layout.edit("p1", change));
    for (case, routing, expected) in [
        ("all is still", still(), &[0, 1, 2][..]),
        ("by time", under("placement = 'time'", noon(3)), &[]),
        ("no zone", second(|period| period.zone = None), &[0, 2]),
        ("fenced", second(|period| period.fenced = true), &[0, 2]),
        ("late writes", second(|period| period.late_writes_until = Some(noon(4))), &[0, 2]),
        ("late writes have ended", second(|period| period.late_writes_until = Some(noon(2))), &[0, 1, 2]),
        ("a lagging secondary", still().without_zones(), &[]),
        ("format 1", four_days(|layout| layout.format = Format::V1), &[]),
        ("altering", four_days(Layout::alter), &[]),
        ("own TTL", with_index(doc! { "key": { "ts": 1 }, "expireAfterSeconds": 9 }), &[0, 1, 2]),
        ("other TTL", with_index(doc! { "key": { "seen": 1 }, "expireAfterSeconds": 9 }), &[]),
    ] {
        let keys = keys_of(&routing, &count(&doc! {}));
        assert_eq!(shared(&keys, &keys), expected, "{case}");
    }
    for context in [transaction(), documentdb_8()] {
        assert!(keys(&still(), context, &count(&doc! {}), &READER).is_err());
    }
}

#[test]
fn result_that_expiry_can_change_holds_only_within_a_horizon() {
    let under = |rule, now| Routing::new(layout(rule, Vec::new(), 4).into(), now);
    let horizon = |routing: &Routing| Horizon::of(routing, &routing.layout.periods[1]);
    for (case, routing, has_horizon) in [
        ("nothing has expired", under("", noon(30)), false),
        ("old versions stay hidden", under("lineage = true", noon(3)), false),
        ("the edge", under("", noon(31)), true),
        ("own retentions", under("ttl_field = 'ttl'", noon(3)), true),
        ("times change", four_days(|layout| layout.edit("p1", |period| period.unbounded_since = Some(1))), true),
    ] {
        assert_eq!(horizon(&routing).is_some(), has_horizon, "{case}");
    }
    let (before, at_edge, all) = (under("", noon(30)), under("", noon(31)), count(&doc! {}));
    assert_eq!(shared(&keys_of(&before, &all), &keys_of(&at_edge, &all)), [0, 2]);
    assert!(shared(&keys_of(&at_edge, &all), &keys_of(&under("retention = '29d'", noon(31)), &all)).is_empty());
    let covers = |later| horizon(&at_edge).unwrap().covers(at_edge.layout.rule.cutoff(noon(31) + later));
    assert_eq!([-1, 0, 3_600_000, 3_600_001].map(covers), [false, true, true, false]);
}

#[test]
fn key_changes_with_the_reader_and_with_whatever_changes_a_period_without_a_mark() {
    let (all, majority, snapshot) =
        (count(&doc! {}), raw(&doc! { "level": "majority" }), raw(&doc! { "level": "snapshot" }));
    let usual = keys_of(&still(), &all);
    let others = [majority.as_doc(), snapshot.as_doc()].map(|concern| Reader { concern, ..READER });
    let more = [Reader { user: b"bob", ..READER }, Reader { member: "b:1", ..READER }, Reader { term: 2, ..READER }];
    for reader in others.iter().chain(&more) {
        assert!(shared(&usual, &keys(&still(), mongodb(), &all, reader).unwrap_or_default()).is_empty());
    }
    type Change = fn(&mut Layout);
    let changes: [(Change, &[usize]); 6] = [
        (|layout| layout.version += 1, &[0, 1, 2]),
        (|layout| layout.last_dropped = 9, &[]),
        (|layout| layout.template.options = raw(&doc! { "collation": { "locale": "en" } }), &[]),
        (|layout| layout.edit("p1", |period| period.zone_reset = 9), &[0, 2]),
        (|layout| layout.edit("p1", |period| period.last_unrolled = 9), &[0, 2]),
        (|layout| layout.edit("p1", |period| period.uuid = Some(bson::Uuid::new())), &[0, 2]),
    ];
    for (at, (change, expected)) in changes.into_iter().enumerate() {
        assert_eq!(shared(&usual, &keys_of(&four_days(change), &all)), expected, "change {at}");
    }
}
