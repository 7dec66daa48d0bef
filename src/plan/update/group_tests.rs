use super::*;
use crate::{
    array, doc,
    model::testing::noon,
    plan::{Form, target::testing::Scene},
    value::{ArrayBuf, Date, Doc, DocBuf},
    wire::WriteReply,
};

fn update(filter: DocBuf, operator: &str, fields: DocBuf) -> DocBuf {
    doc! { "q": filter, "u": doc! { operator: fields } }
}

fn count(id: i32) -> DocBuf {
    update(doc! { "_id": id }, "$inc", doc! { "n": 1 })
}

fn touch(id: i32) -> DocBuf {
    update(doc! { "_id": id }, "$set", doc! { "ts": Date(noon(2)) })
}

/// Plans `entries` as a bulk. Documents 5 and 6 are in `p0`, 105 in `p1`, and 205 in the open `p2`.
fn planned<T>(words: &str, entries: &[DocBuf], ordered: bool, check: impl FnOnce(&[Route], &[Part]) -> T) -> T {
    let scene = Scene::new(words);
    let parse = |entry| Statement::parse(Form::Update, DocBuf::as_doc(entry), Doc::EMPTY, 0).unwrap();
    let (cx, statements) = (scene.context(), entries.iter().map(parse).collect::<Vec<_>>());
    let sequencing = Sequencing::new(cx, ordered);
    let group = Group::new(cx, &statements.iter().collect::<Vec<_>>(), sequencing == Sequencing::Gated);
    let stored = |ids: &[i32]| ids.iter().map(|id| doc! { "_id": id, "k": id, "ts": Date(noon(0)) }).collect();
    let stored: [ArrayBuf; 3] = [stored(&[5, 6]), stored(&[105]), stored(&[205])];
    let rows = |(period, _)| Rows { period, rows: stored[cx.layout().position(period)].as_doc(), has_more: false };
    let routes = group.routes(&group.finds().into_iter().map(rows).collect::<Vec<_>>(), |_| false);
    check(&routes, &sequencing.parts(&routes, false))
}

/// Each command as its period and statements, with `>` after a gate and `m` after a statement that moves its document.
fn commands(words: &str, entries: &[DocBuf], ordered: bool) -> String {
    planned(words, entries, ordered, |routes, parts| {
        let entry = |entry: &Entry| match *entry {
            Entry::Gate(at) => format!(" {at}>"),
            Entry::Statement(at) => format!(" {at}{}", if routes[at].moves.is_some() { "m" } else { "" }),
        };
        let part = |part: &Part| part.period.name.clone() + &part.entries.iter().map(entry).collect::<String>();
        parts.iter().map(part).collect::<Vec<_>>().join(", ")
    })
}

#[test]
fn statements_share_commands_as_far_as_their_order_and_the_servers_record_allow() {
    let entries = [5, 105, 7, 6, 205].map(count);
    for (words, ordered, expected) in [
        ("retryable", false, "p0 0 3, p1 1, p2 2 4"),
        ("", false, "p0 0, p1 1, p2 2, p0 3, p2 4"),
        ("retryable", true, "p0 0, p1 0> 1, p0 1> 2 3, p2 3> 4"),
        ("", true, "p0 0, p1 0> 1, p0 1> 2 3, p2 3> 4"),
        ("transaction", true, "p0 0, p1 1, p2 2, p0 3, p2 4"),
        ("standalone", true, "p0 0"),
        ("documentdb", true, "p0 0"),
        ("sharded", true, "p0 0"),
    ] {
        assert_eq!(commands(words, &entries, ordered), expected, "{words} {ordered}");
    }
    assert_eq!(commands("retryable", &[5, 6, 105].map(touch), true), "p2 0m 0> 1m 1> 2m");
}

#[test]
fn group_ends_before_a_statement_whose_match_an_earlier_one_could_change() {
    let by_k = |k: i32, fields| update(doc! { "k": k }, "$set", fields);
    let if_unset = update(doc! { "_id": 5, "n": 0 }, "$inc", doc! { "n": 1 });
    let by_chance = update(doc! { "_id": 6, "$sampleRate": 0.5 }, "$inc", doc! { "n": 1 });
    for (words, entries, expected) in [
        ("", vec![count(5), count(5), count(6)], "p0 0 1 2"),
        ("", vec![count(5), if_unset, count(6)], "p0 0"),
        ("", vec![count(5), count(5).with("upsert", true)], "p0 0"),
        ("", vec![count(5), by_chance], "p0 0"),
        ("", vec![count(5), by_k(6, doc! { "n": 1 })], "p0 0"),
        ("", vec![by_k(5, doc! { "k": 5 }), by_k(6, doc! { "n": 1 }), by_k(105, doc! { "k": 7 })], "p0 0 1"),
        ("", vec![touch(5), touch(5), count(6), touch(6)], "p2 0m 1, p0 2"),
        ("key", vec![update(doc! { "_id": 5 }, "$set", doc! { "k": 9 }), count(6)], "p2 0m, p0 1"),
        ("key", vec![count(6), update(doc! { "_id": 5 }, "$inc", doc! { "k": 1 })], "p0 0"),
        ("key transaction", vec![touch(6), update(doc! { "_id": 5 }, "$set", doc! { "k": 9 })], "p0 0"),
    ] {
        assert_eq!(commands(&format!("retryable {words}"), &entries, false), expected, "{words} {entries:?}");
    }
}

#[test]
fn reply_counts_neither_for_the_gate_nor_for_a_match_that_a_retry_stands_in_for() {
    let error = |index: i32| array![doc! { "index": index, "code": 2 }];
    let upserted = array![doc! { "index": 0, "_id": 1 }];
    // The second command is a gate, statement 1 that has no match, 2, a gate, and 3.
    for (reply, ended, counts, stop) in [
        (doc! { "n": 4, "nModified": 4 }, 3, (2, 2), None),
        (doc! { "n": 4, "nModified": 3, "upserted": upserted }, 3, (2, 2), None),
        (doc! { "n": 3, "nModified": 3 }, 2, (1, 1), Some(PartStop::Missed(3))),
        (doc! { "n": 4, "nModified": 4, "retriedStmtIds": array![0, 1, 2] }, 2, (2, 2), Some(PartStop::Missed(3))),
        (doc! { "n": 1, "nModified": 1, "writeErrors": error(3) }, 1, (0, 0), Some(PartStop::Missed(2))),
        (doc! { "n": 2, "nModified": 1, "writeErrors": error(3) }, 2, (1, 0), Some(PartStop::Gate)),
        (
            doc! { "n": 1, "nModified": 1, "writeErrors": error(2) },
            1,
            (0, 0),
            Some(PartStop::Failed(2, doc! { "code": 2 })),
        ),
        (doc! { "n": 0, "nModified": 0, "writeErrors": error(0) }, 0, (0, 0), Some(PartStop::Gate)),
    ] {
        let result = planned("retryable", &[105, 7, 5, 6].map(count), true, |routes, parts| {
            parts[1].result(routes, WriteReply(reply.as_doc()), |at| at as i32)
        });
        assert_eq!(
            (result.ended.len(), (result.count, result.modified), result.stop),
            (ended, counts, stop),
            "{reply:?}"
        );
    }
}
