//! Real `mongod` deployments.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;

use bson::doc;
use mongodb::Client;
use mongodb::options::{ConnectionString, Credential};
use rustix::process::{Resource, getrlimit, setrlimit};

use super::{Process, eventually, find_tool, free_port};

/// The password of every user made here.
pub const PASSWORD: &str = "secret";
const SET_NAME: &str = "rs0";

/// What to start.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// Members of the replica set; none for a standalone.
    pub members: usize,
    /// The last of them is an arbiter.
    pub has_arbiter: bool,
    /// If not zero, this many sets of one member stand behind a mongos.
    pub shards: usize,
    pub auth: bool,
    /// A conda-forge version; by default, whichever `deploy/find-tool` finds.
    pub version: Option<&'static str>,
    pub cache_gb: f64,
    /// Further arguments for mongod.
    pub arguments: &'static [String],
    pub environment: &'static [(&'static str, String)],
}

impl Spec {
    pub const STANDALONE: Self = Self {
        members: 0,
        has_arbiter: false,
        shards: 0,
        auth: false,
        version: None,
        cache_gb: 0.5,
        arguments: &[],
        environment: &[],
    };
    pub const AUTHENTICATED: Self = Self { auth: true, ..Self::replica_set(1) };

    pub const SHARDED: Self = Self { shards: 2, auth: true, cache_gb: 0.25, ..Self::STANDALONE };

    pub const fn replica_set(members: usize) -> Self {
        Self { members, ..Self::STANDALONE }
    }
}

/// A running deployment. It holds no driver client, so tests on different runtimes can share it.
pub struct Upstream {
    spec: Spec,
    members: Vec<Member>,
    /// The config server and the shards, if the one member is a mongos.
    behind: Vec<Member>,
    /// The connection string of one that was not started here, and so has no members.
    external: Option<String>,
}

impl Upstream {
    /// Returns once the deployment takes writes.
    pub async fn start(spec: Spec) -> Self {
        allow_many_files();
        let behind = if spec.shards > 0 { start_shards(spec).await } else { Vec::new() };
        let members: Vec<_> = match behind.first() {
            Some(config) => vec![Member::spawn(spec, "mongos", &["--configdb", &format!("config/{}", config.address)])],
            None if spec.members == 0 => vec![Member::mongod(spec, &[])],
            None => (0..spec.members)
                .map(|_| Member::mongod(spec, &["--replSet", SET_NAME, "--oplogSize", "1024"]))
                .collect(),
        };
        for member in &members {
            member.listening().await;
        }
        let primary = if spec.members > 0 { initiate(SET_NAME, &members, spec.has_arbiter).await } else { &members[0] };
        let admin = primary.admin().await;
        let upstream = Self { spec, members, behind, external: None };
        if spec.auth {
            let root = doc! { "createUser": "root", "pwd": PASSWORD, "roles": ["root"] };
            admin.run_command(root).await.expect("create the first user");
        }
        for (at, shard) in upstream.behind.iter().enumerate().skip(1) {
            let add = doc! { "addShard": format!("shard{at}/{}", shard.address) };
            upstream.client().await.database("admin").run_command(add).await.expect("add a shard");
        }
        upstream
    }

    /// A deployment that runs already.
    pub fn external(uri: String) -> Self {
        Self { spec: Spec::STANDALONE, members: Vec::new(), behind: Vec::new(), external: Some(uri) }
    }

    /// The login in the connection string of an external deployment.
    pub fn external_login(&self) -> Option<Credential> {
        ConnectionString::parse(self.external.as_ref()?).expect("a valid connection string").credential
    }

    /// One more router of a sharded cluster, which takes a load balancer's connections on `port`.
    pub async fn balanced_router(&self, port: u16) -> Process {
        let (config, port) = (format!("config/{}", self.behind[0].address), format!("loadBalancerPort={port}"));
        let router = Member::spawn(self.spec, "mongos", &["--configdb", &config, "--setParameter", &port]);
        router.listening().await;
        router.process
    }

    pub fn spec(&self) -> Spec {
        self.spec
    }

    pub fn set_name(&self) -> Option<&'static str> {
        (self.spec.members > 0).then_some(SET_NAME)
    }

    /// `host:port` of the first member.
    pub fn address(&self) -> &str {
        &self.members[0].address
    }

    /// `host:port` of each member, in the order of [`Self::processes`].
    pub fn addresses(&self) -> impl Iterator<Item = &str> {
        self.members.iter().map(|member| member.address.as_str())
    }

    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.members.iter().map(|member| &member.process)
    }

    /// The connection string, as root where there is authentication.
    pub fn uri(&self) -> String {
        if let Some(uri) = &self.external {
            return uri.clone();
        }
        let login = if self.spec.auth { format!("root:{PASSWORD}@") } else { String::new() };
        let hosts: Vec<_> = self.addresses().collect();
        let options = self.set_name().map(|name| format!("?replicaSet={name}"));
        format!("mongodb://{login}{}/{}", hosts.join(","), options.unwrap_or_default())
    }

    /// A direct client with every right.
    pub async fn client(&self) -> Client {
        connect(&self.uri()).await
    }

    /// Creates a user in `database` with `roles` on it and [`PASSWORD`].
    pub async fn create_user(&self, database: &str, name: &str, roles: &[&str]) {
        let create = doc! { "createUser": name, "pwd": PASSWORD, "roles": roles, "mechanisms": ["SCRAM-SHA-256"] };
        let database = self.client().await.database(database);
        database.run_command(create).await.expect("create a user");
    }
}

