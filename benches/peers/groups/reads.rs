//! Reads beside the plain collection, and beside what one would do without a proxy: a
//! `$unionWith` over the periods, tuned by hand, or a view that hides an untuned one.

use bson::{Bson, Document, doc};

use crate::command::{Command, Expect};
use crate::dataset::{Dataset, PERIODS, SERVICES};
use crate::lab::Lab;
use crate::measure::{Contest, Parity, Peer, Workload};
use crate::read::{Read, union};
use crate::report::Table;
use crate::selection::Selection;
use crate::stock::Stock;
use crate::summary::{Summary, Target};

#[derive(Clone, Copy, PartialEq)]
enum Rival {
    Plain,
    Union,
    View,
}

impl Rival {
    fn name(self) -> &'static str {
        ["plain", "`$unionWith`", "a view"][self as usize]
    }
}

struct Row<'a> {
    work: &'static str,
    dataset: &'a Dataset,
    /// The `n`th read and its answer.
    read: Box<dyn Fn(u64) -> (Read, Expect) + 'a>,
    /// A view has nothing to add where the union is not tuned either.
    with_view: bool,
    /// The least speed that will do, beside which peer.
    target: Option<(Rival, f64)>,
    is_headline: bool,
    takes_one_command: bool,
}

impl<'a> Row<'a> {
    fn new(work: &'static str, dataset: &'a Dataset, read: impl Fn(u64) -> (Read, Expect) + 'a) -> Self {
        let read = Box::new(read);
        Self { work, dataset, read, with_view: true, target: None, is_headline: false, takes_one_command: false }
    }

    fn at_least(self, speed: f64, rival: Rival) -> Self {
        Self { target: Some((rival, speed)), ..self }
    }

    fn headline(self) -> Self {
        Self { is_headline: true, ..self }
    }
}

pub async fn run(selection: &Selection, stock: &Stock, summary: &Summary) {
    let mut table = Table::new(
        "Reads, µs",
        &format!(
            "One connection, {PERIODS} periods of {} events, or of {} documents with random keys. \
             The other peers are behind HAProxy. A speed above 1 means that mongoroll is faster.",
            stock.events.per_period, stock.sessions.per_period
        ),
        &[
            "Plain",
            "`$unionWith`",
            "View",
            "mongoroll",
            "Speed to plain",
            "To `$unionWith`",
            "To view",
            "Backend commands",
        ],
    );
    for row in lookups(stock).into_iter().chain(scans(&stock.events)).filter(|row| selection.wants(row.work)) {
        let ([proxy, plain, union, view], commands) = measure(stock.lab_with(row.dataset).await, &row).await;
        let speeds = [plain, union, view].map(|rival| rival / proxy);
        table.row(row.work, &[&[plain, union, view, proxy], &speeds[..], &[commands]].concat());
        if let Some((rival, least)) = row.target {
            let speed = speeds[rival as usize];
            summary.judge(row.work, &format!("speed ÷ {}", rival.name()), speed, Target::AtLeast(least));
            if row.is_headline {
                summary.headline(row.work, rival.name(), speed);
            }
        }
        if row.takes_one_command {
            summary.judge(row.work, "backend commands", commands, Target::AtMost(1.0));
        }
    }
}

/// The µs of the proxy and of each [`Rival`], and the proxy's backend commands.
async fn measure(lab: &Lab, row: &Row<'_>) -> ([f64; 4], f64) {
    let periods = lab.periods(row.dataset).await;
    let view = Peer::behind(&lab.haproxy, &format!("view_{}", row.dataset.name));
    let create = doc! { "create": &view.collection, "viewOn": &periods[0], "pipeline": union(&periods, &[]) };
    view.connect().run(Command::new(create));

    let by_name = Workload::new(|name, n| {
        let (read, answer) = (row.read)(n);
        read.on(name).expecting(answer)
    });
    let by_union = Workload::new(|_, n| {
        let (read, answer) = (row.read)(n);
        read.on_union(&periods).expecting(answer)
    });
    let (rolling, plain) = (lab.rolling(row.dataset), lab.plain(row.dataset));
    let mut peers = vec![(&rolling, &by_name), (&plain, &by_name), (&plain, &by_union)];
    peers.extend(row.with_view.then_some((&view, &by_name)));

    let parity = Parity::Answers { sorted_by: (row.read)(0).0.sorted_by() };
    let (figures, commands) = Contest::new(1, parity, &peers).run_and_count(&lab.proxy).await;
    view.connect().run(Command::new(doc! { "drop": &view.collection }));
    ([0, 1, 2, 3].map(|peer| figures.get(peer).map_or(f64::NAN, |figures| figures.micros())), commands)
}

fn lookups<'a>(stock: &'a Stock) -> Vec<Row<'a>> {
    let Stock { events, orders, traces, sessions, .. } = stock;
    let one = |work, dataset: &'a Dataset, key: fn(&Dataset, u64) -> Document| {
        Row::new(work, dataset, move |n| {
            let filter = key(dataset, dataset.any(n));
            (Read::One(filter.clone()), Expect::found(1, filter))
        })
    };
    let all = |work, dataset: &'a Dataset, key: fn(&Dataset, u64) -> Document, count| {
        Row::new(work, dataset, move |n| {
            let filter = key(dataset, dataset.any(n));
            (Read::all(filter.clone(), None), Expect::found(count, filter))
        })
    };
    let by_object_id = one("Find by ObjectId", events, Dataset::by_id).at_least(5.0, Rival::View).headline();
    vec![
        Row::new("Latest 50", events, |_| (Read::latest_50(), events.latest_50()))
            .at_least(10.0, Rival::Union)
            .headline(),
        Row { takes_one_command: true, ..by_object_id },
        one("Find by random string `_id`", sessions, Dataset::by_id).at_least(0.7, Rival::Plain),
        one("Find by a unique key", orders, Dataset::by_token).at_least(3.0, Rival::Union).headline(),
        all("Find by one of `lookup_keys`", traces, Dataset::by_token, 1).at_least(3.0, Rival::Union),
        one("Find one by a key with no filter", events, Dataset::by_token),
        all("Find a user's events, one in each period", events, Dataset::by_user, PERIODS),
    ]
}

fn scans(events: &Dataset) -> [Row<'_>; 5] {
    let total = events.len();
    let scan = |work, sort, first: Document| {
        let read = move |_| (Read::all(doc! {}, sort), Expect::found(total, first.clone()));
        Row::new(work, events, read).at_least(0.9, Rival::Plain)
    };
    let count_by = |work, key: Bson, groups: u64| {
        let each = doc! { "n": (total / groups) as i32 };
        Row::new(work, events, move |_| (Read::CountBy(key.clone()), Expect::found(groups, each.clone())))
    };
    let rows = [
        scan("Full scan", None, events.by_id(0)).headline(),
        scan("Scan sorted by another field, indexed", Some(("user", 1)), events.by_user(0)),
        scan("Scan sorted by another field, with no index", Some(("service", 1)), doc! { "service": 0 }),
        // Without authentication, the proxy can open more sockets.
        count_by("`$group`", "$service".into(), SERVICES).at_least(1.5, Rival::Plain).headline(),
        count_by("`countDocuments`", 1.into(), 1).at_least(0.9, Rival::Plain),
    ];
    rows.map(|row| Row { with_view: false, ..row })
}
