//! Serving one command: `serve` takes it, `dispatch` decides whether it concerns a rolling collection, and the
//! other modules parse it and make its reply.

mod aggregate;
mod conclude;
mod dispatch;
mod each_period;
mod query_settings;
mod read;
mod schema;
mod serve;
mod stream;
mod write;

pub use self::serve::answer;
use crate::{exec::Answer, upstream::Kind};
