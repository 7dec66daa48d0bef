//! Each option that the proxy reads, drops or rewrites, with each odd value. The server refuses most of these, and the
//! proxy must too, with no effect. The rest it must read as the server does.

use bson::{Bson, Decimal128, Document, bson, doc};

use super::compare::{Verdict, same_reply, same_sequence};
use super::profile::{Profile, oracle};
use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, Wire, code, new_session_id};
use crate::support::gateway::Version;

const ENVELOPE: &str = "maxTimeMS readConcern readConcern.level readConcern.afterClusterTime writeConcern \
    writeConcern.w writeConcern.j writeConcern.wtimeout lsid txnNumber autocommit startTransaction stmtId apiVersion \
    apiStrict $readPreference $clusterTime unknown";

/// Ends the name of a field that is to go out as a second one of the name before it. A `Document` holds each name once.
const TWIN: char = '\u{1}';

fn odd_values() -> Vec<Bson> {
    let decimal = |text: &str| Bson::from(text.parse::<Decimal128>().expect("a decimal"));
    let doubles = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.5, 1.5, 2.0, 1e300].map(Bson::from);
    let others = bson!([-1, 0, i64::MAX, i64::MIN, "", "x", null, true, false, [], [1], [null], {}, { "x": 1 }]);
    let rare = [decimal("1.5"), decimal("NaN"), Bson::Undefined];
    [&doubles[..], others.as_array().expect("an array"), &rare].concat()
}

/// `command` with `value` at a dotted `path`, or with that field twice. None for an element of an array twice.
fn with_value(command: &Document, path: &str, value: Option<&Bson>) -> Option<Document> {
    let (mut whole, mut steps) = (Bson::from(command), path.split('.').collect::<Vec<_>>());
    let last = steps.pop().expect("a path");
    let parent = steps.iter().fold(&mut whole, |parent, step| match parent {
        Bson::Array(elements) => &mut elements[step.parse::<usize>().expect("a position")],
        parent => parent.as_document_mut().expect("a document").entry((*step).to_owned()).or_insert(bson!({})),
    });
    match (parent, value) {
        (Bson::Array(elements), _) => elements[last.parse::<usize>().expect("a position")] = value?.clone(),
        (Bson::Document(fields), Some(value)) => drop(fields.insert(last, value)),
        (Bson::Document(fields), None) => {
            let own = fields.entry(last.to_owned()).or_insert(bson!({})).clone();
            fields.insert(format!("{}{TWIN}", &last[..last.len() - 1]), own);
        }
        _ => panic!("{path} is not in {command}"),
    }
    whole.as_document().cloned()
}

/// The proxy or the oracle, on a socket that sends whatever it is given.
struct Side {
    wire: Wire,
    database: String,
    session: Document,
}

impl Side {
    async fn new(address: &str, database: &str) -> Self {
        let wire = Wire::connect(address, database).await.expect("connect");
        Side { wire, database: database.into(), session: new_session_id() }
    }

    /// `path` is that of the field which may have a twin. A transaction number puts the command in this side's session.
    async fn run(&mut self, mut command: Document, path: &str) -> Document {
        if command.contains_key("txnNumber") && !command.contains_key("lsid") {
            command.insert("lsid", &self.session);
        }
        if let Ok(entries) = command.get_array_mut("nsInfo") {
            let named = entries.iter_mut().filter_map(|entry| entry.as_document_mut()?.get_mut("ns"));
            named.for_each(|name| *name = format!("{}.{EVENTS}", self.database).into());
        }
        let (mut frame, name) = (self.wire.op_msg(0, command, None), path.rsplit('.').next().unwrap_or(path));
        let twin = format!("{}{TWIN}\0", &name[..name.len() - 1]);
        if let Some(at) = frame.windows(twin.len()).rposition(|bytes| name.len() > 1 && bytes == twin.as_bytes()) {
            frame[at..at + name.len()].copy_from_slice(name.as_bytes());
        }
        self.wire.send_bytes(&frame).await;
        comparable(self.wire.receive().await.body, &self.database)
    }
}

