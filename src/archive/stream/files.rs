//! Change files: compressed JSON Lines with a line for each row, and a folder for each day.

use std::io::{BufWriter, Write};

use anyhow::Result;
use flate2::write::GzEncoder;
use serde::Serialize;

use crate::{
    archive::{
        archiver::Archiver,
        json::{Json, rfc3339},
        store::{COMPRESSION, keys, owner},
    },
    doc,
    model::Rule,
    value::{DAY, Doc, DocBuf, Millis, TimeFormat, Value},
};

/// A file is stored once it has this size, compressed.
const FILE_BYTES: usize = 4 << 20;
/// How many bytes of rows are handed to another thread at a time, to be encoded.
const ENCODE_BYTES: usize = 1 << 20;
const YEAR_1: Millis = -62_135_596_800_000;

/// A change event, or a document of a snapshot in the form of one.
pub struct Row {
    pub event: DocBuf,
    pub at: Millis,
}

#[derive(Serialize)]
struct Line<'a> {
    generation: Millis,
    /// Sorts as the changes happened. Empty in a snapshot, which comes before them all.
    token: &'a str,
    op: &'a str,
    at: Option<String>,
    /// The `_id` as JSON text, so that the column has one type.
    id: Option<String>,
    time: Option<String>,
    document: Option<Json<'a>>,
    update: Option<Json<'a>>,
}

/// When an event happened: to the second only, if the server tells no `wallTime`.
pub fn time_of_event(event: Doc) -> Millis {
    let seconds = || Some(u32::from_le_bytes(*event.get("clusterTime")?.bytes.last_chunk()?));
    let wall = event.get("wallTime").and_then(|time| TimeFormat::Date.read(time));
    wall.unwrap_or_else(|| Millis::from(seconds().unwrap_or(0)) * 1000)
}

impl Row {
    pub fn of_snapshot(document: Doc, at: Millis) -> Self {
        let key = document.only(&["_id"]);
        Row { event: doc! { "operationType": "snapshot", "documentKey": key, "fullDocument": document }, at }
    }

    pub fn end_of_snapshot(at: Millis) -> Self {
        Row { event: doc! { "operationType": "snapshot_end" }, at }
    }

    pub fn id(&self) -> Option<Value<'_>> {
        self.event.as_doc().doc("documentKey")?.get("_id")
    }

    /// Whether it is an update whose document the server did not find in the update's own period.
    pub fn lacks_document(&self) -> bool {
        let event = self.event.as_doc();
        event.str("operationType") == Some("update") && event.doc("fullDocument").is_none()
    }

    pub fn with_document(&self, document: Doc) -> Self {
        Row { event: self.event.as_doc().set("fullDocument", document), at: self.at }
    }

    fn write(&self, out: &mut impl Write, generation: Millis, rule: &Rule) -> Result<()> {
        let (event, document) = (self.event.as_doc(), self.event.as_doc().doc("fullDocument"));
        let line = Line {
            generation,
            token: event.doc("_id").and_then(|token| token.str("_data")).unwrap_or_default(),
            op: event.str("operationType").unwrap_or_default(),
            at: rfc3339(self.at),
            id: self.id().map(|id| serde_json::to_string(&Json::relaxed(id))).transpose()?,
            // A time too far out to be written counts as none, or as the earliest.
            time: document.and_then(|document| rule.time_of(document)).and_then(|time| rfc3339(time.max(YEAR_1))),
            document: document.map(Json::relaxed),
            update: event.doc("updateDescription").map(Json::relaxed),
        };
        serde_json::to_writer(&mut *out, &line)?;
        Ok(out.write_all(b"\n")?)
    }
}

struct OpenFile {
    day: Millis,
    lines: BufWriter<GzEncoder<Vec<u8>>>,
}

pub struct Files<'a> {
    archiver: &'a Archiver,
    url: String,
    generation: Millis,
    /// Rows of the open file that are yet to be encoded, and their size.
    unencoded: (Vec<Row>, usize),
    open: Option<OpenFile>,
    /// How many files have been stored.
    pub stored: usize,
}

impl<'a> Files<'a> {
    pub fn new(archiver: &'a Archiver, url: &str, generation: Millis) -> Self {
        Files { archiver, url: url.to_owned(), generation, unencoded: Default::default(), open: None, stored: 0 }
    }

    pub async fn add(&mut self, row: Row) -> Result<()> {
        let day = row.at.div_euclid(DAY);
        let is_closed = |file: &OpenFile| file.day != day || file.lines.get_ref().get_ref().len() >= FILE_BYTES;
        if self.open.as_ref().is_some_and(is_closed) {
            self.flush().await?;
        }
        self.open.get_or_insert_with(|| OpenFile {
            day,
            lines: BufWriter::with_capacity(64 << 10, GzEncoder::new(Vec::new(), COMPRESSION)),
        });
        self.unencoded.1 += row.event.size();
        self.unencoded.0.push(row);
        if self.unencoded.1 >= ENCODE_BYTES { self.encode().await } else { Ok(()) }
    }

    async fn encode(&mut self) -> Result<()> {
        let Some(mut file) = self.open.take() else { return Ok(()) };
        let ((rows, _), generation, layout) =
            (std::mem::take(&mut self.unencoded), self.generation, self.archiver.layout()?);
        let encoding = tokio::task::spawn_blocking(move || {
            rows.iter().try_for_each(|row| row.write(&mut file.lines, generation, &layout.rule)).map(|()| file)
        });
        self.open = Some(encoding.await??);
        Ok(())
    }

    /// Stores every row that has been added.
    pub async fn flush(&mut self) -> Result<()> {
        self.encode().await?;
        let Some(OpenFile { day, lines }) = self.open.take() else { return Ok(()) };
        let bytes = lines.into_inner().map_err(|error| error.into_error())?.finish()?;
        let key = keys::new_change_file(&self.archiver.namespace, day * DAY, self.generation, self.archiver.now());
        let store = self.archiver.store(&self.url).await?;
        store.put(&key, bytes.into()).await?;
        owner::confirm_write(&store, &self.archiver.catalog, &key).await?;
        self.stored += 1;
        Ok(())
    }
}
