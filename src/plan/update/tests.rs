use super::*;
use crate::{
    array, doc,
    model::testing::{day, noon},
    plan::{Form, target::testing::Scene},
    value::{Date, Doc, DocBuf, Put},
};

fn update(filter: DocBuf, update: impl Put) -> DocBuf {
    doc! { "q": filter, "u": update }
}

fn set(field: &str, value: impl Put) -> DocBuf {
    doc! { "$set": doc! { field: value } }
}

fn inc(field: &str) -> DocBuf {
    doc! { "$inc": doc! { field: 1 } }
}

fn id(id: i32) -> DocBuf {
    doc! { "_id": id }
}

fn parse(entry: &DocBuf) -> Statement<'_> {
    let form = if entry.as_doc().has("u") { Form::Update } else { Form::Delete };
    Statement::parse(form, entry.as_doc(), Doc::EMPTY, 0).unwrap()
}

fn names(periods: &[&Period]) -> String {
    periods.iter().map(|period| period.name.as_str()).collect::<Vec<_>>().join(" ")
}

#[test]
fn statement_takes_the_cheapest_method_that_is_right() {
    let any = || doc! { "n": 1 };
    let (now, upsert, multi) = (Date(noon(2)), doc! { "upsert": true }, doc! { "multi": true });
    let (upsert, multi) = (upsert.as_doc(), multi.as_doc());
    for (words, entry, expected) in [
        ("", update(any(), inc("n")), "p0 p1 p2, Nothing"),
        ("", update(id(150), inc("n")), "p1 p2, Nothing"),
        ("", update(any(), set("ts", now)), "p2 p1 p0, Nothing"),
        ("moves", update(id(150), inc("n")), "p2 p1 p2, Nothing"),
        ("expired", update(any(), inc("n")), "p2, Nothing"),
        ("", update(id(500), inc("n")).and(upsert), ", UpsertInOpen"),
        ("", update(any(), inc("n")).and(upsert), "p0 p1, UpsertInOpen"),
        ("", update(id(150), inc("n")).and(upsert), "p1 p2, Upsert"),
        ("moves", update(id(150), inc("n")).and(upsert), "p2 p1, Upsert"),
        ("", update(any(), inc("n")).with("sort", any()), "Locate"),
        ("", update(id(150), inc("n")).with("sort", any()), "p1 p2, Nothing"),
        ("key", update(id(500), set("k", 1)), "Locate"),
        ("key expired", update(id(500), set("k", 1)), "p2, Nothing"),
        ("time", update(any(), set("ts", now)), "Locate"),
        ("lineage", doc! { "q": id(500), "limit": 1 }, "Locate"),
        ("", update(any(), inc("n")).and(multi), "each of p0 p1 p2, false"),
        ("moves", update(any(), inc("n")).and(multi), "each of p0 p1 p2, true"),
        ("moves transaction", update(any(), inc("n")).and(multi), "each of p0 p1 p2, false"),
        ("moves", doc! { "q": any(), "limit": 0 }, "each of p0 p1 p2, false"),
        ("key", update(any(), inc("k")).and(multi), "ById"),
        ("key expired", update(any(), inc("k")).and(multi), "ById"),
        ("lineage", doc! { "q": any(), "limit": 0 }, "ById"),
        ("documentdb", doc! { "q": any(), "limit": 0 }, "all or none of p0 p1 p2, true"),
        ("documentdb key", update(id(500), inc("k")).and(multi), "all or none of p2, false"),
        ("documentdb", update(id(500), inc("n")).and(multi), "each of p2, false"),
        ("documentdb transaction", update(any(), inc("n")).and(multi), "each of p0 p1 p2, false"),
    ] {
        let scene = Scene::new(words);
        let method = match UpdatePlan::new(scene.context(), &parse(&entry)).method {
            Method::FirstMatch(periods, on_miss) => format!("{}, {on_miss:?}", names(&periods)),
            Method::EachPeriod { periods, holds_moves, .. } => format!("each of {}, {holds_moves}", names(&periods)),
            Method::Atomic { periods, is_one_command } => {
                format!("all or none of {}, {is_one_command}", names(&periods))
            }
            other => format!("{other:?}"),
        };
        assert_eq!(method, expected, "{words} {entry:?}");
    }
}

