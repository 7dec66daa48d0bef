//! Gives the first few rows of a sort from the cached first rows of each period.

use crate::{
    exec::{
        Call, Result, cache,
        cursor::{Merge, Rows},
    },
    plan::{
        Routing,
        read::{FanOut, MergePlan},
    },
    value::Doc,
};

/// The most bytes of rows to bring together. The server's own sort of a union sends only those that are wanted.
const MOST: usize = 2 << 20;

pub async fn run(call: &mut Call<'_>, routing: &Routing, parts: FanOut, merge: MergePlan) -> Result<Rows> {
    if let Some((order, end)) = merge.order.as_ref().zip(merge.window.end()) {
        let first = |rows: Doc| Some(order.first(rows, end as usize).collect());
        if let Some(rows) = cache::rows(call, routing, &parts, &first, MOST).await? {
            let rows = order.first(rows.as_doc(), end as usize).skip(merge.window.skip as usize);
            return Ok(Rows::Ready(rows.map(Doc::to_buf).collect()));
        }
    }
    Ok(Rows::Merged(Box::new(Merge::new(routing, merge))))
}
