//! The plan of a change stream that covers a rolling collection.
//!
//! The server gives the raw events of the whole database, or cluster, which outlives every period. The proxy makes
//! them logical, and the server then runs the client's own stages on each batch.

use super::{
    Planned,
    expansion::{WithinBatch, time_of_token},
    pipeline,
    read::Aggregation,
};
use crate::{
    array, doc,
    model::{EXPIRY_TRANSACTIONS, Layout, OWN_TRANSACTIONS, SHOWN_TRANSACTIONS, is_fence, names},
    value::{ArrayBuf, Doc, DocBuf, Tag, Value},
    wire::{Code, Refusal},
};

const LATE_SPLIT: &str = "$changeStreamSplitLargeEvent after other stages; filter the events in the application";
const RESUMED_AFTER_END: &str =
    "Attempting to resume a change stream using 'resumeAfter' is not allowed from an invalidate notification";
const START_OPTIONS: [&str; 3] = ["resumeAfter", "startAfter", "startAtOperationTime"];
const IMAGE_OPTIONS: [&str; 2] = ["fullDocument", "fullDocumentBeforeChange"];
/// Matches the name of any collection of receipts or of batches, also of one that is made after the stream has opened.
const WITHOUT_IMAGES: &str = r"_p(receipts|expired)(_\d+)*\z";

#[derive(Debug, Default, PartialEq)]
pub struct StreamPlan {
    /// Set if the client watches one collection.
    pub collection: Option<String>,
    /// Those of `$changeStream`, less where to start.
    pub options: DocBuf,
    /// What the server runs in the stream itself, on the raw events.
    pub server_stages: ArrayBuf,
    /// What the server runs on each batch of logical events.
    pub client_stages: ArrayBuf,
    pub arguments: DocBuf,
}

/// What becomes of a logical event.
#[derive(Debug, PartialEq)]
pub enum Delivery {
    Skip,
    Give(DocBuf),
    /// The watched collection is gone, and these are the stream's last events.
    End([DocBuf; 2]),
    /// The database was dropped without the collection in it, so a new cursor must start after this token.
    Restart(DocBuf),
}

impl StreamPlan {
    /// `aggregation` is the client's. `narrowing` is the stage, if any, that leaves out the raw events that it does not watch.
    pub fn new(aggregation: Aggregation, narrowing: Option<DocBuf>) -> Planned<Self> {
        let (mut stages, mut server_stages) = (aggregation.stages.as_doc().docs(), array![narrowing]);
        let options = stages.next().and_then(|stage| stage.doc("$changeStream")).unwrap_or(Doc::EMPTY);
        // Receipts and batches have no pre- and post-images, and the server ends the stream at an event that lacks a required one.
        if IMAGE_OPTIONS.iter().any(|option| options.str(option) == Some("required")) {
            let is_other = doc! { "ns.coll": doc! { "$not": doc! { "$regex": WITHOUT_IMAGES } } };
            server_stages.push(doc! { "$match": doc! { "$or": array![is_other, doc! { "operationType": "insert" }] } });
        }
        if stages.clone().any(|stage| stage.has("$changeStreamSplitLargeEvent")) {
            if stages.clone().count() > 1 {
                return Err(LATE_SPLIT.into());
            }
            server_stages.extend(&mut stages);
        }
        let (options, client_stages) = (options.without(&START_OPTIONS), stages.collect());
        let collection = aggregation.target.as_value().as_str().map(str::to_owned);
        Ok(StreamPlan { collection, options, server_stages, client_stages, arguments: aggregation.arguments })
    }

    /// The command that opens the server's stream at `start`.
    pub fn command(&self, start: DocBuf, batch: usize) -> DocBuf {
        let first = doc! { "$changeStream": start.and(self.options.as_doc()) };
        let stages = array![first].and(self.server_stages.as_doc().values());
        // The collation is for the client's stages, and must not widen the match on names.
        pipeline::command(1, &stages, batch).and(self.arguments.as_doc().without(&["collation"]).as_doc())
    }

    pub fn delivery(&self, event: DocBuf) -> Delivery {
        if self.collection.is_none() {
            return Delivery::Give(event);
        }
        let (fields, token) = (event.as_doc(), event.as_doc().doc("_id").unwrap_or(Doc::EMPTY));
        let last_events = || [fields.set("_id", Mark::Last.put_on(token)), invalidate(token, fields.get("wallTime"))];
        match fields.str("operationType").unwrap_or_default() {
            _ if !self.covers(fields) => Delivery::Skip,
            "drop" | "rename" => Delivery::End(last_events()),
            "invalidate" => Delivery::Restart(token.to_buf()),
            _ => Delivery::Give(event),
        }
    }

