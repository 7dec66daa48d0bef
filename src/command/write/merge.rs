//! `$merge` into a rolling collection: the pipeline's rows come to the proxy, which writes each batch as a client's
//! `update` or `insert` would be written.

use std::io;

use bson::oid::ObjectId;

use super::{insert, modify};
use crate::{
    catalog::Level,
    command::conclude::conclude,
    doc,
    exec::{Answer, Call, Result, read::Batches},
    model::Namespace,
    plan::{pipeline::MergeInto, read::Aggregation},
    upstream::{Exchange, Fault, Kind, Request},
    value::{ArrayBuf, Doc, DocBuf},
    wire::{Message, Refusal, WriteReply, encode_request},
};

/// The fields of the `aggregate` that each batch of writes gets too. The server has judged the pipeline under
/// `apiStrict` already, and a batch may use fields that are no part of the Stable API.
const SHARED: [&str; 6] = ["let", "bypassDocumentValidation", "lsid", "comment", "apiVersion", "$clusterTime"];

/// Writes the rows of `source` to `target`. Gives the fields that the reply gains: a write concern's error, or none.
pub async fn merge(
    call: &mut Call<'_>,
    source: Aggregation,
    reads_rolling: bool,
    target: &Namespace,
    plan: &MergeInto<'_>,
) -> Result<DocBuf> {
    let (mut batches, first) = Batches::open(call, source, reads_rolling).await?;
    let mut merge = Merge { target, plan, concern_error: None };
    let outcome = async {
        let mut next = Some(first);
        while let Some(rows) = next {
            merge.write(call, rows).await?;
            next = batches.next(call).await?;
        }
        Ok(())
    };
    let outcome = outcome.await;
    if !matches!(outcome, Err(Fault::Io(_))) {
        batches.close(call).await?;
    }
    outcome.map(|()| doc! { "writeConcernError": merge.concern_error })
}

struct Merge<'m> {
    target: &'m Namespace,
    plan: &'m MergeInto<'m>,
    /// The first one. Later batches do not wait for the write concern again.
    concern_error: Option<DocBuf>,
}

impl Merge<'_> {
    async fn write(&mut self, call: &mut Call<'_>, rows: ArrayBuf) -> Result<()> {
        let count = rows.len();
        if count == 0 {
            return Ok(());
        }
        let frame = self.request_for(call, rows)?;
        let _charge = call.proxy.catalog.upstream.budget.charge_if_large(frame.len());
        let reply = serve(call, &frame, self.target).await?;
        if !reply.as_doc().flag("ok") {
            return Err(Refusal(reply).into());
        }
        let reply = WriteReply(reply.as_doc());
        self.concern_error = self.concern_error.take().or(reply.concern_error().map(Doc::to_buf));
        self.plan.failure(reply, count).map_or(Ok(()), |failure| Err(failure.into()))
    }

    /// The message with the statements for `rows`.
    fn request_for(&self, call: &Call, rows: ArrayBuf) -> Result<Vec<u8>, Refusal> {
        let statements = rows.as_doc().docs().map(|row| self.plan.statement(row, ObjectId::new));
        let statements = statements.collect::<Result<Vec<_>, _>>()?;
        drop(rows);
        let (name, list) = if self.plan.only_inserts() { ("insert", "documents") } else { ("update", "updates") };
        let request = call.request();
        let waits = self.concern_error.is_none() && !request.is_unacknowledged(call.exchange.can());
        let command = doc! { name: self.target.collection(), "ordered": false, "$db": self.target.db() };
        let command = match waits {
            true => command.with("writeConcern", request.write_concern),
            false => command.with("writeConcern", doc! { "w": 1 }),
        };
        let shared = request.body().only(&SHARED[usize::from(self.plan.only_inserts())..]);
        let command = command.with("maxTimeMS", request.max_time).and(shared.as_doc());
        let statements: Vec<_> = statements.iter().map(DocBuf::as_doc).collect();
        Ok(encode_request(command.as_doc(), Some((list, &statements))))
    }
}

/// Serves the write in `frame` on the socket of `outer`, within its time limit, and gives the reply.
async fn serve(outer: &mut Call<'_>, frame: &[u8], target: &Namespace) -> Result<DocBuf> {
    let message = Message::parse(frame).map_err(io::Error::from)?;
    let request = Request::new(&message);
    let mut call = Call::new(outer.proxy, Exchange::new(outer.exchange.link, &request));
    (call.is_judged, call.exchange.deadline) = (true, outer.exchange.deadline);
    let outcome = async {
        match (call.pin_collection(target.clone(), Level::Write, true).await?, request.kind) {
            // It has been unrolled meanwhile.
            (false, _) => Ok(call.exchange.forward().await?.body().to_buf()),
            (true, Kind::Insert) => Box::pin(insert(&mut call)).await,
            (true, kind) => Box::pin(modify(&mut call, kind)).await,
        }
    };
    let outcome = outcome.await.map(Answer::Body);
    let Answer::Body(reply) = conclude(&mut call, outcome).await? else {
        return Err(io::Error::other("a batch of $merge got no reply").into());
    };
    let replies = std::mem::take(&mut call.exchange.replies);
    drop(call);
    outer.exchange.replies.has_effect |= replies.has_effect;
    outer.exchange.replies.merge(replies);
    Ok(reply)
}
