//! A rule's `compression`: WiredTiger's block compressor for new periods.

use serde::{Deserialize, Serialize};

use crate::value::{Doc, DocBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Compression {
    Zstd,
    Snappy,
    Zlib,
}

impl Compression {
    /// A collection's `options` with this compressor. WiredTiger takes the last of two settings with one name.
    pub(super) fn added_to(self, options: Doc) -> DocBuf {
        let engines = options.doc("storageEngine").unwrap_or(Doc::EMPTY);
        let wired_tiger = engines.doc("wiredTiger").unwrap_or(Doc::EMPTY);
        let settings = match wired_tiger.str("configString").filter(|own| !own.is_empty()) {
            Some(own) => format!("{own},block_compressor={self}"),
            None => format!("block_compressor={self}"),
        };
        options.set("storageEngine", engines.set("wiredTiger", wired_tiger.set("configString", settings)))
    }
}
