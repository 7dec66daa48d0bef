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
//! | `exec` | runs a plan: all of a request's I/O |
//! | `upstream` | topology, clock, sockets; alone stamps sessions and deadlines |
//! | `catalog` | stored layouts, leases, pins |
//! | `roller` | roll, measure, carry, drop; audit, attach, unroll |
//! | `archive` | writing what expires to a store, and reading it back |
//! | `admin` | metrics, health and the status page |
//! | `plan` | what to do for a request, and for maintenance (pure) |
//! | `model` | rules, layouts, periods and zones (pure) |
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
mod exec;
mod model;
mod plan;
mod roller;
mod sabotage;
mod server;
mod upstream;
pub mod value;
mod wire;
