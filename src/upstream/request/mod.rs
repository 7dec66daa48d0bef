//! A client's command: its name, its arguments, and the envelope that says how to run it.

mod dry_run;
mod kind;
mod shape;
#[cfg(test)]
mod tests;
mod usual;

pub use self::{dry_run::verdict, kind::Kind};
use super::Capabilities;
use crate::{
    value::{Doc, DocBuf, Tag, Value},
    wire::Message,
};

pub struct Request<'a> {
    pub message: &'a Message<'a>,
    pub name: &'a str,
    pub kind: Kind,
    /// The value of the first field, which names the collection if the command has one.
    pub target: Value<'a>,
    pub db: &'a str,
    pub session: Option<Value<'a>>,
    pub txn_number: Option<Value<'a>>,
    pub autocommit: Option<Value<'a>>,
    pub start_transaction: Option<Value<'a>>,
    pub read_concern: Option<Value<'a>>,
    pub write_concern: Option<Value<'a>>,
    pub max_time: Option<Value<'a>>,
    pub read_preference: Option<Doc<'a>>,
}

/// The fields of the Stable API.
pub(super) const API_FIELDS: [&str; 3] = ["apiVersion", "apiStrict", "apiDeprecationErrors"];

/// Whether each backend command of a request gets this field of the request unchanged.
pub(super) fn is_inherited(name: &[u8]) -> bool {
    name.starts_with(b"$") || name == b"comment" || API_FIELDS.iter().any(|field| field.as_bytes() == name)
}

fn is_envelope(name: &[u8]) -> bool {
    is_inherited(name) || usual::is_session_field(name) || matches!(name, b"writeConcern" | b"maxTimeMS")
}

/// A read for a write or for maintenance sees the latest data and takes its time, whatever read concern and time
/// limit are the deployment's defaults. Any other command stays as it is.
pub(super) fn without_defaults(command: DocBuf) -> DocBuf {
    let reads = |(name, _): (&[u8], _)| matches!(name, b"find" | b"aggregate" | b"count");
    let fields = command.as_doc();
    if !fields.first().filter(|(_, target)| target.as_str().is_some()).is_some_and(reads) {
        return command;
    }
    let concern = fields.doc("readConcern").unwrap_or(Doc::EMPTY);
    let concern = concern.to_buf().with("level", (!concern.has("level")).then_some("local"));
    fields.set("readConcern", concern).with("maxTimeMS", (!fields.has("maxTimeMS")).then_some(0))
}

impl<'a> Request<'a> {
    pub fn new(message: &'a Message<'a>) -> Self {
        let mut fields = message.body.iter();
        let (name, target) = fields.next().unwrap_or((b"", Value::NULL));
        let name = str::from_utf8(name).unwrap_or_default();
        let mut request = Request {
            message,
            name,
            kind: Kind::of(name),
            // The server takes a symbol for a collection's name too.
            target: if target.tag == Tag::Symbol { Value { tag: Tag::String, ..target } } else { target },
            db: "",
            session: None,
            txn_number: None,
            autocommit: None,
            start_transaction: None,
            read_concern: None,
            write_concern: None,
            max_time: None,
            read_preference: None,
        };
        for (name, value) in fields {
            match name {
                // To the server, these are absent if they are null.
                b"lsid" | b"txnNumber" | b"autocommit" | b"startTransaction" if value.is_nullish() => {}
                b"$db" => request.db = value.as_str().unwrap_or_default(),
                b"lsid" => request.session = Some(value),
                b"txnNumber" => request.txn_number = Some(value),
                b"autocommit" => request.autocommit = Some(value),
                b"startTransaction" => request.start_transaction = Some(value),
                b"readConcern" => request.read_concern = Some(value),
                b"writeConcern" => request.write_concern = Some(value),
                b"$readPreference" => request.read_preference = value.as_doc(),
                b"maxTimeMS" => request.max_time = Some(value),
                _ => {}
            }
        }
        request
    }

    pub fn body(&self) -> Doc<'a> {
        self.message.body
    }

    /// The command's own fields, less its name, the envelope and those in `except`.
    pub fn arguments(&self, except: &[&str]) -> DocBuf {
        let wanted = |name: &[u8]| !is_envelope(name) && !except.iter().any(|key| key.as_bytes() == name);
        self.body().iter().skip(1).filter(|(name, _)| wanted(name)).collect()
    }

    pub fn in_transaction(&self) -> bool {
        self.autocommit.is_some()
    }

    /// Whether its write concern asks for no result.
    pub fn is_unacknowledged(&self, can: &Capabilities) -> bool {
        let concern = self.write_concern.and_then(Value::as_doc).unwrap_or(Doc::EMPTY);
        let is_zero = |w: Value| w.as_int() == Some(0) || (can.reads_empty_w_as_zero() && w.as_str() == Some(""));
        concern.get("w").is_some_and(is_zero) && !concern.flag("j") && !concern.flag("fsync")
    }

    pub fn is_retryable_write(&self) -> bool {
        self.txn_number.is_some() && !self.in_transaction()
    }

    /// Whether it reads the data as they were at some time, outside a transaction.
    pub fn reads_snapshot(&self) -> bool {
        !self.in_transaction()
            && self.read_concern.and_then(Value::as_doc).is_some_and(|concern| concern.str("level") == Some("snapshot"))
    }
}
