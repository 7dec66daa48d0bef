//! Archives, in a real S3 server and in directories.

mod adopted;
mod erase;
mod faults;
mod format;
mod identity;
mod measure;
mod operating;
mod ownership;
mod parquet;
mod restore;
pub mod site;
mod stream;
