//! Finding the documents of updates that have since moved to another period.

use std::collections::HashMap;

use anyhow::Result;

use super::{files::Files, row::Row, walk::Walk};
use crate::{
    archive::{archiver::Archiver, db::Scan},
    doc,
    value::{Value, filter::among_ids},
};

/// Adds `rows` to `files`, each update with its document if that still exists. Their order is not kept.
pub async fn add_completed(archiver: &Archiver, rows: Vec<Row>, files: &mut Files<'_>) -> Result<()> {
    let mut lacking: HashMap<Vec<u8>, Vec<Row>> = HashMap::new();
    let key = |id: Option<Value>| doc! { "": id }.as_doc().bytes().to_vec();
    for row in rows {
        if row.lacks_document() { lacking.entry(key(row.id())).or_default().push(row) } else { files.add(row).await? }
    }
    let (db, mut walk) = (archiver.db(), Walk::default());
    while !lacking.is_empty()
        && let Some(visit) = walk.next(archiver).await?
    {
        let ids = among_ids(lacking.values().filter_map(|rows| rows[0].id()));
        let filter = visit.live(archiver, ids.as_doc());
        let mut scan = Scan::picked(&db, &visit.period.name, filter.as_doc()).await?;
        while let Some(batch) = scan.next().await? {
            for document in batch.docs() {
                for row in lacking.remove(&key(document.get("_id"))).unwrap_or_default() {
                    files.add(row.with_document(document)).await?;
                }
            }
        }
        walk.leave(&visit);
    }
    for row in lacking.into_values().flatten() {
        files.add(row).await?;
    }
    Ok(())
}
