//! Seeded random operations go to a rolling collection and to the oracle, a plain collection from
//! which the test deletes what has expired. Replies and contents must agree.
//!
//! `DIFFERENTIAL_SEED=7 DIFFERENTIAL_STEPS=3000 cargo test --test integration differential`
//!
//! With `MONGOD=$(deploy/find-tool mongod 8.0.23)` the writes include those that 8.0 added.

mod cached;
mod classes;
mod compare;
mod documents;
mod external;
mod filters;
mod generator;
mod key_filters;
mod last_release;
mod odd_values;
mod operation;
mod outputs;
mod pair;
mod pipelines;
mod profile;
mod ranking;
mod reads;
mod timeline;
mod updates;
mod values;
mod writes;

use bson::doc;

use crate::fixture::{Commands, Reply, Scene, Server, setting};
use crate::support::gateway::{Gateway, Version};
use generator::Generator;
use pair::Pair;
use profile::{Profile, Time};

/// Rolls in the first half of a run, while history is being loaded.
const ROLLS: u64 = 8;

async fn agrees_with_the_oracle(profile: Profile) {
    let mut generator = Generator::new(seed(), profile);
    let scene = profile.scene(&mut generator).await;
    compare(&scene, generator, &mut [Pair::new(&scene, profile).await]).await;
    scene.clear_if_external(profile.server).await;
}

fn seed() -> u64 {
    setting("DIFFERENTIAL_SEED", 1)
}

/// The pairs take turns, at the rolls and at the other operations.
async fn compare(scene: &Scene, mut generator: Generator, pairs: &mut [Pair]) {
    let (seed, steps, profile) = (seed(), setting("DIFFERENTIAL_STEPS", 400), generator.profile);
    generator.adapt_to(scene).await;
    let roll_every = (steps / 2 / ROLLS).max(1);

    for step in 0..steps {
        if step == steps / 2 {
            generator.timeline.reach_the_present();
        }
        if let Some(classes) = profile.classes {
            classes.before_step(scene, step, steps).await;
        }
        let (operation, turn) = match step % roll_every {
            0 => (generator.roll().await, step / roll_every),
            _ => (generator.operation(), step),
        };
        if let Err(mismatch) = pairs[turn as usize % pairs.len()].check(&operation).await {
            panic!(
                "DIFFERENTIAL_SEED={seed} DIFFERENTIAL_STEPS={steps}, step {step}, {profile:?}\n{operation}\n{mismatch}"
            );
        }
    }

    let refused = scene.gateway.iter().flat_map(Gateway::refusals).collect::<Vec<_>>();
    assert!(refused.is_empty(), "the proxy sent what Amazon DocumentDB refuses: {refused:?}");
    if profile.drops_indexes {
        let oldest = scene.direct.rows(doc! { "listIndexes": &scene.periods().await[0] }).await;
        assert!(oldest.iter().all(|index| index.text("name") != Some("group")), "no index was dropped");
    }
    if let Some(classes) = profile.classes
        && classes.assert_exercised(scene).await
    {
        return;
    }
    let holders = scene.holders(doc! {}).await;
    assert!(holders.len() >= 5, "the documents lie in too few periods to prove anything: {holders:?}");
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn on_a_standalone() {
    agrees_with_the_oracle(Profile::on(Server::Standalone)).await;
}

#[tokio::test]
async fn on_a_standalone_with_unique_indexes() {
    agrees_with_the_oracle(Profile { constrained: true, ..Profile::on(Server::Standalone) }).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn as_an_ordinary_user() {
    agrees_with_the_oracle(Profile::on(Server::Authenticated)).await;
}

#[tokio::test]
async fn as_an_ordinary_user_with_unique_indexes() {
    agrees_with_the_oracle(Profile { constrained: true, ..Profile::on(Server::Authenticated) }).await;
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn on_an_adopted_collection() {
    let profile = Profile { adopted: true, constrained: true, ..Profile::on(Server::Authenticated) };
    agrees_with_the_oracle(profile).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn while_periods_drop_indexes() {
    for server in [Server::Authenticated, Server::Standalone] {
        agrees_with_the_oracle(Profile { drops_indexes: true, constrained: true, ..Profile::on(server) }).await;
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn while_periods_drop_indexes_on_documentdb_5() {
    agrees_with_the_oracle(Profile { drops_indexes: true, ..Profile::on(Server::DocumentDb(Version::V5_0)) }).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn while_periods_drop_indexes_on_shards() {
    agrees_with_the_oracle(Profile { drops_indexes: true, ..Profile::on(Server::Sharded) }).await;
}

#[tokio::test]
async fn rolling_with_the_clock() {
    agrees_with_the_oracle(Profile { time: Time::Seconds, ..Profile::on(Server::Authenticated) }).await;
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn with_the_time_in_the_id() {
    agrees_with_the_oracle(Profile { time: Time::ObjectIds, ..Profile::on(Server::Authenticated) }).await;
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn placed_by_time() {
    agrees_with_the_oracle(Profile { placed_by_time: true, ..Profile::on(Server::Authenticated) }).await;
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn on_documentdb_5() {
    agrees_with_the_oracle(Profile { constrained: true, ..Profile::on(Server::DocumentDb(Version::V5_0)) }).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn on_documentdb_8() {
    for version in [Version::V8_0, Version::V8_0_3] {
        agrees_with_the_oracle(Profile {
            constrained: true,
            adopted: true,
            ..Profile::on(Server::DocumentDb(version))
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn on_a_sharded_cluster() {
    agrees_with_the_oracle(Profile::on(Server::Sharded)).await;
}
