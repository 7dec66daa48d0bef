//! Commands that reach the database as they are: those on views, on sharding and change streams, and on search indexes.

use crate::{
    catalog::Level,
    exec::{Answer, Call, Result, unavailable, unsupported},
    model::Namespace,
};

/// Makes, changes or drops a view, and then tells every proxy which views read rolling collections.
pub async fn alter_view(call: &mut Call<'_>) -> Result<Answer> {
    call.take_pin();
    let reply = call.exchange.forward().await?;
    if reply.is_ok() {
        super::record_views(call).await?;
    }
    Ok(Answer::Body(reply.body().to_buf()))
}

/// `shardCollection` or `modifyChangeStreams`: the base is changed, and the periods follow.
pub async fn administer(call: &mut Call<'_>) -> Result<Answer> {
    let (request, command) = (call.request(), call.request().body());
    let by_parts = || Some(Namespace::new(command.str("database")?, command.str("collection")?));
    let Some(namespace) = request.target.as_str().map_or_else(by_parts, Namespace::parse) else {
        return Ok(Answer::Relay(None));
    };
    let reply = call.exchange.forward().await?;
    // If this proxy dies now, the periodic check notices the change.
    if reply.is_ok() && call.pin_catalog(None, Level::Read).await?.snapshot.rolling(&namespace).is_some() {
        super::take(call, &namespace).await?.release().await.map_err(unavailable)?;
    }
    Ok(Answer::Body(reply.body().to_buf()))
}

pub fn is_search_command(name: &str) -> bool {
    matches!(name, "createSearchIndexes" | "updateSearchIndex" | "dropSearchIndex")
}

/// A search index would see only the base, so none is made on a rolling collection. One that exists can be dropped.
pub async fn search(call: &mut Call<'_>) -> Result<Answer> {
    let request = call.request();
    let namespace = Namespace::new(request.db, request.target.as_str().unwrap_or_default());
    let snapshot = call.pin(Level::Read).await?.snapshot.clone();
    let rolls = snapshot.rolling(&namespace).is_some() || snapshot.view(&namespace).is_some();
    if rolls && request.name != "dropSearchIndex" {
        let cause = "an Atlas Search index would see no period; run `mongoroll unroll` first";
        return Err(unsupported(format_args!("{}, since {cause}", request.name)).into());
    }
    Ok(Answer::Relay(None))
}
