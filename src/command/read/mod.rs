//! The commands that read, and their cursors. They are parsed and answered here; `plan::read` decides how to read
//! the periods, and `exec::read` does it.

pub mod cursors;
pub mod explain;
pub mod parse;
pub mod query;
pub mod stats;