#[test]
fn write_of_many_goes_to_all_periods_at_once_wherever_it_ends_as_on_one_collection() {
    let many = |change: DocBuf| update(doc! { "n": 1 }, change).with("multi", true);
    let delete = |filter: DocBuf| doc! { "q": filter, "limit": 0 };
    let (count, flag) = (many(inc("n")), many(set("seen", true)));
    let weighted = doc! { "$expr": doc! { "$lt": array![doc! { "$rand": doc! {} }, "$n"] } };
    let (optional, required) =
        (Sending::InTransaction { is_required: false }, Sending::InTransaction { is_required: true });
    for (words, entry, expected) in [
        ("", &count, optional),
        ("", &flag, Sending::Pipelined),
        ("", &many(set("a.b", 1)), optional),
        ("limited", &flag, optional),
        ("moves", &flag, required),
        ("moves", &update(id(150), inc("n")).with("multi", true), required),
        ("", &update(id(150), inc("n")).with("multi", true), Sending::InTurn),
        ("moves", &update(weighted.clone(), inc("n")).with("multi", true), Sending::InTurn),
        ("", &delete(doc! { "n": 1 }), Sending::Pipelined),
        ("", &delete(doc! { "$expr": "$n" }), optional),
        ("moves", &delete(doc! { "n": 1 }), optional),
        ("moves transaction", &count, Sending::Pipelined),
        ("transaction limited", &count, Sending::InTurn),
        ("standalone", &count, Sending::InTurn),
        ("standalone", &flag, Sending::Pipelined),
        ("sharded", &count, Sending::InTurn),
        ("sharded", &flag, Sending::Pipelined),
        ("sharded moves", &count, required),
        ("documentdb transaction", &flag, Sending::InTurn),
    ] {
        let scene = Scene::new(words);
        let Method::EachPeriod { sending, .. } = UpdatePlan::new(scene.context(), &parse(entry)).method else {
            panic!()
        };
        assert_eq!(sending, expected, "{words} {entry:?}");
    }
}

#[test]
fn document_that_may_move_is_written_once_wherever_it_is_by_then() {
    let entry = update(doc! { "n": 1 }, inc("n")).with("multi", true).with("hint", "n");
    let batches = [array![id(1), id(2)], array![], array![id(2), id(300)]];
    for (words, expected) in [("moves", "p0 1 2, p2 1 2 300"), ("", "p0 1 2, p2 2 300")] {
        let scene = Scene::new(words);
        let (cx, periods) = (scene.context(), scene.periods("p0 p1 p2"));
        let search = many::IdSearch::new(cx, &parse(&entry), &periods, id(1).as_doc());
        assert_eq!(search.then.len(), usize::from(words == "moves"));
        let rows = search.rows(cx, &batches.each_ref().map(|batch| batch.as_doc())).unwrap();
        let word = |(period, ids): &many::Part| {
            let ids = ids.as_doc().doc("_id").unwrap().array("$in").values();
            ids.fold(period.name.clone(), |text, id| format!("{text} {}", id.as_int().unwrap()))
        };
        let parts = many::parts_of(cx, &periods, &rows, words == "moves");
        assert_eq!(parts.iter().map(word).collect::<Vec<_>>().join(", "), expected);
    }
}

#[test]
fn statement_goes_with_its_neighbours_only_if_it_needs_nothing_else() {
    let touch = update(id(500), set("ts", Date(noon(2))));
    // The roll, the periods that are asked about a retry, and whether the statement can go with others.
    for (words, entry, roll, asked, is_sole) in [
        ("", touch.clone(), None, "", true),
        ("tomorrow", touch.clone(), Some(Roll::First(day(3))), "", false),
        ("tomorrow transaction", touch, Some(Roll::AfterCommit(day(3))), "", true),
        ("tomorrow", update(id(500), inc("n")).with("upsert", true), None, "", true),
        ("", update(id(150), inc("n")), None, "", false),
        ("", update(id(500), inc("n")).with("multi", true), None, "", true),
        ("", doc! { "q": id(500), "limit": 0 }, None, "", false),
        ("sharded retryable", update(doc! { "n": 1 }, inc("n")), None, "p0 p1 p2", false),
        ("sharded retryable", update(id(500), inc("n")), None, "", true),
        ("retryable", update(doc! { "n": 1 }, inc("n")), None, "", false),
    ] {
        let (scene, statement) = (Scene::new(words), parse(&entry));
        let plan = UpdatePlan::new(scene.context(), &statement);
        let sole = plan.sole_period(scene.context(), &statement);
        assert_eq!(
            (plan.roll, &*names(&plan.record_holders), sole.is_some()),
            (roll, asked, is_sole),
            "{words} {entry:?}"
        );
    }
}

