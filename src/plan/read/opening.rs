//! Which periods a merge opens next, and in which commands.
//!
//! A period that is opened for nothing costs the server work, and one that is opened late costs a round trip. So periods
//! that are sure to be needed are opened together. Others join them as far as the rows so far suggest, and sooner
//! where the server is far away or has an index that makes them cheap.

use std::time::Duration;

use super::{FIRST_BATCH, Matches, MergePlan, Order};
use crate::{
    doc,
    model::Distance,
    plan::{Routing, pipeline},
    value::DocBuf,
};

/// The most periods that are opened at once.
pub(super) const AT_ONCE: usize = 128;
/// The most that are opened for each one that has proved sparse, where all will be read.
const PER_SPARSE: usize = 32;
/// How many more are opened for each one so far, where opening one for nothing costs little.
const QUICK_GROWTH: usize = 8;
/// Up to this many periods, a command for each costs less than a union.
const PIPELINED: usize = 3;
/// A period with fewer rows than this costs more in its round trip than in its rows.
const FEW_ROWS: usize = 100;
/// The most rows of a union that the proxy sorts.
pub const SORTED_HERE: usize = 1000;
/// What the server spends on a branch of a union, and on each of its rows.
const BRANCH_COST: Duration = Duration::from_micros(35);
const ROW_COST: Duration = Duration::from_micros(1);
/// Periods that may not be needed add at most this part of a round trip.
const SPARE_SHARE: f64 = 0.125;

/// What a merge has learnt from the periods that it has opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub opened: usize,
    /// The rows of those that gave all their rows at once.
    received: usize,
    /// The rows that it has given or skipped.
    pub taken: usize,
    /// How many periods in a row have had few rows, or none.
    sparse: usize,
}

impl Progress {
    /// Notes that so many `periods` were opened. `rows` is their number of rows, if all came at once.
    pub fn note_opened(&mut self, periods: usize, rows: Option<usize>) {
        (self.opened, self.received) = (self.opened + periods, self.received + rows.unwrap_or(0));
        self.sparse = if rows.is_some_and(|rows| rows < FEW_ROWS * periods) { self.sparse + periods } else { 0 };
    }

    /// Whether `count` periods like those so far have at most half as many rows as the proxy would sort.
    fn expects_few_rows(self, count: usize) -> bool {
        self.sparse > 0 && 2 * self.received * count <= SORTED_HERE * self.opened
    }
}

/// How to open several periods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opening {
    /// A command for each, pipelined.
    Each,
    /// One union, whose rows come in the order of the merge.
    Union,
    /// One union of each period's sorted rows, which the proxy sorts. If they are more than [`SORTED_HERE`], the
    /// periods must be opened in another way.
    UnsortedUnion,
}

/// How many periods to try next in a search that may end at any, after `tried` of them. The work that is wasted is
/// at most a multiple of what was needed.
pub fn next_step(tried: usize, is_cheap: bool) -> usize {
    (tried * if is_cheap { QUICK_GROWTH } else { 1 }).clamp(1, AT_ONCE)
}

/// How many periods of `rows` each cost only a small part of a round trip.
fn spare(distance: Distance, rows: usize) -> usize {
    let each = BRANCH_COST + ROW_COST * rows.min(1 << 20) as u32;
    if distance.is_far() { (distance.0.div_duration_f64(each) * SPARE_SHARE) as usize } else { 0 }
}

impl MergePlan {
    /// How many of the next periods must be opened before any row can be given.
    pub fn required(&self, routing: &Routing) -> usize {
        let Some(order) = &self.order else { return 1 };
        let unbounded = self.periods.iter().take(AT_ONCE).take_while(|at| self.bound(routing, **at).is_none()).count();
        // Going up, the rows of the open period are likely to come last.
        (unbounded + usize::from(!order.descends())).clamp(1, self.periods.len().max(1))
    }

