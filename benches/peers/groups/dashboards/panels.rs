//! What dashboards, log viewers and IoT systems ask.

use bson::{Bson, Document, doc};

use super::events::{Events, host};
use crate::command::{Command, count};

/// The least speed beside the plain collection that will do, for a panel with no target of its own.
const FLOOR: f64 = 0.15;

/// Windows start in the middle of a period, so that no answer is made of whole periods alone.
const THREE_WEEKS: f64 = 20.5;
const WEEK: f64 = 7.5;
const DAY: f64 = 1.5;
const HOUR: f64 = 1.0 / 24.0;

/// What the peers' answers must have in common.
#[derive(Clone, Copy, PartialEq)]
pub enum Same {
    RowsInOrder,
    Rows,
    NumberOfRows,
}

/// A query that is asked again and again.
pub struct Panel<'a> {
    pub name: String,
    /// The command of the `n`th refresh, on a collection.
    pub command: Box<Refresh<'a>>,
    pub same: Same,
    /// The least speed of a repeated run that will do, beside the plain collection.
    pub target: f64,
    /// The same beside a time-series collection, where that is measured.
    pub time_series_target: Option<f64>,
    /// Its refreshes are timed once they have brought about automatic key filters.
    pub awaits_key_filters: bool,
}

type Refresh<'a> = dyn Fn(&str, u64) -> Command + 'a;

impl<'a> Panel<'a> {
    fn new(name: impl Into<String>, same: Same, command: impl Fn(&str, u64) -> Command + 'a) -> Self {
        Self {
            name: name.into(),
            command: Box::new(command),
            same,
            target: FLOOR,
            time_series_target: None,
            awaits_key_filters: false,
        }
    }

    fn with_key_filters(self) -> Self {
        Self { awaits_key_filters: true, ..self }
    }

    /// `options` are those of the `find` command. A sort must leave no ties.
    fn find(name: &str, options: impl Fn(u64) -> Document + 'a) -> Self {
        let same = if options(0).contains_key("sort") { Same::RowsInOrder } else { Same::Rows };
        Self::new(name, same, move |collection, n| Command::new(and(doc! { "find": collection }, options(n))))
    }

    /// A `$sort` at the end, or before a last `$limit`, must leave no ties.
    fn aggregate(name: impl Into<String>, stages: impl Fn(u64) -> Vec<Document> + 'a) -> Self {
        let last = stages(0).into_iter().rfind(|stage| !stage.contains_key("$limit"));
        let same = if last.is_some_and(|stage| stage.contains_key("$sort")) { Same::RowsInOrder } else { Same::Rows };
        Self::new(name, same, move |collection, n| Command::aggregate(collection, stages(n)))
    }

    /// The command that drivers send for `countDocuments`.
    fn count(name: impl Into<String>, filter: impl Fn(u64) -> Document + 'a) -> Self {
        Self::aggregate(name, move |n| vec![matching(filter(n)), group(1, doc! { "n": { "$sum": 1 } })])
    }

    fn distinct(name: impl Into<String>, key: &'a str, filter: impl Fn(u64) -> Document + 'a) -> Self {
        Self::new(name, Same::Rows, move |collection, n| {
            Command::new(doc! { "distinct": collection, "key": key, "query": filter(n) })
        })
    }

    fn at_least(self, target: f64) -> Self {
        Self { target, ..self }
    }
}

fn and(mut fields: Document, more: Document) -> Document {
    fields.extend(more);
    fields
}

fn matching(filter: Document) -> Document {
    doc! { "$match": filter }
}

fn group(key: impl Into<Bson>, accumulators: Document) -> Document {
    doc! { "$group": and(doc! { "_id": key.into() }, accumulators) }
}

fn by_key() -> Document {
    doc! { "$sort": { "_id": 1 } }
}

fn each(unit: &str) -> Document {
    doc! { "$dateTrunc": { "date": "$ts", "unit": unit } }
}

fn latest(filter: Document, limit: i32) -> Document {
    doc! { "filter": filter, "sort": { "ts": -1 }, "limit": limit }
}

/// Those that write come last, since the peers do not write equally often.
pub fn all(events: &Events) -> Vec<Panel<'_>> {
    let update = Panel::new("Update by a trace id", Same::Rows, |collection, n| {
        Command::update_one(collection, events.by_trace(events.dataset.any(n)), doc! { "$inc": { "seen": 1 } })
    });
    [totals(events), charts(events), devices(events), logs(events), vec![update.with_key_filters().at_least(0.6)]]
        .into_iter()
        .flatten()
        .collect()
}

