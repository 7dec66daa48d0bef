//! Change streams, which record a collection's events only while they are switched on for it.

use std::collections::{BTreeMap, HashSet};

use mongoroll::value::{ArrayBuf, Doc, DocBuf, Value};
use mongoroll::{array, doc};

use super::commands::Command;
use super::refusal::{Objection, Verdict};
use super::replies::map_batch;
use super::tables::WITHHELD_FROM_EVENTS;

/// A database and a collection. An empty name stands for all.
type Scope = (String, String);

fn scope(database: Option<&str>, collection: Option<&str>) -> Scope {
    (database.unwrap_or_default().into(), collection.unwrap_or_default().into())
}

fn covers(outer: &Scope, inner: &Scope) -> bool {
    outer.0.is_empty() || (outer.0 == inner.0 && (outer.1.is_empty() || outer.1 == inner.1))
}

/// A BSON timestamp, as a number of the same order.
fn timestamp(value: Value) -> Option<u64> {
    value.bytes.try_into().ok().map(u64::from_le_bytes)
}

#[derive(Default)]
pub struct Switches {
    /// For each scope, the cluster times after which it was on or off, oldest first.
    history: BTreeMap<Scope, Vec<(u64, bool)>>,
    /// The cursors that are change streams.
    streams: HashSet<i64>,
}

impl Switches {
    fn on_at(&self, time: u64) -> impl Iterator<Item = &Scope> {
        let was_on = move |turns: &[(u64, bool)]| turns.iter().rfind(|turn| turn.0 < time).is_some_and(|turn| turn.1);
        self.history.iter().filter(move |(_, turns)| was_on(turns)).map(|(scope, _)| scope)
    }

    /// Assumed: a stream on a database or the cluster opens if any collection in it is on.
    pub fn admit(&self, command: Command) -> Verdict {
        let Some(options) = command.first_stage("$changeStream").and_then(Value::as_doc) else { return Ok(()) };
        let database = (!options.flag("allChangesForCluster")).then_some(command.database);
        let watched = scope(database, command.target.as_str());
        let is_on = self.on_at(u64::MAX).any(|on| covers(on, &watched) || covers(&watched, on));
        if is_on { Ok(()) } else { Err(Objection::StreamsOff) }
    }

    /// What `mongod` runs in place of a command that concerns change streams.
    pub fn translate(&self, command: Command) -> Option<DocBuf> {
        if command.name == "modifyChangeStreams" {
            // Its reply tells the time.
            return Some(doc! { "ping": 1, "$db": command.database });
        }
        let mut pipeline = if let Some(options) = command.first_stage("$changeStream") {
            let withheld: ArrayBuf = WITHHELD_FROM_EVENTS.iter().collect();
            array![doc! { "$changeStream": options }, doc! { "$unset": withheld }]
        } else {
            command.first_stage("$listChangeStreams")?;
            let rows = self.on_at(u64::MAX).map(|on| doc! { "database": &on.0, "collection": &on.1 });
            array![doc! { "$documents": doc! { "$literal": rows.collect::<ArrayBuf>() } }]
        };
        pipeline.extend(command.body.array("pipeline").values().skip(1));
        Some(command.body.set("pipeline", pipeline))
    }

    /// Takes in a reply, and gives it without the events that were not recorded.
    pub fn settle(&mut self, command: Command, reply: DocBuf) -> DocBuf {
        let (body, answer) = (command.body, reply.as_doc());
        if !answer.flag("ok") {
            return reply;
        }
        match command.name {
            "modifyChangeStreams" => {
                self.turn(scope(body.str("database"), body.str("collection")), body.flag("enable"), answer);
                return answer.only(&["ok", "operationTime"]);
            }
            "drop" => self.turn(scope(Some(command.database), command.target.as_str()), false, answer),
            // Assumed: a collection that is replaced loses its switch, as one that is dropped does.
            "renameCollection" => {
                let (database, collection) = body.str("to").and_then(|to| to.split_once('.')).unzip();
                self.turn(scope(database, collection), false, answer);
            }
            "aggregate" if command.first_stage("$changeStream").is_some() => {
                self.streams.extend(answer.doc("cursor").and_then(|cursor| cursor.int("id")));
                return self.recorded(answer);
            }
            "getMore" if command.target.as_int().is_some_and(|id| self.streams.contains(&id)) => {
                return self.recorded(answer);
            }
            _ => {}
        }
        reply
    }

    fn turn(&mut self, scope: Scope, on: bool, reply: Doc) {
        let time = reply.get("operationTime").and_then(timestamp).expect("a replica set tells the time");
        self.history.entry(scope).or_default().push((time, on));
    }

    /// An event passes if the client's stages took away the namespace that it would be judged by.
    fn recorded(&self, reply: Doc) -> DocBuf {
        map_batch(reply, |event| {
            let time = event.get("clusterTime").and_then(timestamp).unwrap_or(u64::MAX);
            let source = event.doc("ns").map(|ns| scope(ns.str("db"), ns.str("coll")));
            source.is_none_or(|source| self.on_at(time).any(|on| covers(on, &source))).then(|| event.to_buf())
        })
    }
}
