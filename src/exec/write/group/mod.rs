//! Grouped inserts: small inserts that arrive while the database is busy with others go to it together.
//!
//! Each insert plans and probes by itself, and joins a group in place of sending its command. It keeps its pin, since
//! a group waits for no maintenance. Whatever goes wrong with a group, each member can still send its own command.

mod send;
mod sender;
mod traffic;

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::{
    send::{Group, Member, Outcome},
    sender::Sender,
    traffic::{Size, Traffic},
};
use super::{Attempt, Attempted, Inserts, receipts::write_id};
use crate::{
    exec::Call,
    model::{Announcement, Namespace, Period},
    plan::group::{GroupPlan, may_be_grouped, wants_receipts},
    upstream::{Kind, Role},
    value::{Doc, DocBuf},
    wire::{Reply, WriteReply},
};

/// An insert with less time left than this goes alone, since a group that fails takes some of it.
const LEAST_TIME_LEFT: Duration = Duration::from_secs(1);
/// How many combinations of a user and options can have groups in one collection.
const MOST_SENDERS: usize = 256;
/// How often the catalog is tried again for a collection whose retryable inserts cannot be grouped yet.
const PREPARATION_INTERVAL: Duration = Duration::from_secs(1);

/// What all connections know of each other's inserts.
#[derive(Default)]
pub struct InsertGroups(DashMap<Namespace, Arc<Collection>>);

/// The [`Sender`]'s key, and the name of the target period.
type GroupKey = (Vec<u8>, String);

#[derive(Default)]
struct Collection {
    traffic: Arc<Mutex<Traffic<GroupKey, Member>>>,
    senders: Mutex<HashMap<Vec<u8>, Arc<Mutex<Sender>>>>,
    is_being_prepared: AtomicBool,
}

impl InsertGroups {
    pub fn expire(&self) {
        for collection in &self.0 {
            collection.senders.lock().retain(|_, sender| !sender.lock().is_idle());
        }
    }

    fn of(&self, namespace: &Namespace) -> Arc<Collection> {
        let known = self.0.get(namespace).map(|collection| collection.clone());
        known.unwrap_or_else(|| self.0.entry(namespace.clone()).or_default().clone())
    }
}

/// Sends `command`, which has all of `inserts`, to `target`; or has a group do what it would.
pub async fn write(
    attempt: &mut Attempt<'_, '_>,
    target: &Period,
    command: DocBuf,
    inserts: Inserts<'_>,
) -> Attempted<Reply> {
    let (cx, docs) = (attempt.cx, Some(("documents", inserts.docs)));
    if !may_be_grouped(cx, inserts.docs) {
        return attempt.write(target, true, command, docs).await;
    }
    let collection = attempt.call.proxy.insert_groups.of(&cx.layout().namespace);
    let bytes = inserts.docs.iter().map(|doc| doc.bytes().len()).sum();
    let size = Size { inserts: 1, documents: inserts.docs.len(), bytes };
    let mut flight = Traffic::depart(&collection.traffic, size, false);
    let was_busy = flight.is_none();
    if was_busy {
        if let Some(reply) = Box::pin(collection.join(attempt, target, inserts, size)).await? {
            return Ok(reply);
        }
        flight = Traffic::depart(&collection.traffic, size, true);
    }
    let reply = attempt.write(target, true, command, docs).await?;
    if let Some(flight) = flight.as_mut().filter(|_| WriteReply(reply.body()).count() > 0) {
        flight.note_success(attempt.call.exchange.link.distance().0);
        // The database has now authorised the user, so work under the proxy's own rights may follow.
        if was_busy {
            collection.prepare(attempt, inserts.docs);
        }
    }
    Ok(reply)
}

/// The fields of the request that the members of a group must have in common. None if it has one that a group
/// could not honour.
fn shared_fields(call: &Call) -> Option<DocBuf> {
    let (request, mut shared) = (call.request(), DocBuf::new());
    for (name, value) in request.body().iter().skip(1) {
        match name {
            b"writeConcern" | b"apiVersion" | b"apiStrict" | b"apiDeprecationErrors" => shared.push(name, value),
            b"documents" | b"ordered" | b"lsid" | b"txnNumber" | b"$db" | b"$clusterTime" | b"$readPreference" => {}
            b"bypassDocumentValidation" if !value.is_truthy() => {}
            // If another member's time runs out, only a retryable insert can find out what has become of it.
            b"maxTimeMS" if request.is_retryable_write() || call.exchange.deadline.is_none() => {}
            _ => return None,
        }
    }
    let has_time = call.exchange.deadline.is_none_or(|deadline| Instant::now() + LEAST_TIME_LEFT < deadline);
    (request.kind == Kind::Insert && !call.is_judged && has_time).then_some(shared)
}

