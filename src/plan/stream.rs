//! The plan of a change stream that covers a rolling collection.
//!
//! The server gives the raw events of the whole database, or cluster, which outlives every period. The proxy makes
//! them logical, and the server then runs the client's own stages on each batch.

use super::{
    Planned,
    event::{self, Mark},
    pipeline,
    read::Aggregation,
};
use crate::{
    array, doc,
    value::{ArrayBuf, Doc, DocBuf},
    wire::{Code, Refusal},
};

const LATE_SPLIT: &str = "$changeStreamSplitLargeEvent after other stages; filter the events in the application";
const START_OPTIONS: [&str; 3] = ["resumeAfter", "startAfter", "startAtOperationTime"];

#[derive(Debug, PartialEq)]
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
        let mut stages = array![doc! { "$changeStream": start.and(self.options.as_doc()) }];
        stages.extend(self.server_stages.as_doc().values());
        // The collation is for the client's stages, and must not widen the match on names.
        pipeline::command(1, &stages, batch).and(self.arguments.as_doc().without(&["collation"]).as_doc())
    }

    pub fn delivery(&self, event: DocBuf) -> Delivery {
        let Some(watched) = &self.collection else { return Delivery::Give(event) };
        let (fields, token) = (event.as_doc(), event.as_doc().doc("_id").unwrap_or(Doc::EMPTY));
        let invalidate = || event::invalidate(token, fields.get("wallTime"));
        let names_it = |key: &&str| fields.doc(key).is_some_and(|ns| ns.str("coll") == Some(watched));
        match fields.str("operationType").unwrap_or_default() {
            // The server's filter goes by patterns, which another collection's name can fit.
            _ if fields.has("ns") && !["ns", "to"].iter().any(names_it) => Delivery::Skip,
            "drop" | "rename" => Delivery::End([fields.set("_id", Mark::Last.put_on(token)), invalidate()]),
            "invalidate" => Delivery::Restart(token.to_buf()),
            _ => Delivery::Give(event),
        }
    }

    pub fn looks_up(&self, event: Doc) -> bool {
        self.options.as_doc().str("fullDocument") == Some("updateLookup")
            && event.str("operationType") == Some("update")
    }
}

/// Where the server's stream starts, given the client's `$changeStream` options. If the client resumes just after its
/// collection was dropped or renamed, this also gives the `invalidate` that is all there is left to deliver.
pub fn start_of(options: Doc) -> Result<(DocBuf, Option<DocBuf>), Refusal> {
    let start = options.only(&START_OPTIONS);
    let marked = START_OPTIONS.into_iter().find_map(|key| Some((key, Mark::take_off(options.doc(key)?)?)));
    match marked {
        None => Ok((start, None)),
        Some(("resumeAfter", (Mark::Invalidate, _))) => Err(Code::InvalidResumeToken.refuse(
            "Attempting to resume a change stream using 'resumeAfter' is not allowed from an invalidate notification",
        )),
        Some((key, (mark, token))) => {
            Ok((start.as_doc().set(key, &token), (mark == Mark::Last).then(|| event::invalidate(token.as_doc(), None))))
        }
    }
}

#[cfg(test)]
mod tests {
    use bson::{Document, doc};

    use super::{Aggregation, Delivery, Mark, StreamPlan, start_of};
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
    fn marked_token_resumes_as_the_servers_own_would() {
        let start = |key: &str, mark: Mark| start_of(crate::doc! { key: mark.put_on(raw(&token()).as_doc()) }.as_doc());
        let (options, invalidate) = start("resumeAfter", Mark::Last).unwrap();
        assert_eq!((options, invalidate.is_some()), (raw(&doc! { "resumeAfter": token() }), true));
        assert_eq!(start("startAfter", Mark::Invalidate).unwrap(), (raw(&doc! { "startAfter": token() }), None));
        assert!(Code::InvalidResumeToken.is_in(start("resumeAfter", Mark::Invalidate).unwrap_err().0.as_doc()));
    }
}
