//! Runs in which a document's retention depends on fields that updates change.

use bson::{Document, doc};

use super::agrees_with_the_oracle;
use super::profile::Profile;
use crate::fixture::{DAY, Server, from_now};

/// The times of a run are a few days old, 31 days, or over 400, so each retention here keeps other documents.
#[derive(Clone, Copy, Debug)]
pub enum Classes {
    /// By `retention_for`, where the first class that matches counts.
    Configured,
    /// By partial TTL indexes, where the shortest counts.
    Indexed,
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
        }
    }

    fn partial_ttls(self) -> Vec<(i64, Document)> {
        match self {
            Self::Configured => Vec::new(),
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
            Self::Indexed => self.partial_ttls().into_iter().map(|(days, filter)| older_than(days, filter)).collect(),
        };
        doc! { "$or": clauses }
    }

    /// Whether `statement` may put an old document into a class in which it has expired.
    pub fn may_expire_by(statement: &str) -> bool {
        ["\"s\":", "\"tags", "\"former\""].iter().any(|field| statement.contains(field))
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
