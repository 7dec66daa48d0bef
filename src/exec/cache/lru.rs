//! A table of bounded size that forgets what was used least recently.

use std::collections::{BTreeMap, HashMap};

use crate::plan::cache::Key;

/// What the two maps and the allocator need for one entry, at worst.
const OVERHEAD: usize = 512;

pub struct Lru<V> {
    /// Each value with its size and its last use.
    entries: HashMap<Key, (V, usize, u64)>,
    by_use: BTreeMap<u64, Key>,
    uses: u64,
    bytes: usize,
    capacity: usize,
}

impl<V: Clone> Lru<V> {
    pub fn new(capacity: usize) -> Self {
        Lru { entries: HashMap::new(), by_use: BTreeMap::new(), uses: 0, bytes: 0, capacity }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&mut self, key: &Key) -> Option<V> {
        let (value, _, used) = self.entries.get_mut(key)?;
        self.by_use.remove(used);
        self.uses += 1;
        *used = self.uses;
        self.by_use.insert(self.uses, *key);
        Some(value.clone())
    }

    /// `size` is what `value` holds on the heap.
    pub fn insert(&mut self, key: Key, value: V, size: usize) {
        self.remove(&key);
        let size = size + OVERHEAD;
        if size > self.capacity {
            return;
        }
        while self.bytes + size > self.capacity
            && let Some((_, oldest)) = self.by_use.pop_first()
        {
            self.remove(&oldest);
        }
        (self.uses, self.bytes) = (self.uses + 1, self.bytes + size);
        self.entries.insert(key, (value, size, self.uses));
        self.by_use.insert(self.uses, key);
    }

    fn remove(&mut self, key: &Key) {
        if let Some((_, size, used)) = self.entries.remove(key) {
            self.by_use.remove(&used);
            self.bytes -= size;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn least_recently_used_entries_make_room() {
        let mut table = Lru::new(3 * (OVERHEAD + 1000));
        let held = |table: &Lru<()>| table.by_use.values().map(|key| key[0]).collect::<Vec<_>>();
        [1, 2, 2, 3].into_iter().for_each(|key| table.insert([key; 32], (), 1000));
        table.get(&[1; 32]);
        table.insert([4; 32], (), 1000);
        assert_eq!(held(&table), [3, 1, 4]);
        table.insert([5; 32], (), 1001);
        assert_eq!((held(&table), table.bytes()), (vec![4, 5], 2 * OVERHEAD + 2001));
        table.insert([4; 32], (), 1 << 20);
        assert_eq!(held(&table), [5]);
    }
}
