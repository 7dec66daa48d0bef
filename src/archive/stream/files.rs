//! Writes rows into compressed files, with a folder for each day.

use std::io::BufWriter;

use anyhow::Result;
use flate2::write::GzEncoder;

use super::row::Row;
use crate::{
    archive::{
        archiver::Archiver,
        store::{COMPRESSION, keys, owner},
    },
    value::{DAY, Millis},
};

/// A file is stored once it has this size, compressed.
const FILE_BYTES: usize = 4 << 20;
/// How many bytes of rows are handed to another thread at a time, to be encoded.
const ENCODE_BYTES: usize = 1 << 20;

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