/// A reply without what is bound to differ: a cursor's id, and a message that quotes a query as the planner got it.
fn comparable(mut reply: Document, database: &str) -> Document {
    for (name, value) in reply.iter_mut() {
        match (name.as_str(), &mut *value) {
            ("id", Bson::Int64(id)) => *id = 0,
            ("ns", Bson::String(namespace)) => *namespace = namespace.replace(database, ""),
            ("errmsg", Bson::String(message)) if message.contains("error processing query") => message.clear(),
            (_, Bson::Document(inner)) => *inner = comparable(inner.clone(), database),
            (_, Bson::Array(elements)) => elements
                .iter_mut()
                .filter_map(Bson::as_document_mut)
                .for_each(|inner| *inner = comparable(inner.clone(), database)),
            _ => {}
        }
    }
    reply
}

struct Sweep {
    scene: Scene,
    proxy: Side,
    oracle: Side,
    /// What shows the effects of the commands being swept, and the commands that undo them.
    inspect: Option<Document>,
    undo: Vec<Document>,
    txn_number: i64,
    mismatches: Vec<String>,
}

impl Sweep {
    /// Nine documents in three periods.
    async fn new() -> Self {
        let scene = Scene::hourly(Server::ReplicaSet).await;
        for period in 0..3 {
            let ts = scene.next_hour();
            let document = |g| doc! { "_id": period * 3 + g, "ts": ts, "g": g, "n": 0, "at": [period * 3 + g, 0] };
            let documents = [0, 1, 2].map(document);
            scene.store_apart(&documents).await;
            oracle(&scene).ok(doc! { "insert": EVENTS, "documents": &documents[..] }).await;
        }
        scene.settled().await;
        Sweep {
            proxy: Side::new(scene.proxy.address(), scene.name()).await,
            oracle: Side::new(scene.upstream.address(), oracle(&scene).name()).await,
            scene,
            inspect: None,
            undo: Vec::new(),
            txn_number: 0,
            mismatches: Vec::new(),
        }
    }

    /// Writes may change the documents, and add or remove those with `g: 9`.
    async fn of_writes() -> Self {
        let extra = [20, 21, 22].map(|id| doc! { "_id": id, "g": 9 });
        let undo = vec![
            doc! { "delete": EVENTS, "deletes": [{ "q": { "g": 9 }, "limit": 0 }], "writeConcern": { "w": 1 } },
            doc! { "insert": EVENTS, "documents": &extra[..], "writeConcern": { "w": 1 } },
        ];
        let inspect = Some(doc! { "find": EVENTS, "sort": { "_id": 1 } });
        let mut sweep = Sweep { inspect, undo, ..Self::new().await };
        sweep.compare_and_undo().await.ok().expect("the same documents at the start");
        sweep
    }

    async fn both(&mut self, command: &Document, path: &str) -> (Document, Document) {
        tokio::join!(self.proxy.run(command.clone(), path), self.oracle.run(command.clone(), path))
    }

    async fn compare_and_undo(&mut self) -> Verdict {
        let Some(inspect) = self.inspect.clone() else { return Ok(()) };
        let (ours, theirs) = self.both(&inspect, "-").await;
        for command in self.undo.clone() {
            self.both(&command, "-").await;
        }
        same_sequence(&ours.batch(), &theirs.batch())
    }

    /// A command that is `in_transaction` runs as the second statement of one, which is then committed.
    async fn check(&mut self, mut command: Document, path: &str, in_transaction: bool) -> Verdict {
        self.txn_number += 1;
        let transaction = doc! { "txnNumber": self.txn_number, "autocommit": false };
        if path != "txnNumber" {
            command.get_mut("txnNumber").into_iter().for_each(|number| *number = self.txn_number.into());
        }
        if in_transaction {
            let mut first = doc! { "insert": EVENTS, "documents": [{ "_id": 40, "g": 9 }], "startTransaction": true };
            first.extend(transaction.clone());
            self.both(&first, "-").await;
        }
        let (ours, theirs) = self.both(&command, path).await;
        let mut verdict = same_reply(Profile::on(Server::ReplicaSet), &ours, &theirs);
        if in_transaction {
            let mut commit = doc! { "commitTransaction": 1, "writeConcern": { "w": 1 }, "$db": "admin" };
            commit.extend(transaction);
            let (ours, theirs) = self.both(&commit, "-").await;
            verdict = verdict.and(same_sequence(&[doc! { "code": ours.code() }], &[doc! { "code": theirs.code() }]));
        }
        // The effect of a command that both have refused shows at the next comparison.
        if in_transaction || [ours, theirs].iter().any(|reply| reply.number("ok") == Some(1)) {
            verdict = verdict.and(self.compare_and_undo().await);
        }
        verdict
    }

