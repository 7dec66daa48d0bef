//! The fields that tie a backend command to the client's request: session, concerns and time limit. They are added
//! here and nowhere else. Pure.

use std::time::Duration;

use super::{
    Capabilities, Kind, Request,
    request::{is_inherited, without_defaults},
    statement_ids::derived_session,
};
use crate::{
    doc,
    value::{Doc, DocBuf, Value, ValueBuf, stages::end_in_output},
};

/// The longest that a backend write waits for secondaries. `Call::finish_concern` waits for the rest.
pub const CONCERN_WAIT: Duration = Duration::from_millis(500);

/// The write concern of a request that writes documents, if it could wait for longer than [`CONCERN_WAIT`]: with that
/// as its `wtimeout`.
pub fn shortened_concern(request: &Request, can: &Capabilities) -> Option<DocBuf> {
    let (concern, most) = (request.write_concern?.as_doc()?, CONCERN_WAIT.as_millis() as i64);
    let needs_secondaries =
        concern.get("w").is_some_and(|w| w.as_str().is_some_and(|w| !w.is_empty()) || w.as_f64() > Some(1.0));
    let is_long = concern.get("wtimeout").is_none_or(|own| own.as_int().is_some_and(|own| own == 0 || own > most));
    let writes_documents =
        matches!(request.kind, Kind::Insert | Kind::Update | Kind::Delete | Kind::FindAndModify | Kind::BulkWrite);
    let may_shorten = writes_documents && !request.in_transaction() && can.has_one_oplog();
    (needs_secondaries && is_long && may_shorten).then(|| concern.set("wtimeout", most))
}

/// The write concern with which a backend command waits for the request's.
pub fn backend_concern(request: &Request, can: &Capabilities) -> Option<ValueBuf> {
    shortened_concern(request, can).map(ValueBuf::new).or_else(|| request.write_concern.map(ValueBuf::new))
}

/// What a backend command does for the request, which decides how much of the envelope it carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It reads in the request's session and transaction, at its read concern.
    Read,
    /// It writes with all of the envelope.
    Write,
    /// It writes, and leaves the wait for the write concern to a later command.
    EarlyWrite,
    /// It is a write that only asks whether an earlier try of the request has inserted into its collection.
    RetryLookup,
    /// It continues or closes a cursor.
    Cursor,
    /// It runs as the client's user, but outside the client's session.
    NoSession,
}

impl Role {
    pub(super) fn is_write(self) -> bool {
        matches!(self, Role::Write | Role::EarlyWrite | Role::RetryLookup)
    }
}

/// The state of a request at the moment when one of its backend commands is sent.
pub(super) struct Envelope<'e> {
    pub request: &'e Request<'e>,
    pub can: &'e Capabilities,
    pub db: &'e str,
    pub read_concern: Option<&'e ValueBuf>,
    /// For a request that has none of its own, as a `getMore` that opens another period.
    pub read_preference: Option<&'e DocBuf>,
    pub time_left: Option<Duration>,
    /// Whether an earlier command has gone out in the request's session.
    pub has_started: bool,
}

impl Envelope<'_> {
    /// `command` as the server gets it.
    pub fn around(&self, role: Role, command: DocBuf) -> DocBuf {
        let (request, mut command) = (self.request, self.can.adapt(command));
        if role != Role::NoSession {
            self.add_session(role, &mut command);
        }
        if role.is_write() || (request.write_concern.is_some() && end_in_output(command.as_doc().array("pipeline"))) {
            // The proxy needs to hear of a fence even when the client wants to hear nothing.
            match request.is_unacknowledged(self.can) || (role == Role::EarlyWrite && !request.in_transaction()) {
                true => command.push("writeConcern", doc! { "w": 1 }),
                false => match shortened_concern(request, self.can) {
                    Some(shortened) => command.push("writeConcern", shortened),
                    None => command.push("writeConcern", request.write_concern),
                },
            }
        }
        if role != Role::Cursor {
            // A limit of zero is none, and lifts the deployment's default.
            let unlimited = request.max_time.and_then(Value::as_int).filter(|millis| *millis == 0);
            let limit = self.time_left.map(|left| left.as_micros().div_ceil(1000).max(1) as i64);
            command.push("maxTimeMS", limit.or(unlimited));
        }
        if role == Role::NoSession || (role == Role::Read && request.kind.is_write() && !request.in_transaction()) {
            command = without_defaults(command);
        }
        command.push("$db", self.db);
        command.extend(request.body().iter().skip(1).filter(|(name, _)| is_inherited(name) && *name != b"$db"));
        command.with("$readPreference", self.read_preference.filter(|_| role == Role::Read))
    }

    fn add_session(&self, role: Role, command: &mut DocBuf) {
        let request = self.request;
        match self.insert_session(role, command.as_doc()) {
            Some(session) => command.push("lsid", session),
            None => command.push("lsid", request.session),
        }
        if role.is_write() || request.in_transaction() {
            command.push("txnNumber", request.txn_number);
            command.push("autocommit", request.autocommit);
        }
        // Only a transaction's first command may start it, or have a read concern.
        command.push("startTransaction", request.start_transaction.filter(|_| !self.has_started));
        if role != Role::Cursor && !(self.has_started && request.in_transaction()) {
            command.push("readConcern", self.read_concern);
        }
    }

    /// The session that records retryable inserts into one collection, where the client's session cannot. Every
    /// proxy derives the same one, so a retry finds the record through any of them.
    fn insert_session(&self, role: Role, command: Doc) -> Option<DocBuf> {
        if !self.can.needs_session_per_insert_target() || !self.request.is_retryable_write() {
            return None;
        }
        let (_, collection) = command.first().filter(|(name, _)| *name == b"insert" || role == Role::RetryLookup)?;
        derived_session(self.request.session?.as_doc()?, &[collection.bytes, self.db.as_bytes()])
    }
}

