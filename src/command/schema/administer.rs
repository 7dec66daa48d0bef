//! `shardCollection` and `modifyChangeStreams`: the base is changed, and the periods follow.

use crate::{
    catalog::Level,
    command::Answer,
    exec::{Call, Result, unavailable},
    model::Namespace,
    roller::schema,
};

pub async fn administer(call: &mut Call<'_>) -> Result<Answer> {
    let (request, command) = (call.request(), call.request().body());
    let by_parts = || Some(Namespace::new(command.str("database")?, command.str("collection")?));
    let Some(namespace) = request.target.as_str().map_or_else(by_parts, Namespace::parse) else {
        return Ok(Answer::Relay(None));
    };
    let reply = call.exchange.forward().await?;
    // If this proxy dies now, the periodic check notices the change.
    if reply.is_ok()
        && call.proxy.catalog.pin(None, Level::Read).await.map_err(unavailable)?.snapshot.rolling(&namespace).is_some()
    {
        let job = call.proxy.roller.take(&namespace).await.map_err(unavailable)?;
        schema::catch_up(&job).await.map_err(unavailable)?;
        job.release().await.map_err(unavailable)?;
    }
    Ok(Answer::Body(reply.body().to_buf()))
}
