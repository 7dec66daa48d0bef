//! mongoroll: a MongoDB wire-protocol proxy that stores one logical collection as a run of period
//! collections, and expires data by dropping a period. `docs/architecture.md` has the reasoning.
//!
//! A request flows one way, `server -> command -> upstream`.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`cli`] | the subcommands |
//! | `config` | `proxy.toml` to validated rules |
//! | `server` | listener, connection loop, handshake |
//! | `command` | a file for each family of commands |
//! | `cursor` | reading several periods as one |
//! | `upstream` | topology, clock, sockets; alone stamps sessions and deadlines |
//! | `catalog` | stored layouts, leases, pins |
//! | `roller` | roll, measure, carry, drop; audit, attach, unroll |
//! | `archive` | writing what expires to a store, and reading it back |
//! | `admin` | metrics, health and the status page |
//! | `route` | periods, zones, pruning, pipeline splits (pure) |
//! | [`value`] | BSON order, paths, times (pure) |
//! | `wire` | frames and messages (pure) |
//!
//! The binary is the product; nothing here is a stable library interface.

mod admin;
mod archive;
mod catalog;
pub mod cli;
mod command;
mod config;
mod cursor;
mod roller;
mod route;
mod sabotage;
mod server;
mod upstream;
pub mod value;
mod wire;
