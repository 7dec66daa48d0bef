//! A database whose clock jumps. `tests/full` runs this, with the path of libfaketime in `LIBFAKETIME`.

use std::fs;

use bson::doc;
use mongodb::Database;

use crate::fixture::{Commands, DAY, HOUR, Reply, Scene, Server, code, expiring_after, from_now, now_millis};
use crate::support::{Config, Proxy, Spec, eventually};

/// A wall clock that the test sets, for the processes that have its environment.
struct FakeClock(tempfile::TempDir);

impl FakeClock {
    fn new() -> Self {
        let clock = FakeClock(tempfile::tempdir().unwrap());
        clock.set_days_off(0);
        clock
    }

    fn set_days_off(&self, days: i64) {
        fs::write(self.0.path().join("next"), format!("{days:+}d")).unwrap();
        fs::rename(self.0.path().join("next"), self.0.path().join("offset")).unwrap();
    }

    fn environment(&self) -> Vec<(&'static str, String)> {
        vec![
            ("LD_PRELOAD", std::env::var("LIBFAKETIME").expect("LIBFAKETIME")),
            ("FAKETIME_TIMESTAMP_FILE", self.0.path().join("offset").display().to_string()),
            ("FAKETIME_CACHE_DURATION", "1".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
        ]
    }

    fn on_host_of(&self, config: &Config) -> Config {
        self.environment().iter().fold(config.clone(), |config, (name, value)| config.env(name, value))
    }

    /// A standalone server, since a replica set can stop acknowledging writes when its clock is set back.
    async fn scene(&self) -> Scene {
        let server = Server::Private(Spec { environment: self.environment().leak(), ..Spec::STANDALONE });
        Scene::with_rule(server, &expiring_after("10min")).await
    }
}

async fn until_doubt(proxy: &Proxy, expected: f64) {
    let doubt = async || proxy.metrics().await.total("mongoroll_clock_in_doubt") == expected;
    eventually(&format!("the doubt is {expected}"), doubt).await;
}

/// Writes documents dated `ahead` of the true time until one has opened a period. Gives how many it wrote.
async fn write_until_roll(scene: &Scene, app: &Database, ahead: i64) -> usize {
    let (before, mut written) = (scene.periods().await, 0);
    eventually("a period has opened", async || {
        app.insert(doc! { "ts": from_now(ahead) }).await.succeeded();
        written += 1;
        scene.periods().await.iter().any(|period| !before.contains(period))
    })
    .await;
    written
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn jump_destroys_nothing_and_leaves_no_mark() {
    let clock = FakeClock::new();
    let scene = clock.scene().await;
    scene.app.insert(doc! { "_id": "kept", "ts": from_now(0) }).await.succeeded();
    let mut written = 1 + write_until_roll(&scene, &scene.app, 0).await;

    for days in [300, -300] {
        clock.set_days_off(days);
        until_doubt(&scene.proxy, 1.0).await;
        // Two proxies start during the jump: one on a host with the true time, and one on the database's host.
        let (late, late_app) = scene.another_proxy(&scene.config).await;
        let (beside, beside_app) = scene.another_proxy(&clock.on_host_of(&scene.config)).await;
        for (proxy, app) in [(&scene.proxy, &scene.app), (&late, &late_app), (&beside, &beside_app)] {
            until_doubt(proxy, 1.0).await;
            assert_eq!(app.find(doc! { "_id": "kept" }).await.is_empty(), days > 0, "reads follow the database");
            assert_eq!(
                app.insert(doc! { "_id": "kept" }).await.number("writeErrors.0.code"),
                Some(code::DUPLICATE_KEY)
            );
            written += write_until_roll(&scene, app, days.max(0) * DAY).await;
        }
        assert!(scene.refusal_of("apply --yes").await.contains("mongoroll accept-clock"));

        clock.set_days_off(0);
        for proxy in [&scene.proxy, &late, &beside] {
            until_doubt(proxy, 0.0).await;
        }
        written += write_until_roll(&scene, &scene.app, 0).await;
        assert_eq!(scene.app.find(doc! {}).await.len(), written);
    }

    let periods = scene.catalog().collection::<bson::Document>("collections");
    for field in ["slot.start", "closed_at", "review_at"].map(|field| format!("periods.{field}")) {
        let far =
            doc! { "$or": [{ &field: { "$gt": now_millis() + HOUR } }, { &field: { "$lt": now_millis() - HOUR } }] };
        assert_eq!(periods.count_documents(far).await.unwrap(), 0, "{field} is from the false time");
    }
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn expiry_goes_on_once_a_jump_is_accepted_and_the_hosts_skew_allowed() {
    let clock = FakeClock::new();
    let mut scene = clock.scene().await;
    scene.app.insert(doc! { "_id": "old", "ts": from_now(0) }).await.succeeded();
    write_until_roll(&scene, &scene.app, 0).await;
    clock.set_days_off(300);
    until_doubt(&scene.proxy, 1.0).await;

    eventually("the jump is accepted", async || scene.config.run(&["accept-clock", "--yes"]).await.status.success())
        .await;
    scene.restart_proxy(scene.config.clone()).await;
    until_doubt(&scene.proxy, 1.0).await;
    assert!(scene.proxy.process().stderr().contains("raise `max_clock_skew`"));
    write_until_roll(&scene, &scene.app, 300 * DAY).await;
    assert_eq!(scene.holders(doc! { "_id": "old" }).await.len(), 1);

    scene.restart_proxy(scene.config.clone().set("max_clock_skew", "1y")).await;
    eventually("it is dropped", async || scene.holders(doc! { "_id": "old" }).await.is_empty()).await;
}
