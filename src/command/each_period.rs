//! `compact`, `dataSize`, and the commands on the plan cache and its index filters.

use crate::{
    catalog::Level,
    doc,
    exec::{Answer, Call, Result},
    model::Namespace,
    plan::each_period::{EachPeriod, add_reply},
    upstream::Role,
    value::{Doc, DocBuf},
};

/// Runs the request on the base and then on each period, under the client's rights, and adds the replies up.
pub async fn run(call: &mut Call<'_>, command: EachPeriod) -> Result<Answer> {
    let (request, has_full_name) = (call.request(), command == EachPeriod::DataSize);
    let named = |name| if has_full_name { Namespace::parse(name) } else { Some(Namespace::new(request.db, name)) };
    // The server refuses them all in a transaction.
    let Some(namespace) = request.target.as_str().and_then(named).filter(|_| !request.in_transaction()) else {
        return Ok(Answer::Relay(None));
    };
    if !call.pin_collection(namespace.clone(), Level::Read, false).await? {
        return Ok(Answer::Relay(None));
    }
    call.check_wellformed()?;
    let (scope, mut total) = (call.scope(Level::Read).await?, None::<DocBuf>);
    let layout = &scope.routing.layout;
    let variants = command.variants(layout, scope.routing.now, request.arguments(&[]));
    for collection in command.collections(layout) {
        let full_name = namespace.sibling(collection);
        let target = doc! { (request.name): if has_full_name { full_name.as_str() } else { collection } };
        for arguments in &variants {
            let so_far = total.as_ref().map_or(Doc::EMPTY, DocBuf::as_doc);
            let Some(arguments) = command.remaining(arguments.as_doc(), so_far) else { break };
            let reply = call.exchange.run(Role::Read, target.clone().and(arguments.as_doc())).await?;
            total = Some(add_reply(total, reply.body()));
        }
    }
    Ok(Answer::Body(total.unwrap_or_default()))
}
