//! Finding keys that several periods hold.

use anyhow::Result;
use futures_util::TryStreamExt;

use crate::{
    array, doc,
    model::{Layout, Period, TTL, Template},
    plan::Routing,
    roller::{Job, steps::create_reserved},
    value::{ArrayBuf, Doc, DocBuf, filter::by_id, path},
    wire::{Code, MAX_DOCUMENT, Refusal, WriteReply},
};

/// The search ends once it has found this many.
pub const MOST_DUPLICATES: usize = 20;
const BATCH: usize = 10_000;
/// How many periods one command reads.
const UNITED: usize = 40;

/// The server's errors for the first live documents that share a key of one of the unique indexes that `is_meant`.
///
/// The keys of all periods of `layout` are gathered in one collection, so that the server itself compares them.
pub async fn duplicates(job: &Job<'_>, layout: &Layout, is_meant: impl Fn(&str) -> bool) -> Result<Vec<Refusal>> {
    let (periods, indexes) = (&layout.periods, layout.template.unique());
    let indexes: Vec<_> = indexes.iter().filter(|index| is_meant(index.name())).collect();
    if !layout.rule.closes_periods() || periods.len() < 2 || indexes.is_empty() {
        return Ok(Vec::new());
    }
    let options = job.layout()?.template.options.as_doc().only(&["collation"]);
    let secondary = indexes.iter().filter(|index| !index.is_id()).map(|index| index.spec().without(&[TTL]));
    let template = Template::new(options, secondary.collect());
    let (scratch, _) = create_reserved(job, &layout.helper_name("keys"), &template).await?;

    let routing = Routing::new(job.layout()?, job.catalog.upstream.now());
    let (fields, mut found) = (path::projection(indexes.iter().flat_map(|index| index.paths())), Vec::new());
    let wants_ids = indexes.iter().any(|index| index.is_id());
    let keys_of = |period| array![doc! { "$match": routing.live(period, Doc::EMPTY) }, doc! { "$project": &fields }];
    for some in periods.chunks(if job.can.has_cheap_unions() && !job.can.is_router() { UNITED } else { 1 }) {
        let unions = some[1..]
            .iter()
            .map(|other| doc! { "$unionWith": doc! { "coll": &other.name, "pipeline": keys_of(other) } });
        let pipeline = keys_of(&some[0]).and(unions);
        let scan = doc! { "aggregate": &some[0].name, "pipeline": pipeline, "cursor": doc! { "batchSize": BATCH } };
        let mut rows = std::pin::pin!(job.catalog.upstream.stream(job.namespace.db(), scan).await?);
        loop {
            let mut batch = ArrayBuf::default();
            while batch.len() < BATCH
                && batch.size() < MAX_DOCUMENT / 4
                && let Some(row) = rows.try_next().await?
            {
                batch.push(row);
            }
            if batch.is_empty() {
                break;
            }
            let insert = doc! { "insert": &scratch, "documents": &batch, "ordered": false };
            let (reply, docs) = (job.db()?.attempt(insert).await?, batch.as_doc().docs().collect::<Vec<_>>());
            for (at, error) in WriteReply(reply.as_doc()).errors() {
                let (error, refusal) = (error.as_doc(), Refusal::of_write_error(error.as_doc()));
                anyhow::ensure!(Code::DuplicateKey.is_in(error), refusal);
                // A document that moved meanwhile is met twice.
                let id = by_id(docs.get(at).and_then(|doc| doc.get("_id")));
                let is_met_again = error.str("errmsg").is_some_and(|message| message.contains(" index: _id_"));
                if !is_met_again || (wants_ids && holders(job, &routing, periods, id).await? > 1) {
                    let message =
                        error.str("errmsg").map(|message| message.replace(&scratch, job.namespace.collection()));
                    found.push(Refusal(refusal.0.as_doc().set("errmsg", message)));
                }
                if found.len() == MOST_DUPLICATES {
                    return Ok(found);
                }
            }
        }
    }
    Ok(found)
}

/// How many periods hold a live match. They are asked newest first, so that a document that is moving does not count twice.
async fn holders(job: &Job<'_>, routing: &Routing, periods: &[Period], filter: DocBuf) -> Result<usize> {
    let mut holders = 0;
    for period in periods.iter().rev() {
        let live = routing.live(period, filter.as_doc());
        holders += usize::from(job.db()?.has_match(&period.name, live.as_doc()).await?);
    }
    Ok(holders)
}
