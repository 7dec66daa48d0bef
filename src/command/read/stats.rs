//! `collStats`, `validate` and `dbStats`.

use crate::{
    catalog::Level,
    command::Answer,
    doc,
    exec::{Call, Result, fanout},
    plan::read::statistics,
    value::DocBuf,
};

/// `collStats` and `validate`, summed under the logical name.
pub async fn collection(call: &mut Call<'_>) -> Result<DocBuf> {
    let (request, scope) = (call.request(), call.scope(Level::Read).await?);
    let command = |name| doc! { (request.name): name }.and(request.arguments(&[]).as_doc());
    let commands: Vec<_> = statistics::collections(&scope.current).map(command).collect();
    Ok(statistics::total_reply(&scope.current, fanout::all(call, &commands).await?.as_doc()))
}

/// `dbStats`, in which a rolling collection and each of its indexes count once.
pub async fn database(call: &mut Call<'_>) -> Result<Answer> {
    let snapshot = call.pin(Level::Read).await?.snapshot.clone();
    let (mut collections, mut indexes, mut views) = (0, 0, 0);
    for layout in snapshot.in_db(call.request().db) {
        let own_views = layout.view_names().count() as i64;
        let hidden = layout.hidden_names().count() as i64 - own_views;
        views += own_views;
        collections += hidden;
        // Receipts and batches of delete events have only the index on `_id`.
        let bare = layout.grouping.receipts.iter().chain(layout.batches()).count() as i64;
        indexes += (hidden - bare) * layout.template.indexes().count() as i64 + bare;
    }
    if collections + views == 0 {
        return Ok(Answer::Relay(None));
    }
    let mut stats = call.exchange.forward().await?.body().to_buf();
    for (field, surplus) in [("collections", collections), ("indexes", indexes), ("views", views)] {
        stats = stats.as_doc().set(field, stats.as_doc().int(field).map(|count| (count - surplus).max(0)));
    }
    Ok(Answer::Body(stats))
}
