//! Request metrics, registered once so that counting is a few atomic adds.

mod shape;
mod slow;

use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

use metrics::{Counter, Histogram, counter, histogram};
use strum::EnumCount;

use self::slow::SlowLog;
use crate::upstream::{Kind, Request, Usage};

/// Whether the proxy passed a request on as it was, or answered it.
#[derive(Clone, Copy)]
pub enum Route {
    Relayed,
    Rolling,
}

struct Series {
    requests: Counter,
    errors: Counter,
    duration: Histogram,
    overhead: Histogram,
    touched: Counter,
    pruned: Counter,
}

impl Series {
    fn register(kind: Kind, route: Route) -> Self {
        let labels = [("command", kind.into()), ("route", ["relayed", "rolling"][route as usize])];
        let [command, route] = labels;
        Series {
            requests: counter!("mongoroll_requests_total", &labels),
            errors: counter!("mongoroll_request_errors_total", &labels),
            duration: histogram!("mongoroll_request_duration_seconds", &labels),
            overhead: histogram!("mongoroll_request_overhead_seconds", &[route]),
            touched: counter!("mongoroll_periods_touched_total", &[command]),
            pruned: counter!("mongoroll_periods_pruned_total", &[command]),
        }
    }
}

pub struct RequestMetrics {
    series: [[OnceLock<Series>; 2]; Kind::COUNT],
    slow: SlowLog,
}

impl RequestMetrics {
    /// A request that takes longer than `slow` is logged.
    pub fn new(slow: Duration) -> Self {
        RequestMetrics { series: std::array::from_fn(|_| Default::default()), slow: SlowLog::new(slow) }
    }

    pub fn record(&self, request: &Request, route: Route, started: Instant, usage: Usage, succeeded: bool) {
        let kind = request.kind;
        let series = self.series[kind as usize][route as usize].get_or_init(|| Series::register(kind, route));
        let took = started.elapsed();
        let overhead = took.saturating_sub(usage.waited);
        series.requests.increment(1);
        series.duration.record(took);
        series.overhead.record(overhead);
        let counts = [usize::from(!succeeded), usage.touched, usage.pruned];
        let counters = [&series.errors, &series.touched, &series.pruned].into_iter().zip(counts);
        counters.filter(|(_, count)| *count > 0).for_each(|(counter, count)| counter.increment(count as u64));
        // The `getMore` of a change stream or a tailable cursor waits in the database by design.
        if (if kind == Kind::GetMore { overhead } else { took }) > self.slow.threshold {
            self.slow.write(request, took, usage, succeeded);
        }
    }
}
