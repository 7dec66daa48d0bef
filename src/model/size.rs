//! The size of a collection.

use std::iter::Sum;

use serde::Serialize;

/// What is stored, expired or not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Size {
    pub documents: i64,
    /// Uncompressed, without indexes.
    pub data_bytes: i64,
    /// With indexes.
    pub disk_bytes: i64,
}

impl Sum for Size {
    fn sum<I: Iterator<Item = Size>>(sizes: I) -> Size {
        sizes.fold(Size::default(), |a, b| Size {
            documents: a.documents + b.documents,
            data_bytes: a.data_bytes + b.data_bytes,
            disk_bytes: a.disk_bytes + b.disk_bytes,
        })
    }
}
