//! The write commands: reading their statements, and making their replies.

mod batch;
mod bulk;

pub use self::{
    batch::{find_and_modify, insert, modify},
    bulk::bulk,
};
