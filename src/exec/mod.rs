//! Runs plans: all the I/O that a request causes.

mod call;
pub mod cursor;
pub mod fanout;
mod lag;
mod proxy;
pub mod read;
mod refusal;
mod relayed_streams;
pub mod stream;
pub mod transaction;
pub mod write;

pub use self::{
    call::{Call, Scope, refused_document},
    proxy::Proxy,
    refusal::{Result, UNSUPPORTED, unavailable, unsupported},
    relayed_streams::Watched,
};
