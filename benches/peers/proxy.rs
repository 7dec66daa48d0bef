//! The proxy as one more hop, from whichever binary is being measured.

use std::process;

use crate::hops::Server;
use crate::settings;
use crate::support::{Config, Metrics, Process, free_port, http_get};

pub struct Proxy {
    pub server: Server,
    metrics_address: String,
}

impl Proxy {
    pub async fn start(config: &Config) -> Self {
        let [address, metrics_address] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        let (built, dir) = config.clone().set("listen", &address).set("metrics", &metrics_address).command(&["serve"]);
        let mut command = process::Command::new(settings::proxy_binary().unwrap_or(built.get_program().into()));
        command.args(built.get_args());
        for (name, value) in built.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let server = Server::once_it_says("/metrics\n", address, Process::spawn(&mut command, dir)).await;
        Self { server, metrics_address }
    }

    pub fn process(&self) -> &Process {
        &self.server.process
    }

    /// The sum of a metric's series. `name` lacks the common prefix.
    pub async fn metric(&self, name: &str) -> f64 {
        Metrics::new(http_get(&self.metrics_address, "/metrics").await.1).total(&format!("mongoroll_{name}"))
    }

    pub async fn backend_commands(&self) -> f64 {
        self.metric("backend_commands_total").await
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The log of the proxy ends:\n{}", self.process().last_words());
        }
    }
}
