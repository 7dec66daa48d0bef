//! The load generator's client: OP_MSG over a blocking socket. A driver would spend more time on
//! each command than the hop that is being measured.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bson::spec::BinarySubtype;
use bson::{Binary, Document, RawArray, RawBsonRef, RawDocument, RawDocumentBuf, Uuid, cstr, doc};
use rsasl::prelude::{Mechname, SASLClient, SASLConfig};

use crate::command::{Command, DATABASE, Expect, Role, raw};
use crate::support::PASSWORD;

const OP_MSG: i32 = 2013;
const FLAGS_OFFSET: usize = 16;
const MORE_TO_COME: u8 = 2;
/// The header, the flags and the kind of the first section.
const BODY_OFFSET: usize = 21;
const PATIENCE: Duration = Duration::from_secs(600);

/// An encoded command. It is good for the connection that encoded it, in the order of encoding.
pub struct Request {
    bytes: Vec<u8>,
    expect: Expect,
}

/// A socket and the session that runs on it.
pub struct Connection {
    stream: BufReader<TcpStream>,
    session: RawDocumentBuf,
    txn_number: i64,
    reply: Vec<u8>,
}

impl Connection {
    pub fn open(address: &str) -> Self {
        let stream = TcpStream::connect(address).expect("connect");
        stream.set_nodelay(true).expect("set TCP_NODELAY");
        stream.set_read_timeout(Some(PATIENCE)).expect("set a timeout");
        let mut connection = Self {
            stream: BufReader::with_capacity(64 * 1024, stream),
            session: raw(&doc! { "id": Uuid::new() }),
            txn_number: 0,
            reply: Vec::new(),
        };
        let client = doc! { "driver": { "name": "peers", "version": "1" }, "os": { "type": "Linux" } };
        connection.run(Command::admin(doc! { "hello": 1, "client": client }));
        connection
    }

    /// Logs in as a user that the test support has created in [`DATABASE`].
    pub fn log_in(&mut self, user: &str) {
        const MECHANISM: &str = "SCRAM-SHA-256";
        let config = SASLConfig::with_credentials(None, user.into(), PASSWORD.into()).expect("credentials");
        let mechanism = Mechname::parse(MECHANISM.as_bytes()).expect("a mechanism's name");
        let mut session = SASLClient::new(config).start_suggested(&[mechanism]).expect("a known mechanism");
        let mut step = |mut command: Document, challenge: Option<&[u8]>| {
            let mut bytes = Vec::new();
            session.step(challenge, &mut bytes).expect("a valid challenge");
            command.insert("payload", Binary { subtype: BinarySubtype::Generic, bytes });
            self.run(Command::new(command))
        };
        let reply =
            step(doc! { "saslStart": 1, "mechanism": MECHANISM, "options": { "skipEmptyExchange": true } }, None);
        let challenge = reply.get_binary_generic("payload").expect("a challenge");
        step(doc! { "saslContinue": 1, "conversationId": reply.get("conversationId") }, Some(challenge));
    }

    /// Runs a command at once and returns its last reply.
    pub fn run(&mut self, command: Command) -> Document {
        let request = self.encode(command);
        self.send(&request);
        self.reply().try_into().expect("a valid reply")
    }

    /// How many documents match.
    pub fn count(&mut self, collection: &str, filter: Document) -> u64 {
        let reply = self.run(Command::new(doc! { "count": collection, "query": filter }));
        reply.get_i32("n").expect("a count") as u64
    }

    pub fn encode(&mut self, command: Command) -> Request {
        let mut body = raw(&command.body);
        body.append(cstr!("lsid"), &self.session);
        if matches!(command.role, Role::RetryableWrite | Role::StartsTransaction) {
            self.txn_number += 1;
        }
        if command.role != Role::Plain {
            body.append(cstr!("txnNumber"), self.txn_number);
        }
        if command.role == Role::StartsTransaction {
            body.append(cstr!("startTransaction"), true);
        }
        if matches!(command.role, Role::StartsTransaction | Role::InTransaction) {
            body.append(cstr!("autocommit"), false);
        }
        if !self.reply.is_empty()
            && let Ok(time) = self.reply().get_document("$clusterTime")
        {
            body.append(cstr!("$clusterTime"), time);
        }
        body.append(cstr!("$db"), command.database);
        Request { bytes: frame(&body, command.sequence), expect: command.expect }
    }

    /// Sends a request, reads its cursor to the end, and panics unless the answer is right.
    pub fn send(&mut self, request: &Request) {
        self.send_and_visit(request, &mut |_| {});
    }

    /// Sends a write with `w: 0` as drivers do, asking for no reply.
    pub fn send_unacknowledged(&mut self, mut request: Request) {
        request.bytes[FLAGS_OFFSET] = MORE_TO_COME;
        self.stream.get_mut().write_all(&request.bytes).expect("send");
    }

