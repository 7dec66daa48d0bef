//! Generations: how a reader learns that a closed period has not changed since its results were cached.
//!
//! A period that has been written to has a document in `generations`. A writer adds a *mark* to it before it writes, and
//! removes the mark once its writes have ended. Both give the period a new generation. So any two views of the database
//! that show a period unmarked and at one generation show the same documents in it.

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, ensure};
use bson::{Uuid, oid::ObjectId};

use super::{Catalog, TIMEOUT};
use crate::{
    array, doc,
    model::{Layout, Namespace, Period},
    upstream::Member,
    value::{ArrayBuf, Doc, DocBuf, Value},
};

const COLLECTION: &str = "generations";

/// Never a count, since a rollback would reuse its numbers. None until the period is first marked.
pub type Generation = Option<ObjectId>;

/// The `_id` of a period's document. It holds the UUID, since a later period can have the same name, and it starts with
/// the collection's name and a character that no name has, so that one range finds all of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PeriodId(String);

impl PeriodId {
    pub fn of(layout: &Layout, period: &Period) -> Self {
        Self::new(&layout.namespace, period.uuid.filter(|_| !layout.is_base(period)))
    }

    fn new(namespace: &Namespace, uuid: Option<Uuid>) -> Self {
        PeriodId(format!("{namespace}${}", uuid.map(|uuid| uuid.to_string()).unwrap_or_default()))
    }
}

/// One mark in the catalog. Each renewal gives it a new `renewal`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct MarkId {
    pub period: PeriodId,
    pub token: String,
}

impl MarkId {
    pub fn new(period: PeriodId) -> Self {
        MarkId { period, token: ObjectId::new().to_hex() }
    }

    fn path(&self) -> String {
        format!("marks.{}", self.token)
    }

    /// The statement that sets or renews the mark. Anyone may remove it who has watched it go unrenewed for `life`.
    pub fn setting(&self, life: Duration) -> DocBuf {
        let mark = doc! { "renewal": ObjectId::new(), "millis": life.as_millis() as i64 };
        let set = doc! { "generation": ObjectId::new(), (self.path()): mark };
        doc! { "q": doc! { "_id": &self.period.0 }, "u": doc! { "$set": set }, "upsert": true }
    }

    /// The statement that removes the mark; if a `renewal` is given, only while that is its last.
    pub fn removal(&self, renewal: Option<ObjectId>) -> DocBuf {
        let filter = doc! { "_id": &self.period.0, (format!("{}.renewal", self.path())): renewal };
        let update = doc! { "$set": doc! { "generation": ObjectId::new() }, "$unset": doc! { (self.path()): 1 } };
        doc! { "q": filter, "u": update }
    }
}

/// The generations of one collection's periods at one moment.
pub struct Generations(HashMap<PeriodId, Option<Generation>>);

impl Generations {
    /// None while the period is marked.
    pub fn of(&self, layout: &Layout, period: &Period) -> Option<Generation> {
        self.0.get(&PeriodId::of(layout, period)).copied().unwrap_or(Some(None))
    }
}

fn object_id(value: Option<Value>) -> Option<ObjectId> {
    value?.bytes.try_into().ok().map(ObjectId::from_bytes)
}

impl Catalog {
    /// Reads the generations as a client sees the periods: on its `member` and at its read `concern`.
    ///
    /// Fails if that view does not have `layout` yet. It may then lack writes that needed no mark, such as the last ones
    /// to a period that was still open.
    pub async fn generations(
        &self,
        layout: &Layout,
        member: &Member,
        concern: Option<Value<'_>>,
        limit: Duration,
    ) -> Result<Generations> {
        let name = layout.namespace.as_str();
        let own = doc! { "_id": doc! { "$gte": format!("{name}$"), "$lt": format!("{name}%") } };
        let pipeline = array![
            doc! { "$match": doc! { "_id": name } },
            doc! { "$project": doc! { "version": 1 } },
            doc! { "$unionWith": doc! { "coll": COLLECTION, "pipeline": array![doc! { "$match": own }] } },
        ];
        let read = doc! {
            "aggregate": self.layouts().name(),
            "pipeline": pipeline,
            "cursor": doc! { "batchSize": i32::MAX },
            "readConcern": concern,
            "maxTimeMS": limit.as_millis() as i64 + 1,
        };
        let reply = tokio::time::timeout(limit, self.upstream.run_on(member, self.name(), read)).await??;
        let cursor = reply.as_doc().doc("cursor").unwrap_or(Doc::EMPTY);
        ensure!(cursor.int("id") == Some(0), "the generations do not fit one batch");
        let mut rows = cursor.array("firstBatch").docs();
        ensure!(rows.next().and_then(|row| row.int("version")) >= Some(layout.version), "the member lags");
        Ok(Generations(rows.map(|row| self.generation_in(row)).collect()))
    }

    fn generation_in(&self, row: Doc) -> (PeriodId, Option<Generation>) {
        let period = PeriodId(row.str("_id").unwrap_or_default().to_owned());
        let marks = row.doc("marks").unwrap_or(Doc::EMPTY);
        for (token, mark) in marks.iter().filter_map(|(token, mark)| Some((token, mark.as_doc()?))) {
            if let (Some(renewal), Some(millis)) = (object_id(mark.get("renewal")), mark.int("millis")) {
                let id = MarkId { period: period.clone(), token: String::from_utf8_lossy(token).into_owned() };
                self.marks.watch(id, renewal, Duration::from_millis(millis.unsigned_abs()));
            }
        }
        (period, marks.is_empty().then(|| object_id(row.get("generation"))))
    }

    /// Runs statements on marks. They wait for no other member: a write that follows its mark in the oplog of `member`
    /// is replicated after it, and rolled back with it.
    pub(super) async fn update_marks(&self, member: &Member, statements: ArrayBuf) -> Result<()> {
        let update = doc! { "update": COLLECTION, "updates": statements, "writeConcern": doc! { "w": 1 } };
        tokio::time::timeout(TIMEOUT, self.upstream.run_on(member, self.name(), update)).await?.map(drop)
    }

    /// Deletes the document of a period that has been dropped.
    pub async fn forget_generation(&self, namespace: &Namespace, uuid: Uuid) -> Result<()> {
        let own = doc! { "q": doc! { "_id": PeriodId::new(namespace, Some(uuid)).0 }, "limit": 1 };
        let delete = doc! { "delete": COLLECTION, "deletes": array![own], "writeConcern": doc! { "w": 1 } };
        tokio::time::timeout(TIMEOUT, self.upstream.run(self.name(), delete)).await?.map(drop)
    }
}
