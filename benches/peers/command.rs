//! Commands as a driver would send them, each with the reply that it must get.

use bson::{DateTime, Document, RawDocumentBuf, doc};

pub const DATABASE: &str = "bench";

/// Which transaction fields a command carries.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Plain,
    RetryableWrite,
    StartsTransaction,
    InTransaction,
}

pub enum Expect {
    Success,
    /// `n`, and `nModified` too unless the write was an upsert.
    Written(u64),
    /// `findAndModify` returns a document.
    Value,
    /// `distinct` returns this many values.
    Values(u64),
    /// The cursor yields `count` documents, and the first has the fields of `first`.
    Found {
        count: u64,
        first: RawDocumentBuf,
    },
}

impl Expect {
    pub fn found(count: u64, first: Document) -> Self {
        let first = raw(&first);
        Self::Found { count, first }
    }
}

pub struct Command {
    pub database: &'static str,
    pub body: Document,
    pub sequence: Option<(&'static str, Vec<RawDocumentBuf>)>,
    pub role: Role,
    pub expect: Expect,
}

impl Command {
    pub fn new(body: Document) -> Self {
        Self { database: DATABASE, body, sequence: None, role: Role::Plain, expect: Expect::Success }
    }

    pub fn admin(body: Document) -> Self {
        Self { database: "admin", ..Self::new(body) }
    }

    pub fn expecting(self, expect: Expect) -> Self {
        Self { expect, ..self }
    }

    /// `filter` is an equality on a key of one document.
    pub fn find_one(collection: &str, filter: Document) -> Self {
        Self::new(doc! { "find": collection, "filter": &filter, "limit": 1, "singleBatch": true })
            .expecting(Expect::found(1, filter))
    }

    pub fn aggregate(collection: &str, pipeline: Vec<Document>) -> Self {
        Self::new(doc! { "aggregate": collection, "pipeline": pipeline, "cursor": {} })
    }

    pub fn insert(collection: &str, documents: Vec<RawDocumentBuf>) -> Self {
        Self::write("insert", collection, "documents", documents)
    }

    pub fn update_one(collection: &str, filter: Document, update: Document) -> Self {
        Self::update(collection, doc! { "q": filter, "u": update })
    }

    pub fn upsert(collection: &str, filter: Document, update: Document) -> Self {
        Self::update(collection, doc! { "q": filter, "u": update, "upsert": true })
    }

    pub fn update_many(collection: &str, filter: Document, update: Document, count: u64) -> Self {
        Self {
            role: Role::Plain,
            expect: Expect::Written(count),
            ..Self::update(collection, doc! { "q": filter, "u": update, "multi": true })
        }
    }

    pub fn delete_one(collection: &str, filter: Document) -> Self {
        let statement = raw(&doc! { "q": filter, "limit": 1 });
        Self::write("delete", collection, "deletes", vec![statement])
    }

    pub fn delete_many(collection: &str, filter: Document, count: u64) -> Self {
        let delete = Self::write("delete", collection, "deletes", vec![raw(&doc! { "q": filter, "limit": 0 })]);
        Self { role: Role::Plain, expect: Expect::Written(count), ..delete }
    }

    pub fn find_and_upsert(collection: &str, filter: Document, update: Document) -> Self {
        Self {
            role: Role::RetryableWrite,
            expect: Expect::Value,
            ..Self::new(doc! {
                "findAndModify": collection, "query": filter, "update": update,
                "upsert": true, "new": true, "writeConcern": write_concern(),
            })
        }
    }

    /// The statements in one transaction, and its commit.
    pub fn transaction(mut statements: Vec<Self>) -> Vec<Self> {
        for statement in &mut statements {
            statement.body.remove("writeConcern");
        }
        let commit = doc! { "commitTransaction": 1, "writeConcern": write_concern() };
        statements.push(Self::admin(commit));
        for statement in &mut statements {
            statement.role = Role::InTransaction;
        }
        statements[0].role = Role::StartsTransaction;
        statements
    }

    fn update(collection: &str, statement: Document) -> Self {
        Self::write("update", collection, "updates", vec![raw(&statement)])
    }

    pub fn write(name: &str, collection: &str, field: &'static str, statements: Vec<RawDocumentBuf>) -> Self {
        Self {
            role: Role::RetryableWrite,
            expect: Expect::Written(statements.len() as u64),
            sequence: Some((field, statements)),
            ..Self::new(doc! { name: collection, "ordered": true, "writeConcern": write_concern() })
        }
    }
}

/// An update that counts itself.
pub fn count() -> Document {
    doc! { "$inc": { "hits": 1 } }
}

/// Sets the time to now. It counts as well, so that it modifies the document even twice in a millisecond.
pub fn touch() -> Document {
    doc! { "$inc": { "hits": 1 }, "$set": { "ts": DateTime::now() } }
}

/// The default, a majority, waits for the journal, which would hide the cost of any hop.
fn write_concern() -> Document {
    doc! { "w": 1 }
}

pub fn raw(document: &Document) -> RawDocumentBuf {
    document.try_into().expect("a document that encodes")
}
