//! `create`, `createIndexes`, `dropIndexes` and `collMod`.

use std::time::Duration;

use super::{finish, record_views, replicated, role_for_base, take};
use crate::{
    array, doc,
    exec::{Answer, Call, Result, unavailable, unsupported},
    model::{FENCE_SIGN, Layout},
    plan::schema::command as plan,
    roller::{Job, schema},
    upstream::{Role, request::Kind},
    value::{Doc, DocBuf, ValueBuf},
    wire::{Code, is_duplicate},
};

/// How long a command that lengthens the retention waits for the roll that completes it.
const ROLL_WAIT: Duration = Duration::from_secs(5);

pub async fn define(call: &mut Call<'_>) -> Result<Answer> {
    let (request, namespace) = (call.request(), call.namespace());
    let Some(pin) = call.take_pin() else { return Ok(Answer::Relay(None)) };
    let Some(layout) = pin.snapshot.layout(&namespace).cloned() else { return Ok(Answer::Relay(Some(pin))) };
    // The command can wait long for its write concern, and no roll need wait for it.
    pin.lower_to_read();
    let command = doc! { (request.name): request.target }.and(request.arguments(&[]).as_doc());
    if let Some(reply) = answer_repetition(call, &layout, command.as_doc()).await? {
        return Ok(Answer::Body(reply));
    }
    if request.in_transaction() {
        return in_transaction(call, &layout, command).await.map(Answer::Body);
    }
    drop(pin);
    let base = namespace.collection();
    let (harmless, expected) = match request.kind {
        Kind::DropIndexes => (doc! { "dropIndexes": base, "index": "_id_" }, Code::InvalidOptions as i64),
        Kind::CollMod => (doc! { "collMod": base }, Code::NamespaceNotFound as i64),
        _ => (doc! { "createIndexes": base, "indexes": array![] }, Code::BadValue as i64),
    };
    call.authorise(harmless, &[expected, Code::NamespaceNotFound as i64]).await?;

    let job = take(call, &namespace).await?;
    let reply = change_base(call, job, command.as_doc()).await?;
    if request.body().has("viewOn") {
        record_views(call).await?;
    }
    Ok(Answer::Body(reply))
}

async fn send(call: &mut Call<'_>, command: DocBuf) -> Result<DocBuf> {
    Ok(call.exchange.send(Role::Write, command, None).await?.body().to_buf())
}

/// Applications make their collections and indexes again at every start, and for that the base's answer is enough.
///
/// None for any other command, and if the base's refusal may be due to its fence or may quote a disabled TTL.
async fn answer_repetition(call: &mut Call<'_>, layout: &Layout, command: Doc<'_>) -> Result<Option<DocBuf>> {
    let is_final = call.request().in_transaction();
    match call.request().kind {
        Kind::CreateIndexes if plan::repeats_indexes(layout, command) => {
            let reply = send(call, plan::for_base(layout, command)).await?;
            Ok((is_final || reply.as_doc().flag("ok") || !layout.has_disabled_ttl()).then_some(reply))
        }
        Kind::Create if layout.exists() => {
            let command = plan::repeated_create(layout, command);
            let mut reply = send(call, command.clone()).await?;
            if Code::NamespaceExists.is_in(reply.as_doc()) && !is_final {
                let again = send(call, plan::with_default_validation(command.as_doc())).await?;
                reply = if again.as_doc().flag("ok") { again } else { reply };
            }
            let met_fence = reply.as_doc().str("errmsg").is_some_and(|message| message.contains(FENCE_SIGN));
            Ok((is_final || !met_fence).then_some(reply))
        }
        _ => Ok(None),
    }
}

/// In a transaction the server changes only a collection that it has just made, which has no periods.
async fn in_transaction(call: &mut Call<'_>, layout: &Layout, command: DocBuf) -> Result<DocBuf> {
    if call.request().kind == Kind::CreateIndexes && !layout.is_base_only() {
        let namespace = &layout.namespace;
        let cause =
            format!("Cannot create new indexes on existing collection {namespace} in a multi-document transaction.");
        return Err(Code::OperationNotSupportedInTransaction.refuse(cause).into());
    }
    if !layout.obeys_any_ttl() && command.as_doc().array("indexes").docs().any(|index| layout.must_disable(index)) {
        let cause = "a TTL index in a transaction, if it would delete what the rule keeps; create it outside";
        return Err(unsupported(cause).into());
    }
    send(call, command).await
}

