//! Batch inserts, flat out, while the oldest data expires.
//!
//! Each peer has its own mongod, and one turn in each period, so that it rolls once and drops once
//! in every turn. The proxy's turn begins with the period, as steady writes would. The TTL
//! collection's server is stopped between its turns: it would use those of the others to catch up.

use std::thread;
use std::time::{Duration, Instant};

use bson::{DateTime, doc};

use crate::clock::{next_boundary, sleep_until};
use crate::command::Command;
use crate::dataset::{Dataset, Shape};
use crate::hops::Server;
use crate::lab::Lab;
use crate::measure::{Peer, in_parallel};
use crate::mongod::{Mongod, SPEC};
use crate::procfs::CpuClock;
use crate::report::Table;
use crate::rounds::{median, p99_millis};
use crate::selection::Selection;
use crate::settings::scaled;
use crate::summary::{Summary, Target};
use crate::support::Signal;

const CONNECTIONS: usize = 2;
const BATCH: usize = 500;
const PEERS: u32 = 3;

struct Schedule {
    turn: Duration,
    /// The rounds that fill the window. Every peer expires in each one after them.
    filling: u32,
    measured: u32,
}

impl Schedule {
    fn period(&self) -> Duration {
        self.turn * PEERS
    }

    /// A period also takes the first moments of the next turn, so it is dropped a round after its own has expired.
    fn retention(&self) -> Duration {
        self.period() * (self.filling - 1)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Expiry {
    TtlIndex,
    /// The least that a client could do: write to the newest collection, and drop the oldest.
    ByHand,
    Proxy,
}

struct Outcome {
    inserted_per_second: f64,
    removed_per_second: f64,
    p99_millis: f64,
    server_micros_per_document: f64,
}

pub async fn run(selection: &Selection, summary: &Summary) {
    let rounds = |count| scaled(count).max(2) as u32;
    let schedule = Schedule { turn: Duration::from_secs(scaled(2)), filling: rounds(5), measured: rounds(11) };
    let mut table = Table::new(
        "Steady ingest",
        &format!(
            "{CONNECTIONS} connections insert batches of {BATCH} events with three secondary indexes. Each \
             peer has a turn of {:?} in each period of {:?}, {} of them once expiry has begun. Retention is \
             {:?}, and the TTL monitor runs every second. A peer that removes less than it takes is not \
             steady: the rate that it could keep up lies between the two.",
            schedule.turn,
            schedule.period(),
            schedule.measured,
            schedule.retention(),
        ),
        &["Inserted/s", "Removed/s", "p99 of a batch, ms", "mongod CPU per insert, µs"],
    );
    let rows = [("Ingest in order", 0.0), ("Ingest with 5% late", 0.05)];
    for (work, late_share) in rows.into_iter().filter(|row| selection.wants(row.0)) {
        let [ttl, by_hand, proxy] = measure(&schedule, late_share).await;
        for (peer, outcome) in [("TTL index", &ttl), ("rolling by hand", &by_hand), ("mongoroll", &proxy)] {
            let Outcome { inserted_per_second, removed_per_second, p99_millis, server_micros_per_document } = *outcome;
            let figures = [inserted_per_second, removed_per_second, p99_millis, server_micros_per_document];
            table.row(&format!("{work}: {peer}"), &figures);
        }
        let [to_ttl, to_hand] = [&ttl, &by_hand].map(|peer| proxy.inserted_per_second / peer.inserted_per_second);
        summary.judge(work, "speed ÷ a TTL collection", to_ttl, Target::AtLeast(3.0));
        summary.judge(work, "speed ÷ rolling by hand", to_hand, Target::AtLeast(0.9));
        summary.judge(work, "p99 ÷ a TTL collection's", proxy.p99_millis / ttl.p99_millis, Target::AtMost(0.5));
        summary.headline(work, "a TTL index", to_ttl);
    }
}

async fn measure(schedule: &Schedule, late_share: f64) -> [Outcome; 3] {
    let events = Dataset::new("events", Shape::Event, 10_000)
        .over(schedule.filling.into(), schedule.period())
        .kept_for(schedule.retention());
    let behind_haproxy = async || {
        let mongod = Mongod::start(SPEC).await;
        (Server::haproxy(mongod.address()).await, mongod)
    };
    let rules = [&events];
    let (ttl, by_hand, lab) = tokio::join!(behind_haproxy(), behind_haproxy(), Lab::start(&rules));
    ttl.1.expire_every_second().await;
    let mut writers = [
        (Expiry::Proxy, &lab.mongod, lab.rolling(&events)),
        (Expiry::TtlIndex, &ttl.1, Peer::behind(&ttl.0, &events.name)),
        (Expiry::ByHand, &by_hand.1, Peer::behind(&by_hand.0, &events.name)),
    ]
    .map(|(expiry, mongod, peer)| Writer {
        expiry,
        mongod,
        peer,
        schedule,
        events: &events,
        late_share,
        filled: 0,
        turns: vec![],
    });
    for writer in &writers {
        let ttl = (writer.expiry == Expiry::TtlIndex).then_some(events.retention);
        writer.peer.connect().run(Shape::Event.create_indexes(&writer.collection(0), ttl));
    }

    let mut end = next_boundary(schedule.period());
    sleep_until(end);
    for round in 0..schedule.filling + schedule.measured {
        for writer in &mut writers {
            end += schedule.turn;
            writer.take_turn(round, end).await;
        }
    }
    let [proxy, ttl, by_hand] = &writers;
    [ttl.outcome().await, by_hand.outcome().await, proxy.outcome().await]
}

struct Turn {
    began: DateTime,
    elapsed: Duration,
    server_cpu: Duration,
    batches: Vec<Batch>,
}

impl Turn {
    fn documents(&self) -> f64 {
        (self.batches.len() * BATCH) as f64
    }
}

struct Batch {
    took: Duration,
    /// How many of its documents have a time within the turn.
    fresh: usize,
}

struct Writer<'a> {
    expiry: Expiry,
    mongod: &'a Mongod,
    peer: Peer<'a>,
    schedule: &'a Schedule,
    events: &'a Dataset,
    late_share: f64,
    /// How many documents were stored when the measured rounds began.
    filled: u64,
    turns: Vec<Turn>,
}

impl Writer<'_> {
    async fn take_turn(&mut self, round: u32, end: Instant) {
        self.signal_if_ttl(Signal::CONT);
        if round == self.schedule.filling {
            self.filled = self.mongod.stored().await;
        }
        let (began, start, server) = (DateTime::now(), Instant::now(), CpuClock::start(self.mongod.process()));
        let (batches, elapsed) = thread::scope(|scope| {
            if self.expiry == Expiry::ByHand {
                scope.spawn(|| self.roll_by_hand(round));
            }
            (in_parallel(0..CONNECTIONS, |_| self.write(round, began, end)), start.elapsed())
        });
        let batches = batches.into_iter().flatten().collect();
        self.turns.push(Turn { began, elapsed, server_cpu: server.elapsed(), batches });
        self.signal_if_ttl(Signal::STOP);
    }

