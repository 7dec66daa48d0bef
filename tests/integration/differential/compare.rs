//! Equality as the oracle demands it: by bytes, so types, field order and NaN all count.

use std::collections::BTreeMap;
use std::fmt;

use bson::{Bson, Document, doc};

use super::profile::{ORACLE_SUFFIX, Profile};
use crate::fixture::Reply;

/// Fields that place a reply in the oplog or on the shards, and say nothing of the outcome.
const BOOKKEEPING: [&str; 8] = [
    "$clusterTime",
    "operationTime",
    "opTime",
    "electionId",
    "retriedStmtIds",
    "retriedStmtId",
    "recoveryToken",
    "shards",
];

pub type Verdict<T = ()> = Result<T, Mismatch>;

pub enum Mismatch {
    /// The proxy asked for the transaction to be run again, as it may after a fence or a move.
    Transient(Document),
    Wrong(String),
}

impl Mismatch {
    pub fn new(what: &str, proxy: impl fmt::Display, oracle: impl fmt::Display) -> Self {
        Self::Wrong(format!("{what}\n proxy: {proxy}\noracle: {oracle}"))
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transient(reply) => write!(f, "transient errors without end: {reply}"),
            Self::Wrong(description) => f.write_str(description),
        }
    }
}

pub fn bytes(value: impl Into<Bson>) -> Vec<u8> {
    doc! { "": value.into() }.to_vec().expect("an encodable value")
}

pub fn same_reply(profile: Profile, proxy: &Document, oracle: &Document) -> Verdict {
    let [proxy, oracle] = [proxy, oracle].map(|reply| outcome(reply, profile.has_exact_errors()));
    if bytes(&proxy) == bytes(&oracle) {
        Ok(())
    } else if proxy.is_transient() {
        Err(Mismatch::Transient(proxy))
    } else {
        Err(Mismatch::new("the replies differ", exact(&proxy), exact(&oracle)))
    }
}

pub fn same_multiset<T: Clone + Into<Bson>>(what: &str, proxy: &[T], oracle: &[T]) -> Verdict {
    let sorted = |values: &[T]| {
        let mut encoded: Vec<_> = values.iter().cloned().map(bytes).collect();
        encoded.sort();
        encoded
    };
    if sorted(proxy) == sorted(oracle) {
        return Ok(());
    }
    let (extra, missing) = (difference(proxy, oracle), difference(oracle, proxy));
    Err(Mismatch::new(&format!("{what} differ; each side alone has"), listed(&extra), listed(&missing)))
}

pub fn same_sequence(proxy: &[Document], oracle: &[Document]) -> Verdict {
    same_multiset("the results", proxy, oracle)?;
    match proxy.iter().zip(oracle).enumerate().find(|(_, (ours, theirs))| bytes(ours) != bytes(theirs)) {
        Some((position, (ours, theirs))) => {
            Err(Mismatch::new(&format!("the order differs at {position}"), ours, theirs))
        }
        None => Ok(()),
    }
}

/// What `left` has more of than `right`.
pub fn difference<T: Clone + Into<Bson>>(left: &[T], right: &[T]) -> Vec<T> {
    let mut counts = BTreeMap::<_, i32>::new();
    for value in right {
        *counts.entry(bytes(value.clone())).or_default() += 1;
    }
    let unmatched = left.iter().filter(|&value| {
        let count = counts.entry(bytes(value.clone())).or_default();
        *count -= 1;
        *count < 0
    });
    unmatched.cloned().collect()
}

pub fn listed<T: Clone + Into<Bson>>(values: &[T]) -> String {
    let first: Vec<_> = values.iter().take(4).map(|value| exact(&value.clone().into())).collect();
    format!("{} [{}]", values.len(), first.join(",\n        "))
}

/// Shows numeric types, which `Display` hides.
fn exact(value: &impl fmt::Debug) -> String {
    format!("{value:?}").replace("Document(", "(").replace("String(", "(").replace("Array(", "(")
}

/// A write's reply, or a part of it, with its own fields in order and the oracle's namespace renamed.
fn outcome(reply: &Document, exact_errors: bool) -> Document {
    let fields = reply.iter().filter(|(name, _)| !BOOKKEEPING.contains(&name.as_str()));
    let is_kept = |name: &str| {
        exact_errors || !reply.contains_key("code") || ["ok", "code", "index", "errorLabels"].contains(&name)
    };
    let fields = fields.filter(|(name, _)| is_kept(name)).map(|(name, value)| {
        let value = match (name.as_str(), value) {
            ("errmsg" | "ns", Bson::String(message)) => message.replace(ORACLE_SUFFIX, "").into(),
            ("cursor", Bson::Document(cursor)) => outcome(cursor, exact_errors).into(),
            ("writeErrors" | "firstBatch", Bson::Array(errors)) => {
                errors.iter().filter_map(Bson::as_document).map(|error| outcome(error, exact_errors)).collect()
            }
            _ => value.clone(),
        };
        (name.clone(), value)
    });
    fields.collect::<BTreeMap<_, _>>().into_iter().collect()
}
