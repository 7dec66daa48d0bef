//! `renameCollection`, from or to a rolling collection.

use crate::{
    catalog::Level,
    doc,
    exec::{Answer, Call, Result, unsupported},
    model::Namespace,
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
    let pin = call.pin_catalog(None, Level::Write).await?;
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
        return Err(unsupported("a rename on DocumentDB; run `mongoroll unroll` first").into());
    }
    // Collections that do not exist, so that only the user's rights are judged.
    let absent = |namespace: &Namespace| format!("{namespace}{}", bson::oid::ObjectId::new());
    let harmless =
        doc! { "renameCollection": absent(&from), "to": absent(&to), "dropTarget": request.body().get("dropTarget") };
    call.authorise(harmless, &[Code::NamespaceNotFound as i64]).await?;
    if moves_rule && (from.db() != to.db() || to.is_internal()) {
        return Err(unsupported("a rename to another database; copy it there with $out or mongodump").into());
    }

    let listed = [&from, &to].into_iter().filter(|namespace| snapshot.layout(namespace).is_some()).collect();
    super::forward(call, listed, moves_rule.then_some([&from, &to])).await
}
