//! What the proxy costs while it does nothing: its memory, and its load on the database.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::OnceCell;

use crate::command::Command;
use crate::connection::Connection;
use crate::dataset::{Dataset, PERIODS, Shape};
use crate::lab::Lab;
use crate::measure::{Peer, in_parallel};
use crate::mongod::{Mongod, SPEC};
use crate::procfs::{CpuClock, resident_megabytes};
use crate::proxy::Proxy;
use crate::report::Table;
use crate::selection::Selection;
use crate::settings::scaled;
use crate::summary::{Summary, Target};
use crate::support::Process;

/// What the documentation allows for key filters.
const FILTER_BUDGET_MB: f64 = 256.0;
/// Time for a proxy to finish starting, or to tidy up after a request.
const PAUSE: Duration = Duration::from_secs(1);

struct Idle<'a> {
    summary: &'a Summary,
    table: Table,
    sessions: Dataset,
    lab: OnceCell<Lab>,
}

pub async fn run(selection: &Selection, summary: &Summary) {
    let sessions = Dataset::new("sessions", Shape::Session, 1_000);
    let note = format!(
        "One rolling collection has {PERIODS} periods of {} documents with random ids. For memory the peer is \
         HAProxy. For the database's CPU it is a mongod that has no proxy, over the same seconds.",
        sessions.per_period
    );
    let table = Table::new("Idle", &note, &["Peer", "mongoroll"]);
    let mut idle = Idle { summary, table, sessions, lab: OnceCell::new() };
    let (connections, proxies, collections) = (scaled(5_000), scaled(50).max(2), scaled(1_000));

    let work = "Memory when idle";
    if selection.wants(work) {
        idle.memory(work).await;
    }
    let work = format!("{proxies} idle proxies");
    if selection.wants(&work) {
        idle.proxies(&work, proxies).await;
    }
    let work = format!("Memory with {connections} idle connections");
    if selection.wants(&work) {
        idle.connections(&work, connections).await;
    }
    let work = format!("{collections} idle collections");
    if selection.wants(&work) {
        idle.lab.take();
        idle.collections(&work, collections).await;
    }
}

async fn loaded<'a>(lab: &'a OnceCell<Lab>, dataset: &Dataset) -> &'a Lab {
    let load = async || {
        let lab = Lab::start(&[dataset]).await;
        dataset.load(&lab.plain(dataset));
        lab.load_rolling(dataset).await;
        lab
    };
    lab.get_or_init(load).await
}