/// The same four scans over three spans. Each span has its own fields, so that no first run finds another's results.
fn totals(events: &Events) -> Vec<Panel<'_>> {
    let spans = [
        ("all", None, 10.0, "error", ["service", "level"]),
        ("20 days", Some(THREE_WEEKS), 10.0, "warn", ["region", "status"]),
        ("7 days", Some(WEEK), 4.0, "debug", ["level", "service"]),
    ];
    let panels =
        |(span, days, target, level, [first, second]): (_, Option<f64>, _, &'static str, [&'static str; 2])| {
            let window = move |n| days.map(|days| events.last(days, n)).unwrap_or_default();
            let sums = doc! { "n": { "$sum": 1 }, "micros": { "$sum": "$micros" } };
            let scans = [
                Panel::count(format!("`countDocuments` over {span}"), move |n| and(window(n), doc! { "level": level })),
                Panel::aggregate(format!("`$group` over {span}"), move |n| {
                    vec![matching(window(n)), group(format!("${first}"), sums.clone())]
                }),
                Panel::aggregate(format!("`$sortByCount` over {span}"), move |n| {
                    vec![matching(window(n)), doc! { "$sortByCount": format!("${second}") }]
                }),
                Panel::distinct(format!("`distinct` over {span}"), first, window),
            ];
            scans.map(|scan| Panel { time_series_target: days.is_none().then_some(3.0), ..scan.at_least(target) })
        };
    spans.into_iter().flat_map(panels).collect()
}

fn charts(events: &Events) -> Vec<Panel<'_>> {
    let week = |n| matching(events.last(WEEK, n));
    let rows = || doc! { "n": { "$sum": 1 } };
    let estimate = |collection: &str, _| Command::new(doc! { "count": collection });
    let sample = Panel::aggregate("`$sample` of 100", |_| vec![doc! { "$sample": { "size": 100 } }]);
    vec![
        Panel::new("`estimatedDocumentCount`", Same::Rows, estimate).at_least(0.6),
        Panel { same: Same::NumberOfRows, ..sample.at_least(0.5) },
        Panel::count("Count the last hour", |n| events.last(HOUR, n)),
        Panel::count("Count a user's events", |n| doc! { "user": events.frequent_user(n) }),
        Panel::new("`count` of a host's week", Same::Rows, |collection, n| {
            Command::new(doc! { "count": collection, "query": and(events.last(WEEK, n), doc! { "host": host(n) }) })
        }),
        Panel::distinct("`distinct` hosts, from an index", "host", |_| doc! {}),
        Panel::distinct("`distinct` services of a user", "service", |n| doc! { "user": events.frequent_user(n) }),
        Panel::aggregate("Events by hour and level, for a week", move |n| {
            vec![week(n), group(doc! { "hour": each("hour"), "level": "$level" }, rows()), by_key()]
        }),
        Panel::aggregate("Active users by day, for a week", move |n| {
            let users = group(each("day"), doc! { "users": { "$addToSet": "$user" } });
            vec![week(n), users, doc! { "$set": { "users": { "$size": "$users" } } }, by_key()]
        }),
        Panel::aggregate("The 10 hosts with most errors", move |_| {
            let most = doc! { "$sort": { "n": -1, "_id": 1 } };
            vec![matching(doc! { "level": "error" }), group("$host", rows()), most, doc! { "$limit": 10 }]
        }),
        Panel::aggregate("A histogram by `$bucket`, for a week", move |n| {
            vec![week(n), doc! { "$bucket": { "groupBy": "$cpu", "boundaries": [0, 10, 50, 90, 100] } }]
        }),
        Panel::aggregate("A `$facet` of three counts, for a week", move |n| {
            let by = |field: &str| vec![group(field, rows()), by_key()];
            vec![week(n), doc! { "$facet": { "a": by("$status"), "b": by("$region"), "c": [{ "$count": "n" }] } }]
        }),
        Panel::aggregate("Mean and deviation by service, for a week", move |n| {
            let spread = group("$service", doc! { "mean": { "$avg": "$cpu" }, "deviation": { "$stdDevPop": "$cpu" } });
            vec![week(n), spread, doc! { "$set": { "deviation": { "$round": ["$deviation", 4] } } }]
        }),
    ]
}