    /// The server's filter goes by patterns, which another collection's name can fit.
    pub fn covers(&self, event: Doc) -> bool {
        let names_it = |key: &&str| event.doc(key).and_then(|ns| ns.str("coll")) == self.collection.as_deref();
        self.collection.is_none() || !event.has("ns") || ["ns", "to"].iter().any(names_it)
    }

    /// How the client asks for pre-images, if it does.
    pub fn pre_images(&self) -> Option<&str> {
        self.options.as_doc().str("fullDocumentBeforeChange").filter(|how| *how != "off")
    }

    pub fn looks_up(&self, event: Doc) -> bool {
        self.options.as_doc().str("fullDocument") == Some("updateLookup")
            && event.str("operationType") == Some("update")
    }
}

/// Whether `$changeStream` with these options starts anywhere but in the present.
pub fn resumes(options: Doc) -> bool {
    START_OPTIONS.iter().any(|option| options.has(option))
}

/// The client's place within a batch of delete events, if it resumes from one of those. The server refuses several
/// places to start, and so still gets them.
pub fn within_batch(options: Doc) -> Option<WithinBatch> {
    let start = options.only(&START_OPTIONS);
    let token = options.doc("resumeAfter").or(options.doc("startAfter"))?;
    WithinBatch::of(token).filter(|_| start.as_doc().iter().count() == 1)
}

/// Where the server's stream starts, given the client's `$changeStream` options. If the client resumes just after its
/// collection was dropped or renamed, this also gives the `invalidate` that is all there is left to deliver.
pub fn start_of(options: Doc) -> Result<(DocBuf, Option<DocBuf>), Refusal> {
    let start = within_batch(options).map_or_else(|| options.only(&START_OPTIONS), |place| place.start());
    let marked = START_OPTIONS.into_iter().find_map(|key| Some((key, Mark::take_off(options.doc(key)?)?)));
    let Some((key, (mark, token))) = marked else { return Ok((start, None)) };
    if key == "resumeAfter" && mark == Mark::Invalidate {
        return Err(Code::InvalidResumeToken.refuse(RESUMED_AFTER_END));
    }
    Ok((start.as_doc().set(key, &token), (mark == Mark::Last).then(|| invalidate(token.as_doc(), None))))
}

/// The stage that narrows a database's stream to one collection and all periods it will ever have.
pub fn narrowing(layout: &Layout) -> DocBuf {
    let collection = layout.namespace.collection();
    let [base, batches] = [collection, &layout.helper_name("expired")].map(names::escaped);
    let pattern = format!(r"^({base}|{batches}(_\d+)*|{})\z", layout.names_pattern());
    let named = doc! { "ns.coll": doc! { "$regex": pattern } };
    // A range keeps the server from rewriting the stage as an expression on the oplog, which is four times as slow.
    let renamed = doc! { "to.coll": doc! { "$gte": collection, "$lte": collection } };
    doc! { "$match": doc! { "$or": array![named, renamed, doc! { "operationType": "invalidate" }] } }
}

/// Whether `event` is the delete of a document that had expired.
pub fn is_of_expiry(event: Doc) -> bool {
    matches!(event.int("txnNumber"), Some(EXPIRY_TRANSACTIONS..OWN_TRANSACTIONS))
}

/// The event as the application sees it; none if maintenance made it. `owner` gives the rolling
/// collection that a database and collection name a part of.
pub fn logical<'a>(event: Doc, owner: impl Fn(&str, &str) -> Option<&'a str>) -> Option<DocBuf> {
    match event.int("txnNumber") {
        Some(OWN_TRANSACTIONS..) => return None,
        Some(SHOWN_TRANSACTIONS..) => {
            return logical(event.without(&["lsid", "txnNumber", "commitTimestamp"]).as_doc(), owner);
        }
        _ => {}
    }
    let (ns, operation) = (event.doc("ns").unwrap_or(Doc::EMPTY), event.str("operationType").unwrap_or_default());
    let (db, name) = (ns.str("db").unwrap_or_default(), ns.str("coll").unwrap_or_default());
    let Some(logical) = owner(db, name) else {
        let before = event.doc("stateBeforeChange").and_then(|state| state.doc("collectionOptions"));
        let is_fencing =
            operation == "modify" && [event.doc("operationDescription"), before].into_iter().flatten().any(is_fence);
        return (!is_fencing).then(|| event.to_buf());
    };
    let is_the_applications = match (names::split_period_name(name).unwrap_or_default().1, operation) {
        ("keys" | "empty" | "aside" | "receipts" | "expired", _) | ("kept", "insert") => false,
        // As on a plain collection, this rename is all that a stream of the target hears of an `$out`.
        (_, "rename") if name.starts_with(names::OUTPUT_PREFIX) => return Some(event.to_buf()),
        _ => matches!(operation, "insert" | "update" | "replace" | "delete"),
    };
    is_the_applications.then(|| event.set("ns", ns.set("coll", logical)))
}