/// Runs `command` on the base, with a disabled TTL in place of any that would outrun the rule. The periods follow.
async fn change_base(call: &mut Call<'_>, job: Job<'_>, command: Doc<'_>) -> Result<DocBuf> {
    let (request, before) = (call.request(), job.layout().map_err(unavailable)?);
    let (mut declared, mut tried) = (Layout::clone(&before), DocBuf::new());
    if let Some(arguments) = plan::dry_run(&before, command) {
        (tried, declared.template) =
            call.in_time(schema::dry_run(&job, request.name, arguments.as_doc())).await?.map_err(unavailable)?;
        if !tried.as_doc().flag("ok") || request.kind == Kind::Create {
            job.release().await.map_err(unavailable)?;
            return Ok(tried);
        }
    }
    let disabled = plan::new_disabled(&before, &declared);
    call.in_time(schema::begin_alteration(&job, &disabled, |_| None)).await?.map_err(unavailable)?;
    let mut for_base = plan::for_base(&declared, command);
    let refusal = match plan::becoming_unique(&before, command) {
        Some(index) => call.in_time(schema::try_conversion(&job, index)).await?.map_err(unavailable)?,
        None => None,
    };
    let is_refused = refusal.is_some();
    let mut reply = match refusal {
        Some(refusal) => refusal.0,
        None => send_to_base(call, &job, for_base.clone()).await?,
    };
    if Code::CannotCreateIndex.is_in(reply.as_doc()) && tried.as_doc().flag("ok") {
        for_base = plan::with_accepted_ttls(for_base.as_doc(), |name| before.template.index(name).is_some());
        let is_all_there = for_base.as_doc().array("indexes").is_empty();
        reply = if is_all_there { tried.clone() } else { send_to_base(call, &job, for_base.clone()).await? };
    }
    let base = before.namespace.collection();
    if !is_refused
        && is_duplicate(reply.as_doc())
        && call.in_time(schema::purge_duplicates(&job, base)).await?.map_err(unavailable)?
    {
        reply = send_to_base(call, &job, for_base).await?;
    }

    declared.template = plan::converted(&before, &declared.template, command);
    let (granted, declared) =
        if reply.as_doc().flag("ok") { (command, declared) } else { (Doc::EMPTY, Layout::clone(&before)) };
    let indexes: Vec<_> =
        granted.array("indexes").docs().filter_map(|index| index.str("name")).map(str::to_owned).collect();
    let commit_quorum = granted.get("commitQuorum").map(ValueBuf::new);
    let mut added = indexes.clone();
    added.retain(|name| before.template.index(name).is_none());
    // Otherwise one of them was on the base already, and is a DBA's.
    let count = |field| reply.as_doc().int(field).unwrap_or(0);
    let are_all_new = count("numIndexesAfter") - count("numIndexesBefore") == added.len() as i64;
    added.retain(|_| are_all_new);
    let deadline = call.exchange.deadline;
    let change = schema::ClientChange { before: before.clone(), declared, indexes, added, commit_quorum, deadline };
    finish(call, job, Some(&change)).await?;
    let limit = call.exchange.time_left().map_or(Duration::ZERO, |left| left.unwrap_or(ROLL_WAIT).min(ROLL_WAIT));
    schema::await_rule(&call.proxy.catalog, &before.namespace, limit).await.map_err(unavailable)?;
    Ok(replicated(call, plan::declared_reply(reply.as_doc(), tried.as_doc())).await?)
}

/// An index build on the base can take as long as one on a period. Any other command may be changing what expires.
async fn send_to_base(call: &mut Call<'_>, job: &Job<'_>, command: DocBuf) -> Result<DocBuf> {
    let (kind, role) = (call.request().kind, role_for_base(call));
    let sent = async { Ok(call.exchange.send(role, command, None).await?.body().to_buf()) };
    if kind == Kind::CreateIndexes { job.maintaining(sent).await.map_err(unavailable)? } else { sent.await }
}
