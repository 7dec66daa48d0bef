//! `update`, `delete` and `findAndModify`: runs the statements, and makes one reply of their outcomes.

use std::collections::BTreeMap;

use super::{
    Attempt,
    many::{Many, Page, Rest},
    remove::BATCH,
    repair::{Added, repair},
    statement::{Form, Outcome, Statement, numbering, statement_ids},
    work::Work,
    writer::{self, Writer, in_doubt},
};
use crate::{
    command::Kind,
    doc,
    exec::{Call, Result},
    plan::{Change, equality, missed_deadline},
    upstream::{Request, Role, accepted},
    value::{
        ArrayBuf, Doc, DocBuf, ValueBuf,
        filter::{among_ids, both, by_id, no_match},
    },
    wire::{Code, MAX_DOCUMENT, Refusal},
};

/// Statements in one backend command. Those after an error are sent again.
const RUN: usize = 1000;
/// Past this many bytes of errors, the server too gives only their codes.
const ERROR_BYTES: usize = 1 << 20;

/// Whether a batch ends at its first error, as any does in a transaction.
pub fn is_ordered(request: &Request) -> bool {
    request.in_transaction() || request.body().get("ordered").is_none_or(|ordered| ordered.is_truthy())
}

/// An error as an entry of `writeErrors` has it.
pub fn write_error(call: &Call, error: Doc) -> DocBuf {
    call.logical(error.without(&["ok", "codeName", "$clusterTime", "operationTime"]).as_doc())
}

pub fn write_errors(call: &Call, errors: &BTreeMap<usize, DocBuf>) -> Option<ArrayBuf> {
    let mut all = ArrayBuf::default();
    for (at, error) in errors {
        let error = if all.size() < ERROR_BYTES {
            write_error(call, error.as_doc())
        } else {
            error.as_doc().only(&["code"]).with("errmsg", "")
        };
        all.push(doc! { "index": at }.and(error.as_doc()));
    }
    (!all.is_empty()).then_some(all)
}

/// Runs one statement to its end.
pub async fn run(call: &mut Call<'_>, work: &mut Work, statement: &Statement<'_>) -> Result<Outcome> {
    let is_single_only = matches!(statement.change, Change::Replace(_)) || statement.fields.has("sort");
    if statement.multi && (is_single_only || call.request().is_retryable_write()) {
        // The server refuses this, so it is sent where it can do no harm.
        let command = statement.command(
            call.namespace().collection(),
            statement.entry(no_match().as_doc(), false),
            work.options.as_doc(),
            call.request().is_retryable_write(),
        );
        return Ok(Outcome::read(statement.form, call.exchange.send(Role::Write, command, None).await?)?);
    }
    let total = match attempt(call, work, statement, Part::Whole).await? {
        Many::Done(outcome) => {
            // A retry finds no document, and may follow a try that ended before the old versions were erased.
            let id =
                outcome.located.as_ref().map(ValueBuf::as_value).or(statement.filter.get("_id").and_then(equality));
            let has_deleted = statement.is_delete() && !statement.multi && outcome.n > 0;
            let has_lineage = || call.proxy.catalog.layout(&call.namespace()).is_some_and(|layout| layout.rule.lineage);
            match id.filter(|_| has_deleted && has_lineage()).map(|id| by_id(Some(id))) {
                Some(id) => match Box::pin(attempt(call, work, statement, Part::Versions(id.as_doc()))).await? {
                    Many::Done(failure @ Outcome { error: Some(_), .. }) => failure,
                    _ => outcome,
                },
                None => outcome,
            }
        }
        Many::ById(page) => Box::pin(run_by_id(call, work, statement, page)).await?,
    };
    if total.error.is_some() {
        call.exchange.abort_transaction().await?;
    }
    Ok(total)
}

async fn run_by_id(call: &mut Call<'_>, work: &mut Work, statement: &Statement<'_>, mut page: Page) -> Result<Outcome> {
    let (mut total, is_delete) = (Outcome::default(), statement.is_delete());
    loop {
        for ids in page.ids.chunks(if is_delete { BATCH } else { 1 }) {
            let among = among_ids(ids.iter().map(ValueBuf::as_value));
            let filter = match is_delete {
                true => both(statement.filter, Some(among.as_doc())),
                false => statement.pinned_to(Some(ids[0].as_value())),
            };
            let narrowed = Statement { filter: filter.as_doc(), multi: is_delete, upsert: false, ..*statement };
            for part in [Part::ById].into_iter().chain(is_delete.then_some(Part::Versions(among.as_doc()))) {
                if let Many::Done(outcome) = attempt(call, work, &narrowed, part).await? {
                    total.add(outcome);
                }
                if let Some(error) = total.error {
                    return Ok(Outcome::failed(error));
                }
            }
        }
        let Some(rest) = &page.rest else { return Ok(total) };
        page = match attempt(call, work, statement, Part::NextPage(rest)).await? {
            Many::ById(page) => page,
            Many::Done(failure) => return Ok(failure),
        };
    }
}

