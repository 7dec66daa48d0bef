//! Reading from a secondary, which may not yet have what the latest layout says of the periods. Such a read works from
//! the secondary's own copy of the layout, and looks at that copy again afterwards.

use std::{sync::Arc, time::Duration};

use mongodb::options::ReadConcern;

use super::{Call, Result, unavailable};
use crate::{
    catalog::Pin,
    doc,
    model::Layout,
    plan::Routing,
    upstream::{Role, accepted},
    value::{Doc, Value, filter::no_match},
    wire::{Code, Refusal},
};

const POLL: Duration = Duration::from_millis(20);

/// `routing`, which was pinned by `pin`, as far as it is true on the secondary that the call reads from.
pub async fn on_secondary(call: &mut Call<'_>, pin: &Pin, routing: Routing) -> Result<Routing> {
    let (catalog, current) = (&call.proxy.catalog, &routing.layout);
    let mut known = call.exchange.link.replicated.get(&current.namespace).unwrap_or(current).clone();
    let is_known = call.exchange.link.replicated.contains_key(&current.namespace);
    if is_known && known.version == current.version && catalog.covers(pin) {
        return Ok(routing);
    }
    await_cluster_time(call, current).await?;
    loop {
        let member = &call.exchange.link.member;
        let committed =
            call.in_time(catalog.layout_on(member, &known, ReadConcern::majority())).await?.map_err(unavailable)?;
        let applied = latest(call, &committed).await?;
        known = committed.clone();
        // An unroll and a rename rely on no request running meanwhile, which the layout cannot arrange in the past.
        let is_unrolling = current.is_unrolling() || current.is_unrolled();
        if applied.is_frozen() || (is_unrolling && committed.version < current.version) {
            call.exchange.time_left()?;
            tokio::time::sleep(POLL).await;
            continue;
        }
        call.exchange.link.replicated.insert(current.namespace.clone(), known);
        let level = call.request().read_concern.and_then(Value::as_doc).and_then(|concern| concern.str("level"));
        return Ok(match level {
            Some("majority") => routing.of_layout(committed),
            _ if applied.version == committed.version => routing.of_layout(applied),
            // The deployment's default may be `majority`, and a zone says nothing of the time before it was measured.
            _ => routing.of_layout(applied).without_zones(),
        });
    }
}

/// Waits until the secondary has reached the time that the read concern names, if it names one. A copy of the layout
/// from before that time may lack the period, or rule out the value, of a write that the read must see.
async fn await_cluster_time(call: &mut Call<'_>, layout: &Layout) -> Result<()> {
    let concern = call.request().read_concern.and_then(Value::as_doc).unwrap_or(Doc::EMPTY);
    if call.request().in_transaction() || !(concern.has("afterClusterTime") || concern.has("atClusterTime")) {
        return Ok(());
    }
    let nothing = doc! { "find": layout.namespace.collection(), "filter": no_match() };
    let reply = call.exchange.send(Role::Read, nothing, None).await?;
    // A user who may not `find` can still ask for statistics. The request's own commands are judged anyway.
    if !Code::Unauthorized.is_in(reply.body()) {
        accepted(reply)?;
    }
    Ok(())
}

/// The latest version of `known` on the secondary that the call reads from.
pub async fn latest(call: &Call<'_>, known: &Arc<Layout>) -> Result<Arc<Layout>, Refusal> {
    call.in_time(call.proxy.catalog.layout_on(&call.exchange.link.member, known, ReadConcern::local()))
        .await?
        .map_err(unavailable)
}
