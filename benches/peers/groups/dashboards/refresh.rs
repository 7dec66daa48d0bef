//! Times a panel's first run and its refreshes on each peer, and compares their answers.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::panels::{Panel, Same};
use crate::connection::Connection;
use crate::rounds::median;

/// Peers take turns of this length, until each has had [`SHARE`].
const TURN: Duration = Duration::from_millis(40);
const SHARE: Duration = Duration::from_millis(240);
/// The fewest refreshes of the proxy. For the first panel, the first two can go by before the cache is filled, and the
/// median must not be one of those.
const FEWEST: usize = 5;

/// A hash of the rows, and their number.
type Answer = (u64, u64);

/// A logged-in connection, and the collection that it reads.
pub struct Viewer {
    pub connection: Connection,
    pub collection: String,
}

/// One peer's runs of one panel, in milliseconds.
pub struct Runs {
    pub first: f64,
    refreshes: Vec<f64>,
}

impl Runs {
    pub fn repeated(&self) -> f64 {
        if self.refreshes.is_empty() { self.first } else { median(self.refreshes.iter().copied()) }
    }

    fn wants_more(&self, is_proxy: bool) -> bool {
        let share = millis(SHARE);
        // Only the proxy remembers results, so one long run of another peer tells its speed.
        let is_known = !is_proxy && self.first > 2.0 * share;
        !is_known && (self.refreshes.iter().sum::<f64>() < share || (is_proxy && self.refreshes.len() < FEWEST))
    }
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// The refreshes of one panel. Each must give the same answer whenever it is run, on any peer.
pub struct Refreshes<'a> {
    panel: &'a Panel<'a>,
    answers: HashMap<u64, Answer>,
}

impl<'a> Refreshes<'a> {
    pub fn of(panel: &'a Panel<'a>) -> Self {
        Self { panel, answers: HashMap::new() }
    }

    pub fn first_runs(&mut self, viewers: &mut [Viewer]) -> Vec<Runs> {
        viewers.iter_mut().map(|viewer| Runs { first: self.run(viewer, 0), refreshes: Vec::new() }).collect()
    }

    /// Adds refreshes to `all` the first runs of `viewers`, of which the first is the proxy's. It never repeats a refresh, and the others
    /// start their turns with the one that it ran last.
    pub fn measure(&mut self, viewers: &mut [Viewer], mut all: Vec<Runs>) -> Vec<Runs> {
        let mut latest = 0;
        while all.iter().enumerate().any(|(at, runs)| runs.wants_more(at == 0)) {
            for (at, (viewer, runs)) in viewers.iter_mut().zip(&mut all).enumerate() {
                let (start, mut n) = (Instant::now(), latest + u64::from(at == 0));
                while runs.wants_more(at == 0) && start.elapsed() < TURN {
                    runs.refreshes.push(self.run(viewer, n));
                    latest = if at == 0 { n } else { latest };
                    n += 1;
                }
            }
        }
        all
    }

    /// Runs the `n`th refresh, and gives its milliseconds.
    pub fn run(&mut self, viewer: &mut Viewer, n: u64) -> f64 {
        let Panel { name, command, same, .. } = self.panel;
        let request = viewer.connection.encode(command(&viewer.collection, n));
        let (start, mut hash, mut rows) = (Instant::now(), 0_u64, 0);
        viewer.connection.send_and_list(&request, &mut |row| {
            let place = if *same == Same::RowsInOrder { rows } else { 0 };
            (hash, rows) = (hash.wrapping_add(xxh3_64_with_seed(row, place)), rows + 1);
        });
        let time = millis(start.elapsed());
        let answer = (if *same == Same::NumberOfRows { 0 } else { hash }, rows);
        assert!(n > 0 || rows > 0, "{name}: {} gave nothing", viewer.collection);
        assert_eq!(answer, *self.answers.entry(n).or_insert(answer), "{name}: refresh {n} of {}", viewer.collection);
        time
    }
}
