//! `renameCollection`, from or to a rolling collection.

use super::finish;
use crate::{
    catalog::Level,
    doc,
    exec::{Answer, Call, Result, unavailable, unsupported},
    model::{Alteration, Namespace},
    roller::schema,
    wire::Code,
};

pub async fn rename(call: &mut Call<'_>) -> Result<Answer> {
    let (request, roller) = (call.request(), &call.proxy.roller);
    let names =
        request.target.as_str().and_then(Namespace::parse).zip(request.body().str("to").and_then(Namespace::parse));
    let Some((from, to)) = names.filter(|(from, to)| from != to && request.db == "admin" && !request.in_transaction())
    else {
        return Ok(Answer::Relay(None));
    };
    roller.rules.reconsider(|declined| *declined == from || *declined == to);
    let pin = call.proxy.catalog.pin(None, Level::Write).await.map_err(unavailable)?;
    let snapshot = pin.snapshot.clone();
    if let Some(owner) = snapshot.owner_of(&from).or(snapshot.owner_of(&to)) {
        return Err(unsupported(format_args!("renaming one of its periods; rename {}", owner.namespace)).into());
    }
    let moves_rule = snapshot.rolling(&from).is_some_and(|layout| layout.exists());
    if !moves_rule && snapshot.layout(&from).or(snapshot.layout(&to)).is_none() {
        return Ok(Answer::Relay(Some(pin)));
    }
    drop(pin);
    if !call.exchange.can().has_collection_uuids() {
        return Err(unsupported("a rename on Amazon DocumentDB; run `mongoroll unroll` first").into());
    }
    // Collections that do not exist, so that only the user's rights are judged.
    let absent = |namespace: &Namespace| format!("{namespace}{}", bson::oid::ObjectId::new());
    let harmless =
        doc! { "renameCollection": absent(&from), "to": absent(&to), "dropTarget": request.body().get("dropTarget") };
    call.authorise(harmless, &[Code::NamespaceNotFound as i64]).await?;
    if moves_rule && (from.db() != to.db() || to.is_internal()) {
        return Err(unsupported("a rename to another database; copy it there with $out or mongodump").into());
    }

    // Taken in one order, so that two such commands cannot wait for each other.
    let mut names = [&from, &to];
    names.sort();
    let mut jobs = Vec::new();
    for namespace in names.into_iter().filter(|namespace| snapshot.layout(namespace).is_some()) {
        jobs.push((namespace, roller.take(namespace).await.map_err(unavailable)?));
    }
    jobs.sort_by_key(|(namespace, _)| **namespace != from);
    for (namespace, job) in &jobs {
        let mark = |base| {
            Some(if moves_rule { Alteration::Rename { to: to.clone(), base } } else { Alteration::Drop { base } })
        };
        schema::catch_up(job).await.map_err(unavailable)?;
        if !moves_rule || **namespace == from {
            schema::begin_alteration(job, &[], mark).await.map_err(unavailable)?;
        }
    }
    let reply = call.exchange.forward().await?;
    for (_, job) in jobs {
        finish(job, None).await?;
    }
    Ok(Answer::Body(reply.body().to_buf()))
}