#[cfg(test)]
mod tests {
    use super::{Role::*, *};
    use crate::{
        array,
        upstream::Topology,
        wire::{Message, encode_request},
    };

    /// What is added to `command` for the request `body`, 1.5 ms before any limit runs out.
    fn added(body: &DocBuf, can: &Capabilities, has_started: bool, role: Role, command: DocBuf) -> DocBuf {
        let frame = encode_request(body.as_doc(), None);
        let message = Message::parse(&frame).unwrap();
        let request = &Request::new(&message);
        let read_concern = request.read_concern.map(ValueBuf::new);
        let time_left = (body.as_doc().int("maxTimeMS") > Some(0)).then_some(Duration::from_micros(1500));
        let (read_concern, read_preference) = (read_concern.as_ref(), None);
        let envelope = Envelope { request, can, db: "d", read_concern, read_preference, time_left, has_started };
        let own = command.as_doc().iter().count();
        envelope.around(role, command).as_doc().iter().skip(own).filter(|(name, _)| *name != b"$db").collect()
    }

    fn assert_adds(body: DocBuf, cases: &[(bool, Role, &str)]) {
        for (has_started, role, expected) in cases {
            let command = doc! { (if role.is_write() { "update" } else { "find" }): "period" };
            let added = added(&body, &Capabilities::replica_set(), *has_started, *role, command).as_doc().to_string();
            assert_eq!(added.replace(['"', ' '], ""), format!("{{{expected}}}"), "{role:?} for {}", body.as_doc());
        }
    }

    #[test]
    fn only_writes_of_a_retryable_write_carry_its_number_and_concern() {
        assert_adds(
            doc! { "update": "c", "lsid": "s", "txnNumber": 7, "writeConcern": doc! { "w": 3 }, "comment": "x" },
            &[
                (false, Write, "lsid:s,txnNumber:7,writeConcern:{w:3,wtimeout:500},comment:x"),
                (true, EarlyWrite, "lsid:s,txnNumber:7,writeConcern:{w:1},comment:x"),
                (true, Read, "lsid:s,readConcern:{level:local},maxTimeMS:0,comment:x"),
                (true, NoSession, "readConcern:{level:local},maxTimeMS:0,comment:x"),
                (true, Cursor, "lsid:s,comment:x"),
            ],
        );
    }

    #[test]
    fn only_the_first_command_starts_a_transaction() {
        let transaction = doc! { "update": "c", "lsid": "s", "txnNumber": 7, "autocommit": false };
        assert_adds(
            transaction.with("startTransaction", true).with("readConcern", doc! { "level": "snapshot" }),
            &[
                (false, Read, "lsid:s,txnNumber:7,autocommit:false,startTransaction:true,readConcern:{level:snapshot}"),
                (true, EarlyWrite, "lsid:s,txnNumber:7,autocommit:false"),
                (false, NoSession, "readConcern:{level:local},maxTimeMS:0"),
            ],
        );
    }

    #[test]
    fn each_command_gets_the_time_that_is_left() {
        assert_adds(doc! { "find": "c", "maxTimeMS": 90 }, &[(true, Read, "maxTimeMS:2"), (true, Cursor, "")]);
        assert_adds(doc! { "find": "c", "maxTimeMS": 0 }, &[(true, Read, "maxTimeMS:0")]);
        assert_adds(doc! { "find": "c" }, &[(true, Read, "")]);
    }

    #[test]
    fn unacknowledged_write_is_acknowledged_to_the_proxy() {
        let update = |concern| doc! { "update": "c", "writeConcern": concern };
        assert_adds(update(doc! { "w": 0 }), &[(false, Write, "writeConcern:{w:1}")]);
        assert_adds(update(doc! { "w": 0, "j": true }), &[(false, Write, "writeConcern:{w:0,j:true}")]);
    }

    #[test]
    fn only_the_pipeline_with_the_output_waits_for_the_write_concern() {
        let (body, can) = (doc! { "aggregate": "c", "writeConcern": doc! { "w": 3 } }, Capabilities::replica_set());
        for (stage, waits) in [("$out", true), ("$merge", true), ("$count", false)] {
            let command = doc! { "aggregate": "period", "pipeline": array![doc! { stage: "x" }] };
            assert_eq!(added(&body, &can, true, Read, command).as_doc().has("writeConcern"), waits, "{stage}");
        }
    }

    #[test]
    fn router_of_8_0_gets_a_session_for_each_period_that_is_inserted_into() {
        let session = doc! { "id": bson::Uuid::from_bytes([1; 16]) };
        let body = doc! { "insert": "c", "lsid": &session, "txnNumber": 7 };
        let can = Capabilities { wire_version: 25, ..Capabilities::mongodb(Topology::Router) };
        let of = |role, command| added(&body, &can, true, role, command).as_doc().doc("lsid").unwrap().to_buf();
        assert_eq!(of(Write, doc! { "insert": "a" }), of(RetryLookup, doc! { "update": "a" }));
        assert_ne!(of(Write, doc! { "insert": "a" }), of(Write, doc! { "insert": "b" }));
        assert_eq!(of(Write, doc! { "update": "a" }), session);
    }
}