/// Gives the member that wins the election, once it takes writes.
async fn initiate<'m>(name: &str, members: &'m [Member], has_arbiter: bool) -> &'m Member {
    let entry = |(id, member): (i32, &Member)| {
        doc! { "_id": id, "host": &member.address, "arbiterOnly": has_arbiter && id as usize == members.len() - 1 }
    };
    let listed: Vec<_> = (0..).zip(members).map(entry).collect();
    // A stall of two seconds must not call an election.
    let settings = doc! { "heartbeatIntervalMillis": 250, "electionTimeoutMillis": 3000 };
    let admin = members[0].admin().await;
    let config = doc! { "_id": name, "members": listed, "settings": settings };
    admin.run_command(doc! { "replSetInitiate": config }).await.expect("initiate the set");
    let mut primary = &members[0];
    eventually("the set has a primary", async || {
        let hello = primary.admin().await.run_command(doc! { "hello": 1 }).await.expect("hello");
        primary = members
            .iter()
            .find(|member| hello.get_str("primary").is_ok_and(|named| named == member.address))
            .unwrap_or(primary);
        hello.get_bool("isWritablePrimary").unwrap_or(false)
    })
    .await;
    primary
}

/// The config server, and then the shards.
async fn start_shards(spec: Spec) -> Vec<Member> {
    let start = async |at: usize| {
        let (role, name) =
            if at == 0 { ("--configsvr", "config".to_owned()) } else { ("--shardsvr", format!("shard{at}")) };
        let member = [Member::mongod(spec, &[role, "--replSet", &name, "--oplogSize", "256"])];
        member[0].listening().await;
        initiate(&name, &member, false).await;
        member
    };
    futures_util::future::join_all((0..=spec.shards).map(start)).await.into_iter().flatten().collect()
}

struct Member {
    process: Process,
    address: String,
}

impl Member {
    fn mongod(spec: Spec, role: &[&str]) -> Self {
        let cache = spec.cache_gb.to_string();
        let own = ["--dbpath", ".", "--wiredTigerCacheSizeGB", &cache]
            .into_iter()
            .chain(spec.arguments.iter().map(String::as_str));
        Self::spawn(spec, "mongod", &own.chain(role.iter().copied()).collect::<Vec<_>>())
    }

    fn spawn(spec: Spec, program: &str, arguments: &[&str]) -> Self {
        let dir = tempfile::tempdir().expect("a data directory");
        let port = free_port();
        let mut command = Command::new(find_tool(program, spec.version));
        command
            .args(["--bind_ip", "127.0.0.1", "--nounixsocket", "--quiet", "--port", &port.to_string()])
            .args(["--setParameter", "enableTestCommands=1"])
            .args(["--setParameter", "diagnosticDataCollectionEnabled=false"])
            // The least allowed: unoptimised builds are slow to hash a password.
            .args(["--setParameter", "scramSHA256IterationCount=5000"])
            .envs(spec.environment.iter().cloned())
            .args(arguments);
        if spec.auth {
            let mut options = OpenOptions::new();
            let key = options.write(true).create_new(true).mode(0o600).open(dir.path().join("key"));
            key.and_then(|mut key| key.write_all(PASSWORD.as_bytes())).expect("write the key file");
            command.args(["--keyFile", "key"]);
        }
        Self { process: Process::spawn(&mut command, dir), address: format!("127.0.0.1:{port}") }
    }

    async fn admin(&self) -> mongodb::Database {
        connect(&format!("mongodb://{}/?directConnection=true", self.address)).await.database("admin")
    }

    /// Asks the log, not the port, where somebody else's server could answer.
    async fn listening(&self) {
        eventually("mongod listens", async || {
            assert!(!self.process.has_exited(), "mongod exited:\n{}", self.process.last_words());
            self.process.stdout().contains("Waiting for connections")
        })
        .await;
    }
}

async fn connect(uri: &str) -> Client {
    Client::with_uri_str(uri).await.expect("a valid connection string")
}

/// Every collection and index is an open file, and the usual soft limit is 1,024 or less.
fn allow_many_files() {
    let mut limit = getrlimit(Resource::Nofile);
    // macOS reports no hard limit, yet refuses a soft one above this.
    limit.current = limit.maximum.or(Some(10_240));
    setrlimit(Resource::Nofile, limit).expect("raise the limit on open files");
}
