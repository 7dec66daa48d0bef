//! The commands that read, and their cursors.

pub mod aggregate;
pub mod count;
pub mod cursors;
pub mod distinct;
pub mod explain;
pub mod find;
pub mod stats;
pub mod view;
