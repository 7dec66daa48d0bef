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
    model::{Alteration, Layout, PARKED, Template},
    roller::{Job, record_views},
    upstream::Role,
    value::{ArrayBuf, Doc, DocBuf, ValueBuf, compare},
    wire::{Code, Refusal},
};

const INVALID_OPTIONS: i64 = 72;
/// `dropDatabase` was given another value than 1, as mongod and as mongos say it.
const NOT_ONE: [i64; 2] = [5_255_100, Code::BadValue as i64];

/// The request as the base gets it, and the TTL indexes whose `expireAfterSeconds` it hides.
struct Parked {
    command: DocBuf,
    declared: Vec<DocBuf>,
}

fn index_with_key<'a>(layout: &'a Layout, index: Doc) -> Option<Doc<'a>> {
    let key = index.get("key").or(index.get("keyPattern"))?;
    layout.template.indexes().find(|other| {
        other.get("key").is_some_and(|other| compare(key, other).is_eq()) && !other.has("partialFilterExpression")
    })
}

fn park(call: &Call, kind: Kind, layout: &Layout) -> Parked {
    let (request, rule) = (call.request(), &layout.rule);
    let command = doc! { (request.name): request.target }.and(request.arguments(&[]).as_doc());
    let mut declared = Vec::new();
    let command =
        match (kind, request.body().get("indexes").and_then(|indexes| indexes.as_array()), request.body().doc("index"))
        {
            (Kind::CreateIndexes, Some(indexes), _) if indexes.values().all(|index| index.as_doc().is_some()) => {
                let park = |index: Doc| {
                    // One that conflicts with the index as it was made must still conflict.
                    let made = index_with_key(layout, index).and_then(|made| rule.ttl_of(made));
                    if layout.must_park(index)
                        && made.is_none_or(|made| made == i64::from(PARKED) || Some(made) == rule.ttl_of(index))
                    {
                        declared
                            .push(index.set("expireAfterSeconds", rule.ttl_of(index).map(|seconds| seconds as usize)));
                        return layout.base_index(index);
                    }
                    index.to_buf()
                };
                command.as_doc().set("indexes", indexes.docs().map(park).collect::<ArrayBuf>())
            }
            (Kind::CollMod, _, Some(change)) if change.has("expireAfterSeconds") => {
                let index =
                    change.str("name").and_then(|name| layout.template.index(name)).or(index_with_key(layout, change));
                let changed = index.map(|index| {
                    index.set(
                        "expireAfterSeconds",
                        change
                            .int("expireAfterSeconds")
                            .filter(|seconds| *seconds >= 0)
                            .map(|seconds| seconds as usize),
                    )
                });
                declared.extend(changed.filter(|index| layout.must_park(index.as_doc())));
                if declared.is_empty() {
                    command
                } else {
                    command.as_doc().set("index", change.set("expireAfterSeconds", PARKED))
                }
            }
            _ => command,
        };
    Parked { command, declared }
}

/// The base's reply, with each TTL as the application gave it.
fn unpark(reply: Doc, before: &Layout, declared: &[DocBuf]) -> DocBuf {
    let old =
        before.template.indexes().find(|index| before.must_park(*index)).and_then(|index| before.rule.ttl_of(index));
    let new = declared.first().and_then(|index| before.rule.ttl_of(index.as_doc()));
    let mut body = reply.to_buf();
    if let (Some(message), Some(old)) = (reply.str("errmsg"), old) {
        body = reply.set("errmsg", message.replace(&PARKED.to_string(), &old.to_string()));
    }
    for (field, seconds) in [("expireAfterSeconds_old", old), ("expireAfterSeconds_new", new)] {
        if reply.int(field) == Some(PARKED.into()) && seconds.is_some() {
            body = body.as_doc().set(field, seconds);
        }
    }
    body
}

/// Whether the command cannot change what the catalog records, so that the base's answer is all.
fn changes_nothing(call: &Call, kind: Kind, layout: &Layout) -> bool {
    let exists = layout.template != Template::default() || !layout.is_base_only();
    let is_made = |index: Doc| {
        index
            .str("name")
            .filter(|name| layout.has_built(name))
            .and_then(|name| layout.template.index(name))
            .is_some_and(|made| made.int("expireAfterSeconds") != Some(PARKED.into()))
    };
    match kind {
        Kind::Create => exists,
        Kind::CreateIndexes => call.request().body().array("indexes").docs().all(is_made),
        Kind::Drop => !exists && layout.owner.is_none(),
        _ => false,
    }
}

pub async fn alter(call: &mut Call<'_>, kind: Kind) -> Result<Answer> {
    let (request, namespace) = (call.request(), call.namespace());
    let Some(pin) = call.take_pin() else { return Ok(Answer::Relay(None)) };
    let Some(layout) = pin.snapshot.layout(&namespace).cloned() else { return Ok(Answer::Relay(Some(pin))) };
    // In a transaction the server allows these only on a collection that it makes.
    if changes_nothing(call, kind, &layout)
        || (request.in_transaction() && (layout.is_base_only() || kind != Kind::CreateIndexes))
    {
        let parked = park(call, kind, &layout);
        let mut reply = call.exchange.send(Role::Write, parked.command.clone(), None).await?;
        if kind == Kind::Create && Code::NamespaceExists.is_in(reply.body()) && !request.in_transaction() {
            // Making it again with the same options succeeds, but a lifted fence leaves two defaults spelt out.
            let defaults = doc! { "validationLevel": "strict", "validationAction": "error" };
            let unsaid = defaults.as_doc().iter().filter(|(name, _)| request.body().get(name).is_none());
            let again =
                call.exchange.send(Role::Write, parked.command.and(unsaid.collect::<DocBuf>().as_doc()), None).await?;
            reply = if again.is_ok() { again } else { reply };
        }
        return Ok(Answer::Body(unpark(reply.body(), &layout, &parked.declared)));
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
    let mut job = turn.await.map_err(|_| Refusal::out_of_time())?.map_err(unavailable)?;
    let layout = job.layout().map_err(unavailable)?;
    let Parked { command, declared } = park(call, kind, &layout);
    job.begin_alteration(|base| (kind == Kind::Drop).then_some(Alteration::Drop { base }))
        .await
        .map_err(unavailable)?;
    let mut reply = call.exchange.send(Role::Write, command.clone(), None).await?;
    if Code::DuplicateKey.is_in(reply.body()) && crate::roller::purge(&job, base).await.map_err(unavailable)? {
        reply = call.exchange.send(Role::Write, command, None).await?;
    }
    job.commit_quorum = request.body().get("commitQuorum").filter(|_| reply.is_ok()).map(ValueBuf::new);
    finish(job, &declared).await?;
    if request.body().has("viewOn") || !layout.template.can_roll() {
        record_views(&call.proxy.catalog, request.db).await.map_err(unavailable)?;
    }
    Ok(Answer::Body(unpark(reply.body(), &layout, &declared)))
}

/// Makes the periods follow the base, and waits until every proxy knows.
pub(super) async fn finish(job: Job<'_>, declared: &[DocBuf]) -> Result<(), Refusal> {
    let failure = job.conform(declared).await.map_err(unavailable)?;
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
        job.begin_alteration(|base| Some(Alteration::Drop { base })).await.map_err(unavailable)?;
        jobs.push(job);
    }
    let reply = call.exchange.forward().await?;
    for job in jobs {
        finish(job, &[]).await?;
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