impl Idle<'_> {
    async fn memory(&mut self, work: &str) {
        let lab = loaded(&self.lab, &self.sessions).await;
        let proxy = Proxy::start(&lab.config).await;
        drop(use_once(&Peer::behind(&proxy.server, &self.sessions.rolling_name()), &self.sessions, 0));
        tokio::time::sleep(PAUSE).await;
        let [haproxy, new, used] = [&lab.haproxy.process, proxy.process(), lab.proxy.process()].map(resident_megabytes);
        let filter_bytes = proxy.metric("key_filter_bytes").await;
        assert!(filter_bytes > 0.0, "no key filter was loaded");

        self.table.row(&format!("{work}, MB"), &[haproxy, new]);
        self.table.row("The same, of the proxy that took the load", &[f64::NAN, used]);
        self.table
            .row("Key filters, bytes for each key", &[f64::NAN, filter_bytes / self.sessions.closed_len() as f64]);
        self.summary.judge(work, "MB", new, Target::Under(20.0));
        self.summary.judge(work, "MB of key filters", filter_bytes / 1e6, Target::AtMost(FILTER_BUDGET_MB));
    }

    async fn connections(&mut self, work: &str, count: u64) {
        let (lab, sessions) = (loaded(&self.lab, &self.sessions).await, &self.sessions);
        // One that has served the load could reuse the memory that it has freed since.
        let proxy = Proxy::start(&lab.config).await;
        let kilobytes_each = async |peer: Peer<'_>| {
            let _first = use_once(&peer, sessions, 0);
            let before = resident_megabytes(&peer.hop.process);
            let _open: Vec<_> = (0..count).map(|n| use_once(&peer, sessions, n)).collect();
            tokio::time::sleep(PAUSE).await;
            (resident_megabytes(&peer.hop.process) - before) * 1e3 / count as f64
        };
        let haproxy = kilobytes_each(lab.plain(sessions)).await;
        let each = kilobytes_each(Peer::behind(&proxy.server, &sessions.rolling_name())).await;
        self.table.row(&format!("{work}, kB for each"), &[haproxy, each]);
        self.summary.judge(work, "kB for each", each, Target::Under(32.0));
    }

    async fn proxies(&mut self, work: &str, count: u64) {
        let (bare, lab) = tokio::join!(Mongod::start(SPEC), loaded(&self.lab, &self.sessions));
        let others = join_all((1..count).map(|_| Proxy::start(&lab.config))).await;
        tokio::time::sleep(PAUSE).await;
        tokio::join!(bare.settle(&[]), lab.mongod.checkpoint());
        let [without, with] = percent_of_core([bare.process(), lab.mongod.process()]).await;
        for proxy in others.iter().chain([&lab.proxy]) {
            assert_eq!(proxy.metric("lease_held").await, 1.0, "whether a proxy has its lease");
        }
        self.table.row(&format!("{work}, % of a database core"), &[without, with]);
        self.summary.judge(work, "% of a database core, beyond its own", with - without, Target::Under(5.0));
    }

    /// One rule matches them all, and each has a document. The peer has as many plain collections.
    async fn collections(&mut self, work: &str, count: u64) {
        const CONNECTIONS: u64 = 4;
        let tenants = Dataset::new("tenant", Shape::Line, 1);
        let rules = [&tenants];
        let (bare, lab) = tokio::join!(Mongod::start(SPEC), Lab::start(&rules));
        let addresses = [bare.address(), &lab.proxy.server.address];
        in_parallel(addresses.iter().flat_map(|to| (0..CONNECTIONS).map(move |first| (to, first))), |(to, first)| {
            let mut connection = Connection::open(to);
            for n in (first..count).step_by(CONNECTIONS as usize) {
                connection.run(Command::insert(&format!("{}_{n}", tenants.rolling_name()), tenants.new_documents(1)));
            }
        });
        let proxy = [lab.proxy.process()];
        tokio::join!(bare.settle(&[]), lab.mongod.settle(&proxy));
        let [without, with, own] = percent_of_core([bare.process(), lab.mongod.process(), lab.proxy.process()]).await;
        let memory = resident_megabytes(lab.proxy.process());
        assert_eq!([bare.stored().await, lab.mongod.stored().await], [count; 2], "documents stored");
        assert!(lab.proxy.metric("periods").await >= count as f64, "some collections do not roll");

        self.table.row(&format!("{work}, % of a database core"), &[without, with]);
        self.table.row(&format!("{work}, % of a core for the proxy"), &[f64::NAN, own]);
        self.table.row(&format!("{work}, MB"), &[f64::NAN, memory]);
        self.summary.judge(work, "% of a core, database and proxy", with - without + own, Target::Under(5.0));
    }
}

/// A connection that has served a request, as one in a driver's pool has.
fn use_once(peer: &Peer, dataset: &Dataset, n: u64) -> Connection {
    let mut connection = peer.connect();
    connection.run(Command::find_one(&peer.collection, dataset.by_id(dataset.any(n))));
    connection
}

/// The mean over the default length of a lease, so that every renewal counts.
async fn percent_of_core<const N: usize>(processes: [&Process; N]) -> [f64; N] {
    let (clocks, start) = (processes.map(CpuClock::start), Instant::now());
    tokio::time::sleep(Duration::from_secs(scaled(10))).await;
    clocks.map(|clock| 100.0 * clock.elapsed().div_duration_f64(start.elapsed()))
}
