//! Batch inserts, flat out, while the oldest data expires. Expiry works in the background, so the
//! peers cannot take turns: each gets a new mongod and runs until its window is full.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use bson::{Bson, DateTime, doc};

use crate::SCALE;
use crate::command::Command;
use crate::connection::Connection;
use crate::dataset::{Dataset, SMALL, Shape};
use crate::lab::Lab;
use crate::measure::{Peer, quantile};
use crate::procfs::CpuClock;
use crate::report::{print_row, print_table};

const CONNECTIONS: usize = 2;
const BATCH: usize = 500;
/// All three in periods.
const RETENTION: u32 = 4;
const WARM_UP: u32 = RETENTION + 1;
const MEASURED: u32 = 5;

#[derive(Clone, Copy)]
enum Expiry {
    TtlIndex,
    /// The least that a client could do: write to the newest collection, and drop the oldest.
    ByHand,
    Proxy,
}

struct Batch {
    sent: Instant,
    took: Duration,
}

struct Outcome {
    inserted_per_second: f64,
    removed_per_second: f64,
    backlog: f64,
    p99_millis: f64,
    server_micros_per_document: f64,
}

pub async fn run() {
    let period = Duration::from_secs((2.0 * *SCALE).ceil() as u64);
    print_table(
        "Steady ingest",
        &format!(
            "{CONNECTIONS} connections insert batches of {BATCH} events with three secondary \
             indexes. Retention is {:?} and a period {period:?}; the TTL monitor runs every \
             second. Measured for {:?} once expiry has begun. The backlog is what is still stored \
             at the end though older than the retention.",
            period * RETENTION,
            period * MEASURED,
        ),
        &["Inserted/s", "Removed/s", "Backlog", "p99 of a batch, ms", "mongod CPU per insert, µs"],
    );
    let mut ratios = Vec::new();
    for (events, late_share) in [("In order", 0.0), ("5% late", 0.05)] {
        let measure = async |peer, expiry| {
            let outcome = Run::start(expiry, period, late_share).await.measure();
            print_row(
                &format!("{events}: {peer}"),
                &[
                    outcome.inserted_per_second,
                    outcome.removed_per_second,
                    outcome.backlog,
                    outcome.p99_millis,
                    outcome.server_micros_per_document,
                ],
            );
            outcome
        };
        let ttl = measure("TTL index", Expiry::TtlIndex).await;
        let by_hand = measure("rolling by hand", Expiry::ByHand).await;
        let proxy = measure("mongoroll", Expiry::Proxy).await;
        let [to_inserts, to_removals, to_hand] =
            [ttl.inserted_per_second, ttl.removed_per_second, by_hand.inserted_per_second]
                .map(|rate| proxy.inserted_per_second / rate);
        ratios.push((events, [to_inserts, to_removals, to_hand, proxy.p99_millis / ttl.p99_millis]));
    }

    print_table(
        "Steady ingest: mongoroll to its peers",
        "A TTL collection that removes less than it takes is not steady: it grows without bound. \
         The rate that it could keep up lies between its inserts and its removals.",
        &["÷ TTL's inserts", "÷ TTL's removals", "÷ rolling by hand", "p99 ÷ TTL's"],
    );
    for (events, figures) in ratios {
        print_row(events, &figures);
    }
}

struct Run {
    lab: Lab,
    events: Dataset,
    expiry: Expiry,
    period: Duration,
    late_share: f64,
    start: Instant,
}

impl Run {
    async fn start(expiry: Expiry, period: Duration, late_share: f64) -> Self {
        let seconds = |duration: Duration| format!("{}s", duration.as_secs());
        let mut run = Self {
            lab: Lab::with_rule(&seconds(period * RETENTION), &seconds(period)).await,
            events: Dataset::new("events", Shape::Event, 10_000, SMALL),
            expiry,
            period,
            late_share,
            start: Instant::now(),
        };
        let mut ttl = None;
        if let Expiry::TtlIndex = expiry {
            let every_second = doc! { "setParameter": 1, "ttlMonitorSleepSecs": 1 };
            run.lab.connect_directly().run(Command::admin(every_second));
            ttl = Some((period * RETENTION).as_secs() as i64);
        }
        Connection::open(run.peer().address).run(Shape::Event.create_indexes(&run.collection(0), ttl));
        run.start = Instant::now();
        run
    }

