//! Runs in which a document's retention depends on fields that updates change.

use bson::{Document, doc};

use super::agrees_with_the_oracle;
use super::profile::Profile;
use crate::fixture::{DAY, Server, from_now};

/// The times of a run are a few days old, 31 days, or over 400, so each retention here keeps other documents.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Classes {
    /// By `retention_for`, where the first class that matches counts.
    Configured,
    /// By partial TTL indexes, where the shortest counts.
    Indexed,
    /// Half of the history arrives expired, so periods are retired and their survivors merged throughout the run.
    Retiring,
}

const CONFIGURED: &str = r#"[
    { match = { s = { "$in" = ["a", "B"] }, g = { "$lt" = 4 } }, retention = "100d" },
    { match = { tags = { "$gte" = "item9" } }, retention = "30d" },
    { match = { g = { "$gte" = 3 } }, retention = "forever" },
]"#;

fn older_than(days: i64, mut filter: Document) -> Document {
    filter.insert("ts", doc! { "$lte": from_now(-days * DAY) });
    filter
}

impl Classes {
    pub fn rule(self) -> Vec<(&'static str, &'static str)> {
        match self {
            Self::Configured => {
                vec![("time_field", "ts"), ("retention", "30d"), ("period", "1h"), ("retention_for", CONFIGURED)]
            }
            Self::Indexed => vec![("period", "1h")],
            Self::Retiring => vec![("period", "1h"), ("max_size", "1GB")],
        }
    }

    fn partial_ttls(self) -> Vec<(i64, Document)> {
        match self {
            Self::Configured => Vec::new(),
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
        let first = doc! { "s": { "$in": ["a", "B"] }, "g": { "$lt": 4 } };
        let (second, third) = (doc! { "tags": { "$gte": "item9" } }, doc! { "g": { "$gte": 3 } });
        let clauses = match self {
            Self::Configured => vec![
                older_than(100, first.clone()),
                older_than(30, doc! { "$nor": [&first], "$and": [&second] }),
                older_than(30, doc! { "$nor": [first, second, third] }),
            ],
            _ => self.partial_ttls().into_iter().map(|(days, filter)| older_than(days, filter)).collect(),
        };
        doc! { "$or": clauses }
    }

    /// Whether a `statement` of this `command` may put a document into a class in which it has expired.
    pub fn may_expire_by(self, command: &str, statement: &str) -> bool {
        self == Self::Retiring
            || command != "insert" && ["\"s\":", "\"tags", "\"former\""].iter().any(|field| statement.contains(field))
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
