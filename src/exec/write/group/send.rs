//! Sending a group on its leader's socket, and telling each member what became of it.

use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{GroupKey, sender::Sender, traffic::Flight};
use crate::{
    doc,
    exec::{Call, Result},
    model::Events,
    plan::{
        group::GroupPlan,
        receipt::{self, WriteId},
        with_deadline,
    },
    upstream::{Exchange, Role, backend_concern},
    value::{ArrayBuf, Doc, DocBuf, Millis},
    wire::{Code, Reply, WriteReply, was_not_run, wrote_nothing},
};

/// The errors with which the server refuses a whole batch before it begins: for the user, or for one document's encoding.
const REFUSALS: [Code; 4] = [Code::Unauthorized, Code::InvalidBSON, Code::NonConformantBSON, Code::Overflow];

/// One client's insert.
pub struct Member {
    pub docs: Vec<DocBuf>,
    pub write: Option<WriteId>,
    /// When its `maxTimeMS` runs out.
    pub deadline: Option<Instant>,
    /// Until when the other proxies wait for its pin.
    pub lease_end: Millis,
    /// Dropped unused if the group may or may not have been written.
    pub answer: oneshot::Sender<Outcome>,
}

pub enum Outcome {
    NotWritten,
    /// What the server would have said to the member's own command.
    Replied(Reply),
}

pub struct Group<'g> {
    pub plan: GroupPlan<'g>,
    pub target: &'g str,
    /// The write concern and the fields of the Stable API, which all members have alike.
    pub shared: Doc<'g>,
    pub sender: &'g Mutex<Sender>,
    pub members: Vec<Member>,
}

