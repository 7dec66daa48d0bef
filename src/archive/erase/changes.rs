//! Erasing from change files.
//!
//! The lines that match tell which other lines must go, and those can be in other files. So the whole [`Plan`] is
//! stored before the first file changes, and the next erasure finishes one that was cut short.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io::{BufRead, BufReader, Read, Write},
};

use anyhow::{Context, Error, Result};
use bson::Bson;
use bytes::{Buf, Bytes};
use flate2::{bufread::MultiGzDecoder, write::GzEncoder};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::history::{Change, holds_for_the_whole, known_part, to_erase};
use crate::{
    archive::{
        archiver::Archiver,
        filter::Filter,
        json,
        period::Lock,
        progress::Progress,
        store::{COMPRESSION, FORMAT, Store, StoreError, keys, owner},
        task::{Task, TaskLock},
    },
    value::{Doc, DocBuf, Millis},
};

/// How many files are read at a time.
const READS: usize = 8;
/// How many bytes of lines are handled before other work, such as renewing the lease, gets its turn.
const BATCH_BYTES: usize = 256 << 10;

/// Stands for a line, and tells nothing of its content.
type LineHash = u64;

#[derive(Serialize, Deserialize)]
pub struct Plan {
    format: u32,
    /// By the key of the file.
    rewrites: BTreeMap<String, Rewrite>,
}

#[derive(Serialize, Deserialize)]
struct Rewrite {
    /// The key of the file that takes the other lines.
    replacement: String,
    lines: Vec<LineHash>,
}

impl Plan {
    pub fn lines(&self) -> u64 {
        self.rewrites.values().map(|rewrite| rewrite.lines.len() as u64).sum()
    }
}

/// The fields of a line that place it in a history.
#[derive(Deserialize)]
struct Header {
    generation: Millis,
    token: String,
    op: String,
    id: Option<String>,
    document: Option<serde::de::IgnoredAny>,
}

/// The lines of one file.
struct Lines<'a> {
    key: &'a Path,
    reader: BufReader<Box<dyn Read>>,
}

impl<'a> Lines<'a> {
    fn new(key: &'a Path, file: Bytes) -> Self {
        Lines { key, reader: BufReader::new(Box::new(MultiGzDecoder::new(file.reader()))) }
    }

    fn damaged(&self) -> StoreError {
        StoreError(format!("{} is damaged", self.key))
    }

    async fn next_batch(&mut self) -> Result<Option<Vec<String>>> {
        tokio::task::yield_now().await;
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES {
            let mut line = String::new();
            match self.reader.read_line(&mut line).with_context(|| self.damaged())? {
                0 => break,
                length => bytes += length,
            }
            batch.push(line);
        }
        Ok((bytes > 0).then_some(batch))
    }
}

