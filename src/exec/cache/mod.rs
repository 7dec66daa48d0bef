//! The cache of what closed periods give for a count, a `distinct` or a partial `$group`.
//!
//! [`crate::plan::cache`] says what may be cached. A cached result is used only if the catalog, read during the request,
//! shows its period unmarked and at the generation at which the result was made.

mod lru;
mod store;

use std::{sync::Arc, time::Duration};

use futures_util::future::join;

pub use self::store::Cache;
use self::store::{Entry, Part};
use super::{Call, Result, authorise::NO_SUCH_COLLECTION, fanout};
use crate::{
    catalog::{Generation, Generations},
    doc,
    model::Period,
    plan::{
        Routing,
        cache::{Horizon, Piece, Reader, Uncached, pieces},
        read::{FanOut, Scan},
    },
    upstream::Fault,
    value::{ArrayBuf, Doc, DocBuf, ValueBuf, filter::no_match},
    wire::Code,
};

/// A read that waits longer for the generations does without the cache.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long a command goes without the cache once its result was too large, or its user lacked rights.
const LONG_PAUSE: Duration = Duration::from_secs(600);
/// With this many documents in closed periods, caching starts at a collection's first read of them, and not at a repeat.
const MANY_DOCUMENTS: i64 = 100_000;
const STARTING: Uncached =
    "caching begins once older cursors and transactions have ended, and no dead proxy's write is due";

/// Turns the rows of adjacent periods into fewer that stand for them, if it can.
pub type Merge<'m> = &'m (dyn Fn(Doc) -> Option<ArrayBuf> + Sync);

/// The rows of `plan` in the order of its periods, with those of runs of cached periods merged.
///
/// None if the cache is of no use for it now, or if the rows come to more than `most` bytes. The caller then reads as it
/// would without a cache.
pub async fn rows(
    call: &mut Call<'_>,
    routing: &Routing,
    plan: &FanOut,
    merge: Merge<'_>,
    most: usize,
) -> Result<Option<ArrayBuf>> {
    rows_with(call, routing, plan, &[], merge, most).await
}

/// As [`rows`], followed by the rows of `further` commands, which are sent in the same round trip and never cached.
pub async fn rows_with(
    call: &mut Call<'_>,
    routing: &Routing,
    plan: &FanOut,
    further: &[DocBuf],
    merge: Merge<'_>,
    most: usize,
) -> Result<Option<ArrayBuf>> {
    let Ok(pieces) = pieces_of(call, routing, plan).await? else { return Ok(None) };
    let (cache, cacheable) = (&call.proxy.cache, pieces.iter().filter(|piece| piece.keys.is_ok()).count());
    let (parts, most) = (cache.look_up(routing, &pieces), most.min(cache.capacity / 4));
    let mut read = CachedRead { routing, scan: &plan.scan, further, pieces, parts, most };
    let rows = match routing.layout.is_cached {
        true => Box::pin(read.run(call, merge)).await?,
        false => Box::pin(read.start_caching(call)).await.map(|()| None)?,
    };
    let hits = if rows.is_some() { read.hits() } else { 0 };
    metrics::counter!("mongoroll_cache_hits_total").increment(hits as u64);
    metrics::counter!("mongoroll_cache_misses_total").increment((cacheable - hits) as u64);
    metrics::gauge!("mongoroll_cache_bytes").set(cache.bytes() as f64);
    Ok(rows.map(|parts| parts.iter().flat_map(|rows| rows.as_doc().values()).collect()))
}

/// A period's position, and whether the cache has its result or why it does not take it.
pub type Verdict = (usize, Result<bool, Uncached>);

/// For `explain`: the verdict on each of the plan's periods. One that is read in two pieces goes by the larger.
pub async fn verdicts(call: &mut Call<'_>, routing: &Routing, plan: &FanOut) -> Result<Vec<Verdict>> {
    let is_starting = routing.layout.marks_since.is_some() && !routing.layout.is_cached;
    let pieces =
        match pieces_of(call, routing, plan).await?.and_then(|all| if is_starting { Err(STARTING) } else { Ok(all) }) {
            Ok(pieces) => pieces,
            Err(cause) => return Ok(plan.periods.iter().map(|at| (*at, Err(cause))).collect()),
        };
    let now = if routing.layout.is_cached { generations(call, routing).await } else { None };
    let verdict = |piece: &Piece| {
        let period = &routing.layout.periods[piece.period];
        let entry = call.proxy.cache.held(&piece.keys?.result, routing.cutoff(period));
        let Some(now) = &now else { return Ok(false) };
        let generation = now.of(&routing.layout, period).ok_or("it is being written to")?;
        Ok(entry.is_some_and(|entry| entry.generation == generation))
    };
    let larger = pieces.chunk_by(|one, next| one.period == next.period).filter_map(<[_]>::last);
    Ok(larger.map(|piece| (piece.period, verdict(piece))).collect())
}

