//! mongoroll: a MongoDB wire-protocol proxy that stores one logical collection as a run of period
//! collections, and expires data by dropping a period. `docs/architecture.md` has the glossary and a diagram.
//!
//! A request goes `server -> command -> exec -> upstream`, and `exec` asks `plan` what to do.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`cli`] | the subcommands |
//! | `config` | `proxy.toml` to validated rules |
//! | `server` | listener, connection loop, handshake |
//! | `command` | parses each command, and words its reply |
//! | `exec` | runs a plan: all of a request's I/O |
//! | `plan` | what to do for a request, and for maintenance (pure) |
//! | `model` | rules, layouts, periods and zones (pure) |
//! | `roller` | runs maintenance, changes of definition and an operator's commands |
//! | `catalog` | stored layouts, leases, pins |
//! | `upstream` | sockets, sessions, capabilities, the clock |
//! | `archive` | writing what expires to a store, and reading it back |
//! | `admin` | metrics, health and the status page |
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