/// Readings of hosts, or of any devices.
fn devices(events: &Events) -> Vec<Panel<'_>> {
    let of_hosts = |count: u64, days, n| {
        let hosts: Vec<_> = (n..n + count).map(host).collect();
        and(events.last(days, n), doc! { "host": { "$in": hosts } })
    };
    let peak = || doc! { "cpu": { "$max": "$cpu" } };
    let last_point = Panel::aggregate("The latest of each of 200 hosts", |_| {
        vec![doc! { "$sort": { "host": 1, "ts": -1 } }, group("$host", doc! { "cpu": { "$first": "$cpu" } })]
    });
    vec![
        last_point,
        Panel::find("The latest of one host", |n| latest(doc! { "host": host(n) }, 1)),
        Panel::find("A host's readings for a week", move |n| {
            doc! { "filter": of_hosts(1, WEEK, n), "sort": { "ts": 1 }, "projection": { "_id": 0, "ts": 1, "cpu": 1 } }
        }),
        Panel::find("A host's readings above a threshold", |n| {
            doc! { "filter": { "host": host(n), "cpu": { "$gte": 98 } } }
        }),
        Panel::aggregate("The peak of 8 hosts by hour, for a day", move |n| {
            vec![matching(of_hosts(8, DAY, n)), group(each("hour"), peak()), by_key()]
        }),
        Panel::aggregate("The peak of one host by day", move |n| {
            vec![matching(doc! { "host": host(n) }), group(each("day"), peak()), by_key()]
        }),
        Panel::aggregate("The mean by host and hour, for a day", |n| {
            let key = doc! { "hour": each("hour"), "host": "$host" };
            vec![matching(events.last(DAY, n)), group(key, doc! { "cpu": { "$avg": "$cpu" } }), by_key()]
        }),
        Panel::aggregate("The peak of the last 5 minutes that have readings", move |n| {
            let newest = doc! { "$sort": { "_id": -1 } };
            vec![matching(events.last(HOUR, n)), group(each("minute"), peak()), newest, doc! { "$limit": 5 }]
        }),
    ]
}

fn logs(events: &Events) -> Vec<Panel<'_>> {
    let third = events.dataset.len() as i64 / 3;
    let page = |name, filter: Document, skip: i64| {
        Panel::find(name, move |n| and(latest(filter.clone(), 20), doc! { "skip": skip + 20 * (n % 50) as i64 }))
    };
    let slowest = |filter| doc! { "filter": filter, "sort": { "micros": -1 }, "limit": 10 };
    vec![
        Panel::find("Find by a trace id", |n| doc! { "filter": events.by_trace(events.dataset.any(n)) })
            .with_key_filters()
            .at_least(0.6),
        page("Newest first, skipping a third", doc! {}, third).at_least(0.9),
        page("Errors, newest first, skipping 1,000", doc! { "level": "error" }, third / 100),
        Panel::find("One user's latest 20", |n| latest(doc! { "user": events.frequent_user(n) }, 20)).at_least(0.6),
        Panel::find("A rare user's latest 20", |n| latest(doc! { "user": events.rare_user(n) }, 20)),
        Panel::find("A rare user's events", |n| doc! { "filter": { "user": events.rare_user(n) } }),
        Panel::find("The latest 50 errors", |_| latest(doc! { "level": "error" }, 50)),
        Panel::find("The latest 50 with a word", |_| latest(doc! { "message": { "$regex": "timeout" } }, 50)),
        Panel::find("The 50 before a time", |n| latest(doc! { "ts": { "$lt": events.ago(WEEK, n) } }, 50)),
        Panel::find("The 10 slowest", move |_| slowest(doc! {})),
        Panel::find("The 10 slowest of a week", move |n| slowest(events.last(WEEK, n))),
        Panel::find("A user's 10 slowest", move |n| slowest(doc! { "user": events.frequent_user(n) })),
    ]
}

/// How often the events have been updated, which every update changes.
pub fn hits(collection: &str) -> Command {
    Command::aggregate(collection, vec![group(0, doc! { "hits": { "$sum": "$hits" } })])
}

pub fn hit(events: &Events, collection: &str, position: u64) -> Command {
    Command::update_one(collection, events.dataset.by_id(position), count())
}
