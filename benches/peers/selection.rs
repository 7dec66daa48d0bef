//! Which rows the arguments pick.

use std::cell::Cell;

pub struct Selection {
    pub is_listing: bool,
    words: Vec<String>,
    picked: Cell<usize>,
}

impl Selection {
    /// Picks the rows whose names have all of `words`, which are in lower case.
    pub fn new(words: Vec<String>, is_listing: bool) -> Self {
        Self { is_listing, words, picked: Cell::new(0) }
    }

    /// Whether to measure the row of that name. Ask once for each row.
    pub fn wants(&self, row: &str) -> bool {
        let name = row.replace('`', "").to_lowercase();
        let matches = self.words.iter().all(|word| name.contains(word));
        self.picked.set(self.picked.get() + usize::from(matches));
        if matches && self.is_listing {
            println!("    {row}");
        }
        matches && !self.is_listing
    }

    /// How many rows have matched so far.
    pub fn picked(&self) -> usize {
        self.picked.get()
    }
}
