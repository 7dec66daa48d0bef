//! `mongodump`'s metadata file, without anything that would make a restore lose a document.

use std::io::Write;

use anyhow::Result;
use bytes::Bytes;
use flate2::{read::GzDecoder, write::GzEncoder};

use crate::{
    archive::{json::Json, store::COMPRESSION},
    doc,
    model::Layout,
    value::{ArrayBuf, Doc},
};

/// Leaves out TTLs, which would delete what was restored; validators, which may be younger than the documents;
/// and `unique`, since a key may have had several holders over time.
pub fn encode_metadata(layout: &Layout) -> Result<Bytes> {
    let template = &layout.template;
    let options = ["expireAfterSeconds", "validator", "validationLevel", "validationAction"];
    let lenient = |index: Doc| index.without(&["ns", "expireAfterSeconds", "unique", "prepareUnique"]);
    let metadata = doc! {
        "options": template.options.as_doc().without(&options),
        "indexes": template.indexes().filter(|index| !index.flag("clustered")).map(lenient).collect::<ArrayBuf>(),
        "collectionName": layout.namespace.collection(),
        "type": "collection",
    };
    let mut file = GzEncoder::new(Vec::new(), COMPRESSION);
    file.write_all(&serde_json::to_vec(&Json::canonical(metadata.as_doc()))?)?;
    Ok(file.finish()?.into())
}

pub fn decode_indexes(file: &[u8]) -> Result<Vec<bson::Document>> {
    #[derive(serde::Deserialize)]
    struct Metadata {
        indexes: Vec<bson::Document>,
    }
    Ok(serde_json::from_reader::<_, Metadata>(GzDecoder::new(file))?.indexes)
}