    /// Sends `command` with each odd value at each of `paths`, and with each of them twice.
    async fn vary(&mut self, command: Document, paths: &str) {
        let values = odd_values();
        for path in paths.split_whitespace() {
            // A session takes no lower number after the highest.
            (self.proxy.session, self.oracle.session) = (new_session_id(), new_session_id());
            // A limit of a millisecond or two is valid, and whether it is met is chance.
            let is_chance = |value: &&Bson| path == "maxTimeMS" && ["2", "1.5"].contains(&value.to_string().as_str());
            // The server stores an index that has an option twice, and then cannot list its indexes.
            let twice = (!path.starts_with("indexes.0.")).then_some(None);
            for value in values.iter().filter(|value| !is_chance(value)).map(Some).chain(twice) {
                let Some(odd) = with_value(&command, path, value) else { continue };
                if let Err(mismatch) = self.check(odd, path, command.contains_key("autocommit")).await {
                    self.mismatches.push(format!("{path} = {value:?} in {command}: {mismatch}"));
                }
            }
            if let Err(mismatch) = self.compare_and_undo().await {
                self.mismatches.push(format!("a refused {path} in {command}: {mismatch}"));
            }
        }
    }

    /// [`Self::vary`] for the `fields` under `parent`.
    async fn vary_in(&mut self, command: &Document, parent: &str, fields: &str) {
        let paths = fields.split_whitespace().map(|field| format!(" {parent}.{field}"));
        self.vary(command.clone(), &paths.fold(parent.to_owned(), |all, path| all + &path)).await;
    }

    async fn finish(self) {
        assert!(self.mismatches.is_empty(), "{} differ:\n{}", self.mismatches.len(), self.mismatches.join("\n"));
        assert_eq!(self.scene.direct.find(doc! {}).await, [], "a write has reached the base");
        let names = self.scene.direct.collections().await;
        assert!(names.iter().all(|name| !name.contains('~')), "a dry run has made a collection: {names:?}");
    }
}

fn aggregate(pipeline: Bson) -> Document {
    doc! { "aggregate": EVENTS, "pipeline": pipeline, "cursor": {} }
}

#[tokio::test]
async fn in_reads() {
    let mut sweep = Sweep::new().await;
    let find = doc! { "find": EVENTS, "filter": { "g": 1 }, "sort": { "_id": 1 }, "skip": 1 };
    let options = "filter sort sort._id sort.$natural projection projection.g limit skip batchSize singleBatch hint \
        hint.$natural collation returnKey noCursorTimeout allowDiskUse tailable let writeConcern txnNumber";
    sweep.vary(find, options).await;
    sweep.vary(doc! { "count": EVENTS, "query": { "g": 1 } }, "query limit skip hint collation fields").await;
    sweep.vary(doc! { "distinct": EVENTS, "key": "g" }, "key query collation").await;
    let sorted = aggregate(bson!([{ "$sort": { "_id": 1 } }]));
    sweep.vary(sorted.clone(), ENVELOPE).await;
    sweep.vary(sorted, "pipeline cursor cursor.batchSize cursor.unknown hint collation let allowDiskUse").await;
    sweep.vary(doc! { "listIndexes": EVENTS }, "cursor cursor.batchSize writeConcern").await;
    sweep.finish().await;
}

