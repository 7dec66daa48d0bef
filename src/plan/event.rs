//! Change events of periods, as events of the logical collection.

use crate::{
    doc,
    model::{
        Layout, is_fence,
        names::{escaped, split_period_name},
    },
    value::{Doc, DocBuf, Tag, Value},
};

/// The stage that narrows a database's stream to one collection and all periods it will ever have.
pub fn narrowing(layout: &Layout) -> DocBuf {
    let collection = layout.namespace.collection();
    let named =
        doc! { "ns.coll": doc! { "$regex": format!(r"^({}|{})\z", escaped(collection), layout.names_pattern()) } };
    // A range keeps the server from rewriting the stage as an expression on the oplog, which is four times as slow.
    let renamed = doc! { "to.coll": doc! { "$gte": collection, "$lte": collection } };
    doc! { "$match": doc! { "$or": crate::array![named, renamed, doc! { "operationType": "invalidate" }] } }
}

/// The event as the application sees it; none if maintenance made it. `owner` gives the rolling
/// collection that a database and collection name a part of, and `own_transactions` is where the
/// numbers of the proxies' own transactions start.
pub fn logical<'a>(event: Doc, owner: impl Fn(&str, &str) -> Option<&'a str>, own_transactions: i64) -> Option<DocBuf> {
    if event.int("txnNumber").is_some_and(|number| number >= own_transactions) {
        return None;
    }
    let (ns, operation) = (event.doc("ns").unwrap_or(Doc::EMPTY), event.str("operationType").unwrap_or_default());
    let (db, name) = (ns.str("db").unwrap_or_default(), ns.str("coll").unwrap_or_default());
    let Some(logical) = owner(db, name) else {
        let before = event.doc("stateBeforeChange").and_then(|state| state.doc("collectionOptions"));
        let is_fencing =
            operation == "modify" && [event.doc("operationDescription"), before].into_iter().flatten().any(is_fence);
        return (!is_fencing).then(|| event.to_buf());
    };
    let is_the_applications = match (split_period_name(name).unwrap_or_default().1, operation) {
        ("keys" | "empty" | "aside", _) | ("kept", "insert") => false,
        _ => matches!(operation, "insert" | "update" | "replace" | "delete"),
    };
    is_the_applications.then(|| event.set("ns", ns.set("coll", logical)))
}

/// A database's stream outlives a collection, so the end of a collection's stream is made here.
/// The tokens of the event that ends it, and of the `invalidate` after that, carry a mark.
#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    Last,
    Invalidate,
}

impl Mark {
    /// Hexadecimal, like the token, and sorted like the events. No real token ends so.
    fn suffix(self) -> &'static str {
        if self == Mark::Last { "FFFFFFFFFFFFFFFE" } else { "FFFFFFFFFFFFFFFF" }
    }

    pub fn put_on(self, token: Doc) -> DocBuf {
        token.set("_data", token.str("_data").map(|data| [data, self.suffix()].concat()))
    }

    /// A token's mark, if it has one, and the server's own token.
    pub fn take_off(token: Doc) -> Option<(Self, DocBuf)> {
        let data = token.str("_data")?;
        [Mark::Last, Mark::Invalidate]
            .into_iter()
            .find_map(|mark| Some((mark, token.set("_data", data.strip_suffix(mark.suffix())?))))
    }
}

/// The `invalidate` that follows the event with the server's `token`.
pub fn invalidate(token: Doc, wall_time: Option<Value>) -> DocBuf {
    // A token starts with a type byte and the event's cluster time.
    let time =
        token.str("_data").and_then(|data| u64::from_str_radix(data.get(2..18)?, 16).ok()).unwrap_or(0).to_le_bytes();
    doc! {
        "_id": Mark::Invalidate.put_on(token),
        "operationType": "invalidate",
        "clusterTime": Value { tag: Tag::Timestamp, bytes: &time },
        "wallTime": wall_time,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_the_proxy_makes_have_a_stem() {
        assert_eq!(split_period_name("a_pb_p20270102_0300_2"), Some(("a_pb", "20270102")));
        assert_eq!(split_period_name("events_pkept"), Some(("events", "kept")));
        for name in ["events", "events_p2027", "events_pending", "events_p20270102_x", "events_p20270102_"] {
            assert_eq!(split_period_name(name), None, "{name}");
        }
    }
}
