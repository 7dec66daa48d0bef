//! The one way to send reads to many periods and have all their rows: pipelined on the client's socket, and side by
//! side on more sockets where the proxy can open those for the client's user.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures_util::future::{join, join_all};

use super::{Call, Result, cache, cursor::Source};
use crate::{
    array,
    plan::{Routing, read::FanOut},
    upstream::{Budget, Charge, Exchange, Fault, LARGE},
    value::{ArrayBuf, Doc, DocBuf},
    wire::{MAX_DOCUMENT, Reply},
};

/// The most sockets that one request uses.
const SOCKETS: usize = 4;
/// The most commands that wait on one socket.
const PIPELINED: usize = 64;
/// The same for commands whose replies can each be as large as a document, until some have shown their size.
const PIPELINED_LARGE: usize = 8;

/// The rows of all `commands`, in their order. A reply that has no cursor is one row.
pub async fn all(call: &mut Call<'_>, commands: &[DocBuf]) -> Result<ArrayBuf> {
    Ok(apart(call, commands, usize::MAX).await?.map(joined).unwrap_or_default())
}

/// The rows of `plan`, from the cache where it has them; none if they come to more than `most` bytes.
pub async fn scan(call: &mut Call<'_>, routing: &Routing, plan: &FanOut, most: usize) -> Result<Option<ArrayBuf>> {
    match cache::rows(call, routing, plan, &|_| None, most).await? {
        None => uncached(call, routing, plan, most).await,
        rows => Ok(rows),
    }
}

/// As [`scan`], for a caller that has asked the cache itself.
pub async fn uncached(call: &mut Call<'_>, routing: &Routing, plan: &FanOut, most: usize) -> Result<Option<ArrayBuf>> {
    let commands = plan.commands(routing, sockets(call, plan.periods.len()).await?);
    call.exchange.touch(plan.periods.len() - commands.len());
    Ok(apart(call, &commands, most).await?.map(joined))
}

fn joined(parts: Vec<ArrayBuf>) -> ArrayBuf {
    parts.iter().flat_map(|rows| rows.as_doc().values()).collect()
}

/// How many sockets the request may use for so many `commands`. A transaction and a snapshot are bound to one.
pub async fn sockets(call: &mut Call<'_>, commands: usize) -> Result<usize> {
    let may_spread = commands > 1 && !call.request().in_transaction() && !call.request().reads_snapshot();
    let spreads = may_spread && call.proxy.catalog.upstream.is_own_user(call.exchange.link).await?;
    Ok(if spreads { commands.min(SOCKETS) } else { 1 })
}

/// The rows of each of `commands`; none if they come to more than `most` bytes.
pub(super) async fn apart(call: &mut Call<'_>, commands: &[DocBuf], most: usize) -> Result<Option<Vec<ArrayBuf>>> {
    let sockets = sockets(call, commands.len()).await?;
    let (upstream, exchange) = (&call.proxy.catalog.upstream, &mut call.exchange);
    let has = |field| commands.iter().any(|command| command.as_doc().has(field));
    let share = match has("cursor") && (sockets > 1 || !exchange.can().has_cheap_cursors()) {
        // Pipelines differ in their cost, so each socket takes the next when it is free.
        true => 1,
        false => commands.len().div_ceil(sockets).clamp(1, PIPELINED),
    };
    let first_share = if has("cursor") || has("distinct") { share.min(PIPELINED_LARGE) } else { share };
    let queue = Queue {
        commands,
        first_share,
        share,
        next: AtomicUsize::new(0),
        bytes: AtomicUsize::new(0),
        most,
        budget: &upstream.budget,
        charges: Default::default(),
    };
    let (request, member, namespace, deadline) =
        (exchange.request, exchange.link.member.clone(), exchange.namespace.clone(), exchange.deadline);
    let on_pooled_socket = |_| async {
        let Some(mut pooled) = upstream.take_from_pool(&member) else { return Ok(Default::default()) };
        let mut exchange = Exchange::new(&mut pooled.link, request);
        (exchange.namespace, exchange.deadline) = (namespace.clone(), deadline);
        let done = queue.work(&mut exchange).await.map(|done| (done, exchange.replies));
        if !matches!(done, Err(Fault::Io(_))) {
            upstream.return_to_pool(pooled);
        }
        done
    };
    let (own, others) = join(queue.work(exchange), join_all((1..sockets).map(on_pooled_socket))).await;
    let mut done = own?;
    for other in others {
        let (other, replies) = other?;
        exchange.replies.merge(replies);
        exchange.touch(other.len());
        done.extend(other);
    }
    done.sort_by_key(|(at, _)| *at);
    Ok((queue.bytes.into_inner() <= most).then(|| done.into_iter().map(|(_, rows)| rows).collect()))
}

/// The commands that the sockets share.
struct Queue<'c> {
    commands: &'c [DocBuf],
    /// How many a socket takes at first, and at most.
    first_share: usize,
    share: usize,
    next: AtomicUsize,
    /// The size of the rows so far, and the size at which to give up.
    bytes: AtomicUsize,
    most: usize,
    budget: &'c Arc<Budget>,
    /// For the rows so far, which are copies.
    charges: std::sync::Mutex<Vec<Charge>>,
}

impl Queue<'_> {
    /// Takes commands until none is left. Gives each one's position and rows.
    async fn work(&self, exchange: &mut Exchange<'_>) -> Result<Vec<(usize, ArrayBuf)>> {
        let mut done: Vec<(usize, ArrayBuf)> = Vec::new();
        while self.bytes.load(Relaxed) <= self.most {
            let largest = done.iter().map(|(_, rows)| rows.size()).max();
            let share = largest.map_or(self.first_share, |size| (MAX_DOCUMENT / size).clamp(1, self.share));
            let first = self.next.fetch_add(share, Relaxed);
            let rest = self.commands.get(first..).unwrap_or_default();
            let Some(commands) = rest.chunks(share).next() else { break };
            let run = async {
                for (at, reply) in (first..).zip(exchange.run_all(commands.to_vec()).await?) {
                    done.push((at, self.rows(exchange, reply).await?));
                }
                Ok::<_, Fault>(())
            };
            run.await.inspect_err(|_| self.next.store(self.commands.len(), Relaxed))?;
        }
        Ok(done)
    }

    /// Adds `bytes` to the size of the rows so far, and gives the sum. The budget is charged for no more than one
    /// document's worth, or a request could leave no room for its own next reply.
    fn count(&self, bytes: usize) -> usize {
        let before = self.bytes.fetch_add(bytes, Relaxed);
        if before + bytes > LARGE
            && before < MAX_DOCUMENT
            && let Ok(mut charges) = self.charges.lock()
        {
            charges.push(self.budget.charge(bytes.min(MAX_DOCUMENT - before)));
        }
        before + bytes
    }

    async fn rows(&self, exchange: &mut Exchange<'_>, reply: Reply) -> Result<ArrayBuf> {
        if !reply.body().has("cursor") {
            self.count(reply.body().bytes().len());
            return Ok(array![reply.body()]);
        }
        let mut rows = ArrayBuf::default();
        let has_room = |batch: Doc| {
            rows.extend(batch.values());
            self.count(batch.bytes().len()) <= self.most
        };
        Source::from_reply(0, &reply, false).read(exchange, has_room).await.map(|()| rows)
    }
}
