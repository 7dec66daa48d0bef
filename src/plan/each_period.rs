//! The commands that act on one collection's storage or plans, and that each period gets in turn.

use std::sync::Arc;

use super::{Routing, read::statistics};
use crate::{
    doc,
    model::{Layout, Period},
    value::{ArrayBuf, Doc, DocBuf, Millis, Value, filter::both},
};

/// The `$comment` of an index filter that the proxy has added to a client's.
const OWN_FILTER: &str = "the same query with the expiry filter of mongoroll";

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "camelCase")]
pub enum EachPeriod {
    Compact,
    #[strum(serialize = "dataSize", serialize = "datasize")]
    DataSize,
    PlanCacheClear,
    PlanCacheSetFilter,
    PlanCacheClearFilters,
    PlanCacheListFilters,
}

impl EachPeriod {
    /// The collections that get the command. The base is first, since its refusal is that of a plain collection.
    pub fn collections(self, layout: &Layout) -> Vec<&str> {
        match self {
            // Each new period takes over the filters of the open one.
            EachPeriod::PlanCacheListFilters => vec![&layout.open().name],
            _ => statistics::collections(layout).collect(),
        }
    }

    /// The arguments of each command that a collection gets. A period that may have expired documents is queried with the
    /// expiry filter, and to the server that is another query shape.
    pub fn variants(self, layout: &Arc<Layout>, now: Millis, arguments: DocBuf) -> Vec<DocBuf> {
        let (routing, period) = (Routing::new(layout.clone(), now), Period::base(&layout.namespace));
        let query = arguments.as_doc().doc("query").filter(|_| routing.expired(&period).is_some());
        let guarded = query.filter(|_| !matches!(self, EachPeriod::Compact | EachPeriod::DataSize)).map(|query| {
            let marked = both(routing.live(&period, query).as_doc(), Some(doc! { "$comment": OWN_FILTER }.as_doc()));
            arguments.as_doc().set("query", marked)
        });
        [arguments].into_iter().chain(guarded).collect()
    }

    /// `arguments` for the next collection, after replies that come to `total`; none if the command has ended.
    pub fn remaining(self, arguments: Doc, total: Doc) -> Option<DocBuf> {
        let mut arguments = arguments.to_buf();
        if self == EachPeriod::DataSize {
            for (limit, counted) in [("maxObjects", "numObjects"), ("maxSize", "size")] {
                let Some(most) = arguments.as_doc().int(limit).filter(|most| *most > 0) else { continue };
                // The server stops once it is past a limit, and takes zero for none. Any document is past one byte.
                arguments = match most - total.int(counted).unwrap_or(0) {
                    ..=0 => arguments.as_doc().set("maxSize", 1_i64),
                    left => arguments.as_doc().set(limit, left),
                };
            }
        }
        (!total.flag("maxReached")).then_some(arguments)
    }
}

/// The replies so far, which come to `total`, with one more.
pub fn add_reply(total: Option<DocBuf>, reply: Doc) -> DocBuf {
    let adds = |name: &[u8]| {
        matches!(
            name,
            b"size" | b"numObjects" | b"millis" | b"estimate" | b"maxReached" | b"bytesFreed" | b"estimatedBytesFreed"
        )
    };
    let reply = reply.without(&["$clusterTime", "operationTime"]);
    total.map_or_else(
        || without_own_filters(reply.as_doc()),
        |total| statistics::sum(total.as_doc(), reply.as_doc(), &adds),
    )
}

/// A reply that lists only the index filters which clients have set. A router gives each shard's reply in `raw`.
fn without_own_filters(reply: Doc) -> DocBuf {
    let is_own = |query: Doc| {
        [query].into_iter().chain(query.array("$and").docs()).any(|clause| clause.str("$comment") == Some(OWN_FILTER))
    };
    let filters = reply.array("filters").docs().filter(|filter| !filter.doc("query").is_some_and(is_own));
    let of_shard = |(shard, reply): (_, Value)| (shard, reply.as_doc().map(without_own_filters));
    let shards = reply.doc("raw").map(|shards| shards.iter().map(of_shard).collect::<DocBuf>());
    reply.set("filters", reply.has("filters").then(|| filters.collect::<ArrayBuf>())).as_doc().set("raw", shards)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        array,
        model::testing::{layout, noon},
    };

    #[test]
    fn index_filter_is_also_set_for_the_query_with_the_expiry_filter_but_listed_once() {
        for (rule, query, count) in [
            ("", doc! { "a": 1 }, 2),
            ("", doc! { "a": 1, "$comment": "the client's" }, 2),
            ("retention = 'forever'", doc! { "a": 1 }, 1),
        ] {
            let (layout, arguments) = (layout(rule, Vec::new(), 2).into(), doc! { "query": query });
            let set = EachPeriod::PlanCacheSetFilter.variants(&layout, noon(1), arguments.clone());
            assert_eq!(set.len(), count);
            let listed = add_reply(None, doc! { "filters": set.iter().collect::<ArrayBuf>() }.as_doc());
            assert_eq!(listed, doc! { "filters": array![arguments] });
        }
    }

    #[test]
    fn limits_of_data_size_hold_for_all_periods_together() {
        let most = doc! { "maxObjects": 5_i64 };
        for (total, expected) in [
            (doc! {}, Some(most.clone())),
            (doc! { "numObjects": 3 }, Some(doc! { "maxObjects": 2_i64 })),
            (doc! { "numObjects": 5 }, Some(most.clone().with("maxSize", 1_i64))),
            (doc! { "numObjects": 6, "maxReached": true }, None),
        ] {
            assert_eq!(EachPeriod::DataSize.remaining(most.as_doc(), total.as_doc()), expected, "{total:?}");
        }
    }
}
