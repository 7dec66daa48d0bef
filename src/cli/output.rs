//! Printing reports that hold names from the database.

use std::io::{self, Write};

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets::NOTHING};

/// Prints `text`, and says whether standard output is still open: a pipe into `head` may close, and that is no error.
pub fn print(text: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}

/// `text` with its control characters spelt out, so that it stays on its line and cannot drive a terminal.
pub fn tame(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() }).collect()
}

/// Such as "1 document" or "2,500 documents".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(0);
    format!("{} {noun}{}", indicatif::HumanCount(count), if count == 1 { "" } else { "s" })
}

/// Each of `columns` is a heading, and whether the column holds amounts.
pub fn table<const N: usize>(columns: [(&str, bool); N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(columns.map(|(heading, _)| heading));
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| tame(&cell))));
    for (column, _) in table.column_iter_mut().zip(columns).filter(|(_, (_, is_amount))| *is_amount) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.trim_fmt()
}
