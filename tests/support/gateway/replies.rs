//! Giving `mongod`'s replies the shape of DocumentDB's.

use mongoroll::value::{ArrayBuf, Doc, DocBuf, Value};
use mongoroll::{array, doc};

use super::Instance;
use super::commands::Command;
use super::tables::{WITHHELD, WITHHELD_FROM_HELLO};

const VALIDATION_FAILURE: i64 = 121;
const DUPLICATE_KEY: i64 = 11000;

pub fn reshape(instance: &Instance, command: Command, reply: Doc) -> DocBuf {
    let mut plain = plain(reply);
    if reply.has("writeErrors") {
        let errors: ArrayBuf = reply.array("writeErrors").docs().map(self::plain).collect();
        plain = plain.as_doc().set("writeErrors", errors);
    }
    if let Some(error) = reply.doc("writeConcernError") {
        plain = plain.as_doc().set("writeConcernError", self::plain(error));
    }
    let (reply, identity) = (plain.as_doc(), instance.cluster.version.identity());
    let status = || reply.only(&["ok", "operationTime"]);
    match command.name {
        _ if !reply.flag("ok") => plain,
        _ if command.is_hello() => {
            let own = |member: Value| instance.cluster.addresses.get(member.as_str()?);
            let hosts: ArrayBuf = reply.array("hosts").values().filter_map(own).collect();
            let [primary, me] = ["primary", "me"].map(|field| reply.get(field).and_then(own));
            let members = doc! { "hosts": hosts, "primary": primary, "me": me };
            let rest = reply.without(&["hosts", "primary", "me"]).as_doc().without(WITHHELD_FROM_HELLO);
            members.and(rest.as_doc()).as_doc().set("maxWireVersion", identity.wire_version)
        }
        "buildInfo" | "buildinfo" => {
            let [major, minor, patch] = identity.release;
            doc! { "version": format!("{major}.{minor}.{patch}"), "versionArray": array![major, minor, patch, 0] }
                .and(reply.only(&["bits", "debug", "maxBsonObjectSize"]).as_doc())
                .and(status().as_doc())
        }
        "getEngineVersion" => doc! { "engineVersion": identity.engine }.and(status().as_doc()),
        "listCollections" => map_batch(reply, |entry| Some(collection(command.database, entry))),
        "listIndexes" => map_batch(reply, |index| Some(index.set("ns", command.namespace()))),
        _ => plain,
    }
}

/// The reply with each document of its cursor's batch replaced or left out.
pub fn map_batch(reply: Doc, change: impl FnMut(Doc) -> Option<DocBuf>) -> DocBuf {
    let Some(cursor) = reply.doc("cursor") else { return reply.to_buf() };
    let batch = if cursor.has("firstBatch") { "firstBatch" } else { "nextBatch" };
    reply.set("cursor", cursor.set(batch, cursor.array(batch).docs().filter_map(change).collect::<ArrayBuf>()))
}

/// A reply or an error in it, without the details that only MongoDB gives.
fn plain(reply: Doc) -> DocBuf {
    let message = match reply.int("code") {
        Some(VALIDATION_FAILURE) => Some("Document failed validation".into()),
        Some(DUPLICATE_KEY) => reply.str("errmsg").and_then(duplicate_message),
        _ => None,
    };
    let plain = reply.without(WITHHELD);
    match message {
        Some(message) => plain.as_doc().set("errmsg", message),
        None => plain,
    }
}

/// Assumed: it names the collection and the index, but neither the database nor the key.
fn duplicate_message(original: &str) -> Option<String> {
    let (_, place) = original.split_once(" collection: ")?.1.split_once('.')?;
    let place = place.split(" dup key: ").next()?.split(" collation: ").next()?;
    Some(format!("E11000 duplicate key error collection: {place}"))
}

/// An entry of `listCollections`: no UUID, and two options that every collection lists.
fn collection(database: &str, entry: Doc) -> DocBuf {
    let (Some(options), Some(id_index)) = (entry.doc("options"), entry.doc("idIndex")) else { return entry.to_buf() };
    let name = entry.str("name").unwrap_or_default();
    doc! {
        "name": name,
        "type": entry.get("type"),
        "options": doc! { "autoIndexId": true, "capped": false }.and(options.without(&["capped"]).as_doc()),
        "info": doc! { "readOnly": false },
        "idIndex": id_index.set("ns", format!("{database}.{name}")),
    }
}
