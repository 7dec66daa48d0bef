//! Running one command for each period, side by side where the proxy can open more sockets.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::{join, join_all};

use super::source::Source;
use crate::{
    upstream::{Exchange, Fault, Role, Upstream},
    value::{ArrayBuf, DocBuf},
};

/// The most sockets that one request uses.
const LANES: usize = 4;

/// The work that the lanes share.
struct Fan<'c> {
    commands: &'c [DocBuf],
    next: AtomicUsize,
    bytes: AtomicUsize,
    most: usize,
}

impl Fan<'_> {
    /// Takes commands until none is left. Gives each one's place and rows.
    async fn lane(&self, exchange: &mut Exchange<'_>) -> Result<Vec<(usize, ArrayBuf)>, Fault> {
        let mut done = Vec::new();
        loop {
            let at = self.next.fetch_add(1, Relaxed);
            let Some(command) = self.commands.get(at).filter(|_| self.bytes.load(Relaxed) <= self.most) else {
                return Ok(done);
            };
            let rows = self.rows(exchange, command.clone()).await;
            done.push((at, rows.inspect_err(|_| self.next.store(self.commands.len(), Relaxed))?));
        }
    }

    async fn rows(&self, exchange: &mut Exchange<'_>, command: DocBuf) -> Result<ArrayBuf, Fault> {
        let reply = exchange.run(Role::Read, command).await?;
        if !reply.body().has("cursor") {
            self.bytes.fetch_add(reply.body().bytes().len(), Relaxed);
            return Ok(crate::array![reply.body()]);
        }
        let (mut source, mut rows) = (Source::from_reply(0, &reply, false), ArrayBuf::default());
        loop {
            let batch = source.batch();
            rows.extend(batch.values());
            if self.bytes.fetch_add(batch.bytes().len(), Relaxed) + batch.bytes().len() > self.most || !source.is_open()
            {
                return source.kill(exchange).await.map(|()| rows);
            }
            source.refill(exchange, None, false).await?;
        }
    }
}

/// How many sockets a request for `commands` periods may use.
pub async fn lanes(upstream: &Upstream, exchange: &mut Exchange<'_>, commands: usize) -> Result<usize, Fault> {
    let request = exchange.request;
    let may_spread = commands > 1 && !request.in_transaction() && !request.reads_snapshot();
    Ok(if may_spread && upstream.is_own_user(exchange.link).await? { commands.min(LANES) } else { 1 })
}

/// The rows of all `commands`, in their order; none if they come to more than `most` bytes. A reply
/// that has no cursor is one row.
pub async fn fan_out(
    upstream: &Upstream,
    exchange: &mut Exchange<'_>,
    commands: &[DocBuf],
    most: usize,
) -> Result<Option<ArrayBuf>, Fault> {
    let fan = Fan { commands, next: AtomicUsize::new(0), bytes: AtomicUsize::new(0), most };
    let lanes = lanes(upstream, exchange, commands.len()).await?;
    let (request, member, namespace, deadline) =
        (exchange.request, exchange.link.member.clone(), exchange.namespace.clone(), exchange.deadline);
    let beside = |_| async {
        let Some(mut spare) = upstream.lend(&member).await else { return Ok(Vec::new()) };
        let mut exchange = Exchange::new(&mut spare.link, request);
        (exchange.namespace, exchange.deadline) = (namespace.clone(), deadline);
        let done = fan.lane(&mut exchange).await;
        if !matches!(done, Err(Fault::Io(_))) {
            upstream.give_back(spare);
        }
        done
    };
    let (own, others) = join(fan.lane(exchange), join_all((1..lanes).map(beside))).await;
    let mut done = own?;
    for other in others {
        let other = other?;
        exchange.touch(other.len());
        done.extend(other);
    }
    done.sort_by_key(|(at, _)| *at);
    Ok((fan.bytes.into_inner() <= most).then(|| done.iter().flat_map(|(_, rows)| rows.as_doc().values()).collect()))
}
