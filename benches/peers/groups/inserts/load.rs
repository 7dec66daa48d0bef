//! The clients of one measurement, and its figures.

use std::thread;
use std::time::{Duration, Instant};

use bson::{DateTime, doc};

use super::sample::Sample;
use super::site::{PERIOD, Site, Store};
use super::winston;
use crate::clock::sleep_until;
use crate::command::{Command, Role};
use crate::connection::Connection;
use crate::dataset::Dataset;
use crate::measure::in_parallel;
use crate::procfs::CpuClock;
use crate::rounds::p99_millis;

/// With `w: 0`, a client pings after this many inserts. Otherwise it would only measure the buffers of sockets.
const UNACKNOWLEDGED_RUN: usize = 20;
/// The documents of this last part of a run are counted afterwards.
const CHECKED: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
pub enum Concern {
    Majority,
    One,
    None,
    /// The server's default, and no `txnNumber`.
    NotRetryable,
}

#[derive(Clone, Copy)]
pub enum Load {
    Commands { connections: usize, batch: usize, concern: Concern },
    Winston { loggers: usize },
}

pub struct Outcome {
    pub inserted_per_second: f64,
    pub removed_per_second: f64,
    pub p99_millis: f64,
    pub cpu_micros: f64,
    pub group_size: f64,
}

impl Load {
    pub fn is_available(self) -> bool {
        !matches!(self, Self::Winston { .. }) || winston::is_installed()
    }

    /// Fills a new collection for a period, and then measures for `length`.
    pub async fn measure(
        self,
        site: &Site,
        store: Store,
        number: usize,
        events: &Dataset,
        length: Duration,
    ) -> Outcome {
        let (prefix, is_log) =
            (if store == Store::Rolling { "rolling_" } else { "" }, matches!(self, Self::Winston { .. }));
        let collection = format!("{prefix}{}{number}", if is_log { "log" } else { &events.name });
        if !is_log {
            site.create(store, &collection);
            // The first insert waits for the first period.
            let first = Command { role: Role::Plain, ..Command::insert(&collection, events.new_documents(1)) };
            Connection::open(site.address(store)).run(first);
        }
        let groups = async || {
            (site.proxy.metric("insert_group_size_sum").await, site.proxy.metric("insert_group_size_count").await)
        };
        let before = groups().await;
        let (from, start) = (DateTime::now().saturating_add_duration(PERIOD), Instant::now() + PERIOD);
        let (address, until) = (site.address(store), from.saturating_add_duration(length));
        let (samples, (cpu, growth)) = thread::scope(|scope| {
            let clients = scope.spawn(|| match self {
                Self::Winston { loggers } => winston::run(address, &collection, loggers, until),
                Self::Commands { connections, batch, concern } => {
                    let client = Client { collection: &collection, events, batch, concern };
                    in_parallel(0..connections, |_| client.run(address, until)).into_iter().flatten().collect()
                }
            });
            sleep_until(start);
            let clocks: Vec<_> = site.processes().into_iter().map(CpuClock::start).collect();
            let stored = site.stored();
            sleep_until(start + length);
            let figures = (clocks.iter().map(CpuClock::elapsed).sum::<Duration>(), site.stored() - stored);
            (clients.join().expect("only right answers"), figures)
        });
        let since = |time: DateTime| samples.iter().filter(move |sample| sample.sent >= time);
        let documents = |time| since(time).map(|sample| sample.documents).sum::<usize>();
        let last = until.saturating_add_millis(-(CHECKED.as_millis() as i64));
        let filter = doc! { if is_log { "timestamp" } else { "ts" }: { "$gte": last } };
        assert!(
            Connection::open(address).count(&collection, filter) >= documents(last) as u64,
            "documents are missing"
        );
        site.discard(store, &collection);

        let (inserted, after) = (documents(from) as f64, groups().await);
        Outcome {
            inserted_per_second: inserted / length.as_secs_f64(),
            removed_per_second: if store == Store::TimeSeries {
                0.0
            } else {
                (inserted - growth) / length.as_secs_f64()
            },
            p99_millis: p99_millis(since(from).map(|sample| sample.took)),
            cpu_micros: cpu.as_secs_f64() * 1e6 / inserted,
            group_size: (after.0 - before.0) / (after.1 - before.1),
        }
    }
}

struct Client<'a> {
    collection: &'a str,
    events: &'a Dataset,
    batch: usize,
    concern: Concern,
}

impl Client<'_> {
    fn run(&self, address: &str, until: DateTime) -> Vec<Sample> {
        let (mut connection, mut samples) = (Connection::open(address), Vec::new());
        while let Some(sent) = Some(DateTime::now()).filter(|now| *now < until) {
            let (unacknowledged, awaited) = match self.concern {
                Concern::None => (UNACKNOWLEDGED_RUN, Command::admin(doc! { "ping": 1 })),
                _ => (0, self.insert()),
            };
            let (awaited, start) = (connection.encode(awaited), Instant::now());
            for _ in 0..unacknowledged {
                let insert = connection.encode(self.insert());
                connection.send_unacknowledged(insert);
            }
            connection.send(&awaited);
            samples.push(Sample { sent, took: start.elapsed(), documents: self.batch * unacknowledged.max(1) });
        }
        samples
    }

    fn insert(&self) -> Command {
        let mut insert = Command::insert(self.collection, self.events.new_documents(self.batch));
        match self.concern {
            Concern::Majority => insert.body.insert("writeConcern", doc! { "w": "majority" }),
            Concern::One => insert.body.insert("writeConcern", doc! { "w": 1 }),
            Concern::None => insert.body.insert("writeConcern", doc! { "w": 0 }),
            Concern::NotRetryable => insert.body.remove("writeConcern"),
        };
        let is_retryable = matches!(self.concern, Concern::Majority | Concern::One);
        Command { role: if is_retryable { Role::RetryableWrite } else { Role::Plain }, ..insert }
    }
}
