//! The write commands: reading their statements, and making their replies.

mod bulk;
mod merge;

pub use self::{bulk::bulk, merge::merge};
use crate::{
    exec::{
        Call, Result,
        write::{Executor, Inserts, run_statement, run_statements},
    },
    plan::{Form, Stamp, Statement},
    upstream::{Request, request::Kind},
    value::{Doc, DocBuf},
    wire::{BatchResult, Refusal},
};

/// The server's `maxWriteBatchSize`.
const MAX_BATCH: usize = 100_000;

pub async fn insert(call: &mut Call<'_>) -> Result<DocBuf> {
    let (request, mut stamped) = (call.request(), Vec::new());
    let docs = entries(call, "documents", &mut stamped, Stamp::document);
    let Some(ids) = statement_ids(request.body(), docs.len()) else { return Err(Box::pin(call.malformed()).await) };
    let options = options(request, "documents");
    let inserts = Inserts { docs: &docs, ids: &ids, options: options.as_doc(), ordered: is_ordered(request) };
    Ok(inserts.run(call).await?.reply(false, |error| write_error(call, error)))
}

/// `update` or `delete`.
pub async fn modify(call: &mut Call<'_>, kind: Kind) -> Result<DocBuf> {
    let (request, form) = (call.request(), if kind == Kind::Delete { Form::Delete } else { Form::Update });
    let (options, mut stamped) = (options(request, form.list()), Vec::new());
    let entries = entries(call, form.list(), &mut stamped, |stamp, entry| stamp.statement(entry, form.update_field()));
    let parse = |ids: Vec<i32>| -> Option<Vec<_>> {
        entries.iter().zip(ids).map(|(entry, id)| Statement::parse(form, *entry, options.as_doc(), id)).collect()
    };
    let statements = statement_ids(request.body(), entries.len()).and_then(parse);
    let Some(statements) = statements else { return Err(Box::pin(call.malformed()).await) };
    let mut result = BatchResult::default();
    for (at, outcome) in run_statements(call, &statements, is_ordered(request), false).await?.into_iter().enumerate() {
        (result.count, result.modified) = (result.count + outcome.count, result.modified + outcome.modified);
        result.upserted.extend(outcome.upserted.map(|id| (at, id)));
        result.errors.extend(outcome.error.map(|error| (at, error)));
    }
    Ok(result.reply(form == Form::Update, |error| write_error(call, error)))
}

pub async fn find_and_modify(call: &mut Call<'_>) -> Result<DocBuf> {
    let (form, mut fields) = (Form::FindAndModify, call.request().arguments(&[]));
    if let Some(stamp) = call.stamp() {
        fields = stamp.statement(fields.as_doc(), form.update_field());
    }
    let Some(statement) = Statement::parse(form, fields.as_doc(), Doc::EMPTY, 0) else {
        return Err(Box::pin(call.malformed()).await);
    };
    let outcome = run_statement(&mut Executor::new(call, &[statement]), &statement).await?;
    match (outcome.error, outcome.reply) {
        (None, Some(reply)) => Ok(reply.body().to_buf()),
        (error, _) => Err(Refusal::of_write_error(error.unwrap_or_default().as_doc()).into()),
    }
}

/// The documents or statements in the request's `list`. If the rule has `stamp`, they are copies kept in `stamped`.
fn entries<'e>(
    call: &Call<'e>,
    list: &str,
    stamped: &'e mut Vec<DocBuf>,
    edit: impl Fn(&Stamp, Doc) -> DocBuf,
) -> Vec<Doc<'e>> {
    let entries = call.request().message.documents(list).unwrap_or_default();
    let Some(stamp) = call.stamp() else { return entries };
    stamped.extend(entries.iter().map(|entry| edit(&stamp, *entry)));
    stamped.iter().map(DocBuf::as_doc).collect()
}

/// What each backend command gets unchanged.
fn options(request: &Request, list: &str) -> DocBuf {
    request.arguments(&[list, "ordered", "stmtId", "stmtIds"])
}

/// The id of each statement of a command: the client's own, or its position.
fn statement_ids(command: Doc, count: usize) -> Option<Vec<i32>> {
    let ids: Vec<_> = match command.get("stmtIds") {
        Some(ids) => ids.as_array()?.values().map(|id| i32::try_from(id.as_int()?).ok()).collect::<Option<_>>()?,
        None => (i32::try_from(command.int("stmtId").unwrap_or(0)).ok()?..i32::MAX).take(count).collect(),
    };
    (ids.len() == count && (1..=MAX_BATCH).contains(&count)).then_some(ids)
}

/// Whether a batch ends at its first error, as any does in a transaction.
fn is_ordered(request: &Request) -> bool {
    request.in_transaction() || request.body().get("ordered").is_none_or(|ordered| ordered.is_truthy())
}

/// An error as the client gets it for one statement.
fn write_error(call: &Call, error: Doc) -> DocBuf {
    call.logical(error.without(&["ok", "codeName", "$clusterTime", "operationTime"]).as_doc())
}
