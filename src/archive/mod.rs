//! Archives: what expires is written to a store before it is dropped. `docs/archive.md` has the formats.
//!
//! | Module | Job |
//! | --- | --- |
//! | `clerk` | one collection's duties, their retries and their metrics |
//! | `claim` | which proxy does a duty, and how far it has come |
//! | `period` | the duty to archive what has expired |
//! | `stream` | the duties to store every change, and the snapshots that the changes build on |
//! | `prune` | the duty to remove what is older than the archive's own retention |
//! | `backlog` | the duty to know how long periods have waited |
//! | `inventory` | the catalog's list of archives, and the last check before a drop |
//! | `dump` | one archive: writing it, its manifest, reading it back |
//! | `restore` | archives into a collection |
//! | `store` | the bucket or directory, its keys and its owner |
//! | `scan` | reading a collection in batches |
//! | `json` | BSON as Extended JSON (pure) |

mod backlog;
mod claim;
mod clerk;
mod dump;
mod inventory;
mod json;
mod period;
mod prune;
mod restore;
mod scan;
mod store;
mod stream;

use std::{collections::HashMap, rc::Rc, sync::Arc, time::Duration};

use tokio::{sync::oneshot, task::LocalSet};

use self::clerk::{Clerk, Office};
pub use self::{
    dump::{Manifest, Range, Shelf},
    inventory::{Inventory, confirm_before_drop},
    restore::Restore,
    store::Store,
};
use crate::{catalog::Catalog, model::Layout};

const TICK: Duration = Duration::from_millis(250);
/// Level 1 is faster still, but its files are far larger.
const COMPRESSION: flate2::Compression = flate2::Compression::new(2);

fn is_concerned(layout: &Layout) -> bool {
    layout.coming_rule().archive.is_some() || period::pending(layout).next().is_some()
}

/// Makes `store`, as it is now, the right one for this catalog.
pub async fn take_over(store: &Store, catalog: &Catalog) -> anyhow::Result<()> {
    store::owner::take_over(store, catalog).await?;
    stream::redo_snapshots(catalog, &store.url).await
}

/// Does this proxy's share of the archiving, for as long as it is polled.
///
/// All of it runs on threads of its own, which exist only once a rule has an archive.
pub async fn run(catalog: Arc<Catalog>) {
    while !catalog.snapshot().layouts().any(|layout| is_concerned(layout)) {
        tokio::time::sleep(TICK).await;
    }
    let (mut running, stopped) = oneshot::channel::<()>();
    let work = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().thread_name("archive").build();
        let runtime = runtime.expect("the system allows one more runtime");
        LocalSet::new().block_on(&runtime, async {
            tokio::select! { _ = stopped => {}, () = supervise(catalog) => {} }
        });
    };
    std::thread::Builder::new().name("archive".into()).spawn(work).expect("the system allows one more thread");
    running.closed().await;
}

async fn supervise(catalog: Arc<Catalog>) {
    let (office, mut clerks) = (Rc::new(Office::new(catalog.clone())), HashMap::new());
    loop {
        for layout in catalog.snapshot().layouts().filter(|layout| is_concerned(layout)) {
            clerks.entry(layout.namespace.clone()).or_insert_with(|| Clerk::start(&office, &layout.namespace));
        }
        clerks.values().for_each(|clerk| clerk.report());
        tokio::time::sleep(TICK).await;
    }
}
