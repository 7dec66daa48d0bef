//! Black-box tests of the `mongoroll` binary against real servers, a module per topic.

mod fixture;
#[path = "../support/mod.rs"]
mod support;

mod access;
mod adoption;
mod advise;
mod archive;
mod cli;
mod differential;
mod documentdb;
mod edges;
mod expiry;
mod failover;
mod gateway;
mod handshake;
mod history;
mod lifecycle;
mod limits;
mod manual;
mod metrics;
mod monitoring;
mod moves;
mod names;
mod operating;
mod packaging;
mod pipelines;
mod placement;
mod properties;
mod proxies;
mod refused_batches;
mod renames;
mod retries;
mod schema;
mod schemes;
mod secondaries;
mod settings;
mod sharded;
mod shortcuts;
mod statistics;
mod streams;
mod tls;
mod transactions;
mod uniqueness;
mod views;
mod wire;
