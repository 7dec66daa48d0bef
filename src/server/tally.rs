//! Request metrics, registered once so that counting is one atomic add.

use std::{sync::OnceLock, time::Instant};

use metrics::{Counter, Histogram, counter, histogram};
use strum::EnumCount;

use crate::{
    command::Kind,
    upstream::{Request, Usage},
};

#[derive(Clone, Copy)]
pub enum Route {
    Relayed,
    Rolling,
}

struct Series {
    requests: Counter,
    errors: Counter,
    duration: Histogram,
}

pub struct Tally([[OnceLock<Series>; 2]; Kind::COUNT]);

impl Tally {
    pub fn new(_slow: std::time::Duration) -> Self {
        Tally(std::array::from_fn(|_| Default::default()))
    }

    pub fn record(
        &self,
        _request: &Request,
        kind: Kind,
        route: Route,
        started: Instant,
        _usage: Usage,
        succeeded: bool,
    ) {
        let series = self.0[kind as usize][route as usize].get_or_init(|| {
            let labels = [("command", kind.into()), ("route", ["relayed", "rolling"][route as usize])];
            Series {
                requests: counter!("mongoroll_requests_total", &labels),
                errors: counter!("mongoroll_request_errors_total", &labels),
                duration: histogram!("mongoroll_request_duration_seconds", &labels),
            }
        });
        series.requests.increment(1);
        series.duration.record(started.elapsed());
        if !succeeded {
            series.errors.increment(1);
        }
    }
}
