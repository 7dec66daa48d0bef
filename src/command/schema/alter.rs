//! Commands that change or drop a collection's definition.
//!
//! The client's command runs on the base, which gives the real answer. The periods then follow,
//! under a mark in the catalog that lets another proxy finish the work.

use std::time::Duration;

use crate::{
    array,
    catalog::Level,
    command::{Answer, Kind},
    doc,
    exec::{Call, Result, unavailable, unsupported},
    model::{Alteration, FENCE_SIGN, Layout, Template},
    plan::schema::command as plan,
    roller::{
        Job, record_views,
        schema::{self, ClientChange},
    },
    upstream::Role,
    value::{Doc, DocBuf, ValueBuf},
    wire::{Code, Refusal},
};

/// How long a command that lengthens the retention waits for the roll that completes it.
const ROLL_WAIT: Duration = Duration::from_secs(5);
const INVALID_OPTIONS: i64 = 72;
/// `dropDatabase` was given another value than 1, as mongod and as mongos say it.
const NOT_ONE: [i64; 2] = [5_255_100, Code::BadValue as i64];

/// Whether the command cannot change what the catalog records, so that the base's answer is all.
fn changes_nothing(call: &Call, kind: Kind, layout: &Layout) -> bool {
    let exists = layout.template != Template::default() || !layout.is_base_only();
    match kind {
        Kind::Create => exists,
        Kind::CreateIndexes => plan::repeats_indexes(layout, call.request().body()),
        Kind::Drop => !exists && layout.owner.is_none(),
        _ => false,
    }
}

pub async fn alter(call: &mut Call<'_>, kind: Kind) -> Result<Answer> {
    let (request, namespace) = (call.request(), call.namespace());
    let Some(pin) = call.take_pin() else { return Ok(Answer::Relay(None)) };
    let Some(layout) = pin.snapshot.layout(&namespace).cloned() else { return Ok(Answer::Relay(Some(pin))) };
    let command = doc! { (request.name): request.target }.and(request.arguments(&[]).as_doc());
    if changes_nothing(call, kind, &layout) {
        let reply = repeat(call, kind, &layout, command.as_doc()).await?;
        // A dry run is asked instead if the base's refusal may be due to its fence, or may quote a disabled TTL.
        let is_misleading = |message: &str| match kind {
            Kind::Create => message.contains(FENCE_SIGN),
            _ => kind == Kind::CreateIndexes && layout.has_disabled_ttl(),
        };
        if request.in_transaction() || !reply.as_doc().str("errmsg").is_some_and(is_misleading) {
            return Ok(Answer::Body(reply));
        }
    }
    // In a transaction the server allows these only on a collection that it makes.
    if request.in_transaction() && (layout.is_base_only() || kind != Kind::CreateIndexes) {
        let starts_ttl = command.as_doc().array("indexes").docs().any(|index| layout.must_disable(index));
        if starts_ttl && !layout.obeys_any_ttl() {
            let cause = "a TTL index in a transaction, if it would delete what the rule keeps; create it outside";
            return Err(unsupported(cause).into());
        }
        return Ok(Answer::Body(call.exchange.send(Role::Write, command, None).await?.body().to_buf()));
    }
    drop(pin);
    if request.in_transaction() {
        return Err(Code::OperationNotSupportedInTransaction
            .refuse(format!(
                "Cannot create new indexes on existing collection {namespace} in a multi-document transaction."
            ))
            .into());
    }
    let base = namespace.collection();
    let (harmless, expected) = match kind {
        Kind::Create | Kind::CreateIndexes => {
            (doc! { "createIndexes": base, "indexes": array![] }, Code::BadValue as i64)
        }
        Kind::DropIndexes => (doc! { "dropIndexes": base, "index": "_id_" }, INVALID_OPTIONS),
        Kind::CollMod => (doc! { "collMod": base }, Code::NamespaceNotFound as i64),
        _ => (doc! { "drop": format!("{base}{}", bson::oid::ObjectId::new()) }, Code::NamespaceNotFound as i64),
    };
    call.authorise(harmless, &[expected, Code::NamespaceNotFound as i64]).await?;
    let change = request.body().doc("index").unwrap_or(Doc::EMPTY);
    if kind == Kind::CollMod && ["unique", "prepareUnique", "forceNonUnique"].iter().any(|option| change.has(option)) {
        return Err(unsupported("converting an index to or from unique; drop the index and create it again").into());
    }

    let turn =
        tokio::time::timeout(call.exchange.time_left()?.unwrap_or(Duration::MAX), call.proxy.roller.take(&namespace));
    let job = turn.await.map_err(|_| Refusal::out_of_time())?.map_err(unavailable)?;
    let reply = if kind == Kind::Drop {
        schema::begin_alteration(&job, &[], |base| Some(Alteration::Drop { base })).await.map_err(unavailable)?;
        let reply = call.exchange.send(Role::Write, command, None).await?;
        finish(job, None).await?;
        reply.body().to_buf()
    } else {
        change_base(call, kind, job, command.as_doc()).await?
    };
    if request.body().has("viewOn") || !layout.template.can_roll() {
        record_views(&call.proxy.catalog, request.db).await.map_err(unavailable)?;
    }
    Ok(Answer::Body(reply))
}

