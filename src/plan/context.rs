//! What the upstream and the request's transaction allow a plan to send.

use crate::{
    model::Layout,
    upstream::Capabilities,
    value::{Doc, DocBuf, compare},
    wire::MAX_DOCUMENT,
};

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub can: &'a Capabilities,
    pub in_transaction: bool,
}

/// Why a plan would read several periods in one `$unionWith`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnionFor {
    /// Later stages need all rows on the server. The only other way brings them to the proxy and back.
    LaterStages,
    /// To save round trips, where each period gives a total and their order does not matter.
    Totals,
    /// To save round trips, where the rows must come period by period.
    Rows,
}

impl Context<'_> {
    /// The most periods that one `$unionWith` may read, each with a pipeline of `branch_size` bytes; 1 if the request
    /// may use none. `options` are the command's own, such as its hint.
    pub fn union_width(self, purpose: UnionFor, layout: &Layout, options: Doc, branch_size: usize) -> usize {
        // A hint reaches only the first period of a union.
        let suits = match purpose {
            UnionFor::LaterStages => !is_backwards(options) && !hint_omits_documents(layout, options),
            UnionFor::Totals => !options.has("hint"),
            UnionFor::Rows => !options.has("hint") && self.can.has_cheap_unions(),
        };
        if suits && self.can.has_unions() && !self.in_transaction { most_branches(branch_size) } else { 1 }
    }

    /// The `options` of a read that may sort. A period that does without the index for the sort may need the disk for it.
    pub fn allowing_large_sorts(self, layout: &Layout, options: DocBuf) -> DocBuf {
        let is_needed = self.can.takes_disk_use_in_find() && layout.has_dropped_index(|_| true);
        if is_needed { options.as_doc().set("allowDiskUse", true) } else { options }
    }
}

/// How often one command can repeat a pipeline of `size` bytes, with room for each period's expiry filter and the rest.
pub(super) fn most_branches(size: usize) -> usize {
    (MAX_DOCUMENT * 3 / 4 / (size + 256)).max(1)
}

/// Whether a command's sort or hint asks for the natural order, reversed.
pub(super) fn is_backwards(options: Doc) -> bool {
    let natural = |key| options.doc(key)?.int("$natural");
    natural("sort").or(natural("hint")).is_some_and(|direction| direction < 0)
}

/// Whether the hinted index is sparse or partial, so that the hint changes the result and not only its speed.
fn hint_omits_documents(layout: &Layout, options: Doc) -> bool {
    let Some(hint) = options.get("hint") else { return false };
    let is_hinted =
        |index: &Doc| index.get("name") == Some(hint) || index.get("key").is_some_and(|key| compare(key, hint).is_eq());
    let omits = |index: Doc| index.flag("sparse") || index.has("partialFilterExpression");
    layout.template.indexes().filter(is_hinted).any(omits)
}