/// The `id` of a line, and what the filter is to be tried on: its document, and if `with_part` its [`known_part`].
fn versions(line: &str, with_part: bool) -> Result<(String, Vec<DocBuf>)> {
    let line = json::parse(line)?;
    let (line, mut versions) = (line.as_doc(), Vec::new());
    let Some(id) = line.str("id") else { return Ok(Default::default()) };
    let updated = line.doc("update").and_then(|update| update.doc("updatedFields"));
    versions.extend(line.doc("document").map(Doc::to_buf));
    if with_part && (updated.is_some() || versions.is_empty()) {
        let key = json::parse(&format!(r#"{{"_id":{id}}}"#))?;
        versions.extend(key.as_doc().get("_id").map(|id| known_part(id, updated.unwrap_or(Doc::EMPTY))));
    }
    Ok((id.to_owned(), versions))
}

/// The lines that match, by their `id`.
type Matching = HashMap<String, HashSet<LineHash>>;

pub struct ChangeFiles<'a> {
    pub archiver: &'a Archiver,
    pub store: &'a Store,
    pub lock: &'a Lock,
    pub progress: &'a dyn Progress,
}

impl ChangeFiles<'_> {
    /// None if the file has gone.
    async fn open<'k>(&self, key: &'k Path) -> Result<Option<Lines<'k>>> {
        Ok(self.store.get(key).await?.map(|file| Lines::new(key, file)))
    }

    /// Reads every file. Why one cannot be read goes to `unsearched`.
    pub async fn search(&self, filter: &Filter<'_>, unsearched: &mut Vec<Error>) -> Result<Plan> {
        let mut keys = self.store.keys(&keys::changes(&self.archiver.namespace)).await?;
        keys.retain(|key| keys::read_change_file(key).is_some());
        self.progress.begin("Searching change files", keys.len() as u64);
        let (mut matching, mut readable) = (Matching::new(), Vec::new());
        let mut searches =
            stream::iter(&keys).map(async |key| (key, self.matches_in(key, filter).await)).buffered(READS);
        while let Some((key, found)) = searches.next().await {
            match found {
                Ok(found) => {
                    found.into_iter().for_each(|(id, line)| _ = matching.entry(id).or_default().insert(line));
                    readable.push(key);
                }
                Err(error) if error.is::<StoreError>() => unsearched.push(error),
                Err(error) => return Err(error),
            }
            self.progress.advance(1);
        }
        self.plan(if matching.is_empty() { &[] } else { &readable }, &matching).await
    }

    async fn matches_in(&self, key: &Path, filter: &Filter<'_>) -> Result<Vec<(String, LineHash)>> {
        let (layout, with_parts) = (self.archiver.layout().ok(), holds_for_the_whole(filter.query));
        let collation = layout.as_ref().and_then(|layout| layout.template.collation());
        let (Some(mut lines), mut found) = (self.open(key).await?, Vec::new()) else { return Ok(Vec::new()) };
        while let Some(batch) = lines.next_batch().await? {
            let parsed: Result<Vec<_>> = batch.iter().map(|line| versions(line, with_parts)).collect();
            let parsed = parsed.with_context(|| lines.damaged())?;
            let docs: Vec<_> = parsed.iter().flat_map(|(_, versions)| versions).map(DocBuf::as_doc).collect();
            let mut verdicts = filter.matches(&docs, collation).await?.into_iter();
            for (line, (id, versions)) in batch.iter().zip(parsed) {
                if verdicts.by_ref().take(versions.len()).filter(|is_match| *is_match).count() > 0 {
                    found.push((id, xxh3_64(line.as_bytes())));
                }
            }
        }
        Ok(found)
    }

    /// Reads the files again, for the whole history of each `_id` that has a match.
    async fn plan(&self, files: &[&Path], matching: &Matching) -> Result<Plan> {
        self.progress.begin("Reading the history of the matches in change files", files.len() as u64);
        let mut histories: HashMap<String, Vec<Change<(&Path, LineHash)>>> = HashMap::new();
        let mut opened = stream::iter(files).map(|key| self.open(key)).buffered(READS);
        while let Some(lines) = opened.try_next().await? {
            self.progress.advance(1);
            let Some(mut lines) = lines else { continue };
            while let Some(batch) = lines.next_batch().await? {
                for line in batch {
                    let Header { generation, token, op, id, document } = serde_json::from_str(&line)?;
                    let Some((matches, id)) = id.and_then(|id| Some((matching.get(&id)?, id))) else { continue };
                    let (hash, has_document) = (xxh3_64(line.as_bytes()), document.is_some());
                    let (position, is_match, place) = ((generation, token), matches.contains(&hash), (lines.key, hash));
                    histories.entry(id).or_default().push(Change { position, op, has_document, is_match, place });
                }
            }
        }
        let mut rewrites = BTreeMap::new();
        for Change { place: (key, line), .. } in histories.values_mut().flat_map(|history| to_erase(history)) {
            let replacement = keys::replacement_of_change_file(key).context("not a change file")?.into();
            rewrites.entry(key.to_string()).or_insert(Rewrite { replacement, lines: Vec::new() }).lines.push(*line);
        }
        Ok(Plan { format: FORMAT, rewrites })
    }

    pub async fn erase(&self, plan: Plan) -> Result<()> {
        let namespace = &self.archiver.namespace;
        if !plan.rewrites.is_empty() {
            self.lock.confirm().await?;
            self.store.put(&keys::erasure_plan(namespace), serde_json::to_vec(&plan)?.into()).await?;
            self.carry_out(plan).await?;
        }
        // Under the stream's lock, a file that is partly written is a dead proxy's.
        let remove = async |_: &mut TaskLock<Bson>| self.store.remove_partial_files(&keys::changes(namespace)).await;
        TaskLock::wait(self.archiver, Task::Changes, remove).await
    }

    /// Carries out the plan of an erasure that was cut short, if there is one.
    pub async fn finish_plan(&self) -> Result<()> {
        let stored = self.store.get_json(&keys::erasure_plan(&self.archiver.namespace)).await?;
        if let Some(plan) = stored { self.carry_out(plan).await } else { Ok(()) }
    }

    async fn carry_out(&self, plan: Plan) -> Result<()> {
        self.progress.begin("Rewriting change files", plan.rewrites.len() as u64);
        let folder = keys::changes(&self.archiver.namespace);
        for (key, Rewrite { replacement, lines }) in plan.rewrites {
            let (key, replacement) = (Path::parse(key)?, Path::parse(replacement)?);
            let is_ours = |key: &Path| key.prefix_matches(&folder) && keys::read_change_file(key).is_some();
            anyhow::ensure!(is_ours(&key) && is_ours(&replacement), "the stored plan of an erasure is damaged");
            self.rewrite(&key, &replacement, &lines.into_iter().collect()).await?;
            self.progress.advance(1);
        }
        self.store.delete(&keys::erasure_plan(&self.archiver.namespace)).await
    }

    /// Until the old file has gone, its other lines are stored twice, which readers of change files allow for.
    async fn rewrite(&self, key: &Path, replacement: &Path, unwanted: &HashSet<LineHash>) -> Result<()> {
        let (store, catalog) = (self.store, &self.archiver.catalog);
        let Some(mut lines) = self.open(key).await? else { return Ok(()) };
        let (mut file, mut is_empty) = (GzEncoder::new(Vec::new(), COMPRESSION), true);
        while let Some(mut batch) = lines.next_batch().await? {
            batch.retain(|line| !unwanted.contains(&xxh3_64(line.as_bytes())));
            is_empty &= batch.is_empty();
            file.write_all(batch.concat().as_bytes())?;
        }
        self.lock.confirm().await?;
        if !is_empty {
            store.put(replacement, file.finish()?.into()).await?;
            owner::confirm_write(store, catalog, replacement).await?;
        }
        owner::forget_writes(catalog, [key]).await?;
        store.delete(key).await
    }
}