/// Sends a command that asks for what the collection has already.
async fn repeat(call: &mut Call<'_>, kind: Kind, layout: &Layout, command: Doc<'_>) -> Result<DocBuf> {
    let command =
        if kind == Kind::Create { plan::repeated_create(layout, command) } else { plan::for_base(layout, command) };
    let mut reply = call.exchange.send(Role::Write, command.clone(), None).await?;
    if kind == Kind::Create && Code::NamespaceExists.is_in(reply.body()) && !call.request().in_transaction() {
        // Making it again with the same options succeeds, but a lifted fence leaves two defaults spelt out.
        let defaults = doc! { "validationLevel": "strict", "validationAction": "error" };
        let unsaid: DocBuf =
            defaults.as_doc().iter().filter(|(name, _)| command.as_doc().get(name).is_none()).collect();
        let again = call.exchange.send(Role::Write, command.and(unsaid.as_doc()), None).await?;
        reply = if again.is_ok() { again } else { reply };
    }
    Ok(reply.body().to_buf())
}

/// Runs `command` on the base, with a disabled TTL in place of any that would outrun the rule. The periods follow.
async fn change_base(call: &mut Call<'_>, kind: Kind, job: Job<'_>, command: Doc<'_>) -> Result<DocBuf> {
    schema::catch_up(&job).await.map_err(unavailable)?;
    let before = job.layout().map_err(unavailable)?;
    let (mut declared, mut tried) = (Layout::clone(&before), doc! { "ok": 1.0 });
    let exists = before.template != Template::default();
    let arguments = match kind {
        Kind::Create if exists => Some(command.without(&["create"])),
        Kind::CreateIndexes | Kind::CollMod if exists || kind == Kind::CreateIndexes => plan::dry_run(&before, command),
        _ => None,
    };
    if let Some(arguments) = arguments {
        (tried, declared.template) =
            schema::dry_run(&job, call.request().name, arguments.as_doc()).await.map_err(unavailable)?;
    }
    if !tried.as_doc().flag("ok") || (kind == Kind::Create && exists) {
        job.release().await.map_err(unavailable)?;
        return Ok(tried);
    }
    let is_new = |index: &Doc| index.str("name").is_some_and(|name| before.template.index(name).is_none());
    let disabled: Vec<_> =
        declared.template.secondary().filter(is_new).filter(|index| declared.must_disable(*index)).collect();
    schema::begin_alteration(&job, &disabled, |_| None).await.map_err(unavailable)?;

    let for_base = if kind == Kind::Create { command.to_buf() } else { plan::for_base(&declared, command) };
    let mut reply = call.exchange.send(Role::Write, for_base.clone(), None).await?;
    if Code::DuplicateKey.is_in(reply.body())
        && crate::roller::purge(&job, before.namespace.collection()).await.map_err(unavailable)?
    {
        reply = call.exchange.send(Role::Write, for_base, None).await?;
    }
    let granted = if reply.is_ok() { command } else { Doc::EMPTY };
    let change = ClientChange {
        declared: if reply.is_ok() { declared } else { Layout::clone(&before) },
        indexes: granted.array("indexes").docs().filter_map(|index| index.str("name")).map(str::to_owned).collect(),
        commit_quorum: granted.get("commitQuorum").map(ValueBuf::new),
    };
    finish(job, Some(&change)).await?;
    let (catalog, time_left) = (&call.proxy.catalog, call.exchange.time_left().unwrap_or(Some(Duration::ZERO)));
    let limit = time_left.unwrap_or(Duration::MAX).min(ROLL_WAIT);
    schema::await_rule(catalog, &before.namespace, limit).await.map_err(unavailable)?;
    Ok(plan::declared_reply(reply.body(), tried.as_doc()))
}

/// Makes the periods follow the base, and waits until every proxy knows.
pub(super) async fn finish(job: Job<'_>, change: Option<&ClientChange>) -> Result<(), Refusal> {
    let failure = schema::finish_alteration(&job, change).await.map_err(unavailable)?;
    job.release().await.map_err(unavailable)?;
    failure.map_or(Ok(()), Err)
}

pub async fn drop_database(call: &mut Call<'_>) -> Result<Answer> {
    let (db, roller) = (call.request().db, &call.proxy.roller);
    roller.reconsider(|namespace| namespace.db() == db);
    let snapshot = call.pin(Level::Read).await?.snapshot.clone();
    let mut doomed: Vec<_> = snapshot
        .in_db(db)
        .filter(|layout| !changes_nothing(call, Kind::Drop, layout))
        .map(|layout| &layout.namespace)
        .collect();
    let has_views = snapshot.in_db(db).any(|layout| !layout.views.is_empty());
    if (doomed.is_empty() && !has_views) || call.request().in_transaction() {
        return Ok(Answer::Relay(None));
    }
    let absent = || doc! { "drop": bson::oid::ObjectId::new().to_hex() };
    let harmless = if call.exchange.can().has_exact_errors() {
        doc! { "dropDatabase": 2 }
    } else {
        absent()
    };
    call.authorise(harmless, &NOT_ONE).await?;
    // Taken in one order, so that two such commands cannot wait for each other.
    doomed.sort();
    let mut jobs = Vec::new();
    for namespace in doomed {
        let job = roller.take(namespace).await.map_err(unavailable)?;
        schema::begin_alteration(&job, &[], |base| Some(Alteration::Drop { base })).await.map_err(unavailable)?;
        jobs.push(job);
    }
    let reply = call.exchange.forward().await?;
    for job in jobs {
        finish(job, None).await?;
    }
    if has_views {
        record_views(&call.proxy.catalog, db).await.map_err(unavailable)?;
    }
    Ok(Answer::Body(reply.body().to_buf()))
}

/// Makes, changes or drops a view, and then tells every proxy which views read rolling collections.
pub async fn alter_view(call: &mut Call<'_>) -> Result<Answer> {
    call.take_pin();
    let reply = call.exchange.forward().await?;
    if reply.is_ok() {
        record_views(&call.proxy.catalog, call.request().db).await.map_err(unavailable)?;
    }
    Ok(Answer::Body(reply.body().to_buf()))
}