    fn signal_if_ttl(&self, signal: Signal) {
        if self.expiry == Expiry::TtlIndex {
            self.mongod.process().signal(signal);
        }
    }

    /// The times must be fresh, so each batch is encoded just before it is sent.
    fn write(&self, round: u32, began: DateTime, end: Instant) -> Vec<Batch> {
        let (mut connection, collection, mut batches) = (self.peer.connect(), self.collection(round), Vec::new());
        while batches.is_empty() || Instant::now() < end {
            let times: Vec<_> = (0..BATCH).map(|_| self.event_time()).collect();
            let documents = times.iter().map(|time| self.events.new_document(*time)).collect();
            let request = connection.encode(Command::insert(&collection, documents));
            let sent = Instant::now();
            connection.send(&request);
            batches.push(Batch { took: sent.elapsed(), fresh: times.iter().filter(|time| **time >= began).count() });
        }
        batches
    }

    /// A late event may be as old as the retention.
    fn event_time(&self) -> DateTime {
        let late = rand::random_bool(self.late_share);
        let age = if late { rand::random_range(Duration::ZERO..self.events.retention) } else { Duration::ZERO };
        DateTime::now().saturating_add_millis(-(age.as_millis() as i64))
    }

    fn roll_by_hand(&self, round: u32) {
        let mut connection = self.peer.connect();
        connection.run(Shape::Event.create_indexes(&self.collection(round + 1), None));
        if let Some(expired) = round.checked_sub(self.schedule.filling) {
            connection.run(Command::new(doc! { "drop": self.collection(expired) }));
        }
    }

    /// What the client writes to in a round.
    fn collection(&self, round: u32) -> String {
        match self.expiry {
            Expiry::ByHand => format!("{}_{round}", self.peer.collection),
            Expiry::TtlIndex | Expiry::Proxy => self.peer.collection.clone(),
        }
    }

    /// Panics unless the last turn's documents are there, and older ones have gone.
    async fn outcome(&self) -> Outcome {
        self.signal_if_ttl(Signal::CONT);
        let turns = &self.turns[self.schedule.filling as usize..];
        let removed =
            self.filled as f64 + turns.iter().map(Turn::documents).sum::<f64>() - self.mongod.stored().await as f64;
        assert!(removed > 0.0, "nothing expired");
        let (round, last) = (self.turns.len() - 1, self.turns.last().expect("a turn"));
        let found = self.peer.connect().count(&self.collection(round as u32), doc! { "ts": { "$gte": last.began } });
        assert_eq!(found as usize, last.batches.iter().map(|batch| batch.fresh).sum::<usize>(), "documents kept");

        Outcome {
            inserted_per_second: median(turns.iter().map(|turn| turn.documents() / turn.elapsed.as_secs_f64())),
            removed_per_second: removed / turns.iter().map(|turn| turn.elapsed.as_secs_f64()).sum::<f64>(),
            p99_millis: p99_millis(turns.iter().flat_map(|turn| &turn.batches).map(|batch| batch.took)),
            server_micros_per_document: median(
                turns.iter().map(|turn| turn.server_cpu.as_secs_f64() * 1e6 / turn.documents()),
            ),
        }
    }
}