async fn pieces_of(call: &mut Call<'_>, routing: &Routing, plan: &FanOut) -> Result<Result<Vec<Piece>, Uncached>> {
    if call.proxy.cache.capacity == 0 {
        return Ok(Err("cache_mb is 0"));
    }
    let Some(term) = call.proxy.catalog.term() else { return Ok(Err("the proxy has no lease")) };
    let (user, member) = (call.exchange.link.user().await?, call.exchange.link.member.name());
    let concern = call.request().read_concern.and_then(|concern| concern.as_doc()).unwrap_or(Doc::EMPTY);
    Ok(pieces(routing, call.context(), plan, &Reader { user: &user, member: &member, concern, term }))
}

/// Reads the generations as the request sees the periods. The future does not borrow `call`, which can read meanwhile.
fn generations<'r>(call: &Call, routing: &'r Routing) -> impl Future<Output = Option<Generations>> + use<'r> {
    let (catalog, exchange) = (call.proxy.catalog.clone(), &call.exchange);
    let (member, concern) = (exchange.link.member.clone(), exchange.read_concern.clone());
    let limit =
        exchange.time_left().map_or(Duration::ZERO, |left| left.map_or(PATIENCE, |left| PATIENCE.min(left / 2)));
    async move {
        let read = catalog.generations(&routing.layout, &member, concern.as_ref().map(ValueBuf::as_value), limit).await;
        read.inspect_err(|error| tracing::debug!("reading without the cache: {error:#}")).ok()
    }
}

/// One read of several periods. `parts` says what is done about each of its `pieces`.
struct CachedRead<'r> {
    routing: &'r Routing,
    scan: &'r Scan,
    further: &'r [DocBuf],
    pieces: Vec<Piece>,
    parts: Vec<Part>,
    most: usize,
}

