//! Runs one workload on several peers. The peers take turns in short rounds, so that a slow spell
//! of the machine falls on all of them, and each figure is the median of its rounds.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use crate::SCALE;
use crate::command::Command;
use crate::connection::{Connection, Request};
use crate::hops::Server;
use crate::procfs::CpuClock;
use crate::support::Process;

const ROUNDS: usize = 21;
const ROUND: Duration = Duration::from_millis(100);

/// A way to reach a collection.
#[derive(Clone)]
pub struct Peer<'a> {
    pub address: &'a str,
    pub collection: String,
    /// The process in between, whose CPU time counts.
    pub hop: Option<&'a Process>,
}

impl<'a> Peer<'a> {
    pub fn behind(hop: &'a Server, collection: &str) -> Self {
        Self { address: &hop.address, collection: collection.into(), hop: Some(&hop.process) }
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

#[derive(Clone, Copy)]
pub struct Figures {
    pub per_second: f64,
    pub hop_cpu_micros: f64,
    /// How many operations ran, the warm-up included.
    pub operations: u64,
}

impl Figures {
    /// The time of one operation, given one connection.
    pub fn micros(&self) -> f64 {
        1e6 / self.per_second
    }
}

/// The figures of each peer, in order.
pub fn compare(connections: usize, peers: &[(&Peer, &Workload)]) -> Vec<Figures> {
    let mut runners: Vec<_> = (peers.iter()).map(|(peer, workload)| Runner::new(peer, workload, connections)).collect();
    let counts: Vec<_> = runners.iter_mut().map(Runner::warm_up).collect();
    let mut rounds = vec![Vec::new(); peers.len()];
    for round in 0..ROUNDS {
        for turn in 0..peers.len() {
            let peer = (round + turn) % peers.len();
            rounds[peer].push(runners[peer].round(counts[peer]));
        }
    }
    let summarise = |(rounds, runner): (&Vec<Figures>, &Runner)| Figures {
        per_second: quantile(rounds.iter().map(|round| round.per_second), 0.5),
        hop_cpu_micros: quantile(rounds.iter().map(|round| round.hop_cpu_micros), 0.5),
        operations: runner.operations,
    };
    rounds.iter().zip(&runners).map(summarise).collect()
}

pub fn quantile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}

struct Runner<'a> {
    peer: &'a Peer<'a>,
    workload: &'a Workload<'a>,
    connections: Vec<Connection>,
    operations: u64,
}

impl<'a> Runner<'a> {
    fn new(peer: &'a Peer, workload: &'a Workload, connections: usize) -> Self {
        Self {
            peer,
            workload,
            connections: (0..connections).map(|_| Connection::open(peer.address)).collect(),
            operations: 0,
        }
    }

    /// Returns how many operations on each connection fill a round.
    fn warm_up(&mut self) -> u64 {
        let connections = self.connections.len() as u64;
        // Doubling uses less than two rounds' worth.
        let most = self.workload.supply / (ROUNDS as u64 + 2) / connections;
        let round = ROUND.as_secs_f64() * *SCALE;
        let mut count = 1;
        loop {
            let fitting = (self.round(count).per_second * round) as u64 / connections;
            if count * 2 > fitting.min(most) {
                return fitting.min(most).max(1);
            }
            count *= 2;
        }
    }

    /// Encodes every request first, then starts the clocks.
    fn round(&mut self, count: u64) -> Figures {
        let before = self.operations;
        let scripts: Vec<Vec<Request>> = (self.connections.iter_mut())
            .map(|connection| {
                self.operations += count;
                (self.operations - count..self.operations)
                    .flat_map(|n| (self.workload.operation)(&self.peer.collection, n))
                    .map(|command| connection.encode(command))
                    .collect()
            })
            .collect();
        let ready = Barrier::new(scripts.len());
        let clock = self.peer.hop.map(CpuClock::start);
        let spans: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = (self.connections.iter_mut().zip(&scripts))
                .map(|(connection, script)| scope.spawn(|| play(connection, script, &ready)))
                .collect();
            (threads.into_iter()).map(|thread| thread.join().expect("only right answers")).collect()
        });
        let cpu = clock.map_or(Duration::ZERO, |clock| clock.elapsed());
        let start = spans.iter().map(|span| span.0).min().expect("a connection");
        let end = spans.iter().map(|span| span.1).max().expect("a connection");
        let operations = self.operations - before;
        Figures {
            per_second: operations as f64 / (end - start).as_secs_f64(),
            hop_cpu_micros: cpu.as_secs_f64() * 1e6 / operations as f64,
            operations,
        }
    }
}

fn play(connection: &mut Connection, script: &[Request], ready: &Barrier) -> (Instant, Instant) {
    ready.wait();
    let start = Instant::now();
    for request in script {
        connection.send(request);
    }
    (start, Instant::now())
}
