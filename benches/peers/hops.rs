//! The other programs that stand between a client and mongod.

use std::fs;
use std::process;

use bson::doc;

use crate::command::Command;
use crate::connection::Connection;
use crate::support::{Process, eventually, find_tool, free_port};

pub const INSTALL_HAPROXY: &str = "haproxy is not on PATH; install it, as with `apt install haproxy`";

/// Enough for the `idle` group.
const MAX_CONNECTIONS: u32 = 5_100;

pub struct Server {
    pub address: String,
    pub process: Process,
}

impl Server {
    /// HAProxy in TCP mode on one thread, as the proxy is: the cost of any hop.
    pub async fn haproxy(upstream: &str) -> Self {
        let address = format!("127.0.0.1:{}", free_port());
        let dir = tempfile::tempdir().expect("a directory for HAProxy");
        let config = format!(
            "global
                nbthread 1
                maxconn {MAX_CONNECTIONS}
            listen mongod
                mode tcp
                bind {address}
                timeout connect 5s
                timeout client 1h
                timeout server 1h
                server mongod {upstream}\n"
        );
        fs::write(dir.path().join("haproxy.cfg"), config).expect("write the config");
        let mut command = process::Command::new("haproxy");
        // Verbose, to have a line that says it has bound its port.
        let process = Process::spawn(command.args(["-db", "-V", "-f", "haproxy.cfg"]), dir);
        Self::once_it_says("as the polling mechanism", address, process).await
    }

    /// A one-member set with a role in a sharded cluster, and named after it.
    async fn replica_set(role: &str, cache_gb: f64) -> Self {
        let arguments = [
            &format!("--{role}"),
            &format!("--replSet={role}"),
            &format!("--wiredTigerCacheSizeGB={cache_gb}"),
            "--dbpath=.",
            "--oplogSize=1024",
        ];
        let member = Self::mongo("mongod", &arguments).await;
        Connection::open(&member.address).run(Command::admin(doc! { "replSetInitiate": 1 }));
        member
    }

    async fn mongo(program: &str, arguments: &[&str]) -> Self {
        let port = free_port().to_string();
        let mut command = process::Command::new(find_tool(program, None));
        command
            .args(["--bind_ip", "127.0.0.1", "--port", &port, "--nounixsocket", "--quiet"])
            .args(["--setParameter", "diagnosticDataCollectionEnabled=false"])
            .args(arguments);
        let process = Process::spawn(&mut command, tempfile::tempdir().expect("a directory"));
        Self::once_it_says("Waiting for connections", format!("127.0.0.1:{port}"), process).await
    }

    pub async fn once_it_says(words: &str, address: String, process: Process) -> Self {
        eventually("a peer listens", async || {
            assert!(!process.has_exited(), "{}", process.last_words());
            (process.stdout() + &process.stderr()).contains(words)
        })
        .await;
        Self { address, process }
    }
}

/// The smallest sharded cluster.
pub struct Cluster {
    pub mongos: Server,
    pub shard: Server,
    _config: Server,
}

impl Cluster {
    pub async fn start(cache_gb: f64) -> Self {
        let (config, shard) =
            tokio::join!(Server::replica_set("configsvr", 0.25), Server::replica_set("shardsvr", cache_gb));
        let mongos = Server::mongo("mongos", &[&format!("--configdb=configsvr/{}", config.address)]).await;
        let add_shard = doc! { "addShard": format!("shardsvr/{}", shard.address) };
        Connection::open(&mongos.address).run(Command::admin(add_shard));
        Self { mongos, shard, _config: config }
    }
}
