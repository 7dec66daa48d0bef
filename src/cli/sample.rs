//! Reading documents at random.

use anyhow::Result;

use crate::{
    array, doc,
    model::Namespace,
    upstream::Upstream,
    value::{Doc, DocBuf},
};

/// Enough documents for a share to within a few percent, and few enough to need no scan.
pub const SAMPLE: usize = 1000;

pub async fn sample(
    upstream: &Upstream,
    namespace: &Namespace,
    size: usize,
    projection: Option<Doc<'_>>,
) -> Result<Vec<DocBuf>> {
    let pipeline = array![doc! { "$sample": doc! { "size": size } }, projection.map(|only| doc! { "$project": only })];
    upstream
        .rows(namespace.db(), doc! { "aggregate": namespace.collection(), "pipeline": pipeline, "cursor": doc! {} })
        .await
}
