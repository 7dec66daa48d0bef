//! A stand-in for a free cluster of Atlas. It follows the manual's pages on limits and on unsupported commands, takes the
//! errors from users' reports, and has not been compared with the service.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use mongoroll::value::{ArrayBuf, Doc, DocBuf};
use mongoroll::{array, doc};
use parking_lot::Mutex;

use super::gateway::tables::{Names, lists};
use super::stand_in;

const MOST_STAGES: usize = 50;
const LONGEST_NAMESPACE: usize = 95;
const COMMANDS_NOT_IN_TIER: Names =
    "getEngineVersion killAllSessionsByPattern killSessions planCacheListFilters planCacheSetFilter dataSize compact";
const STAGES_NOT_IN_TIER: Names = "$currentOp $planCacheStats $listSearchIndexes";
/// A database that is only listed, with the collections that [`FreeCluster::crowd`] asks for.
const OTHERS: &str = "others";

#[derive(Default)]
pub struct FreeCluster {
    other_collections: AtomicUsize,
    refusals: Mutex<Vec<String>>,
}

impl FreeCluster {
    /// Serves for as long as the runtime runs, and gives its address. It lists `database` and none of the server's others.
    pub async fn start(backend: &str, database: &str) -> (Arc<Self>, String) {
        let (cluster, database) = (Arc::<Self>::default(), database.to_owned());
        let serving = cluster.clone();
        (cluster, stand_in::start(backend, move |command| serving.answer(command.as_doc(), &database)).await)
    }

    /// Has the cluster hold so many collections outside the test's database.
    pub fn crowd(&self, collections: usize) {
        self.other_collections.store(collections, Ordering::Relaxed);
    }

    /// The messages of all refusals so far.
    pub fn refusals(&self) -> Vec<String> {
        self.refusals.lock().clone()
    }

    /// None for a command that goes on to the server.
    fn answer(&self, command: Doc, database: &str) -> Option<DocBuf> {
        if let Some(message) = objection(command) {
            self.refusals.lock().push(message.clone());
            return Some(doc! { "ok": 0.0, "code": 8000, "codeName": "AtlasError", "errmsg": message });
        }
        if command.has("listDatabases") {
            return Some(doc! { "databases": array![doc! { "name": database }, doc! { "name": OTHERS }], "ok": 1.0 });
        }
        (command.has("listCollections") && command.str("$db") == Some(OTHERS)).then(|| {
            let count = self.other_collections.load(Ordering::Relaxed);
            let listed: ArrayBuf = (0..count).map(|at| doc! { "name": format!("c{at}") }).collect();
            doc! { "cursor": doc! { "id": 0_i64, "ns": format!("{OTHERS}.$cmd"), "firstBatch": listed }, "ok": 1.0 }
        })
    }
}

fn objection(command: Doc) -> Option<String> {
    let (name, target) = command.first()?;
    let name = String::from_utf8_lossy(name);
    let namespace = format!("{}.{}", command.str("$db")?, target.as_str().unwrap_or_default());
    if lists(COMMANDS_NOT_IN_TIER, &name) {
        Some(format!("CMD_NOT_ALLOWED: {name}"))
    } else if name != "renameCollection" && namespace.len() > LONGEST_NAMESPACE {
        // Assumed: the wording, after that for a database's name.
        Some(format!("Collection name {namespace} is too long"))
    } else if name == "listCollections" && command.doc("filter").is_some_and(|filter| filter.doc("name").is_some()) {
        Some("can't get regex from filter doc not a regex".into())
    } else {
        objection_to_pipeline(command.doc("explain").unwrap_or(command).array("pipeline"))
    }
}

/// Assumed: each nested pipeline has a limit of its own, as on MongoDB.
fn objection_to_pipeline(stages: Doc) -> Option<String> {
    if stages.docs().count() > MOST_STAGES {
        return Some(format!("Pipeline length greater than {MOST_STAGES} not supported"));
    }
    stages.docs().filter_map(Doc::first).find_map(|(name, argument)| match String::from_utf8_lossy(name) {
        name if lists(STAGES_NOT_IN_TIER, &name) => Some(format!("{name} is not allowed in this atlas tier")),
        _ => objection_to_pipeline(argument.as_doc()?.array("pipeline")),
    })
}
