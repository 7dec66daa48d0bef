//! Runs in which a document's retention depends on fields that updates change.

use bson::{Bson, Document, doc};

use super::agrees_with_the_oracle;
use super::profile::{Profile, oracle};
use crate::fixture::{Commands, DAY, EVENTS, Reply, SECOND, Scene, Server, from_now};

/// The times of a run are a few days old, 31 days, or over 400, so each retention here keeps other documents.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Classes {
    /// By `retention_for`, where the first class that matches counts.
    Configured,
    /// By partial TTL indexes, where the shortest counts.
    Indexed,
    /// Half of the history arrives expired, so periods are retired and their survivors merged throughout the run.
    Retiring,
    /// Most documents live for seconds and the rule has no `period`, so the length of periods changes during the run.
    ShortLived,
    /// The same, but a carry copies the survivors, however few they are. That takes a build with the feature `sabotage`.
    Carried,
    /// As `Configured`, and half way through the run the oldest periods expire early.
    Capped,
}

/// How many periods expire early under [`Classes::Capped`].
const SURPLUS: usize = 4;
/// From now, a time after those of a run that are in the calendar.
const AFTER_ALL_TIMES: i64 = 100_000 * DAY;
const SHORT_LIVED: &str = r#"[{ match.g."$lt" = 5, retention = "5s" }]"#;

const CONFIGURED: &str = r#"[
    { match = { s = { "$in" = ["a", "B"] }, g = { "$lt" = 4 } }, retention = "100d" },
    { match = { tags = { "$gte" = "item9" } }, retention = "30d" },
    { match = { g = { "$gte" = 3 } }, retention = "forever" },
]"#;

impl Classes {
    pub fn rule(self) -> Vec<(&'static str, &'static str)> {
        match self {
            Self::Configured => {
                vec![("time_field", "ts"), ("retention", "30d"), ("period", "1h"), ("retention_for", CONFIGURED)]
            }
            Self::Indexed => vec![("period", "1h")],
            Self::Retiring => vec![("period", "1h"), ("max_size", "1GB")],
            Self::ShortLived | Self::Carried => {
                vec![("time_field", "ts"), ("retention", "30d"), ("retention_for", SHORT_LIVED)]
            }
            Self::Capped => [Self::Configured.rule(), vec![("max_size", "1GB")]].concat(),
        }
    }

    fn partial_ttls(self) -> Vec<(i64, Document)> {
        match self {
            Self::Configured | Self::ShortLived | Self::Carried | Self::Capped => Vec::new(),
            Self::Retiring => vec![(1, doc! { "g": { "$lt": 3 } }), (30, doc! { "g": { "$lt": 5 } })],
            Self::Indexed => vec![(100, doc! { "g": { "$gte": 2 } }), (30, doc! { "s": { "$lte": "a" } })],
        }
    }

    pub fn indexes(self) -> impl Iterator<Item = Document> {
        self.partial_ttls().into_iter().map(|(days, filter)| {
            let seconds = days * 86_400;
            doc! { "name": days.to_string(), "key": { "ts": 1 }, "expireAfterSeconds": seconds, "partialFilterExpression": filter }
        })
    }

    pub fn expired_documents(self) -> Document {
        self.expired_within(0)
    }

    /// A filter for the documents that will have expired so many milliseconds from now.
    fn expired_within(self, millis: i64) -> Document {
        let older_than = |age: i64, mut filter: Document| {
            filter.insert("ts", doc! { "$lte": from_now(millis - age) });
            filter
        };
        let first = doc! { "s": { "$in": ["a", "B"] }, "g": { "$lt": 4 } };
        let (second, third) = (doc! { "tags": { "$gte": "item9" } }, doc! { "g": { "$gte": 3 } });
        let clauses = match self {
            Self::Configured | Self::Capped => vec![
                older_than(100 * DAY, first.clone()),
                older_than(30 * DAY, doc! { "$nor": [&first], "$and": [&second] }),
                older_than(30 * DAY, doc! { "$nor": [first, second, third] }),
            ],
            Self::ShortLived | Self::Carried => {
                vec![older_than(5 * SECOND, doc! { "g": { "$lt": 5 } }), older_than(30 * DAY, doc! {})]
            }
            _ => self.partial_ttls().into_iter().map(|(days, filter)| older_than(days * DAY, filter)).collect(),
        };
        doc! { "$or": clauses }
    }

