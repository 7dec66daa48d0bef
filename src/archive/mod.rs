//! Archives: what expires is written to a store before it is dropped. `docs/archive.md` has the formats.
//!
//! Each module imports only those below it.
//!
//! | Module | Job |
//! | --- | --- |
//! | `supervisor` | runs each collection's tasks, retries them and reports on them |
//! | `erase` | erases the documents that match a filter, wherever they are kept after their expiry |
//! | `period` | the task that archives retired collections |
//! | `stream` | the tasks that store every change, and the snapshots that the changes build on |
//! | `prune` | the task that removes what is older than the archive's own retention |
//! | `backlog` | the task that measures how long retired collections have waited |
//! | `inventory` | the catalog's list of finished archives, and the last check before a drop |
//! | `restore` | copies archives into a collection |
//! | `task` | which proxy runs a task, and how far the task has come |
//! | `archiver` | what one collection's tasks share: its layout, its store and its metrics |
//! | `dump` | one archive: its manifest, writing it, reading it back, and its Parquet copy |
//! | `store` | the bucket or directory, its keys, and whether it is the right one |
//! | `filter` | has the server evaluate a filter on archived documents |
//! | `expired` | where expired documents wait in the database |
//! | `progress` | how a long command reports to the operator |
//! | `db` | reading from the database |
//! | `json` | BSON to and from Extended JSON (pure) |

mod archiver;
mod backlog;
mod db;
pub mod dump;
mod erase;
mod expired;
mod filter;
mod inventory;
pub mod json;
mod period;
mod progress;
mod prune;
mod restore;
mod store;
mod stream;
mod supervisor;
mod task;

pub use self::{
    db::Scan,
    erase::{Erasure, Matches, Outcome},
    expired::Expired,
    inventory::{Inventory, confirm_before_drop},
    progress::Progress,
    restore::Restore,
    store::Store,
    supervisor::{run, take_over},
};
