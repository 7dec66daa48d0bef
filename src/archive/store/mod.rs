//! The store: a prefix in a bucket, or a directory.

mod error;
pub mod keys;
mod objects;
pub mod owner;
mod s3;

pub use self::{
    error::{StoreError, store_error},
    objects::{COMPRESSION, FORMAT, Store, decode},
};
