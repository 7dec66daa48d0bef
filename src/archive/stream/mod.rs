//! Stores every change, as JSON Lines.
//!
//! A *generation* is a position in the change stream, a snapshot begun after it, and every change
//! from there on. A new one starts when the position is lost, when the collection is dropped or
//! renamed, and when the last has outlived the archive's retention.

mod changes;
mod files;
mod generation;
mod walk;

pub use self::{
    changes::{catch_up, store_changes},
    generation::{last_complete_generation, redo_snapshots, store_snapshot},
};