impl Group<'_> {
    /// `call` is the leader's request.
    pub async fn send(self, call: &mut Call<'_>, mut flight: Flight<GroupKey, Member>) -> Result<()> {
        let mut outcome = Some(Outcome::NotWritten);
        if self.members.len() > 1 {
            // Each of a transaction's three commands gets a third of the least time that a member has left.
            let (now, least) = (Instant::now(), self.members.iter().filter_map(|member| member.deadline).min());
            let limit = least.map(|least| now + least.saturating_duration_since(now) / 3);
            let own = std::mem::replace(&mut call.exchange.deadline, limit);
            let written = self.write(call).await;
            call.exchange.deadline = own;
            outcome = written?;
            if matches!(&outcome, Some(Outcome::Replied(reply)) if reply.is_ok()) {
                flight.note_success(call.exchange.link.distance().0);
                self.sender.lock().note_success();
                metrics::histogram!("mongoroll_insert_group_size").record(self.members.len() as f64);
            } else {
                self.sender.lock().note_failure();
                metrics::counter!("mongoroll_insert_groups_failed_total").increment(1);
            }
        }
        // The next group is to leave before the replies to this one.
        drop(flight);
        match outcome {
            Some(Outcome::Replied(reply)) => self.share_out(reply.body()),
            Some(Outcome::NotWritten) => {
                self.members.into_iter().for_each(|one| _ = one.answer.send(Outcome::NotWritten))
            }
            None => {}
        }
        Ok(())
    }

    /// Gives each member `reply` with its own count and errors.
    fn share_out(self, reply: Doc) {
        let (mut errors, common) = (WriteReply(reply).errors().peekable(), reply.without(&["n", "writeErrors"]));
        let mut first = 0;
        for Member { docs, answer, .. } in self.members {
            let own = std::iter::from_fn(|| errors.next_if(|(at, _)| *at < first + docs.len()));
            let own: ArrayBuf = own.map(|(at, error)| doc! { "index": at - first }.and(error.as_doc())).collect();
            let count = reply.flag("ok").then(|| docs.len() - own.len());
            let body = doc! { "n": count, "writeErrors": (!own.is_empty()).then_some(own) }.and(common.as_doc());
            answer.send(Outcome::Replied(body.as_doc().into())).ok();
            first += docs.len();
        }
    }

    /// None if the members must find out for themselves whether it was written.
    async fn write(&self, call: &mut Call<'_>) -> Result<Option<Outcome>> {
        let docs: Vec<_> = self.members.iter().flat_map(|member| &member.docs).map(DocBuf::as_doc).collect();
        let (now, exchange) = (call.proxy.catalog.upstream.now(), &mut call.exchange);
        match self.plan {
            GroupPlan::Batch => {
                let mut insert =
                    doc! { "insert": self.target, "ordered": false, "$db": exchange.db() }.and(self.shared);
                if exchange.request.is_unacknowledged(exchange.can()) {
                    insert = insert.as_doc().set("writeConcern", doc! { "w": 1 });
                }
                let reply = exchange.link.run(insert.as_doc(), Some(("documents", &docs))).await?;
                let was_refused = wrote_nothing(reply.body()) || REFUSALS.iter().any(|code| code.is_in(reply.body()));
                Ok(Some(if was_refused { Outcome::NotWritten } else { Outcome::Replied(reply) }))
            }
            GroupPlan::Transaction => {
                let (_, commit) = self.transact(exchange, &docs, None).await?;
                Ok(Some(commit.map_or(Outcome::NotWritten, Outcome::Replied)))
            }
            GroupPlan::WithReceipt(receipts) => self.write_with_receipt(exchange, &docs, receipts, now).await,
        }
    }

    async fn write_with_receipt(
        &self,
        exchange: &mut Exchange<'_>,
        docs: &[Doc<'_>],
        receipts: &str,
        now: Millis,
    ) -> Result<Option<Outcome>> {
        if !self.has_rights(exchange, receipts).await? {
            return Ok(Some(Outcome::NotWritten));
        }
        let (id, writes) = (self.sender.lock().ledger.take(), self.members.iter().filter_map(|member| member.write));
        let writes: Vec<_> = writes.collect();
        let store = receipt::store(receipts, id, &writes, now);
        // Once the lease has ended, a delete no longer waits for this group, which could then bring a document back.
        let lease_end = self.members.iter().map(|member| member.lease_end).min().unwrap_or(now);
        let (stored, commit) = self.transact(exchange, docs, Some(with_deadline(store.as_doc(), lease_end))).await?;
        let Some(commit) = commit else {
            self.sender.lock().ledger.record(id, &[]);
            return Ok(Some(Outcome::NotWritten));
        };
        if !commit.is_ok() {
            return Ok(None);
        }
        if stored.is_some_and(|stored| stored.is_ok()) {
            self.sender.lock().ledger.record(id, &writes);
        } else {
            // A command that the server refuses to run, as under overload, leaves its transaction open, so the
            // documents were committed without their receipt. It is as true now.
            self.sender.lock().has_rights = false;
            let concern = backend_concern(exchange.request, exchange.can());
            exchange.run_apart(store.with("writeConcern", concern).with("$db", exchange.db()), None).await?;
        }
        // Only a member's own command gets the labels for its driver, and all of its own time.
        let is_shared = |error: Doc| !commit.body().has("errorLabels") && !Code::MaxTimeMSExpired.is_in(error);
        let stands = WriteReply(commit.body()).concern_error().is_none_or(is_shared);
        Ok(stands.then_some(Outcome::Replied(commit)))
    }

    /// Whether the user may store receipts and read them. A refusal inside the transaction would not stop its commit.
    async fn has_rights(&self, exchange: &mut Exchange<'_>, receipts: &str) -> Result<bool> {
        if self.sender.lock().has_rights {
            return Ok(true);
        }
        let limit = exchange.time_left().unwrap_or_default().map(|left| left.as_millis() as i64 + 1);
        let check = receipt::rights_check(receipts).with("maxTimeMS", limit).with("$db", exchange.db());
        let (reply, mut sender) = (exchange.link.run(check.as_doc(), None).await?, self.sender.lock());
        sender.has_rights = reply.is_ok();
        if Code::Unauthorized.is_in(reply.body()) {
            sender.note_lack_of_rights();
        }
        Ok(sender.has_rights)
    }

    /// Inserts `docs`, stores the `receipt` and commits, in one round trip. Gives the replies to the last two, of which
    /// that to the commit is left out if nothing has been written.
    async fn transact(
        &self,
        exchange: &mut Exchange<'_>,
        docs: &[Doc<'_>],
        receipt: Option<DocBuf>,
    ) -> Result<(Option<Reply>, Option<Reply>)> {
        let session = exchange.new_own_transaction(Events::Shown);
        let (session, mut rest) = (session.as_doc(), Vec::new());
        let insert = exchange.within_own(session, true, doc! { "insert": self.target });
        rest.extend(receipt.map(|receipt| exchange.within_own(session, false, receipt)));
        rest.push(exchange.commit_for_client(session, Role::Write));
        let (Ok(insert), Ok(rest)) = (insert, rest.into_iter().collect::<Result<Vec<_>, _>>()) else {
            return Ok((None, None));
        };
        // The insert needs no reply, since any failure of it fails the others. And if this proxy dies, the server gives
        // up at the second reply that it cannot deliver, which must not be before the commit.
        let mut replies = exchange.link.run_all_after((insert.as_doc(), Some(("documents", docs))), &rest).await?;
        let (mut commit, stored) = (replies.pop(), replies.pop());
        if let Some(failed) = commit.as_ref().filter(|commit| !commit.is_ok()).map(Reply::body)
            && (Code::NoSuchTransaction.is_in(failed)
                || exchange.end_own(session, "abortTransaction").await?.is_ok()
                || was_not_run(failed))
        {
            commit = None;
        }
        Ok((stored, commit))
    }
}
