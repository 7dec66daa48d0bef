//! Running one command for each period, side by side where the proxy can open more sockets.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures_util::future::{join, join_all};

use super::{Scan, source::Source};
use crate::{
    model::Period,
    plan::{
        Routing,
        pipeline::{self, Window},
    },
    upstream::{Exchange, Fault, Upstream},
    value::{ArrayBuf, DocBuf},
    wire::Reply,
};

/// The most sockets that one request uses.
const LANES: usize = 4;

/// The most commands that wait on one socket.
const STRIDE: usize = 16;

/// The work that the lanes share.
struct Fan<'c> {
    commands: &'c [DocBuf],
    /// How many a lane sends at once.
    stride: usize,
    next: AtomicUsize,
    bytes: AtomicUsize,
    most: usize,
}

impl Fan<'_> {
    /// Takes commands until none is left. Gives each one's place and rows.
    async fn lane(&self, exchange: &mut Exchange<'_>) -> Result<Vec<(usize, ArrayBuf)>, Fault> {
        let mut done = Vec::new();
        while self.bytes.load(Relaxed) <= self.most {
            let first = self.next.fetch_add(self.stride, Relaxed);
            let commands: Vec<_> = self.commands.iter().skip(first).take(self.stride).cloned().collect();
            if commands.is_empty() {
                break;
            }
            let run = async {
                for (at, reply) in (first..).zip(exchange.run_all(commands).await?) {
                    done.push((at, self.rows(exchange, reply).await?));
                }
                Ok::<_, Fault>(())
            };
            run.await.inspect_err(|_| self.next.store(self.commands.len(), Relaxed))?;
        }
        Ok(done)
    }

    async fn rows(&self, exchange: &mut Exchange<'_>, reply: Reply) -> Result<ArrayBuf, Fault> {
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
    upstream: &Arc<Upstream>,
    exchange: &mut Exchange<'_>,
    commands: &[DocBuf],
    most: usize,
) -> Result<Option<ArrayBuf>, Fault> {
    let lanes = lanes(upstream, exchange, commands.len()).await?;
    // Only commands that open no cursor, since the cursors of those behind a failure would stay open.
    let has_cursors = commands.iter().any(|command| command.as_doc().has("cursor"));
    let stride = if has_cursors { 1 } else { commands.len().div_ceil(lanes).clamp(1, STRIDE) };
    let fan = Fan { commands, stride, next: AtomicUsize::new(0), bytes: AtomicUsize::new(0), most };
    let (request, member, namespace, deadline) =
        (exchange.request, exchange.link.member.clone(), exchange.namespace.clone(), exchange.deadline);
    let beside = |_| async {
        let Some(mut spare) = upstream.lend(&member) else { return Ok((Vec::new(), None)) };
        let mut exchange = Exchange::new(&mut spare.link, request);
        (exchange.namespace, exchange.deadline) = (namespace.clone(), deadline);
        let done = fan.lane(&mut exchange).await.map(|done| (done, exchange.into_reply()));
        if !matches!(done, Err(Fault::Io(_))) {
            upstream.give_back(spare);
        }
        done
    };
    let (own, others) = join(fan.lane(exchange), join_all((1..lanes).map(beside))).await;
    let mut done = own?;
    for other in others {
        let (other, last) = other?;
        last.into_iter().for_each(|reply| exchange.note_reply(reply));
        exchange.touch(other.len());
        done.extend(other);
    }
    done.sort_by_key(|(at, _)| *at);
    Ok((fan.bytes.into_inner() <= most).then(|| done.iter().flat_map(|(_, rows)| rows.as_doc().values()).collect()))
}

impl Scan {
    /// [`fan_out`] of this scan on `periods`. If it `unites` them, each socket gets one `$unionWith`.
    pub async fn fan_out(
        &self,
        upstream: &Arc<Upstream>,
        exchange: &mut Exchange<'_>,
        routing: &Routing,
        periods: &[&Period],
        unites: bool,
        most: usize,
    ) -> Result<Option<ArrayBuf>, Fault> {
        const WHOLE: usize = i32::MAX as usize;
        let commands: Vec<_> = match self.branch(None).filter(|_| unites) {
            Some(branch) => {
                let shares = periods.chunks(periods.len().div_ceil(lanes(upstream, exchange, periods.len()).await?));
                exchange.touch(periods.len() - shares.len());
                shares
                    .map(|share| self.union_command(share[0], pipeline::union(routing, share, &branch), WHOLE))
                    .collect()
            }
            None => {
                periods.iter().map(|period| self.command(routing, period, Window::default(), WHOLE, false)).collect()
            }
        };
        fan_out(upstream, exchange, &commands, most).await
    }
}