    /// Whether a `statement` of this `command` may put a document into a class in which it has expired.
    pub fn may_expire_by(self, command: &str, statement: &str) -> bool {
        self.retires_periods()
            || command != "insert" && ["\"s\":", "\"tags", "\"former\""].iter().any(|field| statement.contains(field))
    }

    fn retires_periods(self) -> bool {
        matches!(self, Self::Retiring | Self::Carried | Self::ShortLived)
    }

    /// What happens before that `step` of so many `steps`. Periods that expire early are retired a second later, so they
    /// do that under a pause here, which leaves operations the time to meet them.
    pub async fn before_step(self, scene: &Scene, step: u64, steps: u64) {
        if self == Self::Capped && step == steps / 2 {
            scene.operate("pause").await;
            scene.settled().await;
            self.expire_oldest_early(scene).await;
            // This has the proxy read the layout.
            scene.operate("pause").await;
        } else if self == Self::Capped && step == steps * 3 / 4 {
            scene.operate("resume --yes").await;
        }
    }

    async fn expire_oldest_early(self, scene: &Scene) {
        let layout = scene.catalog().rows(doc! { "find": "collections", "filter": { "_id": scene.namespace() } }).await;
        let expiring = doc! { "$and": [self.expired_within(AFTER_ALL_TIMES)], "$nor": [self.expired_documents()] };
        let (mut fields, mut ids) = (Document::new(), Vec::<Bson>::new());
        for at in 0..SURPLUS {
            let period = layout[0].text(&format!("periods.{at}.name"));
            let rows = scene.direct.rows(doc! { "find": period, "filter": &expiring }).await;
            ids.extend(rows.iter().filter_map(|row| row.get("_id").cloned()));
            fields.insert(format!("periods.{at}.expires_early_at"), from_now(-SECOND).timestamp_millis());
        }
        assert!(!ids.is_empty(), "nothing would expire early");
        oracle(scene).ok(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": { "$in": ids } }, "limit": 0 }] }).await;
        scene.edit_layout(fields).await;
    }

    /// Asserts that the run has met what it is for. Says whether that has left it few periods.
    pub async fn assert_exercised(self, scene: &Scene) -> bool {
        let (log, carried) =
            (scene.proxy.process().stderr(), scene.proxy.metrics().await.total("mongoroll_carried_documents_total"));
        match self {
            Self::Configured | Self::Indexed => return false,
            Self::Retiring | Self::Capped => assert!(carried > 0.0, "no survivor was copied"),
            Self::Carried => assert!(log.contains("carried survivors"), "no carry has ended"),
            Self::ShortLived => assert!(log.contains("new periods are"), "no length was chosen"),
        }
        true
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn with_classes_in_the_config() {
    let classes = Some(Classes::Configured);
    agrees_with_the_oracle(Profile { classes, constrained: true, ..Profile::on(Server::Authenticated) }).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn with_partial_ttl_indexes() {
    let classes = Some(Classes::Indexed);
    agrees_with_the_oracle(Profile { classes, adopted: true, ..Profile::on(Server::Authenticated) }).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn while_survivors_are_copied() {
    let classes = Some(Classes::Retiring);
    agrees_with_the_oracle(Profile { classes, constrained: true, ..Profile::on(Server::Authenticated) }).await;
}

#[cfg(feature = "sabotage")]
#[tokio::test]
#[ignore = "runs from tests/full"]
async fn while_survivors_are_carried() {
    for server in [Server::Authenticated, Server::Standalone] {
        let classes = Some(Classes::Carried);
        agrees_with_the_oracle(Profile { classes, constrained: true, ..Profile::on(server) }).await;
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn while_periods_follow_the_lifetimes() {
    agrees_with_the_oracle(Profile { classes: Some(Classes::ShortLived), ..Profile::on(Server::Authenticated) }).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn while_periods_expire_early() {
    let classes = Some(Classes::Capped);
    agrees_with_the_oracle(Profile { classes, constrained: true, ..Profile::on(Server::Authenticated) }).await;
}
