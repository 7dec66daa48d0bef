//! Three proxies on fixed ports, and what can be done to them and to the primary.

use std::time::Duration;

use bson::doc;
use tokio::time::sleep;

use crate::fixture::{Commands, Reply, Scene};
use crate::support::{Config, Proxy, Signal, eventually, free_port};

pub const PROXIES: usize = 3;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// `kill -9`, and a restart.
    Kill,
    /// `SIGSTOP` for a little over a period, so across a roll.
    Pause,
    /// `SIGSTOP` for long enough that the others roll and drop without this proxy.
    PauseBeyondLease,
    StepDown,
}

pub struct Fleet(Vec<(Proxy, Config)>);

impl Fleet {
    pub async fn start(config: &Config) -> Self {
        let mut proxies = Vec::new();
        for _ in 0..PROXIES {
            let config = config.clone().set("listen", &format!("127.0.0.1:{}", free_port()));
            proxies.push((Proxy::start(&config).await, config));
        }
        Self(proxies)
    }

    pub fn addresses(&self) -> Vec<String> {
        self.0.iter().map(|(proxy, _)| proxy.address().into()).collect()
    }

    /// Returns when the fault is over.
    pub async fn suffer(&mut self, fault: Fault, victim: usize, scene: &Scene) {
        let (proxy, config) = &mut self.0[victim];
        match fault {
            Fault::Kill => {
                proxy.process().signal(Signal::KILL);
                eventually("the proxy is dead", async || proxy.process().has_exited()).await;
                *proxy = Proxy::start(config).await;
            }
            Fault::Pause => pause(proxy, Duration::from_millis(1_300)).await,
            Fault::PauseBeyondLease => pause(proxy, Duration::from_millis(3_500)).await,
            Fault::StepDown => {
                let admin = scene.direct.client().database("admin");
                // Refused while no secondary has caught up.
                let step_down = doc! { "replSetStepDown": 3, "secondaryCatchUpPeriodSecs": 2 };
                eventually("the primary steps down", async || admin.reply(step_down.clone()).await.code().is_none())
                    .await;
            }
        }
    }

    /// Stops a proxy for a moment, so that it wakes to many requests at once.
    pub async fn stutter(&self, victim: usize) {
        pause(&self.0[victim].0, Duration::from_millis(60)).await;
    }

    pub fn assert_alive(&self) {
        for (proxy, _) in &self.0 {
            assert!(!proxy.process().has_exited(), "a proxy exited by itself");
        }
    }
}

async fn pause(proxy: &Proxy, length: Duration) {
    proxy.process().signal(Signal::STOP);
    sleep(length).await;
    proxy.process().signal(Signal::CONT);
}
