//! Which groups and rows the arguments pick.

use std::cell::Cell;

use strum::IntoEnumIterator;

use crate::groups::Group;

pub struct Selection {
    /// In their own order, not that of the arguments.
    pub groups: Vec<Group>,
    pub is_listing: bool,
    words: Vec<String>,
    picked: Cell<usize>,
}

impl Selection {
    pub fn new(arguments: impl Iterator<Item = String>) -> Self {
        // Cargo passes flags meant for its own harness, such as `--bench`.
        let (flags, mut words): (Vec<_>, Vec<_>) =
            arguments.map(|word| word.to_lowercase()).partition(|word| word.starts_with('-'));
        let mut groups: Vec<_> = Group::iter().filter(|group| words.contains(&group.to_string())).collect();
        words.retain(|word| groups.iter().all(|group| group.to_string() != *word));
        if groups.is_empty() {
            groups = Group::iter().filter(|group| group.is_default()).collect();
        }
        Self { groups, is_listing: flags.iter().any(|flag| flag == "--list"), words, picked: Cell::new(0) }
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
