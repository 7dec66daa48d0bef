//! Every read is repeated through one proxy, while all writes go through another.

use bson::doc;

use super::operation::{Operation, Statement};
use super::{Generator, Pair, Profile, ROLLS, Time, seed};
use crate::fixture::{EVENTS, Scene, Server, setting};

/// How many reads are made again after each write, as a dashboard's panels would be.
const PANELS: usize = 4;
/// Marks that linger would keep most periods out of the cache, so after so many writes the run waits for them to go.
const WRITES_BETWEEN_WAITS: u64 = 3;

struct Run {
    scene: Scene,
    reader: Pair,
    panels: Vec<Operation>,
    context: String,
}

impl Run {
    async fn refresh_panels(&mut self) {
        for panel in &self.panels {
            check(&mut self.reader, panel, &self.context).await;
        }
    }

    async fn hits(&self) -> f64 {
        self.scene.proxy.metrics().await.total("mongoroll_cache_hits_total")
    }
}

async fn check(pair: &mut Pair, operation: &Operation, context: &str) {
    if let Err(mismatch) = pair.check(operation).await {
        panic!("{context}\n{operation}\n{mismatch}");
    }
}

async fn repeated_reads_agree_with_the_oracle(profile: Profile, steps: u64) {
    let (mut generator, steps) = (Generator::new(seed(), profile), setting("DIFFERENTIAL_STEPS", steps));
    let mut scene = profile.scene(&mut generator).await;
    generator.adapt_to(&scene).await;
    // Marks linger for a quarter of the writer's lease, and the reader does without a marked period for as long.
    let config = scene.config.clone().set("lease", "1s");
    scene.restart_proxy(config.clone()).await;
    let (_other_proxy, other) = scene.another_proxy(&config).await;
    let mut writer = Pair::through(&other, &other, &scene, profile).await;
    // Any change of any document changes this one's result.
    let whole = doc! { "$group": { "_id": "$$ROOT", "n": { "$sum": 1 } } };
    let command = doc! { "aggregate": EVENTS, "pipeline": [whole], "cursor": { "batchSize": 10_000 } };
    let panels = vec![Operation::Single(Statement::Aggregate { command, sorted: false })];
    let mut run = Run { reader: Pair::new(&scene, profile).await, scene, panels, context: String::new() };
    let (mut writes, mut hits_after_writes) = (0, 0.0);

    for step in 0..steps {
        run.context = format!("DIFFERENTIAL_SEED={} DIFFERENTIAL_STEPS={steps}, step {step}, {profile:?}", seed());
        if step == steps / 2 {
            generator.timeline.reach_the_present();
        }
        let rolls = step < ROLLS / 2 || step % (steps / ROLLS).max(1) == 0;
        let operation = if rolls { generator.roll().await } else { generator.operation() };
        if let Operation::Single(read) = &operation
            && !matches!(read, Statement::Write(_))
        {
            for _ in 0..3 {
                check(&mut run.reader, &operation, &run.context).await;
            }
            if !matches!(read, Statement::Find(_)) {
                run.panels.insert(1, operation);
                run.panels.truncate(PANELS);
            }
            continue;
        }
        check(&mut writer, &operation, &run.context).await;
        run.context += &format!("\nafter {operation}");
        let before = run.hits().await;
        run.refresh_panels().await;
        (writes, hits_after_writes) = (writes + 1, hits_after_writes + run.hits().await - before);
        if writes % WRITES_BETWEEN_WAITS == 0 {
            run.scene.unmarked().await;
            run.refresh_panels().await;
        }
    }

    assert!(hits_after_writes >= writes as f64, "only {hits_after_writes} hits just after {writes} writes");
}

#[tokio::test]
async fn as_an_ordinary_user() {
    repeated_reads_agree_with_the_oracle(Profile::on(Server::Authenticated), 48).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn on_other_collections() {
    let usual = Profile::on(Server::Authenticated);
    for profile in [
        Profile { constrained: true, adopted: true, ..usual },
        Profile { time: Time::ObjectIds, ..usual },
        Profile { constrained: true, ..Profile::on(Server::Standalone) },
    ] {
        repeated_reads_agree_with_the_oracle(profile, 300).await;
    }
}
