//! One line of a change file. Pure.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;

use crate::{
    archive::json::{Json, rfc3339},
    doc,
    model::Rule,
    value::{Doc, DocBuf, Millis, TimeFormat, Value},
};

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

    pub fn write(&self, out: &mut impl Write, generation: Millis, rule: &Rule) -> Result<()> {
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

const YEAR_1: Millis = -62_135_596_800_000;
