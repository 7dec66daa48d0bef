//! Runs the real planner, schedule and steps on a database in memory, with three proxies that serve writes and that are
//! delayed, paused and killed before and after any of their operations.
//!
//! `SIMULATION_SEEDS=5000 cargo test --lib simulation`

mod database;
mod io;
mod world;

use self::world::{Settings, World};

/// Gives the first invariant that a run breaks.
fn run(settings: Settings, seed: u64) -> Result<(), String> {
    let mut world = World::new(settings, seed);
    world.run(30_000, true)?;
    world.run(30_000, false)?;
    world.check_progress()
}

fn holds(settings: Settings) {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(10, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        assert_eq!(run(settings, seed), Ok(()), "seed {seed}");
    }
}

const USUAL: Settings = Settings { rule: "retention = '4s'", has_validator: false, records_late_writes: true };

#[test]
fn invariants_hold_and_maintenance_catches_up() {
    holds(USUAL);
}

#[test]
fn with_no_retention() {
    holds(Settings { rule: "retention = '0s'", ..USUAL });
}

#[test]
fn with_few_periods_allowed() {
    holds(Settings { rule: "retention = '2s'\nmax_periods = 5", ..USUAL });
}

#[test]
fn with_a_validator() {
    holds(Settings { has_validator: true, ..USUAL });
}

#[test]
fn late_write_doubles_a_key_unless_a_fence_stays() {
    // Without the record, some runs break another invariant first.
    let mut broken = (0..200).filter_map(|seed| run(Settings { records_late_writes: false, ..USUAL }, seed).err());
    assert!(broken.any(|broken| broken.contains("stored twice")));
}
