//! A stand-in for Amazon DocumentDB: a relay in front of `mongod` that refuses what an instance-based
//! cluster refuses and withholds what it does not send.
//!
//! It follows Amazon's developer guide and has not been compared with the service. Where the guide is
//! silent, the reading taken is marked "assumed". Queries are still evaluated by `mongod`, so result
//! order, locking, plans, resume tokens and the BSON types that can be stored are MongoDB's.

mod commands;
mod connection;
mod frame;
mod pipelines;
mod quotas;
mod refusal;
mod replies;
mod streams;
mod tables;

pub use self::frame::Message;

use std::sync::Arc;
use std::thread::{self, JoinHandle};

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

/// What all connections to one gateway share.
struct Instance {
    version: Version,
    address: String,
    backend: String,
    quotas: Mutex<quotas::Quotas>,
    switches: Mutex<streams::Switches>,
    refusals: Mutex<Vec<Refusal>>,
}

/// A running gateway. It has its own thread, so tests on different runtimes can share it.
pub struct Gateway {
    instance: Arc<Instance>,
    uri: String,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Gateway {
    pub fn start(upstream: &Upstream, version: Version) -> Self {
        assert_eq!(upstream.spec().members, 1, "the gateway needs a replica set of one member");
        let listener = std::net::TcpListener::bind("127.0.0.1:0").expect("a free port");
        listener.set_nonblocking(true).expect("a non-blocking listener");
        let instance = Arc::new(Instance {
            version,
            address: listener.local_addr().expect("the listener's address").to_string(),
            backend: upstream.address().into(),
            quotas: Mutex::default(),
            switches: Mutex::default(),
            refusals: Mutex::default(),
        });
        let uri = upstream.uri().replace(&instance.backend, &instance.address) + "&retryWrites=false";
        let serving = serve(listener, instance.clone(), upstream.uri());
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
            runtime.spawn(serving);
            runtime.block_on(stopped).ok();
        });
        Self { instance, uri, running: Some((stop, thread)) }
    }

    /// The connection string, as root where there is authentication.
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// `host:port` of the listener.
    pub fn address(&self) -> &str {
        &self.instance.address
    }

    /// A client with every right.
    pub async fn client(&self) -> Client {
        Client::with_uri_str(&self.uri).await.expect("a valid connection string")
    }

    /// All that the gateway has refused, oldest first. Errors from `mongod` are not among them.
    pub fn refusals(&self) -> Vec<Refusal> {
        self.instance.refusals.lock().clone()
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