    /// How to open the next periods, and how many, when `wanted` rows are to be taken. `limit` is the most rows that
    /// one period needs to give.
    pub fn opening(
        &self,
        routing: &Routing,
        progress: Progress,
        distance: Distance,
        wanted: usize,
        limit: Option<i64>,
    ) -> (Opening, usize) {
        let before_landing = self.periods.iter().take(AT_ONCE).take_while(|at| Some(**at) != self.landing).count();
        let most = before_landing.min(self.at_once).max(1);
        let width = |count: usize| count.clamp(1, most);
        let may_unite = |count| count > 1 && self.union_width > 1 && self.second_looks == 0 && self.scan.may_unite();
        let united = |opening, count: usize| (opening, count.min(self.union_width));
        let likely = self.likely(progress, distance, wanted);
        let Some(order) = &self.order else {
            // The server reads a branch only when it comes to it, so a wide union wastes little.
            let lazy = width(self.worth_uniting(progress, distance, limit).max(likely));
            return match may_unite(lazy) && (lazy > PIPELINED || self.matches != Matches::Few) {
                true => united(Opening::Union, lazy),
                false => (Opening::Each, width(likely)),
            };
        };
        let count = width(likely.max(self.required(routing)));
        if count <= PIPELINED || !may_unite(count) || order.metadata.is_some() {
            return (Opening::Each, count);
        }
        let is_unbounded = self.bound(routing, self.periods[count - 1]).is_none();
        let fits = |limit: usize| limit.saturating_mul(count) <= SORTED_HERE;
        match limit.map(|limit| limit as usize) {
            // While repeats are dropped the server's sort can have no limit, and would leave a cursor to kill.
            Some(limit @ ..=FIRST_BATCH) if is_unbounded && !(self.drops_repeats && fits(limit)) => {
                united(Opening::Union, count)
            }
            Some(limit) if fits(limit) => united(Opening::UnsortedUnion, count),
            _ if distance.is_far() => (Opening::Each, count),
            _ if self.matches == Matches::Few || progress.expects_few_rows(count) => {
                united(Opening::UnsortedUnion, count)
            }
            // A round trip costs little here, and one period shows whether the others will have few rows.
            _ => (Opening::Each, if progress.opened == 0 { 1 } else { count }),
        }
    }

    /// How many periods it probably takes to find `wanted` rows, within what may be wasted if it takes fewer.
    fn likely(&self, progress: Progress, distance: Distance, wanted: usize) -> usize {
        let Progress { opened, taken, .. } = progress;
        // Without a limit every period will be read, unless the client gives up.
        let reads_all = self.window.limit.is_none();
        let spare = if self.is_indexed { spare(distance, if reads_all { 0 } else { wanted }) } else { 0 };
        let step = next_step(opened, self.is_indexed || reads_all || distance.is_far());
        let at_this_rate = || wanted.saturating_mul(opened).div_ceil(taken);
        match self.matches {
            Matches::Few => AT_ONCE,
            // A zone that singles out one period is seldom wrong.
            Matches::One if !distance.is_far() || opened + self.periods.len() <= 2 => 1,
            _ if opened == 0 && self.needed_before == Some(1) => 1,
            _ if opened == 0 => self.needed_before.unwrap_or(1) + spare,
            _ if taken == 0 => step.max(spare),
            _ if taken >= FEW_ROWS * opened && !distance.is_far() => 1,
            _ if self.is_indexed => at_this_rate().saturating_add(spare),
            _ => at_this_rate().min(step),
        }
    }

    /// How many periods an unsorted read takes into one union. A `limit` may be met soon, so then unions grow by steps.
    fn worth_uniting(&self, progress: Progress, distance: Distance, limit: Option<i64>) -> usize {
        let further = match limit {
            // One sparse period proves little: the open one often is, having only just begun.
            Some(_) => progress.sparse.saturating_sub(1) * QUICK_GROWTH,
            None => (progress.sparse * PER_SPARSE).min(PER_SPARSE - 1),
        };
        // A union is slower for each row, so it is not for periods that have proved to have many.
        let is_dense = progress.opened > 0 && progress.sparse == 0;
        1 + further.max(if is_dense { 0 } else { spare(distance, 0) })
    }

