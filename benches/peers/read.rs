//! A read, as a command on one collection and as a hand-tuned `$unionWith` over periods.

use bson::{Bson, Document, doc};

use crate::command::Command;

/// A field and its direction.
type Sort = (&'static str, i32);

pub enum Read {
    One(Document),
    Many {
        filter: Document,
        sort: Option<Sort>,
        limit: Option<i64>,
    },
    /// Counts the documents for each value of an expression.
    CountBy(Bson),
}

impl Read {
    pub fn all(filter: Document, sort: Option<Sort>) -> Self {
        Self::Many { filter, sort, limit: None }
    }

    pub fn latest_50() -> Self {
        Self::Many { filter: doc! {}, sort: Some(("ts", -1)), limit: Some(50) }
    }

    pub fn sorted_by(&self) -> Option<&'static str> {
        match self {
            Self::Many { sort, .. } => sort.map(|(field, _)| field),
            Self::One(_) | Self::CountBy(_) => None,
        }
    }

    pub fn on(self, collection: &str) -> Command {
        match self {
            Self::One(filter) => Command::find_one(collection, filter),
            Self::Many { filter, sort, limit } => {
                let mut body = doc! { "find": collection, "filter": filter };
                if let Some((field, direction)) = sort {
                    body.insert("sort", doc! { field: direction });
                }
                if let Some(limit) = limit {
                    body.insert("limit", limit);
                }
                Command::new(body)
            }
            Self::CountBy(key) => Command::aggregate(collection, vec![doc! { "$match": {} }, sum(key, 1)]),
        }
    }

    /// Does in each period all that can be done there.
    pub fn on_union(self, periods: &[String]) -> Command {
        let (branch, tail) = match self {
            Self::One(filter) => (vec![doc! { "$match": filter }], vec![doc! { "$limit": 1 }]),
            Self::Many { filter, sort, limit } => {
                let sort = sort.map(|(field, direction)| doc! { "$sort": { field: direction } });
                let limit = limit.map(|limit| doc! { "$limit": limit });
                let tail: Vec<_> = sort.into_iter().chain(limit.clone()).collect();
                let mut branch = vec![doc! { "$match": filter }];
                if limit.is_some() {
                    branch.extend(tail.clone());
                }
                (branch, tail)
            }
            Self::CountBy(key) => (vec![sum(key, 1)], vec![sum("$_id", "$n")]),
        };
        Command::aggregate(&periods[0], [union(periods, &branch), tail].concat())
    }
}

pub fn sum(key: impl Into<Bson>, term: impl Into<Bson>) -> Document {
    doc! { "$group": { "_id": key.into(), "n": { "$sum": term.into() } } }
}

/// A pipeline for the first period that runs `branch` in all of them.
pub fn union(periods: &[String], branch: &[Document]) -> Vec<Document> {
    let others = (periods[1..].iter()).map(|period| doc! { "$unionWith": { "coll": period, "pipeline": branch } });
    branch.iter().cloned().chain(others).collect()
}
