//! Trying out, on two scratch collections, how a server without `stmtIds` records retryable writes. Amazon's guide does
//! not say, and a write that is spread over periods is lost or doubled unless the record works as MongoDB's.

use anyhow::Result;
use bson::oid::ObjectId;
use mongodb::ClientSession;
use tokio::sync::{Mutex, OnceCell};

use super::{Upstream, refused_document};
use crate::{
    array, doc,
    value::{ArrayBuf, DocBuf, filter::no_match},
    wire::{Refusal, WriteReply},
};

#[derive(Default)]
pub(super) struct RetryProof {
    holds: OnceCell<bool>,
    /// The driver lets nobody choose a number, so numbers are written by hand, in a session that it never gets back.
    session: Mutex<Option<ClientSession>>,
}

/// What the reply to one command must say.
enum Expected {
    Count(usize),
    ErrorsAt(&'static [usize]),
    UpsertsAt(&'static [usize]),
}

/// The commands of each retryable write, on the collections `a` and `b`.
fn trials(a: &str, b: &str) -> [Vec<(DocBuf, Expected)>; 4] {
    use Expected::{Count, ErrorsAt, UpsertsAt};
    let (id, refused) = (|id: i32| doc! { "_id": id }, refused_document);
    let insert =
        |into: &str, ordered: bool, docs: ArrayBuf| doc! { "insert": into, "documents": docs, "ordered": ordered };
    let question = doc! { "q": no_match(), "u": doc! { "$unset": doc! { "none": 1 } } };
    let inserts = vec![
        // A position that has failed can be used again, and one that has succeeded is skipped, in any collection.
        (insert(a, false, array![refused(), id(1)]), ErrorsAt(&[0])),
        (insert(b, false, array![id(0), id(1)]), ErrorsAt(&[])),
        (insert(a, true, array![id(2), id(2), id(2)]), ErrorsAt(&[])),
        // An update gets the record of an insert, as if that had been an upsert.
        (doc! { "update": b, "updates": array![].and([&question; 4]) }, UpsertsAt(&[0, 1, 2])),
    ];
    // A miss leaves no record, and a match answers for any collection.
    let tries = |write: &dyn Fn(&str, DocBuf) -> DocBuf, wanted: i32| {
        vec![(write(b, id(wanted)), Count(0)), (write(a, id(wanted)), Count(1)), (write(b, no_match()), Count(1))]
    };
    let change = doc! { "$inc": doc! { "n": 1 } };
    [
        inserts,
        tries(&|name, filter| doc! { "update": name, "updates": array![doc! { "q": filter, "u": &change }] }, 1),
        tries(&|name, filter| doc! { "findAndModify": name, "query": filter, "update": &change }, 1),
        tries(&|name, filter| doc! { "delete": name, "deletes": array![doc! { "q": filter, "limit": 1 }] }, 2),
    ]
}

impl Upstream {
    /// Whether [`Upstream::keeps_retry_records`] is known already.
    pub fn has_tried_retry_records(&self) -> bool {
        self.retry_proof.holds.initialized()
    }

    /// Whether one retryable write can be spread over periods. It is tried out once, in `db`.
    pub async fn keeps_retry_records(&self, db: &str) -> Result<bool> {
        let try_out = async || {
            let names = ["a", "b"].map(|which| format!("retry_proof_{}_{which}", ObjectId::new()));
            let holds = self.passes_trials(db, &names[0], &names[1]).await;
            self.discard(db, &[&names[0], &names[1]]).await;
            holds
        };
        self.retry_proof.holds.get_or_try_init(try_out).await.copied()
    }

    async fn passes_trials(&self, db: &str, a: &str, b: &str) -> Result<bool> {
        let mut session = self.retry_proof.session.lock().await;
        if session.is_none() {
            *session = Some(self.client.start_session().causal_consistency(false).await?);
        }
        // They are above any number that the driver or an earlier proof has used in the session.
        for (commands, number) in trials(a, b).into_iter().zip(self.now() * 1000..) {
            for (command, expected) in commands {
                let reply = match self.run_in(db, command.with("txnNumber", number), session.as_mut()).await {
                    Err(error) if error.downcast_ref().is_some_and(|refusal: &Refusal| !refusal.is_retryable()) => {
                        tracing::warn!("the database refuses a retryable write of the proxy's own: {error:#}");
                        return Ok(false);
                    }
                    reply => reply?,
                };
                let reply = WriteReply(reply.as_doc());
                let holds = match expected {
                    Expected::Count(count) => reply.count() == count && reply.first_error().is_none(),
                    Expected::UpsertsAt(positions) => reply.upserted().map(|(at, _)| at).eq(positions.iter().copied()),
                    Expected::ErrorsAt(positions) => reply.errors().map(|(at, _)| at).eq(positions.iter().copied()),
                };
                if !holds {
                    tracing::warn!("the database does not record retryable writes as MongoDB does: {}", reply.0);
                    return Ok(false);
                }
            }
        }
        // No reply may have claimed a write that was not made.
        let stored = async |name| self.rows(db, doc! { "find": name }).await;
        Ok(stored(a).await? == [doc! { "_id": 1, "n": 2 }] && stored(b).await? == [doc! { "_id": 0 }])
    }
}
