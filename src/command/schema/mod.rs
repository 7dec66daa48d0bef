//! The commands that define collections and indexes, and that list them.

pub mod administer;
pub mod alter;
pub mod listing;
pub mod rename;
pub mod search;
