//! `bulkWrite`, which MongoDB 8.0 added: writes to several collections in one command.

use std::collections::BTreeMap;

use super::{is_ordered, statement_ids, write_error};
use crate::{
    catalog::Level,
    command::{Answer, read::cursors},
    doc,
    exec::{
        Call, Result,
        cursor::Rows,
        write::{Inserts, Outcome, relay_statement, run_statements},
    },
    model::Namespace,
    plan::{Form, Statement, batched_order},
    upstream::Fault,
    value::{Doc, DocBuf},
    wire::Code,
};

const FAILED_TO_PARSE: i64 = 9;

/// One of `ops`, as the older command has it.
struct Operation<'a> {
    namespace: &'a Namespace,
    /// None for an insert.
    form: Option<Form>,
    /// The document, or the entry of `updates` or `deletes`.
    entry: DocBuf,
}

impl<'a> Operation<'a> {
    fn parse(op: Doc, namespaces: &'a [Namespace]) -> Option<Self> {
        let (name, target) = op.first()?;
        let entry = doc! { "q": op.get("filter") }.and(op.only(&["hint", "collation"]).as_doc());
        let (form, entry) = match name {
            b"insert" => (None, op.doc("document")?.to_buf()),
            b"update" => {
                let entry = entry.with("u", op.get("updateMods")).with("c", op.get("constants"));
                (Some(Form::Update), entry.and(op.only(&["multi", "upsert", "arrayFilters", "sort"]).as_doc()))
            }
            b"delete" => (Some(Form::Delete), entry.with("limit", i32::from(!op.flag("multi")))),
            _ => return None,
        };
        form.is_none_or(|form| Statement::parse(form, entry.as_doc(), Doc::EMPTY, 0).is_some()).then_some(())?;
        Some(Operation { namespace: namespaces.get(usize::try_from(target.as_int()?).ok()?)?, form, entry })
    }

    /// Whether the two can be statements of one older command, which some would fail as a whole.
    fn goes_with(&self, next: &Operation) -> bool {
        let is_usual =
            |op: &Operation| op.form.is_none() || !(op.entry.as_doc().flag("multi") || op.entry.as_doc().has("sort"));
        (self.form, self.namespace) == (next.form, next.namespace) && is_usual(self) && is_usual(next)
    }
}

pub async fn bulk(call: &mut Call<'_>) -> Result<Answer> {
    let request = call.request();
    let names = request.message.documents("nsInfo").unwrap_or_default();
    let namespaces: Vec<_> = names.iter().map_while(|entry| Namespace::parse(entry.str("ns")?)).collect();
    if request.db != "admin" || !call.exchange.can().has_bulk_write() {
        return Ok(Answer::Relay(None));
    }
    // Held until the reply, so that none of the collections starts to roll under the request.
    let pin = call.pin_catalog(None, Level::Write).await?;
    let concerns = |namespace: &Namespace| {
        pin.snapshot.rolling(namespace).or(pin.snapshot.owner_of(namespace)).is_some()
            || call.proxy.roller.rules.may_start(namespace)
    };
    if !namespaces.iter().any(concerns) {
        return Ok(Answer::Relay(Some(pin)));
    }
    let snapshot = pin.snapshot.clone();
    drop(pin);
    call.check_wellformed()?;
    let ops = request.message.documents("ops").unwrap_or_default();
    let operations: Option<Vec<_>> = ops.iter().map(|op| Operation::parse(*op, &namespaces)).collect();
    let ids = statement_ids(request.body(), ops.len());
    let (Some(operations), Some(ids)) = (operations, ids) else { return Err(call.malformed().await) };

    let mut order: Vec<_> = (0..operations.len()).collect();
    if !is_ordered(request) {
        let writes = operations.iter().map(|op| (op.namespace, op.form, op.entry.as_doc())).collect::<Vec<_>>();
        order = batched_order(&writes, |namespace| snapshot.rolling(namespace).map(|layout| &layout.template));
    }
    let mut outcomes = BTreeMap::new();
    for positions in order.chunk_by(|a, b| operations[*a].goes_with(&operations[*b])) {
        let (group, ids): (Vec<_>, Vec<_>) = positions.iter().map(|at| (&operations[*at], ids[*at])).unzip();
        let ended = perform(call, &group, &ids).await?;
        let stops = is_ordered(request) && ended.last().is_some_and(|outcome| outcome.error.is_some());
        outcomes.extend(positions.iter().copied().zip(ended));
        if stops {
            break;
        }
    }

    let outcomes: Vec<_> = outcomes.into_values().collect();
    let (ended, mut rows) = (operations.iter().zip(&outcomes), Vec::new());
    for (at, (operation, outcome)) in ended.clone().enumerate() {
        let is_update = operation.form == Some(Form::Update);
        call.exchange.namespace = Some(operation.namespace.clone());
        let error = outcome.error.as_ref().map(|error| write_error(call, worded(error.as_doc(), is_update).as_doc()));
        if error.is_some() || !request.body().flag("errorsOnly") {
            let row = doc! { "ok": if error.is_some() { 0.0 } else { 1.0 }, "idx": at };
            let id = outcome.upserted.as_ref().map(|id| doc! { "_id": id });
            let row = row.and(error.unwrap_or_default().as_doc()).with("n", outcome.count);
            rows.push(row.with("nModified", is_update.then_some(outcome.modified)).with("upserted", id));
        }
    }
    let count = |form, has_upserted| -> usize {
        let alike = ended.clone().filter(|(op, outcome)| op.form == form && outcome.upserted.is_some() == has_upserted);
        alike.map(|(_, outcome)| outcome.count).sum()
    };
    let counts = doc! {
        "nErrors": outcomes.iter().filter(|outcome| outcome.error.is_some()).count(),
        "nInserted": count(None, false),
        "nMatched": count(Some(Form::Update), false),
        "nModified": outcomes.iter().map(|outcome| outcome.modified).sum::<usize>(),
        "nUpserted": count(Some(Form::Update), true),
        "nDeleted": count(Some(Form::Delete), false),
    };
    let reply = cursors::open_unpinned(call, Namespace::new("admin", "$cmd.bulkWrite"), Rows::Ready(rows.into()));
    let reply = reply.await?.and(counts.as_doc());
    // The rest of a long wait for the write concern follows in a write to this collection.
    call.exchange.namespace = operations.first().map(|operation| operation.namespace.clone());
    Ok(Answer::Body(reply))
}