#[tokio::test]
async fn in_pipelines() {
    let mut sweep = Sweep::new().await;
    let index = doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "at": "2d" }, "name": "at" }] };
    sweep.both(&index, "-").await;
    let (sort, one) = (doc! { "$sort": { "_id": 1 } }, doc! { "$limit": 1 });
    let window = aggregate(bson!([{ "$match": { "g": 1 } }, &sort, { "$skip": 1 }, { "$limit": 5 }]));
    sweep.vary_in(&window, "pipeline", "0 2 0.$match 1.$sort 1.$sort._id 2.$skip 3.$limit").await;
    let count = aggregate(bson!([{ "$skip": 1 }, { "$limit": 5 }, { "$count": "n" }]));
    sweep.vary_in(&count, "pipeline", "0.$skip 1.$limit 2.$count").await;
    let join = doc! { "from": EVENTS, "localField": "g", "foreignField": "_id", "as": "j" };
    let union = doc! { "coll": EVENTS, "pipeline": [{ "$limit": 20 }] };
    let facet = doc! { "all": [&one, { "$lookup": &join }] };
    for (stages, stage, fields) in [
        (bson!([{ "$group": { "_id": 1, "sum": { "$sum": 1 } } }]), "0.$group", "_id sum sum.$sum"),
        (bson!([{ "$geoNear": { "near": [0, 0], "distanceField": "d" } }]), "0.$geoNear", "query distanceField"),
        (bson!([{ "$sample": { "size": 20 } }, { "$count": "n" }]), "0.$sample", "size"),
        (bson!([&sort, { "$facet": facet }]), "1.$facet", "all all.0"),
        (bson!([&sort, &one, { "$lookup": join }]), "2.$lookup", "from localField foreignField as let pipeline"),
        (bson!([{ "$unionWith": union }, &sort]), "0.$unionWith", "coll pipeline pipeline.0 unknown"),
    ] {
        sweep.vary_in(&aggregate(stages), &format!("pipeline.{stage}"), fields).await;
    }
    sweep.finish().await;
}

#[tokio::test]
async fn in_inserts_and_deletes() {
    let mut sweep = Sweep::of_writes().await;
    // The first is a duplicate in a closed period, so a probe goes before the write.
    let documents = bson!([{ "_id": 0 }, { "_id": 30, "g": 9 }]);
    let mut insert = doc! { "insert": EVENTS, "documents": documents, "writeConcern": { "w": 1 } };
    sweep.vary(insert.clone(), ENVELOPE).await;
    sweep.vary(insert.clone(), "ordered bypassDocumentValidation").await;
    insert.extend(doc! { "documents": [{ "_id": 30, "g": 9 }, { "_id": 31, "g": 9 }], "txnNumber": 0 });
    sweep.vary(insert.clone(), "autocommit stmtId").await;
    insert.insert("stmtIds", [3, 4].as_slice());
    sweep.vary(insert, "stmtIds stmtIds.0").await;
    let deletes = bson!([{ "q": { "_id": 20 }, "limit": 1 }, { "q": { "g": 9 }, "limit": 0 }]);
    let delete = doc! { "delete": EVENTS, "deletes": deletes, "writeConcern": { "w": 1 } };
    sweep.vary(delete.clone(), "deletes ordered let writeConcern.w").await;
    sweep.vary_in(&delete, "deletes.1", "limit hint collation unknown").await;
    sweep.finish().await;
}

#[tokio::test]
async fn in_updates() {
    let mut sweep = Sweep::of_writes().await;
    let count = doc! { "$inc": { "n": 1 } };
    let updates = bson!([{ "q": { "_id": 1 }, "u": &count }, { "q": { "g": 2 }, "u": &count, "multi": true }]);
    let update = doc! { "update": EVENTS, "updates": updates, "writeConcern": { "w": 1 } };
    sweep.vary(update.clone(), "updates ordered let txnNumber writeConcern.w maxTimeMS").await;
    sweep.vary_in(&update, "updates.1", "q u multi upsert hint collation arrayFilters c sort unknown").await;
    let find = doc! { "findAndModify": EVENTS, "query": { "g": 9 }, "sort": { "_id": -1 }, "writeConcern": { "w": 1 } };
    let [mut modify, mut remove] = [find.clone(), find];
    modify.insert("update", count);
    sweep.vary(modify, "query sort remove new upsert fields hint collation let arrayFilters writeConcern.w").await;
    remove.insert("remove", true);
    sweep.vary(remove, "remove update new upsert").await;
    sweep.finish().await;
}

#[tokio::test]
async fn in_transactions() {
    let mut sweep = Sweep::of_writes().await;
    let insert = doc! { "insert": EVENTS, "documents": [{ "_id": 30, "g": 9 }], "txnNumber": 0, "autocommit": false };
    sweep.vary(insert, "ordered bypassDocumentValidation writeConcern readConcern").await;
    let find = doc! { "find": EVENTS, "sort": { "_id": 1 }, "txnNumber": 0, "autocommit": false };
    sweep.vary(find, "limit writeConcern").await;
    sweep.finish().await;
}

