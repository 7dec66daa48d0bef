//! Retryable writes on a server that takes no `stmtIds`, and knows a statement only by its position in the command.
//!
//! An insert keeps each document at the client's position, and fills the other positions with a document that is not
//! stored. The question whether an insert is a retry keeps its positions too, among updates that match nothing.
//! An update or delete has no such filler, since a reply gives only sums. So each statement goes alone, in a session
//! that is derived from the client's and from the statement's id.

use std::collections::BTreeMap;

use super::{Exchange, Fault, Role};
use crate::{
    array, doc,
    value::{Doc, DocBuf, Value, ValueBuf},
    wire::{Attached, BatchResult, Code, Reply, WriteReply},
};

/// A document that the server authorises, and then always refuses to insert.
pub fn refused_document() -> DocBuf {
    doc! { "_id": array![] }
}

/// `session` with an id that every proxy derives alike from its own and from `parts`.
pub(super) fn derived_session(session: Doc, parts: &[&[u8]]) -> Option<DocBuf> {
    let hash = xxhash_rust::xxh3::xxh3_128(&[session.get("id")?.bytes, &parts.concat()].concat());
    Some(session.set("id", bson::Uuid::from_bytes(hash.to_le_bytes())))
}

/// `docs` at the positions `ids`, and `filler` at all others up to the last.
fn padded<'d>(docs: &[Doc<'d>], ids: &[usize], filler: Doc<'d>) -> Vec<Doc<'d>> {
    let mut padded = vec![filler; ids.iter().max().map_or(0, |last| last + 1)];
    ids.iter().zip(docs).for_each(|(id, doc)| padded[*id] = *doc);
    padded
}

/// What the `reply` to a padded insert says of the documents at `ids`. None if a filler has ended an `ordered` one.
fn unpadded(reply: WriteReply, ids: &[usize], ordered: bool) -> Option<BatchResult> {
    let mut all: BTreeMap<_, _> = reply.errors().collect();
    let own = |(at, id): (usize, &usize)| Some((at, all.remove(id)?));
    let errors: BTreeMap<_, _> = ids.iter().enumerate().filter_map(own).collect();
    let count = errors.keys().next().copied().filter(|_| ordered).unwrap_or(ids.len() - errors.len());
    (!ordered || all.is_empty()).then(|| BatchResult { count, errors, ..BatchResult::default() })
}

/// `last` with `result` in place of its own.
fn reworded(last: &Reply, result: &BatchResult, is_update: bool) -> Reply {
    let rest = last.body().without(&["n", "nModified", "upserted", "writeErrors"]);
    result.reply(is_update, |error| error.to_buf()).and(rest.as_doc()).as_doc().into()
}

impl Exchange<'_> {
    /// Whether a command in this `role` must go by [`Exchange::send_by_position`].
    pub(super) fn lacks_statement_ids(&self, role: Role) -> bool {
        role.is_write() && !self.can().has_statement_ids() && self.request.is_retryable_write()
    }

    /// Sends a write that may have `stmtIds`, and gives the reply that a server which takes them would give.
    pub(super) async fn send_by_position(
        &mut self,
        role: Role,
        command: DocBuf,
        docs: Attached<'_>,
    ) -> Result<Reply, Fault> {
        let fields = command.as_doc();
        let name = fields.first().map_or(&b""[..], |(name, _)| name);
        let list = match name {
            b"insert" if fields.has("stmtIds") => "documents",
            b"update" => "updates",
            b"delete" => "deletes",
            _ => return self.send_as(role, command, docs, None).await,
        };
        let entries = docs.map_or_else(|| fields.array(list).docs().collect(), |(_, entries)| entries.to_vec());
        let ids: Vec<usize> = match fields.has("stmtIds") {
            true => fields.array("stmtIds").values().filter_map(|id| id.as_int()?.try_into().ok()).collect(),
            false => (0..entries.len()).collect(),
        };
        let (bare, ordered) = (fields.without(&["stmtIds", list]), fields.get("ordered").is_none_or(Value::is_truthy));
        if name != b"insert" && role != Role::RetryLookup {
            return self.send_singly(role, bare, list, entries.into_iter().zip(ids).collect(), ordered).await;
        }
        // A refused document would end an ordered insert, even at a position that is on record. But there every earlier
        // position is on record, so the server skips whatever valid document stands in it.
        let refused = refused_document();
        let filler = entries.first().copied().filter(|_| ordered).unwrap_or(refused.as_doc());
        let reply = self.send_as(role, bare, Some((list, &padded(&entries, &ids, filler))), None).await?;
        if !reply.is_ok() {
            return Ok(reply);
        }
        let (written, is_lookup) = (WriteReply(reply.body()), role == Role::RetryLookup);
        let cause = "the database has lost its record of the first part of this retryable insert; read the documents";
        let mut result = unpadded(written, &ids, ordered).ok_or(Code::InternalError.refuse(cause))?;
        if is_lookup {
            let own = |(at, id)| Some((ids.iter().position(|own| *own == at)?, ValueBuf::new(id)));
            result.upserted.extend(written.upserted().filter_map(own));
            result.count = result.upserted.len();
        }
        Ok(reworded(&reply, &result, is_lookup))
    }

    async fn send_singly(
        &mut self,
        role: Role,
        command: DocBuf,
        list: &str,
        statements: Vec<(Doc<'_>, usize)>,
        ordered: bool,
    ) -> Result<Reply, Fault> {
        let (mut result, mut last) = (BatchResult::default(), Reply::from(doc! { "ok": 1.0 }.as_doc()));
        for (at, (entry, id)) in statements.into_iter().enumerate() {
            let own = self.request.session.and_then(|session| session.as_doc()).filter(|_| id > 0);
            let session = own.and_then(|own| derived_session(own, &[&(id as u64).to_le_bytes()]));
            last = self.send_as(role, command.clone(), Some((list, &[entry])), session).await?;
            if !last.is_ok() {
                return Ok(last);
            }
            let reply = WriteReply(last.body());
            (result.count, result.modified) = (result.count + reply.count(), result.modified + reply.modified());
            result.upserted.extend(reply.upserted().map(|(_, id)| (at, ValueBuf::new(id))));
            result.errors.extend(reply.errors().map(|(_, error)| (at, error)));
            if ordered && !result.errors.is_empty() {
                break;
            }
        }
        Ok(reworded(&last, &result, list == "updates"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::ArrayBuf;

    #[test]
    fn documents_keep_the_clients_positions() {
        let [a, b, filler] = ["a", "b", "-"].map(|name| doc! { "_id": name });
        let padded = padded(&[a.as_doc(), b.as_doc()], &[1, 3], filler.as_doc());
        assert_eq!(padded.iter().filter_map(|doc| doc.str("_id")).collect::<String>(), "-a-b");
    }

    #[test]
    fn errors_of_fillers_are_left_out() {
        for (failed, ordered, expected) in [
            (&[][..], true, Some((3, vec![]))),
            (&[3], true, Some((1, vec![1]))),
            (&[0], true, None),
            (&[0, 2], false, Some((3, vec![]))),
            (&[0, 1, 2, 4], false, Some((1, vec![0, 2]))),
        ] {
            let errors: ArrayBuf = failed.iter().map(|at: &i32| doc! { "index": *at, "code": 2 }).collect();
            let result = unpadded(WriteReply(doc! { "writeErrors": errors }.as_doc()), &[1, 3, 4], ordered);
            assert_eq!(result.map(|result| (result.count, result.errors.into_keys().collect())), expected);
        }
    }
}
