//! Reading from a secondary, which may not yet have what the layout says of the periods.

use std::time::{Duration, Instant};

use super::{Call, Result, unavailable};
use crate::{
    doc,
    model::Layout,
    plan::Routing,
    upstream::{CaughtUp, accepted},
    value::{Value, filter::no_match},
    wire::Code,
};

/// How long a read waits for a secondary. If that is not enough, reads do without zones for [`LAG_PAUSE`].
const PATIENCE_MS: i32 = 500;
const LAG_PAUSE: Duration = Duration::from_secs(10);

/// `routing`, as far as it is true on the secondary that the call reads from.
pub async fn on_secondary(call: &mut Call<'_>, routing: Routing) -> Result<Routing> {
    let layout = routing.layout.clone();
    let known = call.exchange.link.caught_up.get(&layout.namespace).filter(|known| known.version == layout.version);
    let has_caught_up = match known.map(|known| known.lagged) {
        Some(None) => true,
        Some(Some(when)) if when.elapsed() < LAG_PAUSE => false,
        _ => catch_up(call, &layout).await?,
    };
    Ok(if has_caught_up { routing } else { routing.without_zones() })
}

/// Says whether the secondary has all that the primary has now. It has every live document either way.
async fn catch_up(call: &mut Call<'_>, layout: &Layout) -> Result<bool> {
    let primary = call.proxy.catalog.upstream.run("admin", doc! { "hello": 1 }).await.map_err(unavailable)?;
    let left = call.exchange.time_left()?.map(|left| left.as_millis() as i32 + 1);
    let wait = |time: Option<Value>, limit: Option<i32>| {
        let find = doc! { "find": layout.namespace.collection(), "filter": no_match(), "maxTimeMS": limit.or(left) };
        let concern = doc! { "level": "local", "afterClusterTime": time };
        let find = find.with("readConcern", concern).with("$readPreference", doc! { "mode": "secondaryPreferred" });
        find.with("$db", layout.namespace.db()).with("$clusterTime", primary.as_doc().get("$clusterTime"))
    };
    // Documents that an unroll has moved must have arrived, however long that takes.
    let limit = (!layout.is_unrolling()).then_some(PATIENCE_MS);
    let reply = call.exchange.link.run(wait(primary.as_doc().get("operationTime"), limit).as_doc(), None).await?;
    let has_caught_up = limit.is_none() || !Code::MaxTimeMSExpired.is_in(reply.body());
    if has_caught_up {
        accepted(reply)?;
    } else if let Some(carried) = &layout.carried_at {
        accepted(call.exchange.link.run(wait(Some(carried.as_value()), None).as_doc(), None).await?)?;
    }
    let state = CaughtUp { version: layout.version, lagged: (!has_caught_up).then(Instant::now) };
    call.exchange.link.caught_up.insert(layout.namespace.clone(), state);
    Ok(has_caught_up)
}
