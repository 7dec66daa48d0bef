//! BSON as raw bytes: reading, building, ordering, paths and times. Pure.
//!
//! The data path never decodes a document. It also meets strings that are not UTF-8 (collation
//! keys) and needs an order, neither of which the `bson` crate offers.

mod build;
mod display;
pub mod filter;
pub mod iso8601;
mod matcher;
mod order;
pub mod path;
mod raw;
pub mod stages;
mod time;

pub use build::{ArrayBuf, Date, DocBuf, Put, Sought, ValueBuf};
pub use display::hex;
pub use matcher::Matcher;
pub use order::{compare, write_canonical};
pub use raw::{Doc, MAX_DEPTH, Tag, Value};
pub use time::{DAY, Millis, Moment, TimeFormat, instant};