    /// Also shows `visit` each document that a read finds.
    pub fn send_and_visit(&mut self, request: &Request, visit: &mut dyn FnMut(&RawDocument)) {
        self.stream.get_mut().write_all(&request.bytes).expect("send");
        self.receive();
        let reply = self.reply();
        match &request.expect {
            Expect::Success => {}
            Expect::Value => assert!(reply.get_document("value").is_ok(), "{}", show(reply)),
            Expect::Values(count) => {
                assert_eq!(reply.get_array("values").expect("values").into_iter().count() as u64, *count, "values");
            }
            Expect::Written(count) => {
                let counts = |field| reply.get_i32(field).ok().map(|n| n as u64 == *count);
                let right = counts("n") == Some(true) && (counts("nModified") != Some(false) || has(reply, "upserted"));
                assert!(right, "{count} should be written: {}", show(reply));
            }
            Expect::Found { count, first } => {
                let found = self.batch("firstBatch").get_document(0);
                let found = found.unwrap_or_else(|_| panic!("{} was not found", show(first)));
                let right =
                    (first.iter().flatten()).all(|(key, value)| found.get(key).is_ok_and(|field| field == Some(value)));
                assert!(right, "expected {}, found {}", show(first), show(found));
                assert_eq!(self.drain_cursor(visit), *count, "documents found");
            }
        }
    }

    /// Sends a request, and shows `visit` the bytes of each row of its cursor, of each distinct value, or of its `n`.
    pub fn send_and_list(&mut self, request: &Request, visit: &mut dyn FnMut(&[u8])) {
        self.send(request);
        if has(self.reply(), "cursor") {
            self.drain_cursor(&mut |row| visit(row.as_bytes()));
        } else if let Ok(values) = self.reply().get_array("values") {
            values.into_iter().flatten().for_each(|value| visit(format!("{value:?}").as_bytes()));
        } else {
            visit(&self.reply().get_i32("n").expect("a count").to_le_bytes());
        }
    }

    fn drain_cursor(&mut self, visit: &mut dyn FnMut(&RawDocument)) -> u64 {
        let (mut count, mut batch) = (0, "firstBatch");
        loop {
            for document in self.batch(batch) {
                visit(document.ok().and_then(RawBsonRef::as_document).expect("a document"));
                count += 1;
            }
            let id = self.cursor().get_i64("id").expect("a cursor id");
            if id == 0 {
                return count;
            }
            let namespace = self.cursor().get_str("ns").expect("a namespace");
            let collection = &namespace[DATABASE.len() + 1..];
            let more = self.encode(Command::new(doc! { "getMore": id, "collection": collection }));
            self.send(&more);
            batch = "nextBatch";
        }
    }

    fn receive(&mut self) {
        let mut length = [0; 4];
        self.stream.read_exact(&mut length).expect("a reply");
        self.reply.resize(u32::from_le_bytes(length) as usize, 0);
        self.stream.read_exact(&mut self.reply[4..]).expect("a whole reply");
        let reply = self.reply();
        let succeeded = reply.iter().flatten().fold(None, |so_far, field| match (field.0.as_str(), field.1) {
            ("ok", ok) => so_far.or(Some(matches!(ok, RawBsonRef::Double(1.0) | RawBsonRef::Int32(1)))),
            ("writeErrors" | "writeConcernError", _) => Some(false),
            _ => so_far,
        });
        assert!(succeeded == Some(true), "a command failed: {}", show(reply));
    }

    fn reply(&self) -> &RawDocument {
        RawDocument::from_bytes(&self.reply[BODY_OFFSET..]).expect("a reply of one section")
    }

    fn cursor(&self) -> &RawDocument {
        self.reply().get_document("cursor").expect("a cursor")
    }

    fn batch(&self, field: &str) -> &RawArray {
        self.cursor().get_array(field).expect("a batch")
    }
}

fn frame(body: &RawDocument, sequence: Option<(&str, Vec<RawDocumentBuf>)>) -> Vec<u8> {
    let mut bytes = [0, 1, 0, OP_MSG, 0].map(i32::to_le_bytes).concat();
    bytes.push(0);
    bytes.extend(body.as_bytes());
    if let Some((field, documents)) = sequence {
        bytes.push(1);
        let start = bytes.len();
        bytes.extend([&[0; 4], field.as_bytes(), &[0]].concat());
        for document in documents {
            bytes.extend(document.as_bytes());
        }
        write_length(&mut bytes[start..]);
    }
    write_length(&mut bytes);
    bytes
}

fn write_length(bytes: &mut [u8]) {
    let length = bytes.len() as u32;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
}

fn has(document: &RawDocument, field: &str) -> bool {
    matches!(document.get(field), Ok(Some(_)))
}

fn show(document: &RawDocument) -> Document {
    document.try_into().expect("a valid document")
}
