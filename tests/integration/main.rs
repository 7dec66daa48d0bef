//! Black-box tests of the `mongoroll` binary against real servers, a module per topic.

mod fixture;
#[path = "../support/mod.rs"]
mod support;

mod differential;
mod history;
