//! A stand-in for Amazon DocumentDB: a relay in front of `mongod` that refuses what an instance-based
//! cluster refuses and withholds what it does not send.
//!
//! It follows Amazon's developer guide and has not been compared with the service. Where the guide is
//! silent, the reading taken is marked "assumed". Queries are still evaluated by `mongod`, so result
//! order, locking, plans, resume tokens and the BSON types that can be stored are MongoDB's.

mod atomic;
mod commands;
mod connection;
mod frame;
mod pipelines;
mod quotas;
mod refusal;
mod replies;
mod roles;
mod streams;
pub(super) mod tables;
mod time_limits;

pub use self::frame::Message;

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mongodb::Client;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

pub use refusal::Refusal;
pub use tables::Version;

use super::Upstream;

impl Version {
    /// Whether this version has all that `command` asks for.
    pub fn takes(self, command: &bson::Document) -> bool {
        let bytes = command.to_vec().expect("an encodable command");
        mongoroll::value::Doc::at(&bytes)
            .is_some_and(|body| commands::check(self, commands::Command::new(body)).is_ok())
    }
}

/// What a test can choose.
#[derive(Clone, Copy, Default)]
pub struct Behaviour {
    /// How long each `find` and `getMore` that has a `comment` takes at least.
    pub read_time: Duration,
    /// A retryable write that matches nothing is on record too. The guide does not say whether it is.
    pub records_misses: bool,
}

/// What all instances of one gateway share.
struct Cluster {
    version: Version,
    /// The address of each instance, by that of its `mongod`.
    addresses: HashMap<String, String>,
    behaviour: Mutex<Behaviour>,
    switches: Mutex<streams::Switches>,
    time_limits: Mutex<time_limits::TimeLimits>,
    /// The replies to retryable writes that have matched nothing, by session and number.
    misses: Mutex<HashMap<Vec<u8>, mongoroll::value::DocBuf>>,
    refusals: Mutex<Vec<Refusal>>,
}

/// What stands in front of one member of the replica set.
struct Instance {
    cluster: Arc<Cluster>,
    backend: String,
    quotas: Mutex<quotas::Quotas>,
}

/// A running gateway. It has its own thread, so tests on different runtimes can share it.
pub struct Gateway {
    /// That of the first member.
    instance: Arc<Instance>,
    uri: String,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Gateway {
    pub fn start(upstream: &Upstream, version: Version) -> Self {
        let set = upstream.set_name().expect("the gateway needs a replica set");
        let listen = |backend: &str| {
            let listener = std::net::TcpListener::bind("127.0.0.1:0").expect("a free port");
            listener.set_nonblocking(true).expect("a non-blocking listener");
            (backend.to_owned(), listener.local_addr().expect("the listener's address").to_string(), listener)
        };
        let members: Vec<_> = upstream.addresses().map(listen).collect();
        let login = if upstream.spec().auth { format!("root:{}@", super::PASSWORD) } else { String::new() };
        let uri = format!("mongodb://{login}{}/?replicaSet={set}&retryWrites=false", members[0].1);
        let cluster = Arc::new(Cluster {
            version,
            addresses: members.iter().map(|(backend, own, _)| (backend.clone(), own.clone())).collect(),
            behaviour: Mutex::default(),
            switches: Mutex::default(),
            time_limits: Mutex::default(),
            misses: Mutex::default(),
            refusals: Mutex::default(),
        });
        let instance = |(backend, _, listener)| {
            (listener, Arc::new(Instance { cluster: cluster.clone(), backend, quotas: Mutex::default() }))
        };
        let instances: Vec<_> = members.into_iter().map(instance).collect();
        let (instance, direct, (stop, stopped)) = (instances[0].1.clone(), upstream.uri(), oneshot::channel());
        let thread = thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
            for (listener, instance) in instances {
                runtime.spawn(serve(listener, instance, direct.clone()));
            }
            runtime.block_on(stopped).ok();
        });
        Self { instance, uri, running: Some((stop, thread)) }
    }

    pub fn behave(&self, behaviour: Behaviour) {
        *self.instance.cluster.behaviour.lock() = behaviour;
    }

    /// The connection string, as root where there is authentication.
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// `host:port` of the first instance.
    pub fn address(&self) -> &str {
        &self.instance.cluster.addresses[&self.instance.backend]
    }

    /// A client with every right.
    pub async fn client(&self) -> Client {
        Client::with_uri_str(&self.uri).await.expect("a valid connection string")
    }

    /// All that the gateway has refused, oldest first. Errors from `mongod` are not among them, nor is a change stream
    /// that is switched off.
    pub fn refusals(&self) -> Vec<Refusal> {
        self.instance.cluster.refusals.lock().clone()
    }

    pub fn open_cursors(&self) -> usize {
        self.instance.quotas.lock().open_cursors()
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

async fn serve(listener: std::net::TcpListener, instance: Arc<Instance>, direct: String) {
    let listener = TcpListener::from_std(listener).expect("register the listener");
    let direct = Client::with_uri_str(direct).await.expect("a valid connection string");
    loop {
        let (client, _) = listener.accept().await.expect("accept a connection");
        tokio::spawn(connection::serve(client, instance.clone(), direct.clone()));
    }
}
