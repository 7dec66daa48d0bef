use super::{shape::Unreadable, *};
use crate::{array, doc, wire::encode_request};

fn with_request<T>(body: &DocBuf, use_it: impl FnOnce(&Request) -> T) -> T {
    let frame = encode_request(body.as_doc(), None);
    use_it(&Request::new(&Message::parse(&frame).unwrap()))
}

fn body_of(frame: &[u8]) -> String {
    Message::parse(frame).unwrap().body.to_string().replace(&"~".repeat(256), "~")
}

fn session() -> DocBuf {
    doc! { "lsid": doc! { "id": bson::Uuid::from_bytes([7; 16]) }, "txnNumber": 1_i64 }
}

fn insert() -> DocBuf {
    doc! { "insert": "c", "documents": array![doc! { "a": f64::NAN }] }
}

fn pipeline(stage: DocBuf) -> DocBuf {
    doc! { "aggregate": "c", "pipeline": array![stage], "cursor": doc! {} }
}

#[test]
fn what_drivers_send_needs_no_dry_run() {
    let join = doc! { "from": "d", "localField": "a.b", "foreignField": "_id", "as": "j" };
    let update = doc! { "q": doc! {}, "u": array![doc! { "$unset": "a" }], "multi": false, "upsert": true };
    for body in [
        doc! { "find": "c", "filter": doc! {}, "limit": 1.0, "singleBatch": true, "maxTimeMS": 5_i64, "comment": 1 },
        insert().and(session().as_doc()).with("ordered", true).with("writeConcern", doc! { "w": "majority" }),
        insert().and(session().as_doc()).with("autocommit", false).with("startTransaction", true),
        insert().with("apiStrict", true).with("apiVersion", "1"),
        doc! { "update": "c", "updates": array![update] },
        pipeline(doc! { "$facet": doc! { "a": array![doc! { "$lookup": join }] } }),
        pipeline(doc! { "$match": doc! { "$text": doc! { "$search": "a" } } }),
        pipeline(doc! { "$out": "d" }).with("writeConcern", doc! { "w": 1, "j": true }),
        doc! { "createIndexes": "c", "indexes": array![], "commitQuorum": 1 },
    ] {
        assert!(with_request(&body, |request| request.is_usual(&Capabilities::replica_set())), "{}", body.as_doc());
    }
}

#[test]
fn options_that_do_not_go_together_are_unusual() {
    for body in [
        doc! { "find": "c" }.and(session().as_doc()),
        doc! { "find": "c", "writeConcern": doc! { "w": 1 } },
        insert().with("apiStrict", true),
        insert().with("txnNumber", 1_i64),
        insert().with("readConcern", doc! { "level": "majority" }),
        insert().and(session().as_doc()).with("autocommit", false).with("writeConcern", doc! { "w": 1 }),
        pipeline(doc! { "$match": doc! { "$or": array![doc! { "$where": "true" }] } }),
    ] {
        assert!(!with_request(&body, |request| request.is_usual(&Capabilities::replica_set())), "{}", body.as_doc());
    }
}

#[test]
fn dry_run_names_no_collection_that_can_exist_and_has_no_output() {
    let in_transaction = insert().and(session().as_doc()).with("autocommit", false).with("ordered", 1);
    for (body, expected) in [
        (in_transaction, insert().as_doc().set("insert", "c~").with("ordered", 1)),
        (
            pipeline(doc! { "$out": "d" }),
            doc! { "aggregate": "c~", "pipeline": array![doc! { "$limit": 1 }], "cursor": doc! { "batchSize": 0 } },
        ),
        (
            doc! { "bulkWrite": 1, "nsInfo": array![Value::NULL, doc! { "ns": "d.c", "ns": "d.e" }] },
            doc! { "bulkWrite": 1, "nsInfo": array![Value::NULL, doc! { "ns": "d.c~", "ns": "d.e~" }] },
        ),
    ] {
        assert_eq!(body_of(&with_request(&body, |request| request.dry_run(false))), expected.as_doc().to_string());
    }
}

#[test]
fn field_with_two_values_is_not_guessed_at() {
    let body = pipeline(doc! { "$lookup": doc! { "from": "a", "from": "b" } });
    let normalised = with_request(&body, |request| request.normalised(&Capabilities::replica_set()));
    assert_eq!(normalised, Err(Unreadable("two values for `from`; give it once".into())));
}
