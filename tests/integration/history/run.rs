//! One run: the clients, the faults, and a last look through every proxy.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;

use super::checker::{Violation, check};
use super::client::{Client, Target};
use super::event::{Event, Outcome, RETENTION};
use super::faults::{Fault, Fleet, PROXIES};
use super::workload::{Worker, prepare};
use crate::fixture::{Dice, EVENTS, SECOND, Scene, Server, expiring_after, now_millis};

/// For each proxy. The busy ones race each other. The idle ones are free to send a request while
/// their proxy is paused, so it wakes to requests for keys that others have taken since.
/// Every other client is late. Such a client asks for no roll, and so writes on through one.
const BUSY_CLIENTS: usize = 2;
const IDLE_CLIENTS: usize = 8;

/// How many periods a run must see dropped, and how much longer it may go on for that.
pub const DROPS: usize = 2;
const GRACE: Duration = Duration::from_secs(90);

#[derive(Clone, Copy)]
pub struct Plan {
    pub server: Server,
    /// Done in turn, each at least once.
    pub faults: &'static [Fault],
    pub seed: u64,
    pub seconds: u64,
    pub lease: &'static str,
    pub sabotage: Option<&'static str>,
}

pub struct Report {
    pub violations: Vec<Violation>,
    pub faults: Vec<String>,
    pub periods_dropped: usize,
}

impl Plan {
    pub async fn run(self) -> Report {
        let retention = format!("{}s", RETENTION / SECOND);
        let scene = Scene::configured(self.server, |config, database| {
            let config =
                config.set("lease", self.lease).rule(&format!("{database}.{EVENTS}"), &expiring_after(&retention));
            match self.sabotage {
                Some(safeguard) => config.env("MONGOROLL_SABOTAGE", safeguard),
                None => config,
            }
        })
        .await;
        prepare(&scene).await;
        // The scene's own proxy stays as a fourth that serves nobody, as an idle sidecar does.
        let mut fleet = Fleet::start(&scene.config).await;
        let target = Target::new(&scene, fleet.addresses());

        let over = Cell::new(false);
        let mut periods = BTreeSet::new();
        let clients = (0..PROXIES * (BUSY_CLIENTS + IDLE_CLIENTS)).map(|number| self.client(number, &target, &over));
        let faults = async {
            let faults = self.cause_faults(&mut fleet, &scene, &mut periods).await;
            over.set(true);
            faults
        };
        let (mut workers, faults) = tokio::join!(join_all(clients), faults);
        fleet.assert_alive();
        join_all(workers.iter_mut().take(PROXIES).map(Worker::audit)).await;

        let (outages, faults): (Vec<_>, _) = faults.into_iter().unzip();
        let history: Vec<_> = workers.into_iter().flat_map(|worker| worker.history).chain(outages).collect();
        let remaining = scene.periods().await.into_iter().collect();
        drop(fleet);
        scene.clear_if_external(self.server).await;
        Report { violations: check(&history), faults, periods_dropped: periods.difference(&remaining).count() }
    }

    async fn client(self, number: usize, target: &Target, over: &Cell<bool>) -> Worker {
        let busy = number < PROXIES * BUSY_CLIENTS;
        let mut worker = Worker::new(Client::new(target, number % PROXIES, busy), number as u64, self.seed);
        while !over.get() {
            if number.is_multiple_of(2) {
                worker.step().await;
            } else {
                worker.step_late().await;
            }
            worker.think(if busy { 15 } else { 1_000 }).await;
        }
        worker
    }

    /// Returns what was done and when, and notes the periods that it sees in between.
    async fn cause_faults(
        self,
        fleet: &mut Fleet,
        scene: &Scene,
        periods: &mut BTreeSet<String>,
    ) -> Vec<(Event, String)> {
        let end = Instant::now() + Duration::from_secs(self.seconds);
        let mut dice = Dice::new(self.seed);
        let mut log = Vec::new();
        for &fault in self.faults.iter().cycle() {
            sleep(Duration::from_millis(300 + dice.below(1_000) as u64)).await;
            let present = scene.periods().await;
            periods.extend(present.iter().cloned());
            // On a busy machine it takes longer until the run has covered drops too.
            let awaits_drops = self.sabotage.is_none() && periods.len() < present.len() + DROPS;
            if log.len() >= self.faults.len()
                && Instant::now() >= end + if awaits_drops { GRACE } else { Duration::ZERO }
            {
                break;
            }
            let (victim, began) = (dice.below(PROXIES), now_millis());
            fleet.suffer(fault, victim, scene).await;
            let ended = now_millis();
            log.push((
                Event { began, ended, outcome: Outcome::Fault },
                format!("{began}..{ended}: {fault:?}, proxy {victim}"),
            ));
        }
        log
    }
}
