//! The queries of dashboards, log viewers and IoT systems, for an ordinary user and with no setting. A first run and
//! the refreshes after it are timed apart, since only the refreshes can use what the proxy has cached.

mod events;
mod panels;
mod refresh;
mod writer;

use std::thread;
use std::time::Duration;

use bson::doc;

use self::events::Events;
use self::panels::Panel;
use self::refresh::{Refreshes, Runs, Viewer};
use crate::command::{Command, DATABASE};
use crate::dataset::{Dataset, PERIODS};
use crate::lab::Lab;
use crate::measure::Peer;
use crate::mongod::{Mongod, SPEC};
use crate::report::Table;
use crate::selection::Selection;
use crate::summary::{Summary, Target};
use crate::support::{Spec, eventually_within};

const USER: &str = "viewer";
const TIME_SERIES: &str = "series";
const WRITER: &str = "A writer to a closed period, beside a dashboard";
/// The panels whose repeated runs the chart shows.
const HEADLINES: [&str; 4] =
    ["`$group` over 20 days", "`$group` over 7 days", "Find by a trace id", "A rare user's events"];

pub async fn run(selection: &Selection, summary: &Summary) {
    let events = Events::new();
    let panels: Vec<_> = panels::all(&events).into_iter().filter(|panel| selection.wants(&panel.name)).collect();
    let with_writer = selection.wants(WRITER);
    if panels.is_empty() && !with_writer {
        return;
    }
    let lab = load(&events, panels.iter().any(|panel| panel.time_series_target.is_some())).await;
    measure_panels(&lab, &events.dataset, &panels, summary).await;
    if with_writer {
        measure_writer(&lab, &events, summary);
    }
}

fn viewer(peer: Peer) -> Viewer {
    let mut connection = peer.connect();
    connection.log_in(USER);
    Viewer { connection, collection: peer.collection }
}

async fn load(events: &Events, with_time_series: bool) -> Lab {
    let mongod = Mongod::start(Spec { auth: true, ..SPEC }).await;
    mongod.upstream.create_user(DATABASE, USER, &["readWrite"]).await;
    let lab = Lab::configured(mongod, |config| Dataset::with_rules(config, &[&events.dataset])).await;
    let [mut rolling, mut plain] = [lab.rolling(&events.dataset), lab.plain(&events.dataset)].map(viewer);
    thread::scope(|scope| {
        scope.spawn(|| {
            Events::create_indexes(&mut rolling.connection, &rolling.collection);
            events.load(&mut rolling.connection, &[&rolling.collection]);
        });
        let mut collections = vec![plain.collection.as_str()];
        if with_time_series {
            let options = doc! { "timeField": "ts", "metaField": "host", "granularity": "hours" };
            plain.connection.run(Command::new(doc! { "create": TIME_SERIES, "timeseries": options }));
            collections.push(TIME_SERIES);
        }
        events.load(&mut plain.connection, &collections);
        // An index that is built last is quicker to make, and no slower to read.
        Events::create_indexes(&mut plain.connection, &plain.collection);
    });
    lab.settle(&events.dataset).await;
    lab
}

async fn measure_panels(lab: &Lab, dataset: &Dataset, panels: &[Panel<'_>], summary: &Summary) {
    let note = format!(
        "One connection of a user with `readWrite`, and {PERIODS} daily periods of {} events with five indexes. \
         Windows of time move with each refresh. A speed above 1 means that mongoroll is faster.",
        dataset.per_period
    );
    let columns =
        ["Plain", "First run", "Repeated", "Speed to plain, first", "Repeated", "To time-series", "Backend commands"];
    let mut table = Table::new("Dashboards, ms", &note, &columns);
    let mut viewers = [lab.rolling(dataset), lab.plain(dataset), Peer::behind(&lab.haproxy, TIME_SERIES)].map(viewer);
    for panel in panels {
        let (mut refreshes, peers) = (Refreshes::of(panel), if panel.time_series_target.is_some() { 3 } else { 2 });
        let first_runs = refreshes.first_runs(&mut viewers[..peers]);
        if panel.awaits_key_filters {
            await_key_filters(lab, &mut refreshes, &mut viewers[0]).await;
        }
        let runs = refreshes.measure(&mut viewers[..peers], first_runs);
        // Every peer has run the first refresh, so this compares a cached answer with theirs.
        let before = lab.proxy.backend_commands().await;
        refreshes.run(&mut viewers[0], 0);
        let commands = lab.proxy.backend_commands().await - before;

        let [proxy, plain, series] = [0, 1, 2].map(|at| runs.get(at).map_or(f64::NAN, Runs::repeated));
        let first = runs[1].first / runs[0].first;
        table.row(&panel.name, &[plain, runs[0].first, proxy, first, plain / proxy, series / proxy, commands]);
        summary.judge(&panel.name, "repeated, speed ÷ plain", plain / proxy, Target::AtLeast(panel.target));
        if let Some(least) = panel.time_series_target {
            summary.judge(&panel.name, "repeated, speed ÷ time-series", series / proxy, Target::AtLeast(least));
        }
        if HEADLINES.contains(&panel.name.as_str()) {
            summary.headline(&format!("{}, repeated", panel.name), "plain", plain / proxy);
        }
    }
}

/// Refreshes, with keys that no timed refresh has, until a lookup asks only its own period and the open one.
async fn await_key_filters(lab: &Lab, refreshes: &mut Refreshes<'_>, viewer: &mut Viewer) {
    const LOOKUPS: usize = 50;
    let mut untimed = 100_000..;
    let are_pruned = async || {
        let before = lab.proxy.metric("periods_touched_total").await;
        untimed.by_ref().take(LOOKUPS).for_each(|n| _ = refreshes.run(viewer, n));
        lab.proxy.metric("periods_touched_total").await - before <= 2.1 * LOOKUPS as f64
    };
    eventually_within(Duration::from_secs(300), "key filters are built", are_pruned).await;
}

/// Nothing of the open period is cached, so a writer to it shows what the same writes cost without a cache.
fn measure_writer(lab: &Lab, events: &Events, summary: &Summary) {
    let run = |peer: fn(&'_ Lab, &Dataset) -> Viewer, period| {
        writer::measure(events, period, [(); 2].map(|()| peer(lab, &events.dataset)))
    };
    let plain = run(|lab, dataset| viewer(lab.plain(dataset)), PERIODS / 2);
    let [open, closed] =
        [PERIODS - 1, PERIODS / 2].map(|period| run(|lab, dataset| viewer(lab.rolling(dataset)), period));
    let note =
        "One connection updates by `_id` without a pause. Another sums what it updates, and must see each write.";
    let columns = ["Plain", "Open period", "Closed period", "Speed to plain", "To the open period"];
    let mut table = Table::new(&format!("{WRITER}, ms"), note, &columns);
    for (at, work) in ["Update", "`$group` over all"].into_iter().enumerate() {
        table.row(work, &[plain[at], open[at], closed[at], plain[at] / closed[at], open[at] / closed[at]]);
    }
    summary.judge(WRITER, "speed ÷ that to the open period", open[0] / closed[0], Target::AtLeast(0.8));
}
