//! Key filters: which keys a closed period may hold, where they are too scattered for a range to say.

use std::sync::{Arc, OnceLock};

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::value::{Value, write_canonical};

/// About one absent key in 1,800 passes.
const BITS_PER_KEY: usize = 19;
/// A filter is one document. Past six million keys, more absent ones pass.
const MAX_BYTES: usize = 15 << 20;

/// A split-block Bloom filter, as Parquet specifies it.
pub use sbbf_rs_safe::Filter as Bits;

pub fn bits_for(keys: usize) -> Bits {
    Bits::new(BITS_PER_KEY, keys.min(MAX_BYTES * 8 / BITS_PER_KEY))
}

/// Equal for keys that the server holds equal under the simple collation. Filters are stored, so
/// this must never change within a catalog format.
pub fn hash_key(key: &[Value]) -> u64 {
    let mut bytes = smallvec::SmallVec::<[u8; 128]>::new();
    key.iter().for_each(|value| write_canonical(*value, &mut |part| bytes.extend_from_slice(part)));
    xxh3_64(&bytes)
}

/// A zone's reference to the filter of one unique index, which is stored apart from the layout.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyFilter {
    /// The index's fields.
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
    fn neighbouring_fields_do_not_run_together() {
        assert_ne!(hash(doc! { "a": "ab", "b": "c" }), hash(doc! { "a": "a", "b": "bc" }));
    }
}