    /// The command that opens the next `count` periods in one union.
    pub fn union(
        &self,
        routing: &Routing,
        (opening, count): (Opening, usize),
        limit: Option<i64>,
        batch: usize,
    ) -> DocBuf {
        let mut positions: Vec<_> = self.periods.range(..count).copied().collect();
        let (each, all, batch) = match opening {
            Opening::UnsortedUnion => {
                // The sort is stable, and of equal rows the older comes first, or last going down.
                let is_newest_first = self.order.as_ref().is_some_and(Order::descends) && !self.drops_repeats;
                positions.sort_unstable_by(|a, b| if is_newest_first { b.cmp(a) } else { a.cmp(b) });
                let too_many = SORTED_HERE as i64 + 1;
                (Some(limit.unwrap_or(too_many).min(too_many)), Some(too_many), SORTED_HERE + 2)
            }
            // Repeats are dropped afterwards, so they must not use the limit up.
            _ => (limit, limit.filter(|_| !self.drops_repeats), batch),
        };
        let periods = routing.periods(&positions);
        let mut stages = pipeline::union(routing, &periods, &self.scan.branch(each).unwrap_or_default());
        stages.push(self.order.as_ref().filter(|_| opening == Opening::Union).and_then(Order::stage));
        stages.push(all.map(|limit| doc! { "$limit": limit.max(1) }));
        // A server may keep its cursor open if the batch ends just at the limit.
        self.scan.union_command(periods[0], &stages, batch + usize::from(Some(batch as i64) == all))
    }
}

#[cfg(test)]
mod tests {
    use bson::{Document, doc};

    use super::{Opening::*, *};
    use crate::{
        model::testing::{layout, noon},
        plan::{Context, read::testing::*},
    };

    const NEAR: Distance = Distance(Duration::from_micros(100));
    const FAR: Distance = Distance(Duration::from_millis(20));

    fn thirty_days() -> Routing {
        let index = raw(&doc! { "name": "user", "key": { "user": 1, "ts": 1 } });
        Routing::new(layout("retention = '90d'", vec![index], 30).into(), noon(29))
    }

    /// How the read goes on once `opened` periods have given `rows` each, of which it has taken all.
    fn next(
        context: Context,
        command: &Document,
        distance: Distance,
        (opened, rows): (usize, usize),
    ) -> (Opening, usize) {
        let (routing, mut progress) = (thirty_days(), Progress { taken: opened * rows, ..Progress::default() });
        let mut plan = find(&routing, context, command);
        plan.periods.drain(..opened).for_each(|_| progress.note_opened(1, Some(rows)));
        let limit = plan.window.limit.map(|limit| limit - progress.taken as i64);
        plan.opening(&routing, progress, distance, limit.map_or(FIRST_BATCH, |limit| limit as usize), limit)
    }

    #[test]
    fn periods_that_are_sure_to_be_needed_are_opened_together() {
        let (top, all) =
            (doc! { "sort": { "n": -1 }, "limit": 10 }, doc! { "filter": { "user": 1 }, "sort": { "n": 1 } });
        for (context, command, distance, so_far, expected) in [
            (mongodb(), &top, NEAR, (0, 0), (Union, 30)),
            (mongodb(), &top, FAR, (0, 0), (Union, 30)),
            (transaction(), &top, NEAR, (0, 0), (Each, 30)),
            (documentdb_8(), &top, FAR, (0, 0), (Each, 1)),
            (mongodb(), &doc! { "sort": { "a.b": 1 }, "limit": 10 }, NEAR, (0, 0), (Each, 30)),
            (mongodb(), &all, FAR, (0, 0), (Each, 30)),
            (mongodb(), &all, NEAR, (0, 0), (Each, 1)),
            (mongodb(), &all, NEAR, (1, 2), (UnsortedUnion, 29)),
            (mongodb(), &all, NEAR, (1, 50), (Each, 29)),
            (mongodb(), &doc! { "sort": { "ts": 1 }, "limit": 10 }, NEAR, (0, 0), (Each, 2)),
            (mongodb(), &doc! { "filter": { "_id": { "$in": [1, 150] } } }, NEAR, (0, 0), (Each, 3)),
        ] {
            assert_eq!(
                next(context, command, distance, so_far),
                expected,
                "{command} at {distance:?} after {so_far:?}"
            );
        }
    }

