//! Rows into compressed files, a day's in that day's folder.

use std::io::BufWriter;

use anyhow::Result;
use flate2::write::GzEncoder;

use super::row::Row;
use crate::{
    archive::{
        COMPRESSION,
        clerk::Clerk,
        store::{keys, owner},
    },
    value::{DAY, Millis},
};

/// A file is stored once it has this size, compressed.
const FILE_BYTES: usize = 4 << 20;
/// How much is handed to another thread at a time.
const LOAD_BYTES: usize = 1 << 20;

struct OpenFile {
    day: Millis,
    lines: BufWriter<GzEncoder<Vec<u8>>>,
}

pub struct Files<'a> {
    clerk: &'a Clerk,
    url: String,
    generation: Millis,
    /// Rows of the open file that are yet to be encoded, and their size.
    load: (Vec<Row>, usize),
    open: Option<OpenFile>,
    stored: usize,
}

impl<'a> Files<'a> {
    pub fn new(clerk: &'a Clerk, url: &str, generation: Millis) -> Self {
        Files { clerk, url: url.to_owned(), generation, load: Default::default(), open: None, stored: 0 }
    }

    /// How many files have been stored.
    pub fn stored(&self) -> usize {
        self.stored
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
        self.load.1 += row.size();
        self.load.0.push(row);
        if self.load.1 >= LOAD_BYTES { self.encode().await } else { Ok(()) }
    }

    async fn encode(&mut self) -> Result<()> {
        let Some(mut file) = self.open.take() else { return Ok(()) };
        let ((rows, _), generation, layout) = (std::mem::take(&mut self.load), self.generation, self.clerk.layout()?);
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
        let key = keys::new_change_file(&self.clerk.namespace, day * DAY, self.generation, self.clerk.now());
        let store = self.clerk.store(&self.url).await?;
        store.put(&key, bytes.into()).await?;
        owner::confirm_write(&store, &self.clerk.catalog, &key).await?;
        self.stored += 1;
        Ok(())
    }
}
