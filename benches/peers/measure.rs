//! Runs one workload on several peers with the load generator.

use std::hash::Hasher;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use bson::{Bson, RawDocument};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::command::Command;
use crate::connection::{Connection, Request};
use crate::hops::Server;
use crate::procfs::CpuClock;
use crate::proxy::Proxy;
use crate::rounds::{Figures, Plan, Turn};
use crate::settings::ROUNDS;

/// Answers are compared for this long, and at least once.
const CHECKING: Duration = Duration::from_millis(50);
/// How many operations have their backend commands counted, at most.
const COUNTED: u64 = 200;

/// A way to reach a collection.
pub struct Peer<'a> {
    pub hop: &'a Server,
    pub collection: String,
}

impl<'a> Peer<'a> {
    pub fn behind(hop: &'a Server, collection: &str) -> Self {
        Self { hop, collection: collection.into() }
    }

    pub fn connect(&self) -> Connection {
        Connection::open(&self.hop.address)
    }
}

/// The commands of the `n`th operation on a collection.
type Operation<'a> = dyn Fn(&str, u64) -> Vec<Command> + 'a;

pub struct Workload<'a> {
    operation: Box<Operation<'a>>,
    supply: u64,
}

impl<'a> Workload<'a> {
    pub fn new(command: impl Fn(&str, u64) -> Command + 'a) -> Self {
        Self::of_several(move |collection, n| vec![command(collection, n)])
    }

    pub fn of_several(commands: impl Fn(&str, u64) -> Vec<Command> + 'a) -> Self {
        Self { operation: Box::new(commands), supply: u64::MAX }
    }

    /// For an operation that uses its document up: `n` stays below `supply`.
    pub fn limited_to(self, supply: u64) -> Self {
        Self { supply, ..self }
    }
}

/// What the peers must have in common, beyond the reply that each command expects.
#[derive(Clone, Copy, PartialEq)]
pub enum Parity {
    /// They return the same documents, byte for byte, and in the same order of this field.
    Answers { sorted_by: Option<&'static str> },
    /// They run the very same operations.
    Operations,
}

pub struct Contest<'a> {
    runners: Vec<Runner<'a>>,
    parity: Parity,
    rounds: u64,
}

impl<'a> Contest<'a> {
    /// The proxy comes first.
    pub fn new(connections: usize, parity: Parity, peers: &[(&'a Peer, &'a Workload)]) -> Self {
        let runner = |&(peer, workload): &(&'a Peer, &'a Workload)| Runner {
            peer,
            workload,
            connections: (0..connections).map(|_| peer.connect()).collect(),
            operations: 0,
        };
        Self { runners: peers.iter().map(runner).collect(), parity, rounds: *ROUNDS }
    }

    pub fn in_rounds(self, rounds: u64) -> Self {
        Self { rounds, ..self }
    }

    /// The figures of each peer, in order.
    pub async fn run(&mut self) -> Vec<Figures> {
        if let Parity::Answers { sorted_by } = self.parity {
            self.compare_answers(sorted_by);
        }
        let plan = Plan {
            peers: self.runners.len(),
            rounds: self.rounds,
            in_step: self.parity == Parity::Operations,
            // The rest is for counting backend commands.
            supply: self.runners[0].steps_left() / 4 * 3,
        };
        plan.run(async |peer, steps| self.runners[peer].turn(steps)).await
    }

    /// The figures, and how many commands `proxy` sends upstream for each operation once it is warm.
    pub async fn run_and_count(&mut self, proxy: &Proxy) -> (Vec<Figures>, f64) {
        let figures = self.run().await;
        let affordable = (figures[0].per_second * CHECKING.as_secs_f64()) as u64;
        let steps = affordable.min(COUNTED).min(self.runners[0].steps_left()).max(1);
        let before = proxy.backend_commands().await;
        let operations = self.runners[0].turn(steps).operations;
        let commands = proxy.backend_commands().await - before;
        if self.parity == Parity::Operations {
            for runner in &mut self.runners[1..] {
                runner.turn(steps);
            }
        }
        (figures, commands / operations as f64)
    }

    fn compare_answers(&mut self, sorted_by: Option<&str>) {
        let start = Instant::now();
        for n in (0..).take_while(|n| *n == 0 || start.elapsed() < CHECKING) {
            let answers: Vec<_> = self.runners.iter_mut().map(|runner| runner.answer(n, sorted_by)).collect();
            assert!(answers.iter().all(|answer| *answer == answers[0]), "the peers' answers differ: {answers:?}");
        }
    }
}

/// Hashes of what a read returned. Ties and unsorted documents may come in any order.
#[derive(Debug, PartialEq)]
struct Answer {
    documents: u64,
    order: u64,
}

struct Runner<'a> {
    peer: &'a Peer<'a>,
    workload: &'a Workload<'a>,
    connections: Vec<Connection>,
    operations: u64,
}

impl Runner<'_> {
    /// A step is one operation on each connection.
    fn steps_left(&self) -> u64 {
        (self.workload.supply - self.operations) / self.connections.len() as u64
    }

    fn answer(&mut self, n: u64, sorted_by: Option<&str>) -> Answer {
        let (mut documents, mut order) = (0_u64, Xxh3::new());
        for command in (self.workload.operation)(&self.peer.collection, n) {
            let request = self.connections[0].encode(command);
            self.connections[0].send_and_visit(&request, &mut |document: &RawDocument| {
                documents = documents.wrapping_add(xxh3_64(document.as_bytes()));
                if let Some(key) = sorted_by.and_then(|field| document.get(field).expect("a valid document")) {
                    order.write(Bson::try_from(key).expect("a valid key").to_string().as_bytes());
                }
            });
        }
        Answer { documents, order: order.finish() }
    }

    /// Encodes every request first, then starts the clocks.
    fn turn(&mut self, steps: u64) -> Turn {
        let before = self.operations;
        let scripts: Vec<Vec<Request>> = (self.connections.iter_mut())
            .map(|connection| {
                self.operations += steps;
                (self.operations - steps..self.operations)
                    .flat_map(|n| (self.workload.operation)(&self.peer.collection, n))
                    .map(|command| connection.encode(command))
                    .collect()
            })
            .collect();
        let ready = Barrier::new(scripts.len());
        let clock = CpuClock::start(&self.peer.hop.process);
        let spans = in_parallel(self.connections.iter_mut().zip(&scripts), |(connection, script)| {
            ready.wait();
            let start = Instant::now();
            script.iter().for_each(|request| connection.send(request));
            (start, Instant::now())
        });
        let cpu = clock.elapsed();
        let start = spans.iter().map(|span| span.0).min().expect("a connection");
        let end = spans.iter().map(|span| span.1).max().expect("a connection");
        Turn { operations: self.operations - before, elapsed: end - start, cpu }
    }
}

/// Gives each item a thread.
pub fn in_parallel<T: Send, R: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().expect("only right answers")).collect()
    })
}
