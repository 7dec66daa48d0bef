//! A proxy of the last release and one of this version on one catalog, as during a rollout. Each operation goes
//! through one of them, and its effect is read through the other.

use bson::doc;

use super::{Generator, Pair, Profile, Time, compare, seed};
use crate::fixture::{Commands, Reply, Server};

async fn both_agree_with_the_oracle(profile: Profile) {
    let profile = Profile { beside_last_release: true, ..profile };
    let mut generator = Generator::new(seed(), profile);
    let scene = profile.scene(&mut generator).await;
    let (proxy, app) = scene.another_proxy(&scene.config_with(&profile.rule())).await;

    let through_old = Pair::through(&scene.app, &app, &scene, profile).await;
    let through_new = Pair::through(&app, &scene.app, &scene, profile).await;
    compare(&scene, generator, &mut [through_old, through_new]).await;

    for (version, proxy) in [("the last release", &scene.proxy), ("this version", &proxy)] {
        assert!(proxy.metrics().await.total("mongoroll_rolls_total") >= 2.0, "{version} has hardly rolled");
    }
    for entry in scene.catalog().rows(doc! { "find": "collections" }).await {
        assert_eq!((entry.number("format"), entry.text("mismatch")), (Some(1), None), "{entry}");
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn on_an_adopted_collection_with_unique_indexes() {
    both_agree_with_the_oracle(Profile { adopted: true, constrained: true, ..Profile::on(Server::Authenticated) })
        .await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn on_a_standalone() {
    both_agree_with_the_oracle(Profile { constrained: true, ..Profile::on(Server::Standalone) }).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn rolling_with_the_clock() {
    both_agree_with_the_oracle(Profile { time: Time::Seconds, ..Profile::on(Server::Authenticated) }).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn placed_by_time() {
    both_agree_with_the_oracle(Profile { placed_by_time: true, ..Profile::on(Server::Authenticated) }).await;
}
