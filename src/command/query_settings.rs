//! `setQuerySettings` and `removeQuerySettings`, and finding the settings of a read. `plan/query_settings.rs` says why.

use std::time::Duration;

use crate::{
    array,
    catalog::Level,
    doc,
    exec::{Answer, Call, Result, cursor::drain},
    model::Format,
    plan::{
        pipeline,
        query_settings::{Settings, concerns},
        read::FIRST_BATCH,
    },
    upstream::Role,
    wire::Code,
};

pub fn is_command(name: &str) -> bool {
    matches!(name, "setQuerySettings" | "removeQuerySettings")
}

/// Sends the command on, and then tells every proxy which rolling collections have settings. They are listed under the
/// client's rights, since the proxy's own user needs none for them.
pub async fn change(call: &mut Call<'_>) -> Result<Answer> {
    let reply = call.exchange.forward().await?;
    if reply.is_ok() {
        let listing = pipeline::command(1, &array![doc! { "$querySettings": doc! {} }], FIRST_BATCH);
        let (rows, catalog) = (drain(&mut call.exchange, listing).await?, call.proxy.catalog.clone());
        call.detached(async move {
            catalog.refresh().await?;
            let snapshot = catalog.snapshot();
            for layout in snapshot.layouts().filter(|layout| layout.format >= Format::V2) {
                let (namespace, has_any) =
                    (&layout.namespace, rows.iter().any(|row| concerns(row.as_doc(), &layout.namespace)));
                if has_any != layout.has_query_settings {
                    let changed = catalog.change(namespace, |layout| layout.has_query_settings = has_any).await?;
                    catalog.settle(namespace, changed.version, Level::Seen, Duration::MAX).await?;
                }
            }
            Ok(())
        })
        .await?;
    }
    Ok(Answer::Body(reply.body().to_buf()))
}

/// Whether the request's collection, which is pinned, may have settings.
pub fn may_apply(call: &Call) -> bool {
    let (snapshot, namespace) = (call.snapshot(), call.exchange.namespace.as_ref());
    let layout = snapshot.as_ref().zip(namespace).and_then(|(snapshot, namespace)| snapshot.rolling(namespace));
    layout.is_some_and(|layout| layout.has_query_settings)
}

/// The settings of the request, which is a `find`, `distinct` or `aggregate`. Fails if they reject it.
pub async fn of_request(call: &mut Call<'_>) -> Result<Settings> {
    let request = call.request();
    let query = doc! { (request.name): request.target }.and(request.arguments(&[]).as_doc());
    let explained = call.exchange.run(Role::NoSession, doc! { "explain": query, "verbosity": "queryPlanner" }).await?;
    let settings = Settings::of(explained.body());
    if settings.rejects {
        return Err(Code::QueryRejectedBySettings.refuse("Query rejected by admin query settings").into());
    }
    Ok(settings)
}