/// A database's stream outlives a collection, so the end of a collection's stream is made here.
/// The tokens of the event that ends it, and of the `invalidate` after that, carry a mark.
#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Last,
    Invalidate,
}

impl Mark {
    /// Hexadecimal, like the token, and sorted like the events. No real token ends so.
    fn suffix(self) -> &'static str {
        if self == Mark::Last { "FFFFFFFFFFFFFFFE" } else { "FFFFFFFFFFFFFFFF" }
    }

    fn put_on(self, token: Doc) -> DocBuf {
        token.set("_data", token.str("_data").map(|data| [data, self.suffix()].concat()))
    }

    /// A token's mark, if it has one, and the server's own token.
    fn take_off(token: Doc) -> Option<(Self, DocBuf)> {
        let data = token.str("_data")?;
        let unmarked = |mark: Mark| Some((mark, token.set("_data", data.strip_suffix(mark.suffix())?)));
        unmarked(Mark::Last).or_else(|| unmarked(Mark::Invalidate))
    }
}

/// The `invalidate` that follows the event with the server's `token`.
fn invalidate(token: Doc, wall_time: Option<Value>) -> DocBuf {
    let time = time_of_token(token).unwrap_or(0);
    doc! {
        "_id": Mark::Invalidate.put_on(token),
        "operationType": "invalidate",
        "clusterTime": Value { tag: Tag::Timestamp, bytes: &time.to_le_bytes() },
        "wallTime": wall_time,
    }
}

#[cfg(test)]
mod tests {
    use bson::{Document, doc};

    use super::{Aggregation, Delivery, Mark, StreamPlan, names::split_period_name, start_of};
    use crate::{
        plan::read::testing::{raw, stages},
        value::ValueBuf,
        wire::Code,
    };

    fn token() -> Document {
        doc! { "_data": "820000000100000002" }
    }

    #[test]
    fn stream_on_a_collection_gets_only_its_events_and_ends_with_it() {
        let (target, stages) = (ValueBuf::new("events"), stages(&[doc! { "$changeStream": {} }]));
        let plan = StreamPlan::new(Aggregation { target, stages, arguments: Default::default() }, None).unwrap();
        for (fields, expected) in [
            (doc! { "operationType": "insert", "ns": { "coll": "events" } }, "give"),
            (doc! { "operationType": "insert", "ns": { "coll": "events_2" } }, "skip"),
            (doc! { "operationType": "drop", "ns": { "coll": "events_2" } }, "skip"),
            (doc! { "operationType": "drop", "ns": { "coll": "events" } }, "end"),
            (doc! { "operationType": "rename", "ns": { "coll": "new" }, "to": { "coll": "events" } }, "end"),
            (doc! { "operationType": "invalidate" }, "restart"),
        ] {
            let outcome = match plan.delivery(raw(&fields).with("_id", raw(&token()))) {
                Delivery::Give(_) => "give",
                Delivery::Skip => "skip",
                Delivery::End(_) => "end",
                Delivery::Restart(_) => "restart",
            };
            assert_eq!(outcome, expected, "{fields}");
        }
    }

    #[test]
    fn server_leaves_receipts_out_of_a_stream_that_requires_images() {
        for (images, expected) in [("required", 1), ("whenAvailable", 0)] {
            let first = doc! { "$changeStream": { "fullDocumentBeforeChange": images } };
            let (target, stages) = (ValueBuf::new("events"), stages(&[first]));
            let plan = StreamPlan::new(Aggregation { target, stages, arguments: Default::default() }, None).unwrap();
            assert_eq!(plan.server_stages.len(), expected, "{images}");
        }
    }

    #[test]
    fn marked_token_resumes_as_the_servers_own_would() {
        let start = |key: &str, mark: Mark| start_of(crate::doc! { key: mark.put_on(raw(&token()).as_doc()) }.as_doc());
        let (options, invalidate) = start("resumeAfter", Mark::Last).unwrap();
        assert_eq!((options, invalidate.is_some()), (raw(&doc! { "resumeAfter": token() }), true));
        assert_eq!(start("startAfter", Mark::Invalidate).unwrap(), (raw(&doc! { "startAfter": token() }), None));
        assert!(Code::InvalidResumeToken.is_in(start("resumeAfter", Mark::Invalidate).unwrap_err().0.as_doc()));
    }

    #[test]
    fn only_names_that_the_proxy_makes_have_a_stem() {
        assert_eq!(split_period_name("a_pb_p20270102_0300_2"), Some(("a_pb", "20270102")));
        assert_eq!(split_period_name("events_pkept"), Some(("events", "kept")));
        for name in ["events", "events_p2027", "events_pending", "events_p20270102_x", "events_p20270102_"] {
            assert_eq!(split_period_name(name), None, "{name}");
        }
    }
}
