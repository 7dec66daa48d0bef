//! `shardCollection` on a rolling collection: the base is sharded, and the periods follow.

use super::{Answer, Call, Result, alter::finish, unavailable};
use crate::{catalog::Level, doc, route::Namespace, wire::Code};

pub async fn shard(call: &mut Call<'_>) -> Result<Answer> {
    let request = call.request();
    let named = request
        .target
        .as_str()
        .and_then(Namespace::parse)
        .filter(|_| request.db == "admin" && !request.in_transaction());
    let Some(namespace) = named else { return Ok(Answer::Relay(None)) };
    let pin = call.proxy.catalog.pin(Some(&namespace), Level::Write).await.map_err(unavailable)?;
    if pin.snapshot.rolling(&namespace).is_none() {
        return Ok(Answer::Relay(Some(pin)));
    }
    drop(pin);
    call.authorise(doc! { "shardCollection": namespace.as_str(), "key": doc! {} }, &[Code::BadValue as i64]).await?;
    let job = call.proxy.roller.take(&namespace).await.map_err(unavailable)?;
    job.begin_alteration(|_| None).await.map_err(unavailable)?;
    let reply = call.exchange.forward().await?;
    finish(job, &[]).await?;
    Ok(Answer::Body(reply.body().to_buf()))
}
