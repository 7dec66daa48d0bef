//! Change streams that cover no rolling collection yet. They pass through, until a collection begins to roll.

use crate::{
    catalog::Level,
    command::Answer,
    exec::{Call, Result, Watched},
    wire::Code,
};

/// Whether `watched` has a rolling collection, or will as soon as something is inserted.
pub(super) async fn covers_rolling(call: &Call<'_>, watched: &Watched) -> Result<bool> {
    call.pin(Level::Read).await?;
    let (snapshot, roller) = (call.proxy.catalog.snapshot(), &call.proxy.roller);
    Ok(match watched {
        Watched::Collection(namespace) => {
            snapshot.rolling(namespace).is_some()
                || (snapshot.layout(namespace).is_none() && roller.rules.may_start(namespace))
        }
        Watched::Database(db) => snapshot.in_db(db).next().is_some() || roller.rules.load().reach(db),
        Watched::Cluster => snapshot.layouts().next().is_some() || !roller.rules.load().is_empty(),
    })
}

pub(super) async fn open(call: &mut Call<'_>, watched: Watched) -> Result<Answer> {
    let reply = call.exchange.forward().await?;
    if let Some(id) = reply.body().doc("cursor").and_then(|cursor| cursor.int("id")) {
        call.proxy.relayed_streams.add(id, watched);
    }
    Ok(Answer::Body(reply.body().to_buf()))
}

/// A `getMore` of a cursor that the proxy does not hold. If it is a stream whose collection has
/// begun to roll, it would miss events, so the driver is made to resume it.
pub async fn get_more(call: &mut Call<'_>) -> Result<Answer> {
    let watched = call.request().target.as_int().and_then(|id| call.proxy.relayed_streams.touch(id));
    let Some(watched) = watched else { return Ok(Answer::Relay(None)) };
    let reply = call.exchange.forward().await?;
    if covers_rolling(call, &watched).await? && reply.is_ok() {
        let cause = "the watched collection has begun to roll; resume the change stream";
        return Err(Code::CursorNotFound.refuse(cause).into());
    }
    Ok(Answer::Body(reply.body().to_buf()))
}
