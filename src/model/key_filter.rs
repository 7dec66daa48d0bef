//! Key filters: which keys a closed period may hold, where they are too scattered for a range to say.

use std::sync::{Arc, OnceLock};

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::value::{Value, write_canonical};

/// About one absent key in 1,800 passes.
const BITS_PER_KEY: usize = 19;
/// A filter is one document. Past six million keys, more absent ones pass.
const MAX_KEYS: usize = (15 << 20) * 8 / BITS_PER_KEY;

/// A split-block Bloom filter, as Parquet specifies it.
pub use sbbf_rs_safe::Filter as Bits;

pub fn bits_for(keys: usize) -> Bits {
    Bits::new(BITS_PER_KEY, keys.clamp(1, MAX_KEYS))
}

/// About the size of a filter of so many keys.
pub fn bytes_for(keys: usize) -> usize {
    keys.min(MAX_KEYS) * BITS_PER_KEY / 8
}

/// Makes the filter of one field, in the size that its distinct keys need.
#[derive(Default)]
pub struct KeyCollector {
    hashes: Vec<u64>,
    /// Takes the place of `hashes` once there are keys enough for the largest filter.
    largest: Option<Bits>,
}

impl KeyCollector {
    /// Equal keys count once if they come in a row, as they do from an index.
    pub fn add(&mut self, key: Value) {
        let hash = hash_key(&[key]);
        if let Some(bits) = &mut self.largest {
            bits.insert_hash(hash);
        } else if self.hashes.last() != Some(&hash) {
            self.hashes.push(hash);
            if self.hashes.len() == MAX_KEYS {
                self.largest = Some(std::mem::take(self).finish());
            }
        }
    }

    pub fn finish(self) -> Bits {
        let mut bits = self.largest.unwrap_or_else(|| bits_for(self.hashes.len()));
        self.hashes.into_iter().for_each(|hash| _ = bits.insert_hash(hash));
        bits
    }
}

/// Equal for keys that the server holds equal under the simple collation. Filters are stored, so
/// this must never change within a catalog format.
pub fn hash_key(key: &[Value]) -> u64 {
    let mut bytes = smallvec::SmallVec::<[u8; 128]>::new();
    key.iter().for_each(|value| write_canonical(*value, &mut |part| bytes.extend_from_slice(part)));
    xxh3_64(&bytes)
}

/// A layout's reference to one period's filter of one key. The filter is stored apart from it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyFilter {
    /// The key's fields.
    pub fields: Vec<String>,
    pub id: ObjectId,
    pub bytes: usize,
    /// Shared by every version of the layout, and set when the filter has been loaded.
    #[serde(skip)]
    pub bits: Arc<OnceLock<Bits>>,
}

impl PartialEq for KeyFilter {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{array, doc};

    fn hash(doc: crate::value::DocBuf) -> u64 {
        hash_key(&doc.as_doc().values().collect::<Vec<_>>())
    }

    #[test]
    fn stored_filter_keeps_its_meaning() {
        let mut bits = bits_for(1);
        bits.insert_hash(hash(doc! { "a": "key", "b": doc! { "n": array![1, 2.5] } }));
        assert_eq!(xxh3_64(bits.as_bytes()), 12_001_736_874_712_751_556);
    }

    #[test]
    fn collected_filter_has_every_key_and_the_size_of_the_distinct_ones() {
        let keys: Vec<_> = (0..1000).map(|n| crate::value::ValueBuf::new(n / 10)).collect();
        let mut collector = KeyCollector::default();
        keys.iter().for_each(|key| collector.add(key.as_value()));
        let bits = collector.finish();
        assert!(keys.iter().all(|key| bits.contains_hash(hash_key(&[key.as_value()]))));
        assert_eq!(bits.as_bytes().len(), bits_for(100).as_bytes().len());
        assert!(!KeyCollector::default().finish().contains_hash(1));
    }

    #[test]
    fn neighbouring_fields_do_not_run_together() {
        assert_ne!(hash(doc! { "a": "ab", "b": "c" }), hash(doc! { "a": "a", "b": "bc" }));
    }
}
