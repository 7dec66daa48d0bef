//! A request in a form that the server judges as it would the original, and that can have no effect.
//!
//! It is the client's own command, aimed at a collection whose name is too long to exist. The server parses the
//! command, checks its envelope and authorises it before it looks at that.

use super::{
    Kind, Request,
    shape::Fields,
    usual::{CURSOR, SESSION, is_session_field},
};
use crate::{
    doc,
    value::{ArrayBuf, Doc, DocBuf, Tag, Value, stages},
    wire::{Code, Refusal, Reply},
};

/// Longer than any server allows a namespace to be.
const PADDING: &str = match str::from_utf8(&[b'~'; 256]) {
    Ok(padding) => padding,
    Err(_) => unreachable!(),
};
/// `NamespaceNotFound`, `IndexNotFound`, `CursorNotFound`, `InvalidNamespace` and `NoQueryExecutionPlans`: the server
/// has got as far as looking for the collection, or for a cursor that only the proxy has.
const NO_COLLECTION: [i64; 5] = [Code::NamespaceNotFound as i64, 27, 43, 73, 291];
/// `FailedToParse`, `TypeMismatch`, `InvalidOptions`, and a repeated, missing or unknown field.
const BAD_SYNTAX: [i64; 6] = [9, 14, 72, 40413, 40414, 40415];

fn padded(name: Value) -> Option<String> {
    matches!(name.tag, Tag::String | Tag::Symbol).then(|| String::from_utf8_lossy(name.text()).into_owned() + PADDING)
}

/// `message` with the client's own names. The server may have cut a name short, and ended it with dots.
fn unpadded(message: &str) -> String {
    let mut parts = message.split(&PADDING[..8]);
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |text, part| text + part.trim_start_matches('~').trim_start_matches("..."))
}

/// An entry of a `bulkWrite`'s `nsInfo`, aimed at no collection.
fn padded_entry(entry: Doc) -> DocBuf {
    entry.iter().fold(DocBuf::new(), |copy, (key, value)| match padded(value).filter(|_| key == b"ns") {
        Some(name) => copy.with(key, name),
        None => copy.with(key, value),
    })
}

impl Request<'_> {
    /// The dry run's message. Unless it is to run `in_session`, it loses the session's fields where nothing is odd about
    /// them, since its failure would abort the client's transaction.
    pub fn dry_run(&self, in_session: bool) -> Vec<u8> {
        let is_usual = |key: &[u8]| Fields::only(&[SESSION]).fit(self.body().iter().filter(|(name, _)| *name == key));
        let leaves_session = !in_session && self.has_coherent_session() && is_usual(b"txnNumber");
        let is_left = |key: &[u8]| {
            leaves_session && is_session_field(key) && (key != b"readConcern" || self.in_transaction()) && is_usual(key)
        };
        let mut body = match padded(self.target) {
            Some(name) => doc! { (self.name): name },
            None => doc! { (self.name): self.target },
        };
        for (key, value) in self.body().iter().skip(1).filter(|(key, _)| !is_left(key)) {
            match (key, value.as_array()) {
                (b"nsInfo", Some(entries)) => {
                    let entries = entries.values().fold(ArrayBuf::default(), |copy, entry| match entry.as_doc() {
                        Some(entry) => copy.with(padded_entry(entry)),
                        None => copy.with(entry),
                    });
                    body.push(key, entries);
                }
                // An `$out` of no documents would empty its target.
                (b"pipeline", Some(pipeline)) => {
                    let is_kept = |stage: &Value| !stage.as_doc().is_some_and(stages::is_output);
                    // Another stage takes its place, and so counts towards the server's limit.
                    let stand_in = stages::end_in_output(pipeline).then(|| doc! { "$limit": 1 });
                    body.push(key, pipeline.values().filter(is_kept).collect::<ArrayBuf>().with(stand_in));
                }
                // Without a first batch the pipeline does not run, though it may name collections that exist.
                (b"cursor", _) if self.kind == Kind::Aggregate && CURSOR.fits(value) => {
                    body.push(key, doc! { "batchSize": 0 });
                }
                _ => body.push(key, value),
            }
        }
        self.message.rewritten(body.as_doc(), |sequence, doc| match sequence {
            b"nsInfo" => padded_entry(doc),
            b"pipeline" if stages::is_output(doc) => doc! { "$limit": 1 },
            _ => doc.to_buf(),
        })
    }
}

/// The error that the original request would have got, going by the reply to its dry run. Without `exact_errors` it is
/// not known how the server refuses the name, so only errors of syntax count.
pub fn verdict(reply: &Reply, exact_errors: bool) -> Result<(), Refusal> {
    let (error, code) = (reply.body(), reply.body().int("code").unwrap_or(0));
    let is_too_long =
        Code::AtlasError.is_in(error) && error.str("errmsg").is_some_and(|text| text.contains("too long"));
    let is_about_name = NO_COLLECTION.contains(&code) || is_too_long;
    match !reply.is_ok() && if exact_errors { !is_about_name } else { BAD_SYNTAX.contains(&code) } {
        true => Err(Refusal(error.set("errmsg", error.str("errmsg").map(unpadded)))),
        false => Ok(()),
    }
}