/// Unlike `update`, this command says where an update that it could parse has failed.
fn worded(error: Doc, is_update: bool) -> DocBuf {
    const BEFORE_EXECUTION: [i64; 7] = [2, FAILED_TO_PARSE, 40, 56, 40415, 51198, Code::CommandNotSupported as i64];
    let context = Form::Update.context();
    let has_run = is_update && error.int("code").is_some_and(|code| !BEFORE_EXECUTION.contains(&code));
    match error.str("errmsg").filter(|message| has_run && !message.starts_with(&context)) {
        Some(message) => error.set("errmsg", context + message),
        None => error.to_buf(),
    }
}

/// Runs operations of one kind on one collection. Ordered, it stops after an error.
async fn perform(call: &mut Call<'_>, group: &[&Operation<'_>], ids: &[i32]) -> Result<Vec<Outcome>> {
    let (request, Operation { namespace, form, .. }) = (call.request(), group[0]);
    let is_rolling = call.pin_collection((*namespace).clone(), Level::Write, *form != Some(Form::Delete)).await?;
    let stamp = call.stamp().filter(|_| is_rolling);
    if let Some(form) = *form {
        let options = request.body().only(&["let", "bypassDocumentValidation"]);
        let stamped =
            |op: &Operation| stamp.as_ref().map(|stamp| stamp.statement(op.entry.as_doc(), form.update_field()));
        let entries: Vec<_> = group.iter().map(|op| stamped(op).unwrap_or_else(|| op.entry.clone())).collect();
        let statements =
            entries.iter().zip(ids).map(|(entry, id)| Statement::parse(form, entry.as_doc(), options.as_doc(), *id));
        let Some(statements) = statements.collect::<Option<Vec<_>>>() else { return Err(call.malformed().await) };
        let outcomes = match is_rolling {
            true => run_statements(call, &statements, is_ordered(request), !request.body().flag("errorsOnly")).await,
            false => relay_statements(call, &statements).await,
        };
        let is_unparsed = |error: Doc| group.len() == 1 && error.int("code") == Some(FAILED_TO_PARSE);
        return match outcomes {
            // What `update` refuses as a whole, such as a sort with `multi`, fails only that operation here.
            Err(Fault::Refused(refusal)) if is_unparsed(refusal.0.as_doc()) => Ok(vec![Outcome::failed(refusal.0)]),
            outcomes => outcomes,
        };
    }
    let docs: Vec<_> = group.iter().map(|operation| operation.entry.as_doc()).collect();
    let stamped: Option<Vec<_>> = stamp.map(|stamp| docs.iter().map(|doc| stamp.document(*doc)).collect());
    let docs = stamped.as_ref().map_or(docs, |stamped| stamped.iter().map(DocBuf::as_doc).collect());
    let (options, ordered) = (request.body().only(&["bypassDocumentValidation"]), is_ordered(request));
    let inserts = Inserts { docs: &docs, ids, options: options.as_doc(), ordered };
    let mut errors = if is_rolling { inserts.run(call).await?.errors } else { inserts.relay(call).await? };
    let tried = errors.keys().next().filter(|_| ordered).map_or(docs.len(), |at| at + 1);
    let outcome = |at| errors.remove(&at).map_or(Outcome { count: 1, ..Outcome::default() }, Outcome::failed);
    Ok((0..tried).map(outcome).collect())
}

/// Runs statements on a collection that does not roll.
async fn relay_statements(call: &mut Call<'_>, statements: &[Statement<'_>]) -> Result<Vec<Outcome>> {
    let mut outcomes: Vec<Outcome> = Vec::new();
    for statement in statements {
        outcomes.push(relay_statement(call, statement, statement.fields.to_buf()).await?);
        if is_ordered(call.request()) && outcomes.last().is_some_and(|outcome| outcome.error.is_some()) {
            break;
        }
    }
    Ok(outcomes)
}