#[test]
fn new_key_is_learnt_in_the_cheapest_way_that_the_server_allows() {
    let pipeline = |value: &str| update(id(5), array![set("k", value)]);
    let (counted, dated) = (update(id(5), inc("k")), update(id(5), doc! { "$currentDate": doc! { "k": true } }));
    let (before, after) = (id(5).with("k", 1), id(5).with("k", 2));
    let same = doc! { "$expr": doc! { "$eq": array!["$k", doc! { "$literal": 1 }] } };
    let literal = |guard| Prediction::Literal { after: after.clone(), guard };
    use Prediction::*;
    for (words, entry, of_update, of_upsert) in [
        ("key", update(id(5), set("k", 2)), literal(doc! { "$and": array![same] }), literal(doc! {})),
        ("key", pipeline("$n"), Read { is_volatile: false }, DryRun { is_volatile: false }),
        ("key", pipeline("$$NOW"), Read { is_volatile: true }, DryRun { is_volatile: true }),
        ("key", dated, DryRun { is_volatile: true }, DryRun { is_volatile: true }),
        ("key transaction", counted.clone(), Afterwards, Afterwards),
        ("key standalone", counted.clone(), Impossible(document::NO_DRY_RUN), Impossible(document::NO_DRY_RUN)),
        ("key expired", counted, Unneeded, Unneeded),
        ("time", update(id(5), inc("ts")), DryRun { is_volatile: false }, Unneeded),
    ] {
        let (scene, statement) = (Scene::new(words), parse(&entry));
        let prediction = Prediction::of_update(scene.context(), &statement, scene.periods("p0")[0], before.as_doc());
        assert_eq!(prediction, of_update, "{words} {entry:?}");
        assert_eq!(UpsertPlan::new(scene.context(), &statement).prediction, of_upsert, "{words} {entry:?}");
    }
}

#[test]
fn document_leaves_a_closed_period_before_it_gains_a_key_or_a_time() {
    let before = doc! { "_id": 5, "k": 1, "ts": Date(noon(0)) };
    let (new_key, new_time) = (set("k", 2), set("ts", Date(noon(2))));
    for (words, period, change, probes_keys, relocation) in [
        ("key", "p0", &new_key, true, "Move"),
        ("key", "p2", &new_key, true, "None"),
        ("key", "p0", &set("k", 1), false, "None"),
        ("key standalone", "p0", &new_key, true, "Impossible"),
        ("key transaction", "p0", &inc("k"), false, "Move"),
        ("", "p0", &new_time, false, "MoveIfPossible"),
        ("", "p0", &set("ts", Date(noon(0))), false, "None"),
        ("transaction", "p0", &new_time, false, "UnboundTimes"),
        ("standalone", "p0", &new_time, false, "UnboundTimes"),
        ("time", "p0", &new_time, false, "Impossible"),
        ("time", "p0", &set("ts", Date(noon(0) + 1)), false, "None"),
        ("time", "events", &new_time, false, "None"),
    ] {
        let (scene, entry) = (Scene::new(words), update(id(5), change));
        let (cx, statement, period) = (scene.context(), parse(&entry), scene.periods(period)[0]);
        let prediction = Prediction::of_update(cx, &statement, period, before.as_doc());
        let after = if let Prediction::Literal { after, .. } = &prediction { Some(after.as_doc()) } else { None };
        let plan = DocumentPlan::new(cx, &statement, period, before.as_doc(), &prediction, after);
        let found = format!("{:?}", plan.relocation);
        assert_eq!(
            (plan.probes_keys, found.split('(').next().unwrap()),
            (probes_keys, relocation),
            "{words} {change:?}"
        );
    }
}

#[test]
fn only_a_key_that_could_land_in_a_closed_period_needs_a_deadline() {
    let needs = |words, field| {
        let (scene, entry) = (Scene::new(words), update(id(5), inc(field)));
        Writes::of(scene.context(), &parse(&entry)).need_deadline(scene.context())
    };
    assert!(needs("key", "k") && needs("key expired", "k") && !needs("key", "n"));
    assert!(!needs("key transaction", "k") && !needs("key time", "k") && !needs("key documentdb", "k"));
}
