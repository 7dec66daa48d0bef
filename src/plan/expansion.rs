//! Expanding a batch of expired `_id`s into delete events, and resuming a stream from one of those.
//!
//! The server knows only the batch's own token, and would resume after the whole batch. So each event gets a token of
//! the proxy's, which sorts as the events do, and which the server refuses. The proxy resumes from such a token at the
//! batch's cluster time, and skips the events that the client has had.

use crate::{
    doc,
    model::{OWN_TRANSACTIONS, names::split_period_name},
    value::{Doc, DocBuf, Tag, Value},
};

/// The byte that ends a token of the server's.
const END: &str = "04";
/// These two surround an event's number. They make it one more value of the token: eight bytes of binary data.
const BEFORE_NUMBER: &str = "5A0880";
const AFTER_NUMBER: &str = "6D726F6C04";

/// The cluster time with which a token starts, after a type byte.
pub fn time_of_token(token: Doc) -> Option<u64> {
    u64::from_str_radix(token.str("_data")?.get(2..18)?, 16).ok()
}

/// The place of a client that resumes within a batch.
#[derive(Debug, PartialEq)]
pub struct WithinBatch {
    /// The client's, which stands until the stream has come to the batch.
    pub token: DocBuf,
    time: u64,
    delivered: usize,
}

impl WithinBatch {
    /// None if `token` is not that of an expanded event.
    pub fn of(token: Doc) -> Option<Self> {
        let rest = token.str("_data")?.strip_suffix(AFTER_NUMBER)?;
        let (before, number) = rest.split_at_checked(rest.len().checked_sub(8)?)?;
        let number = u32::from_str_radix(number, 16).ok().filter(|_| before.ends_with(BEFORE_NUMBER))?;
        Some(WithinBatch { token: token.to_buf(), time: time_of_token(token)?, delivered: number as usize + 1 })
    }

    /// The option of `$changeStream` that makes the batch its first event. A batch has a transaction of its own, so no
    /// other has its cluster time.
    pub fn start(&self) -> DocBuf {
        doc! { "startAtOperationTime": Value { tag: Tag::Timestamp, bytes: &self.time.to_le_bytes() } }
    }

    /// Whether a stream that is at the server's `token` has left the batch behind.
    pub fn is_before(&self, token: Doc) -> bool {
        time_of_token(token) > Some(self.time)
    }
}

/// The delete events that one batch stands for.
pub struct Deletes {
    /// What they have in common, with the batch's own token.
    pub header: DocBuf,
    batch: DocBuf,
    delivered: usize,
}

impl Deletes {
    /// None unless the server's `event` inserts a batch. `owner` is as for [`super::stream::logical`].
    pub fn of<'a>(event: Doc, owner: impl Fn(&str, &str) -> Option<&'a str>) -> Option<Self> {
        if event.int("txnNumber") < Some(OWN_TRANSACTIONS) || event.str("operationType") != Some("insert") {
            return None;
        }
        let ns = event.doc("ns")?;
        let name = ns.str("coll").filter(|name| matches!(split_period_name(name), Some((_, "expired"))))?;
        let header = event.only(&["_id", "operationType", "clusterTime", "collectionUUID", "wallTime"]);
        let header = header.as_doc().set("operationType", "delete");
        let header = header.with("ns", ns.set("coll", owner(ns.str("db")?, name)?));
        Some(Deletes { header, batch: event.doc("fullDocument")?.to_buf(), delivered: 0 })
    }

    /// Leaves out the events that a client at `place` has had, and says whether this is that batch.
    pub fn resume(&mut self, place: &WithinBatch) -> bool {
        let is_own = self.header.as_doc().doc("_id").and_then(time_of_token) == Some(place.time);
        self.delivered = if is_own { place.delivered } else { 0 };
        is_own
    }

    /// `wants_images` gives each the null that says it has no pre-image.
    pub fn events(&self, wants_images: bool) -> impl Iterator<Item = DocBuf> {
        let token = self.header.as_doc().doc("_id").unwrap_or(Doc::EMPTY);
        let data = token.str("_data").unwrap_or_default();
        let (stem, fields) = (data.strip_suffix(END).unwrap_or(data), self.header.as_doc().without(&["_id"]));
        self.batch.as_doc().array("ids").values().enumerate().skip(self.delivered).map(move |(number, id)| {
            doc! { "_id": doc! { "_data": format!("{stem}{BEFORE_NUMBER}{number:08X}{AFTER_NUMBER}") } }
                .and(fields.as_doc())
                .with("documentKey", doc! { "_id": id })
                .with("fullDocumentBeforeChange", wants_images.then_some(Value::NULL))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::ArrayBuf;

    const TOKEN: &str = "8200000007000000022B022C0100296E0004";

    fn insert(collection: &str, txn_number: i64) -> DocBuf {
        doc! {
            "_id": doc! { "_data": TOKEN },
            "operationType": "insert",
            "txnNumber": txn_number,
            "ns": doc! { "db": "app", "coll": collection },
            "fullDocument": doc! { "ids": (0..300).collect::<ArrayBuf>() },
        }
    }

    fn deletes(event: DocBuf) -> Option<Deletes> {
        Deletes::of(event.as_doc(), |_, _| Some("events"))
    }

    fn token(event: &DocBuf) -> Doc<'_> {
        event.as_doc().doc("_id").unwrap()
    }

    #[test]
    fn only_a_proxys_insert_into_its_collection_of_batches_is_expanded() {
        assert!(deletes(insert("events_pexpired", 1)).is_none());
        assert!(deletes(insert("events_p20270102", OWN_TRANSACTIONS)).is_none());
        let event = deletes(insert("events_pexpired", OWN_TRANSACTIONS)).unwrap().events(false).nth(5).unwrap();
        let expected = doc! {
            "operationType": "delete",
            "ns": doc! { "db": "app", "coll": "events" },
            "documentKey": doc! { "_id": 5 },
        };
        assert_eq!(event.as_doc().without(&["_id"]), expected);
    }

    #[test]
    fn tokens_rise_and_each_resumes_with_the_next_event() {
        let mut batch = deletes(insert("events_pexpired", OWN_TRANSACTIONS)).unwrap();
        let all: Vec<_> = batch.events(false).collect();
        assert!(all.is_sorted_by(|a, b| token(a).str("_data") < token(b).str("_data")));
        for at in [0, 255, 299] {
            assert!(batch.resume(&WithinBatch::of(token(&all[at])).unwrap()));
            assert_eq!(batch.events(false).collect::<Vec<_>>(), all[at + 1..]);
        }
        for foreign in [TOKEN, "", AFTER_NUMBER, "é0000000006D726F6C04"] {
            assert_eq!(WithinBatch::of(doc! { "_data": foreign }.as_doc()), None);
        }
    }
}
