//! The reply to `insert`, `update`, `delete` or `findAndModify`: reading the server's, and making the proxy's own.

use std::collections::BTreeMap;

use super::Refusal;
use crate::{
    doc,
    value::{ArrayBuf, Doc, DocBuf, Value, ValueBuf},
};

/// Past this many bytes of errors, the server gives only their codes.
const ERROR_BYTES: usize = 1 << 20;

/// The server's reply to a write. A position counts the statements or documents of that command.
#[derive(Clone, Copy)]
pub struct WriteReply<'a>(pub Doc<'a>);

fn position(entry: Doc) -> usize {
    entry.int("index").unwrap_or(0) as usize
}

impl<'a> WriteReply<'a> {
    /// The documents inserted, matched, upserted or deleted.
    pub fn count(self) -> usize {
        self.stated_count().unwrap_or(0) as usize
    }

    fn stated_count(self) -> Option<i64> {
        match self.0.doc("lastErrorObject") {
            // The open-source DocumentDB does not count a match that a `findAndModify` has left as it was.
            Some(_) if self.0.doc("value").is_some() => Some(1),
            last => last.unwrap_or(self.0).int("n"),
        }
    }

    pub fn modified(self) -> usize {
        self.0.int("nModified").unwrap_or(0) as usize
    }

    /// The `_id` of each upserted document, by position.
    pub fn upserted(self) -> impl Iterator<Item = (usize, Value<'a>)> {
        let sole = self.0.doc("lastErrorObject").and_then(|last| Some((0, last.get("upserted")?)));
        self.0.array("upserted").docs().filter_map(|entry| Some((position(entry), entry.get("_id")?))).chain(sole)
    }

    /// The error of each statement that failed, by position.
    pub fn errors(self) -> impl Iterator<Item = (usize, DocBuf)> + use<'a> {
        self.0.array("writeErrors").docs().map(|error| (position(error), error.without(&["index"])))
    }

    pub fn concern_error(self) -> Option<Doc<'a>> {
        self.0.doc("writeConcernError")
    }

    pub fn matched_nothing(self) -> bool {
        self.stated_count() == Some(0) && self.errors().next().is_none()
    }

    /// The error of the whole command, or else of the first statement that failed.
    pub fn first_error(self) -> Option<DocBuf> {
        if self.0.flag("ok") { self.errors().next().map(|(_, error)| error) } else { Some(self.0.to_buf()) }
    }
}

impl Refusal {
    /// The failure of a whole command that has the error of one statement as its cause.
    pub fn of_write_error(error: Doc) -> Self {
        Refusal(doc! { "ok": 0.0 }.and(error.without(&["ok"]).as_doc()))
    }
}

/// The result of a client's batch, summed over the commands that ran it. Positions are the client's.
#[derive(Default)]
pub struct BatchResult {
    pub count: usize,
    pub modified: usize,
    pub upserted: Vec<(usize, ValueBuf)>,
    pub errors: BTreeMap<usize, DocBuf>,
}

impl BatchResult {
    /// The reply to the client, with each error as `word` gives it.
    pub fn reply(&self, is_update: bool, word: impl Fn(Doc) -> DocBuf) -> DocBuf {
        let mut errors = ArrayBuf::default();
        for (at, error) in &self.errors {
            let (error, has_room) = (error.as_doc(), errors.size() < ERROR_BYTES);
            let error = if has_room { word(error) } else { error.only(&["code"]).with("errmsg", "") };
            errors.push(doc! { "index": at }.and(error.as_doc()));
        }
        let upserted = self.upserted.iter().map(|(at, id)| doc! { "index": at, "_id": id });
        doc! {
            "n": self.count,
            "nModified": is_update.then_some(self.modified),
            "upserted": (!self.upserted.is_empty()).then(|| upserted.collect::<ArrayBuf>()),
            "writeErrors": (!errors.is_empty()).then_some(errors),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::array;

    #[test]
    fn result_is_worded_as_the_servers_reply() {
        let error = doc! { "code": 2, "errmsg": "bad" };
        let at = |index: i32, rest: &DocBuf| array![doc! { "index": index }.and(rest.as_doc())];
        let id = doc! { "_id": "a" };
        let expected = doc! { "n": 2, "nModified": 1, "upserted": at(1, &id), "writeErrors": at(2, &error) };
        let with_status = expected.clone().with("ok", 1.0);
        let reply = WriteReply(with_status.as_doc());

        let upserted = reply.upserted().map(|(at, id)| (at, ValueBuf::new(id))).collect();
        let result = BatchResult {
            count: reply.count(),
            modified: reply.modified(),
            upserted,
            errors: reply.errors().collect(),
        };

        assert_eq!(result.reply(true, |error| error.to_buf()), expected);
        assert_eq!(reply.first_error(), Some(error));
    }

    #[test]
    fn find_and_modify_reads_as_one_statement() {
        let reply = doc! { "ok": 1.0, "lastErrorObject": doc! { "n": 1, "upserted": 7 } };
        let reply = WriteReply(reply.as_doc());
        assert_eq!((reply.count(), reply.first_error()), (1, None));
        assert_eq!(reply.upserted().map(|(at, id)| (at, id.as_int())).collect::<Vec<_>>(), [(0, Some(7))]);
    }
}