    #[test]
    fn other_periods_are_opened_as_far_as_they_are_likely_to_be_needed_or_cheap() {
        let latest = |filter| doc! { "filter": filter, "sort": { "ts": -1 }, "limit": 20 };
        let (of_user, unindexed) = (latest(doc! { "user": 1 }), latest(doc! { "n": 1 }));
        let one = |filter| doc! { "filter": filter, "limit": 1 };
        for (context, command, distance, so_far, expected) in [
            (mongodb(), &latest(doc! {}), FAR, (0, 0), (Each, 1)),
            (mongodb(), &of_user, NEAR, (0, 0), (Each, 1)),
            (mongodb(), &of_user, NEAR, (1, 10), (Each, 1)),
            (mongodb(), &of_user, NEAR, (1, 1), (UnsortedUnion, 19)),
            (mongodb(), &of_user, FAR, (0, 0), (UnsortedUnion, 30)),
            (mongodb(), &unindexed, FAR, (0, 0), (Each, 1)),
            (mongodb(), &unindexed, NEAR, (2, 0), (Each, 2)),
            (mongodb(), &unindexed, FAR, (1, 0), (UnsortedUnion, 8)),
            (mongodb(), &doc! {}, NEAR, (0, 0), (Each, 1)),
            (mongodb(), &doc! {}, NEAR, (1, 5000), (Each, 1)),
            (mongodb(), &doc! {}, NEAR, (1, 1), (Union, 29)),
            (mongodb(), &doc! { "returnKey": true }, NEAR, (1, 1), (Each, 8)),
            (mongodb(), &one(doc! { "n": 1 }), NEAR, (1, 0), (Each, 1)),
            (mongodb(), &one(doc! { "n": 1 }), NEAR, (2, 0), (Union, 9)),
            (mongodb(), &one(doc! { "n": 1 }), FAR, (0, 0), (Union, 30)),
            (mongodb(), &one(doc! { "$where": "true" }), FAR, (0, 0), (Each, 1)),
            (mongodb(), &one(doc! { "_id": 150 }), FAR, (0, 0), (Each, 1)),
            (transaction(), &one(doc! { "n": 1 }), FAR, (0, 0), (Each, 1)),
            (transaction(), &one(doc! { "user": 1 }), FAR, (0, 0), (Each, 30)),
        ] {
            assert_eq!(
                next(context, command, distance, so_far),
                expected,
                "{command} at {distance:?} after {so_far:?}"
            );
        }
    }

    #[test]
    fn read_opens_as_many_periods_as_others_of_its_shape_needed() {
        let routing = thirty_days();
        let plan = |user, limit| {
            find(&routing, mongodb(), &doc! { "filter": { "user": user }, "sort": { "ts": -1 }, "limit": limit })
        };
        assert!(plan(1, 20).shape.is_some_and(|shape| Some(shape) == plan(2, 20).shape));
        assert_ne!(plan(1, 20).shape, plan(1, 1).shape);
        for (needed, distance, expected) in [(3, NEAR, (Each, 3)), (9, NEAR, (UnsortedUnion, 9)), (1, FAR, (Each, 1))] {
            let plan = MergePlan { needed_before: Some(needed), ..plan(1, 20) };
            assert_eq!(plan.opening(&routing, Progress::default(), distance, 20, Some(20)), expected);
        }
    }
}
