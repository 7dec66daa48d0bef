//! Clients race through three proxies while periods roll and expire and processes fail. The record
//! of what each client saw is then checked against the contract.
//!
//! `HISTORY_SEED=7 HISTORY_SECONDS=600 cargo test --test integration history::survives`
//!
//! The seed fixes each client's choices and the faults; the interleaving is the machine's.

mod checker;
mod client;
mod event;
mod faults;
mod grouped;
mod run;
mod stalls;
mod workload;

use crate::fixture::{Server, setting};
use crate::support::Spec;
use faults::Fault;
use run::Plan;

async fn holds(server: Server, faults: &'static [Fault]) {
    let seed = setting("HISTORY_SEED", 1);
    let plan = Plan { server, faults, seed, seconds: setting("HISTORY_SECONDS", 12), lease: "1s", sabotage: None };
    let outcome = plan.run().await;
    let violations: Vec<_> = outcome.violations.iter().take(10).map(ToString::to_string).collect();
    assert!(
        violations.is_empty(),
        "HISTORY_SEED={seed}: {} violations, first\n{}\nfaults:\n{}",
        outcome.violations.len(),
        violations.join("\n"),
        outcome.faults.join("\n"),
    );
    assert!(outcome.periods_dropped >= run::DROPS, "only {} periods were dropped", outcome.periods_dropped);
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn survives_kills_pauses_and_elections_on_a_replica_set() {
    let faults = &[Fault::Kill, Fault::PauseBeyondLease, Fault::StepDown, Fault::Pause];
    holds(Server::Private(Spec::replica_set(3)), faults).await;
}

/// No kills: without retryable writes, a client could not learn what became of its write.
#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn survives_pauses_on_a_standalone() {
    holds(Server::Standalone, &[Fault::PauseBeyondLease, Fault::Pause]).await;
}

#[tokio::test]
#[ignore = "needs TEST_UPSTREAM"]
async fn external_upstream_survives_pauses() {
    holds(Server::External, &[Fault::PauseBeyondLease, Fault::Pause]).await;
}

#[cfg(not(feature = "sabotage"))]
#[tokio::test]
async fn plain_build_cannot_be_sabotaged() {
    use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, code};
    let scene = Scene::configured(Server::ReplicaSet, |config, database| {
        config.env("MONGOROLL_SABOTAGE", "probe").rule(&format!("{database}.{EVENTS}"), HOURLY)
    })
    .await;
    scene.fill(2).await;

    assert_eq!(scene.app.insert(bson::doc! { "_id": 0 }).await.code(), Some(code::DUPLICATE_KEY));
}

/// The checker is worth something only if it notices when a safeguard is gone.
mod catches {
    use super::checker::Violation;
    use super::{Fault, Plan, Server};

    async fn sabotage(safeguard: &'static str) {
        for seed in 0..10 {
            // A proxy paused for less than its lease wakes up trusting a stale layout.
            let plan = Plan {
                server: Server::ReplicaSet,
                faults: &[Fault::Pause],
                seed,
                seconds: 4,
                lease: "5s",
                sabotage: Some(safeguard),
            };
            let violations = plan.run().await.violations;
            if violations.iter().any(|violation| matches!(violation, Violation::Wrong(..))) {
                return;
            }
        }
        panic!("ten runs without the {safeguard} showed no wrong answer");
    }

    #[tokio::test]
    #[cfg_attr(not(feature = "sabotage"), ignore = "needs --features sabotage; .ci/run runs it")]
    async fn a_proxy_without_the_probe() {
        sabotage("probe").await;
    }

    #[tokio::test]
    #[cfg_attr(not(feature = "sabotage"), ignore = "needs --features sabotage; .ci/run runs it")]
    async fn a_proxy_without_the_fence() {
        sabotage("fence").await;
    }

    #[tokio::test]
    #[cfg_attr(not(feature = "sabotage"), ignore = "needs --features sabotage; .ci/run runs it")]
    async fn a_proxy_without_the_lease_wait() {
        sabotage("lease-wait").await;
    }

    #[tokio::test]
    #[cfg_attr(not(feature = "sabotage"), ignore = "needs --features sabotage; .ci/run runs it")]
    async fn a_proxy_without_the_receipts() {
        let violations = super::grouped::run(Server::ReplicaSet, &[Fault::Kill, Fault::Kill], "receipts").await;
        assert!(violations.iter().any(|violation| violation.starts_with("a retry")), "{violations:?}");
    }
}