impl Collection {
    /// The reply that the insert would have had alone. None if it is to go alone after all.
    async fn join(
        &self,
        attempt: &mut Attempt<'_, '_>,
        target: &Period,
        inserts: Inserts<'_>,
        size: Size,
    ) -> Attempted<Option<Reply>> {
        let (cx, catalog) = (attempt.cx, &attempt.call.proxy.catalog);
        let (Some(plan), Some(shared)) =
            (GroupPlan::new(cx, inserts.docs, inserts.ordered), shared_fields(attempt.call))
        else {
            return Ok(None);
        };
        let receipts = if let GroupPlan::WithReceipt(name) = plan { Some(name) } else { None };
        if receipts.is_some() && !catalog.is_known(cx.current, &Announcement::Groups) {
            return Ok(None);
        }
        attempt.admit(target, false).await?;
        let user = attempt.call.exchange.link.recent_user().await?;
        let key = [&user, shared.as_doc().bytes(), receipts.unwrap_or_default().as_bytes()].concat();
        let write = write_id(attempt.call.request(), &user);
        let Some(sender) = self.sender(&key).filter(|sender| attempt.has_lease() && sender.lock().takes(write)) else {
            return Ok(None);
        };

        let (answer, outcome) = oneshot::channel();
        let member = Member {
            docs: inserts.docs.iter().map(|doc| doc.to_buf()).collect(),
            write,
            deadline: attempt.call.exchange.deadline,
            lease_end: catalog.lease_end(&attempt.scope.pin),
            answer,
        };
        let (joined, waited) = (Instant::now(), attempt.call.exchange.link.usage.waited);
        if let Some(lead) = Traffic::join(&self.traffic, (key, target.name.clone()), member, size) {
            let (flight, members) = lead.gather().await;
            let group = Group { plan, target: &target.name, shared: shared.as_doc(), sender: &sender, members };
            group.send(attempt.call, flight).await?;
        }
        let (outcome, exchange) = (outcome.await, &mut attempt.call.exchange);
        exchange.link.usage.waited = waited + joined.elapsed();
        match outcome {
            Ok(Outcome::NotWritten) => Ok(None),
            Ok(Outcome::Replied(reply)) => {
                exchange.touch(1);
                let reply = exchange.conclude_for_client(Role::Write, &reply);
                if !attempt.has_lease() {
                    attempt.note_gain(target, WriteReply(reply.body()), inserts.docs).await?;
                }
                Ok(Some(reply))
            }
            // The group may have been written. Going alone is then a retry, which the receipt answers.
            Err(_) if cx.is_retryable => {
                exchange.replies.has_effect = true;
                Ok(None)
            }
            Err(_) => Err(io::Error::other("the database's socket failed during a group of inserts").into()),
        }
    }

    fn sender(&self, key: &[u8]) -> Option<Arc<Mutex<Sender>>> {
        let mut senders = self.senders.lock();
        if !senders.contains_key(key) && senders.len() < MOST_SENDERS {
            senders.insert(key.to_vec(), Arc::default());
        }
        senders.get(key).cloned()
    }

    /// Has the catalog changed in the background, if that is what keeps inserts such as `docs` from being grouped.
    fn prepare(self: &Arc<Self>, attempt: &Attempt, docs: &[Doc]) {
        let (layout, now, proxy) = (attempt.cx.current, attempt.cx.routing.now, attempt.call.proxy);
        let is_due = layout.may_begin_grouping(now)
            || layout.grouping.may_watch_for_deletes(now)
            || !proxy.catalog.is_known(layout, &Announcement::Groups);
        if is_due && wants_receipts(attempt.cx, docs) && !self.is_being_prepared.swap(true, Relaxed) {
            let (collection, roller, namespace) = (self.clone(), proxy.roller.clone(), layout.namespace.clone());
            tokio::spawn(async move {
                if let Err(error) = roller.prepare_grouping(&namespace).await {
                    tracing::warn!(%namespace, "retryable inserts are not grouped yet: {error:#}");
                }
                tokio::time::sleep(PREPARATION_INTERVAL).await;
                collection.is_being_prepared.store(false, Relaxed);
            });
        }
    }
}