#[derive(Clone, Copy)]
enum Part<'a> {
    Whole,
    ById,
    NextPage(&'a Rest),
    Versions(Doc<'a>),
}

async fn attempt(call: &mut Call<'_>, work: &mut Work, statement: &Statement<'_>, part: Part<'_>) -> Result<Many> {
    loop {
        let scope = writer::scope(call, work).await?;
        let mut writer = Writer { call, work, scope: &scope };
        let attempt = match part {
            Part::NextPage(rest) => Box::pin(writer.next_page(statement, rest)).await.map(Many::ById),
            Part::Versions(ids) => Box::pin(writer.erase_versions(ids)).await.map(|()| Many::Done(Outcome::default())),
            _ if statement.multi => Box::pin(writer.many(statement, matches!(part, Part::ById))).await,
            _ => writer.one(statement).await.map(Many::Done),
        };
        drop(scope);
        let mut undone = None;
        if !work.doubts.is_empty() {
            let added = match &attempt {
                Ok(Many::Done(Outcome { upserted: Some(id), .. })) => Added::Upserted(std::slice::from_ref(id)),
                _ => Added::Nothing,
            };
            undone = Box::pin(repair(call, work, added)).await?.into_values().next();
        }
        let failed = |error: DocBuf| Many::Done(Outcome::failed(statement.form.word(error.as_doc())));
        let ended = match (undone, attempt) {
            // Its insert has been taken back, and this time it will find the holder.
            (Some(_), _) if !call.request().is_retryable_write() => None,
            (Some(error), _) => Some(failed(error)),
            (None, Ok(done)) => Some(done),
            (None, Err(stop)) => work.recover(call, stop).await?.map(failed),
        };
        if let Some(ended) = ended {
            work.next_statement();
            return Ok(ended);
        }
    }
}

/// The sums of a batch.
#[derive(Default)]
struct Totals {
    n: i64,
    modified: i64,
    upserted: ArrayBuf,
    errors: BTreeMap<usize, DocBuf>,
}

pub async fn modify(call: &mut Call<'_>, kind: Kind) -> Result<DocBuf> {
    let (request, form) = (call.request(), if kind == Kind::Delete { Form::Delete } else { Form::Update });
    let entries = request.message.documents(form.list()).unwrap_or_default();
    let stamped: Option<Vec<_>> =
        call.stamp().map(|stamp| entries.iter().map(|entry| stamp.statement(*entry, "u")).collect());
    let entries = stamped.as_ref().map_or(entries, |stamped| stamped.iter().map(DocBuf::as_doc).collect());
    let parse = |ids: Vec<i32>| {
        entries.iter().zip(ids).map(|(entry, id)| Statement::parse(form, *entry, id)).collect::<Option<Vec<_>>>()
    };
    let Some(statements) = statement_ids(request.body(), entries.len()).and_then(parse) else {
        return Err(Box::pin(call.malformed()).await);
    };
    let mut work = Work::new(request.arguments(&[form.list(), "ordered", "stmtId", "stmtIds"]));
    // A router waits for the write concern only on the shards that a command reaches.
    work.defers_concern = (statements.len() > 1 || statements[0].multi) && !call.exchange.can().is_router();
    let (mut totals, mut at) = (Totals::default(), 0);
    while at < statements.len() && (totals.errors.is_empty() || !is_ordered(request)) {
        if at + 1 < statements.len() {
            let done = Box::pin(run_together(call, &mut work, &statements, at, &mut totals)).await?;
            at += done;
            if done > 0 {
                continue;
            }
        }
        let outcome = run(call, &mut work, &statements[at]).await?;
        (totals.n, totals.modified) = (totals.n + outcome.n, totals.modified + outcome.modified);
        totals.upserted.push(outcome.upserted.map(|id| doc! { "index": at, "_id": id }));
        totals.errors.extend(outcome.error.map(|error| (at, error)));
        at += 1;
    }
    await_concern(call, &work, form, statements[0].id).await?;
    Ok(doc! {
        "n": totals.n as usize,
        "nModified": (form == Form::Update).then_some(totals.modified as usize),
        "upserted": (!totals.upserted.is_empty()).then_some(totals.upserted),
        "writeErrors": write_errors(call, &totals.errors),
    })
}

/// Waits for the write concern of the writes that put it off. A write that changes nothing waits
/// for all that the server has done.
pub async fn await_concern(call: &mut Call<'_>, work: &Work, form: Form, id: i32) -> Result<()> {
    if work.defers_concern && work.writes > 1 && !call.request().in_transaction() {
        let entry = doc! { "q": no_match() };
        let entry = if form == Form::Delete { entry.with("limit", 1) } else { entry.with("u", doc! {}) };
        let ids = numbering(call.request().is_retryable_write(), [id].into_iter());
        let command =
            doc! { (form.name()): call.namespace().collection(), (form.list()): crate::array![entry], "stmtIds": ids };
        call.exchange.run(Role::Write, command).await?;
    }
    Ok(())
}

/// Sends, in one command, the statements from `first` on that need only the open period. Gives how
/// many of them have ended; the next one may need the full routine.
async fn run_together(
    call: &mut Call<'_>,
    work: &mut Work,
    statements: &[Statement<'_>],
    first: usize,
    totals: &mut Totals,
) -> Result<usize> {
    let scope = writer::scope(call, work).await?;
    let upserted_before = totals.upserted.len();
    let attempt = Writer { call, work, scope: &scope }.together(&statements[first..], first, totals).await;
    let stands =
        call.proxy.catalog.covers(&scope.pin) || matches!(attempt, Ok(0) | Err(_)) || call.stands(&scope, true).await?;
    drop(scope);
    if !stands || !work.doubts.is_empty() {
        let upserted = totals.upserted.as_doc().docs().skip(upserted_before);
        let ids: Vec<_> = upserted.map(|entry| ValueBuf::new(entry.get("_id"))).collect();
        repair(call, work, Added::Upserted(&ids)).await?;
        return Err(in_doubt().into());
    }
    match attempt {
        Ok(done) => Ok(done),
        Err(stop) => work.recover(call, stop).await.map(|_| 0),
    }
}

impl Writer<'_, '_> {
    async fn together(&mut self, statements: &[Statement<'_>], first: usize, totals: &mut Totals) -> Attempt<usize> {
        let mut bytes = 0;
        let fits = |entry: &DocBuf| {
            bytes += entry.size();
            bytes <= MAX_DOCUMENT
        };
        let entries: Vec<_> =
            statements.iter().take(RUN).map_while(|statement| self.direct_entry(statement)).take_while(fits).collect();
        if entries.len() < 2 || !self.call.proxy.catalog.covers(&self.scope.pin) {
            return Ok(0);
        }
        let (form, open) = (statements[0].form, self.routing().layout.open());
        let ids = numbering(
            self.call.request().is_retryable_write(),
            statements[..entries.len()].iter().map(|statement| statement.id),
        );
        let command =
            doc! { (form.name()): &open.name, "ordered": true, "stmtIds": ids }.and(self.work.options.as_doc());
        let command = self.bounded(command, &statements[..entries.len()]);
        let docs: Vec<_> = entries.iter().map(DocBuf::as_doc).collect();
        let reply = accepted(self.write(open, form == Form::Update, command, Some((form.list(), &docs))).await?)?;
        let (body, place) = (reply.body(), |entry: Doc| entry.int("index").unwrap_or(0) as usize);
        totals.n += body.int("n").unwrap_or(0);
        totals.modified += body.int("nModified").unwrap_or(0);
        totals.upserted.extend(body.array("upserted").docs().map(|entry| entry.set("index", first + place(entry))));
        let Some(error) = body.array("writeErrors").docs().next() else { return Ok(entries.len()) };
        match (self.met_fence(open, error), self.in_transaction()) {
            (true, true) => Err(self.blocked(Some(open))),
            (is_fenced, false) if is_fenced || missed_deadline(error) || Code::DuplicateKey.is_in(error) => {
                Ok(place(error))
            }
            _ => {
                totals.errors.insert(first + place(error), error.without(&["index"]));
                Ok(place(error) + 1)
            }
        }
    }
}

pub async fn find_and_modify(call: &mut Call<'_>) -> Result<DocBuf> {
    let mut fields = call.request().arguments(&[]);
    if let Some(stamp) = call.stamp() {
        fields = stamp.statement(fields.as_doc(), "update");
    }
    let Some(statement) = Statement::parse(Form::FindAndModify, fields.as_doc(), 0) else {
        return Err(Box::pin(call.malformed()).await);
    };
    let outcome = run(call, &mut Work::default(), &statement).await?;
    match (outcome.error, outcome.reply) {
        (None, Some(reply)) => Ok(reply.body().to_buf()),
        (error, _) => Err(Refusal(error.unwrap_or_default().as_doc().set("ok", 0.0)).into()),
    }
}