/// A server before 8.0 has no such command, and is only relayed to.
#[tokio::test]
#[ignore = "runs from tests/full"]
async fn in_bulk_writes() {
    let mut sweep = Sweep::of_writes().await;
    let ops = bson!([
        { "insert": 0, "document": { "_id": 30, "g": 9 } },
        { "update": 0, "filter": { "g": 2 }, "updateMods": { "$inc": { "n": 1 } }, "multi": true },
        { "delete": 0, "filter": { "_id": 20 } },
    ]);
    let names = bson!([{ "ns": "" }, { "ns": "" }]);
    let bulk = doc! { "bulkWrite": 1, "ops": ops, "nsInfo": names, "writeConcern": { "w": 1 }, "$db": "admin" };
    let options = "bulkWrite ops ordered errorsOnly cursor cursor.batchSize let stmtIds writeConcern.j unknown";
    sweep.vary(bulk.clone(), options).await;
    sweep.vary_in(&bulk, "nsInfo", "0 0.unknown").await;
    sweep.vary_in(&bulk, "ops.0", "insert unknown").await;
    sweep.vary_in(&bulk, "ops.1", "update filter multi upsert hint collation arrayFilters constants sort").await;
    sweep.vary_in(&bulk, "ops.2", "delete multi").await;
    sweep.finish().await;
}

/// Each value that the server accepts builds or changes an index in every period.
#[tokio::test]
#[ignore = "runs from tests/full"]
async fn in_index_commands() {
    let (inspect, undo) = (Some(doc! { "listIndexes": EVENTS }), vec![doc! { "dropIndexes": EVENTS, "index": "*" }]);
    let mut sweep = Sweep { inspect, undo, ..Sweep::new().await };
    let index = doc! { "key": { "ts": 1 }, "name": "time", "expireAfterSeconds": 30 * 86_400 };
    let create = doc! { "createIndexes": EVENTS, "indexes": [index] };
    sweep.vary_in(&create, "indexes.0", "key key.ts name expireAfterSeconds sparse partialFilterExpression").await;
    sweep.vary(create.clone(), "indexes writeConcern writeConcern.w autocommit").await;
    let twice = with_value(&create, "indexes.0.expireAfterSeconds", None).expect("a field");
    sweep.proxy.run(twice, "expireAfterSeconds").await.succeeded();
    sweep.oracle.run(create.clone(), "-").await.succeeded();
    sweep.undo.push(create);
    sweep.compare_and_undo().await.ok().expect("the index, with the option once");
    let change = doc! { "collMod": EVENTS, "index": { "name": "time", "expireAfterSeconds": 40 * 86_400 } };
    sweep.vary_in(&change, "index", "name keyPattern expireAfterSeconds hidden").await;
    sweep.vary(doc! { "dropIndexes": EVENTS, "index": "time" }, "index").await;
    sweep.finish().await;
}

/// The sweeps need a server without authentication. Other upstreams must take a dry run as well.
async fn judges_an_ordinary_users_requests(server: Server) {
    let scene = Scene::hourly(server).await;
    scene.fill(2).await;
    let update = |multi: Bson| {
        let count = |multi| doc! { "q": { "_id": 0 }, "u": { "$inc": { "n": 1 } }, "multi": multi };
        doc! { "update": EVENTS, "updates": [count(false.into()), count(multi)] }
    };
    // DocumentDB may refuse the dry run for its name alone, and then it is the proxy that refuses the type.
    let refusal = if matches!(server, Server::DocumentDb(_)) { code::NOT_SUPPORTED } else { 14 };
    assert_eq!(scene.app.reply(update("x".into())).await.code(), Some(refusal));
    assert_eq!(scene.app.ok(update(Bson::Null)).await.number("n"), Some(2));
    scene.app.ok(doc! { "insert": EVENTS, "documents": [null, { "_id": 2, "n": 0 }] }).await;
    assert_eq!(scene.app.ok(doc! { "count": EVENTS, "limit": -5 }).await.number("n"), Some(3));
    let mut counted = aggregate(bson!([{ "$match": { "n": 2 } }]));
    counted.insert("bypassDocumentValidation", Bson::Null);
    assert_eq!(scene.app.rows(counted).await.len(), 1);
    assert!(scene.direct.collections().await.iter().all(|name| !name.contains('~')));
}

#[tokio::test]
async fn on_documentdb() {
    judges_an_ordinary_users_requests(Server::DocumentDb(Version::V5_0)).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn on_a_sharded_cluster() {
    judges_an_ordinary_users_requests(Server::Sharded).await;
}
