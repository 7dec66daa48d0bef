//! Peers take turns in short rounds, so that a slow spell of the machine falls on all of them, and
//! each figure is the median of its rounds.

use std::time::Duration;

use crate::settings::SCALE;

const TURN: Duration = Duration::from_millis(60);
/// A round that is longer than this is steady by its length alone.
const LONG_ROUND: Duration = Duration::from_secs(2);

/// What one peer did in one round.
#[derive(Clone, Copy)]
pub struct Turn {
    pub operations: u64,
    pub elapsed: Duration,
    /// That of the process in between.
    pub cpu: Duration,
}

#[derive(Clone, Copy)]
pub struct Figures {
    pub per_second: f64,
    pub cpu_micros: f64,
}

impl Figures {
    /// The time of one operation, given one connection.
    pub fn micros(&self) -> f64 {
        1e6 / self.per_second
    }
}

pub struct Plan {
    pub peers: usize,
    pub rounds: u64,
    /// Every peer does as many steps as the first, so that their data stay alike. Otherwise each
    /// does as many as fill its turn.
    pub in_step: bool,
    /// The most steps that one peer may do.
    pub supply: u64,
}

impl Plan {
    /// `play(peer, steps)` is one turn. Returns the figures of each peer.
    pub async fn run(&self, mut play: impl AsyncFnMut(usize, u64) -> Turn) -> Vec<Figures> {
        let turn = TURN.mul_f64(*SCALE);
        // Warming up uses less than three rounds' worth.
        let mut rounds = self.rounds.min(self.supply.saturating_sub(3)).max(1);
        let most = (self.supply / (rounds + 3)).max(1);

        let (mut steps, mut warm_up, mut round) = (Vec::new(), 1, Duration::ZERO);
        for peer in 0..self.peers {
            // The first may pay for a cold cache or a new plan.
            play(peer, 1).await;
            let (fitting, each) = if self.in_step && peer > 0 {
                (steps[0], play(peer, warm_up).await.elapsed / warm_up as u32)
            } else {
                let mut tried = 1;
                loop {
                    let each = play(peer, tried).await.elapsed / tried as u32;
                    let fitting = (turn.div_duration_f64(each) as u64).clamp(1, most);
                    if tried * 4 > fitting {
                        break (fitting, each);
                    }
                    tried *= 4;
                    warm_up += tried;
                }
            };
            steps.push(fitting);
            round += each * fitting as u32;
        }
        // Slow operations overrun their turns, and get fewer.
        let fewest = if round > LONG_ROUND { 3 } else { 7 };
        let affordable = (turn * 3 * self.peers as u32).div_duration_f64(round) * rounds as f64;
        rounds = rounds.min((affordable as u64).max(fewest));

        let mut turns = vec![Vec::new(); self.peers];
        for round in 0..rounds as usize {
            for peer in (round..round + self.peers).map(|place| place % self.peers) {
                turns[peer].push(play(peer, steps[peer]).await);
            }
        }
        turns.iter().map(|turns| figures(turns)).collect()
    }
}

fn figures(turns: &[Turn]) -> Figures {
    Figures {
        per_second: median(turns.iter().map(|turn| turn.operations as f64 / turn.elapsed.as_secs_f64())),
        cpu_micros: median(turns.iter().map(|turn| turn.cpu.as_secs_f64() * 1e6 / turn.operations as f64)),
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

pub fn p99_millis(latencies: impl Iterator<Item = Duration>) -> f64 {
    quantile(latencies.map(|latency| latency.as_secs_f64() * 1e3), 0.99)
}

fn quantile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}
