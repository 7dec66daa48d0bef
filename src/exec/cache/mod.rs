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
use super::{Call, Result, fanout};
use crate::{
    catalog::{Generation, Generations},
    doc,
    model::Period,
    plan::{
        Routing,
        cache::{Horizon, Key, Reader, Uncached, keys},
        read::FanOut,
    },
    value::{ArrayBuf, Doc, DocBuf, ValueBuf, filter::no_match},
};

/// A read that waits longer for the generations does without the cache.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long a command goes without the cache once its result was too large for it.
const TOO_LARGE_PAUSE: Duration = Duration::from_secs(600);
/// With this many documents in closed periods, caching starts at a collection's first read of them, and not at a repeat.
const MANY_DOCUMENTS: i64 = 100_000;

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
    let Ok(keys) = keys_for(call, routing, plan).await? else { return Ok(None) };
    let (cache, cacheable) = (&call.proxy.cache, keys.iter().flatten().count());
    let cutoffs = routing.periods(&plan.periods).into_iter().map(|period| routing.cutoff(period));
    let parts = keys
        .iter()
        .zip(cutoffs)
        .map(|(key, cutoff)| key.map_or(Part::Read, |key| cache.look_up(&key, cutoff)))
        .collect();
    let mut read = CachedRead { routing, plan, further, keys, parts, most: most.min(cache.capacity / 4) };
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

/// For `explain`: whether each of the plan's periods would be answered from the cache, or why it is not cached.
pub async fn verdicts(call: &mut Call<'_>, routing: &Routing, plan: &FanOut) -> Result<Vec<Result<bool, Uncached>>> {
    let keys = keys_for(call, routing, plan).await?.unwrap_or_else(|cause| vec![Err(cause); plan.periods.len()]);
    if routing.layout.marks_since.is_some() && !routing.layout.is_cached {
        let cause = "caching begins once older cursors and transactions have ended, and no dead proxy's write is due";
        return Ok(vec![Err(cause); keys.len()]);
    }
    let is_cached = routing.layout.is_cached && keys.iter().any(Result::is_ok);
    let now = if is_cached { generations(call, routing).await } else { None };
    let verdict = |(key, period): (Result<Key, Uncached>, &Period)| {
        let (entry, Some(now)) = (call.proxy.cache.held(&key?, routing.cutoff(period)), &now) else { return Ok(false) };
        let generation = now.of(&routing.layout, period).ok_or("it is being written to")?;
        Ok(entry.is_some_and(|entry| entry.generation == generation))
    };
    Ok(keys.into_iter().zip(routing.periods(&plan.periods)).map(verdict).collect())
}

type Keys = Vec<Result<Key, Uncached>>;

async fn keys_for(call: &mut Call<'_>, routing: &Routing, plan: &FanOut) -> Result<Result<Keys, Uncached>> {
    if call.proxy.cache.capacity == 0 {
        return Ok(Err("cache_mb is 0"));
    }
    let Some(term) = call.proxy.catalog.term() else { return Ok(Err("the proxy has no lease")) };
    let (user, member) = (call.exchange.link.user().await?, call.exchange.link.member.name());
    let concern = call.request().read_concern.and_then(|concern| concern.as_doc()).unwrap_or(Doc::EMPTY);
    Ok(keys(routing, call.context(), plan, &Reader { user: &user, member: &member, concern, term }))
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

/// One read of several periods. `keys` and `parts` go with the plan's periods.
struct CachedRead<'r> {
    routing: &'r Routing,
    plan: &'r FanOut,
    further: &'r [DocBuf],
    keys: Keys,
    parts: Vec<Part>,
    most: usize,
}

impl CachedRead<'_> {
    fn period(&self, at: usize) -> &Period {
        &self.routing.layout.periods[self.plan.periods[at]]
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
        let zones =
            (0..self.keys.len()).filter(|at| self.keys[*at].is_ok()).filter_map(|at| self.period(at).zone.as_ref());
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
        // One period is always read, so that the database authorises and judges the request, and gives its time.
        if let [.., last] = &mut self.parts[..]
            && self.keys.iter().all(Result::is_ok)
            && matches!(last, Part::Held(_))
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
            (0..self.parts.len()).for_each(|at| self.leave_out(call, at, TOO_LARGE_PAUSE));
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

    /// The rows of each period that is not held; none if they are too many. A period whose documents are about to expire
    /// is not to be kept after all.
    async fn read_others(&mut self, call: &mut Call<'_>) -> Result<Option<Vec<ArrayBuf>>> {
        let (scan, parts) = (&self.plan.scan, self.parts.iter().enumerate());
        let others =
            parts.clone().filter(|(_, part)| !matches!(part, Part::Held(_))).map(|(at, _)| self.plan.periods[at]);
        let mut commands =
            FanOut { scan: scan.clone(), periods: others.collect(), unites: false }.commands(self.routing, 1);
        commands.extend_from_slice(self.further);
        let filled = parts.filter(|(_, part)| matches!(part, Part::Fill));
        let probed: Vec<_> = filled.filter_map(|(at, _)| Some((at, self.horizon(at)?))).collect();
        let probe =
            |(at, horizon): &(usize, Horizon)| horizon.probe(self.routing, self.period(*at), scan.arguments.as_doc());
        commands.extend(probed.iter().map(probe));
        let Some(mut rows) = fanout::apart(call, &commands, self.most).await? else { return Ok(None) };
        for (reply, (at, horizon)) in rows.split_off(rows.len() - probed.len()).iter().zip(probed) {
            if reply.as_doc().docs().next().and_then(|count| count.int("n")) != Some(0) {
                self.leave_out(call, at, Duration::from_millis(horizon.length().unsigned_abs()));
            }
        }
        Ok(Some(rows))
    }

    /// Has one period go without the cache, in this read and for a while.
    fn leave_out(&mut self, call: &Call, at: usize, length: Duration) {
        self.keys[at].iter().for_each(|key| call.proxy.cache.pause(key, length));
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
            match (part, self.keys[at].ok().zip(generation)) {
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
