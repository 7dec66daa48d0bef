//! One archive: the documents of one retired collection in `mongodump`'s format, and a manifest.

mod folder;
mod manifest;
mod metadata;
mod read;
mod write;

pub use self::{
    folder::{discard, is_intact, list, manifest_in, publish, remove},
    manifest::{Manifest, Range},
    metadata::encode_metadata,
    read::{read, read_indexes, verify},
    write::Writer,
};
