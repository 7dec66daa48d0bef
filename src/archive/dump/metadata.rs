//! `mongodump`'s metadata file, without anything that would make a restore lose a document.

use std::io::Write;

use anyhow::Result;
use bytes::Bytes;
use flate2::{read::GzDecoder, write::GzEncoder};
use serde::Deserialize;

use crate::{
    archive::{json::Json, store::COMPRESSION},
    doc,
    model::Layout,
    value::{ArrayBuf, Doc},
};

#[derive(Deserialize)]
pub struct Metadata {
    pub indexes: Vec<bson::Document>,
}

impl Metadata {
    /// A TTL would delete what was restored. A validator may be younger than the documents, and a
    /// unique key may have had several holders over time.
    pub fn encode(layout: &Layout) -> Result<Bytes> {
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

    pub fn decode(file: &[u8]) -> Result<Self> {
        Ok(serde_json::from_reader(GzDecoder::new(file))?)
    }
}
