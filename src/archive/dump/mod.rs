//! One archive: the documents of one leftover in `mongodump`'s format, and a manifest.

mod manifest;
mod metadata;
mod read;
mod shelf;
mod write;

pub use self::{
    manifest::{Manifest, Range},
    metadata::Metadata,
    shelf::Shelf,
    write::{Limits, Writer},
};