impl CachedRead<'_> {
    fn period(&self, at: usize) -> &Period {
        &self.routing.layout.periods[self.pieces[at].period]
    }

    fn hits(&self) -> usize {
        self.parts.iter().filter(|part| matches!(part, Part::Held(_))).count()
    }

    fn fills(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Fill))
    }

    fn generation(&self, at: usize, generations: Option<&Generations>) -> Option<Generation> {
        generations?.of(&self.routing.layout, self.period(at))
    }

    /// Comes before any work under the proxy's own rights, unless this user has read these periods already.
    async fn authorise(&self, call: &mut Call<'_>) -> Result<()> {
        call.authorise(doc! { "find": &self.period(0).name, "filter": no_match() }, &[]).await
    }

    /// Until a collection is cached, its writers set no marks. They are told to in the background.
    async fn start_caching(&self, call: &mut Call<'_>) -> Result<()> {
        let (namespace, starting) = (self.routing.layout.namespace.clone(), call.proxy.cache.starting.clone());
        let cacheable = (0..self.pieces.len()).filter(|at| self.pieces[*at].keys.is_ok());
        let zones = cacheable.filter_map(|at| self.period(at).zone.as_ref());
        let is_worthwhile = self.fills() || zones.map(|zone| zone.documents).sum::<i64>() >= MANY_DOCUMENTS;
        if !is_worthwhile || starting.lock().contains(&namespace) {
            return Ok(());
        }
        self.authorise(call).await?;
        let catalog = call.proxy.catalog.clone();
        if starting.lock().insert(namespace.clone()) {
            tokio::spawn(async move {
                let outcome = catalog.start_caching(&namespace).await;
                if !matches!(outcome, Ok(true)) {
                    tracing::debug!(%namespace, "results are not cached yet: {outcome:?}");
                    tokio::time::sleep(catalog.lease_length()).await;
                }
                starting.lock().remove(&namespace);
            });
        }
        Ok(())
    }

    async fn run(&mut self, call: &mut Call<'_>, merge: Merge<'_>) -> Result<Option<Vec<Arc<ArrayBuf>>>> {
        // One piece is always read, so that the database judges the request.
        if self.hits() == self.parts.len()
            && let Some(last) = self.parts.last_mut()
        {
            *last = Part::Read;
        }
        let (now, read) = match (self.hits(), self.fills()) {
            (0, false) => return Ok(None),
            // Mostly nothing has changed, so the other periods are read meanwhile.
            (_, false) => {
                let (now, read) = join(generations(call, self.routing), self.read_others(call)).await;
                (now, Some(read?))
            }
            (hits, true) => {
                if hits == 0 {
                    self.authorise(call).await?;
                }
                (generations(call, self.routing).await, None)
            }
        };
        let hits = self.hits();
        self.check(call, now.as_ref());
        let read = match read {
            Some(read) if self.hits() == hits => read,
            _ if self.hits() == 0 && !self.fills() => return Ok(None),
            _ => self.read_others(call).await?,
        };
        let rows = match read {
            Some(read) => Some(self.assemble(call, read, now.as_ref(), merge).await),
            None => None,
        };
        let rows = rows.filter(|rows| rows.iter().map(|rows| rows.size()).sum::<usize>() <= self.most);
        if rows.is_none() {
            (0..self.parts.len()).for_each(|at| self.leave_out(call, at, LONG_PAUSE));
        }
        Ok(rows)
    }

    /// Gives up the results that are out of date, and leaves out the periods that are marked.
    fn check(&mut self, call: &Call, now: Option<&Generations>) {
        for at in 0..self.parts.len() {
            match (&self.parts[at], self.generation(at, now)) {
                (Part::Read, _) => {}
                (Part::Held(entry), Some(generation)) if entry.generation == generation => {}
                (_, Some(_)) => self.parts[at] = Part::Fill,
                (_, None) => self.leave_out(call, at, call.proxy.catalog.mark_linger()),
            }
        }
    }

    fn horizon(&self, at: usize) -> Option<Horizon> {
        Horizon::of(self.routing, self.period(at))
    }

    /// The rows of each piece that is not held; none if they are too many, or if the user has lost rights. A period
    /// whose documents are about to expire is not to be kept after all.
    async fn read_others(&mut self, call: &mut Call<'_>) -> Result<Option<Vec<ArrayBuf>>> {
        let (routing, parts) = (self.routing, self.parts.iter().enumerate());
        let others = parts.clone().filter(|(_, part)| !matches!(part, Part::Held(_)));
        let scan = |at: usize| self.pieces[at].scan.as_ref().unwrap_or(self.scan);
        let mut commands: Vec<_> = others.map(|(at, _)| scan(at).for_all_rows(routing, self.period(at))).collect();
        commands.extend_from_slice(self.further);
        let filled = parts.filter(|(_, part)| matches!(part, Part::Fill));
        let probed: Vec<_> = filled.filter_map(|(at, _)| Some((at, self.horizon(at)?))).collect();
        let (read, options) = (commands.len(), self.scan.arguments.as_doc());
        commands.extend(probed.iter().map(|(at, horizon)| horizon.probe(routing, self.period(*at), options)));
        // The right to read a collection that does not exist is one on the whole database, held periods included.
        let checks_rights = self.hits() > 0 && !call.proxy.catalog.upstream.is_anonymous;
        commands.extend(checks_rights.then(|| doc! { "count": NO_SUCH_COLLECTION }));
        let rows = match fanout::apart(call, &commands, self.most).await {
            Err(Fault::Refused(refusal)) if checks_rights && Code::Unauthorized.is_in(refusal.0.as_doc()) => None,
            rows => rows?,
        };
        let Some(mut rows) = rows else { return Ok(None) };
        for (reply, (at, horizon)) in rows.split_off(read).iter().zip(probed) {
            if reply.as_doc().docs().next().and_then(|count| count.int("n")) != Some(0) {
                self.leave_out(call, at, Duration::from_millis(horizon.length().unsigned_abs()));
            }
        }
        Ok(Some(rows))
    }

    /// Has one piece go without the cache, in this read and for a while.
    fn leave_out(&mut self, call: &Call, at: usize, length: Duration) {
        self.pieces[at].keys.iter().for_each(|keys| call.proxy.cache.pause(&keys.result, length));
        self.parts[at] = Part::Read;
    }

    /// Keeps what has been `read` of the periods that have not changed since `before`, and puts all rows in order.
    async fn assemble(
        &self,
        call: &mut Call<'_>,
        read: Vec<ArrayBuf>,
        before: Option<&Generations>,
        merge: Merge<'_>,
    ) -> Vec<Arc<ArrayBuf>> {
        let after = if self.fills() { generations(call, self.routing).await } else { None };
        // A rollback can bring an old generation back, but it also closes the member's sockets.
        let after = after.filter(|_| call.exchange.link.is_quiet());
        let (cache, mut read) = (&call.proxy.cache, read.into_iter());
        let resolve = |(at, part): (usize, &Part)| {
            let generation =
                self.generation(at, after.as_ref()).filter(|after| self.generation(at, before) == Some(*after));
            match (part, self.pieces[at].keys.ok().map(|keys| keys.result).zip(generation)) {
                (Part::Held(entry), _) => Ok(entry.clone()),
                (Part::Fill, Some((key, generation))) => {
                    Ok(cache.keep(key, &read.next().unwrap_or_default(), generation, self.horizon(at)))
                }
                _ => Err(Arc::new(read.next().unwrap_or_default())),
            }
        };
        let resolved: Vec<Result<Entry, Arc<ArrayBuf>>> = self.parts.iter().enumerate().map(resolve).collect();
        let mut rows = Vec::new();
        for run in resolved.chunk_by(|one, next| one.is_ok() && next.is_ok()) {
            let entries: Vec<_> = run.iter().flatten().collect();
            match (entries.len() > 1).then(|| cache.merged(&entries, merge)).flatten() {
                Some(merged) => rows.push(merged),
                None => {
                    rows.extend(run.iter().map(|part| part.as_ref().map_or_else(Arc::clone, |kept| kept.rows.clone())))
                }
            }
        }
        rows.extend(read.map(Arc::new));
        rows
    }
}
