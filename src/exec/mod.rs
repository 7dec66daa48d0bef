//! Runs plans: all the I/O that a request causes.

mod authorise;
pub mod cache;
mod call;
mod concern;
pub mod cursor;
mod failure;
pub mod fanout;
mod lag;
mod lookup;
mod lookups;
mod proxy;
pub mod read;
mod refusal;
mod scope;
pub mod stream;
pub mod transaction;
pub mod write;

pub use self::{
    call::{Answer, Call},
    proxy::Proxy,
    refusal::{Result, UNSUPPORTED, unavailable, unsupported},
    scope::Scope,
};