    fn measure(&self) -> Outcome {
        let window = self.after(WARM_UP)..self.after(WARM_UP + MEASURED);
        thread::scope(|scope| {
            let writers = [(); CONNECTIONS].map(|()| scope.spawn(|| self.write_until(window.end)));
            if let Expiry::ByHand = self.expiry {
                scope.spawn(|| self.roll_by_hand());
            }
            sleep_until(window.start);
            let (stored_before, server) = (self.stored(), CpuClock::start(self.lab.mongod()));
            sleep_until(window.end);
            let (stored, server) = (self.stored(), server.elapsed());

            let batches: Vec<_> =
                (writers.into_iter()).flat_map(|writer| writer.join().expect("only right answers")).collect();
            let sent_in = |span: Range<Instant>| batches.iter().filter(move |batch| span.contains(&batch.sent));
            let documents = |span| (sent_in(span).count() * BATCH) as f64;
            let inserted = documents(window.clone());
            let removed = stored_before + inserted - stored;
            let in_flight = (2 * CONNECTIONS * BATCH) as f64;
            assert!(removed > in_flight, "nothing expired during the measurement");
            let live = documents(window.end - self.period * RETENTION..window.end);
            let seconds = (self.period * MEASURED).as_secs_f64();
            let millis = sent_in(window.clone()).map(|batch| batch.took.as_secs_f64() * 1e3);
            Outcome {
                inserted_per_second: inserted / seconds,
                removed_per_second: removed / seconds,
                backlog: (stored - live).max(0.0),
                p99_millis: quantile(millis, 0.99),
                server_micros_per_document: server.as_secs_f64() * 1e6 / inserted,
            }
        })
    }

    /// The times must be fresh, so each batch is encoded just before it is sent.
    fn write_until(&self, end: Instant) -> Vec<Batch> {
        let mut connection = Connection::open(self.peer().address);
        let mut batches = Vec::new();
        while Instant::now() < end {
            let documents = (0..BATCH).map(|_| self.events.new_document(self.event_time())).collect();
            let collection = self.collection(self.start.elapsed().div_duration_f64(self.period) as u32);
            let request = connection.encode(Command::insert(&collection, documents));
            let sent = Instant::now();
            connection.send(&request);
            batches.push(Batch { sent, took: sent.elapsed() });
        }
        batches
    }

    /// A late event may be as old as the retention.
    fn event_time(&self) -> DateTime {
        let late = rand::random_bool(self.late_share);
        let age = if late { rand::random_range(Duration::ZERO..self.period * RETENTION) } else { Duration::ZERO };
        DateTime::now().saturating_add_millis(-(age.as_millis() as i64))
    }

    fn roll_by_hand(&self) {
        let mut connection = self.lab.connect_directly();
        for current in 0..WARM_UP + MEASURED {
            sleep_until(self.after(current));
            connection.run(Shape::Event.create_indexes(&self.collection(current + 1), None));
            if let Some(expired) = current.checked_sub(RETENTION + 1) {
                connection.run(Command::new(doc! { "drop": self.collection(expired) }));
            }
        }
    }

    fn peer(&self) -> Peer<'_> {
        match self.expiry {
            Expiry::TtlIndex | Expiry::ByHand => self.lab.plain(&self.events),
            Expiry::Proxy => self.lab.rolling(&self.events),
        }
    }

    /// What the client writes to in the given period of the run.
    fn collection(&self, period: u32) -> String {
        match self.expiry {
            Expiry::ByHand => format!("{}_{period}", self.peer().collection),
            Expiry::TtlIndex | Expiry::Proxy => self.peer().collection,
        }
    }

    fn after(&self, periods: u32) -> Instant {
        self.start + self.period * periods
    }

    fn stored(&self) -> f64 {
        match self.lab.connect_directly().run(Command::new(doc! { "dbStats": 1 })).get("objects") {
            Some(&Bson::Int64(count)) => count as f64,
            other => panic!("dbStats counts {other:?} objects"),
        }
    }
}

fn sleep_until(moment: Instant) {
    thread::sleep(moment.saturating_duration_since(Instant::now()));
}
