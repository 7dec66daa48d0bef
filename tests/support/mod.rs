//! Real servers and proxies for tests and benchmarks. Every process started here listens on
//! loopback only and dies with the process that started it.

// Each binary that includes this module uses a different part of it.
#![allow(dead_code, unused_imports)]

pub mod atlas;
pub mod gateway;
pub mod iam;
mod metrics;
mod process;
mod proxy;
pub mod relay;
pub mod stand_in;
pub mod store;
mod upstream;
mod wait;

pub use metrics::{Metrics, http_get};
pub use process::{Process, find_tool, free_port, output_of};
pub use proxy::{Config, Proxy};
pub use rustix::process::Signal;
pub use upstream::{PASSWORD, Spec, Upstream};
pub use wait::{eventually, eventually_within, in_time};
