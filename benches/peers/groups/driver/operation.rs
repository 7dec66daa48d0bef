//! What an application asks of the driver. Each operation gives a number that stands for its answer.

use bson::{Document, RawDocumentBuf, doc};
use futures_util::{StreamExt, TryStreamExt};
use mongodb::error::Result;
use mongodb::options::WriteConcern;
use mongodb::{Collection, Cursor, IndexModel};
use xxhash_rust::xxh3::xxh3_64;

use super::site::database_of;
use crate::command::count;
use crate::dataset::Dataset;
use crate::read::sum;

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    FindOne,
    /// A stretch of the history, in batches of this many or else the default.
    FindRange(Option<u32>),
    DistinctOfAll,
    DistinctOfUser,
    EstimatedCount,
    CountOfUser,
    Group,
    ListCollections,
    ListIndexes,
    CreateExistingIndexes,
    CreateAndDropIndex,
    FindAndModify,
    UpdateManyOfUser,
    UpdateManyInRange,
    Transaction,
    DeleteManyOfUser,
    /// Opens a stream, inserts this many documents, and reads their events.
    Watch(usize),
    Insert(usize),
}

/// How many documents a stretch of the history has.
const RANGE: u64 = 200;

impl Operation {
    /// Those that change the data come after those that know what it is.
    pub const ALL: [(&str, Self); 21] = [
        ("`findOne` by ObjectId", Self::FindOne),
        ("`find` 200 by time", Self::FindRange(None)),
        ("`find` 200 by time, in batches of 10", Self::FindRange(Some(10))),
        ("`distinct` of all", Self::DistinctOfAll),
        ("`distinct`, one document in each period", Self::DistinctOfUser),
        ("`count` of all", Self::EstimatedCount),
        ("`countDocuments`, one document in each period", Self::CountOfUser),
        ("`$group` on one socket", Self::Group),
        ("`listCollections`", Self::ListCollections),
        ("`listIndexes`", Self::ListIndexes),
        ("`createIndexes` that exist", Self::CreateExistingIndexes),
        ("`createIndexes`, then `dropIndexes`", Self::CreateAndDropIndex),
        ("`findAndModify` by ObjectId", Self::FindAndModify),
        ("`updateMany`, one document in each period", Self::UpdateManyOfUser),
        ("`updateMany` of 200 by time", Self::UpdateManyInRange),
        ("Transaction of two updates by ObjectId", Self::Transaction),
        ("`deleteMany`, one document in each period", Self::DeleteManyOfUser),
        ("Change stream: open, insert 1, read it", Self::Watch(1)),
        ("Change stream: open, insert 100, read them", Self::Watch(100)),
        ("`insertOne`", Self::Insert(1)),
        ("`insertMany` of 200", Self::Insert(200)),
    ];

    /// Whether the size of the documents can matter.
    pub fn handles_documents(self) -> bool {
        !matches!(
            self,
            Self::EstimatedCount
                | Self::ListCollections
                | Self::ListIndexes
                | Self::CreateExistingIndexes
                | Self::CreateAndDropIndex
        )
    }

    /// How often it can run before it has used its documents up.
    pub fn supply(self, dataset: &Dataset) -> u64 {
        if self == Self::DeleteManyOfUser { dataset.per_period } else { u64::MAX }
    }

    pub async fn run(self, collection: &Collection<RawDocumentBuf>, dataset: &Dataset, n: u64) -> Result<u64> {
        let by_id = |n| dataset.by_id(dataset.any(n));
        Ok(match self {
            Self::FindOne => hash(collection.find_one(by_id(n)).await?),
            Self::FindRange(batch) => {
                let find = collection.find(in_range(dataset, n));
                hash_all(if let Some(size) = batch { find.batch_size(size) } else { find }.await?).await?
            }
            Self::DistinctOfAll => distinct(collection, "service", doc! {}).await?,
            Self::DistinctOfUser => distinct(collection, "token", dataset.by_user(n)).await?,
            Self::EstimatedCount => collection.estimated_document_count().await?,
            Self::CountOfUser => collection.count_documents(dataset.by_user(n)).await?,
            Self::Group => hash_all(collection.aggregate([sum("$service", 1)]).await?).await?,
            Self::ListCollections => database_of(collection).list_collections().await?.count().await as u64,
            Self::ListIndexes => collection.list_index_names().await?.len() as u64,
            Self::CreateExistingIndexes => {
                let create = dataset.shape.create_indexes(collection.name(), None).body;
                database_of(collection).run_command(create).await?.get_i32("numIndexesAfter").unwrap_or(0) as u64
            }
            Self::CreateAndDropIndex => {
                let created =
                    collection.create_index(IndexModel::builder().keys(doc! { "service": 1 }).build()).await?;
                collection.drop_index(created.index_name).await.map(|()| 1)?
            }
            Self::FindAndModify => hash(collection.find_one_and_update(by_id(n), count()).await?),
            Self::UpdateManyOfUser => collection.update_many(dataset.by_user(n), count()).await?.modified_count,
            Self::UpdateManyInRange => collection.update_many(in_range(dataset, n), count()).await?.modified_count,
            Self::Transaction => transaction(collection, [by_id(2 * n), by_id(2 * n + 1)]).await?,
            Self::DeleteManyOfUser => collection.delete_many(dataset.by_user(n)).await?.deleted_count,
            Self::Watch(batch) => watch(collection, dataset.new_documents(batch)).await?,
            Self::Insert(batch) => {
                collection.insert_many(dataset.new_documents(batch)).await?.inserted_ids.len() as u64
            }
        })
    }
}

fn in_range(dataset: &Dataset, n: u64) -> Document {
    let first = dataset.any(n) % (dataset.len() - RANGE);
    doc! { "ts": { "$gte": dataset.time(first), "$lt": dataset.time(first + RANGE) } }
}

fn hash(document: Option<RawDocumentBuf>) -> u64 {
    document.map_or(0, |document| xxh3_64(document.as_bytes()))
}

/// The same for any order.
async fn hash_all<T>(mut cursor: Cursor<T>) -> Result<u64> {
    let mut total = 0_u64;
    while cursor.advance().await? {
        total = total.wrapping_add(xxh3_64(cursor.current().as_bytes()));
    }
    Ok(total)
}

async fn distinct(collection: &Collection<RawDocumentBuf>, field: &str, filter: Document) -> Result<u64> {
    let values = collection.distinct(field, filter).await?;
    Ok(values.iter().map(|value| xxh3_64(value.to_string().as_bytes())).fold(0, u64::wrapping_add))
}

async fn transaction(collection: &Collection<RawDocumentBuf>, filters: [Document; 2]) -> Result<u64> {
    let (mut session, mut modified) = (collection.client().start_session().await?, 0);
    session.start_transaction().await?;
    for filter in filters {
        modified += collection.update_one(filter, count()).session(&mut session).await?.modified_count;
    }
    session.commit_transaction().await.map(|()| modified)
}

async fn watch(collection: &Collection<RawDocumentBuf>, documents: Vec<RawDocumentBuf>) -> Result<u64> {
    let mut stream = collection.watch().await?;
    // An event shows once its write is in the journal, which is otherwise flushed on a timer.
    collection.insert_many(&documents).write_concern(WriteConcern::majority()).await?;
    // A stream starts at the time of the latest write, so it may begin with the one before these.
    let mut awaited = documents.iter().peekable();
    while awaited.peek().is_some() {
        let event = stream.try_next().await?.expect("an open stream");
        awaited.next_if(|document| event.full_document.as_ref() == Some(*document));
    }
    Ok(documents.len() as u64)
}
