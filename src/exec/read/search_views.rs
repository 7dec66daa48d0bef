//! Making sure of the live views through which a pipeline's `$graphLookup`s read rolling collections.

use std::time::{Duration, Instant};

use crate::{
    doc,
    exec::{Call, Result, unavailable, unsupported},
    model::{Format, Layout, MOST_SEARCH_VIEWS, Namespace},
    plan::{pipeline::Sources, read::Aggregation},
    value::{Doc, DocBuf, filter::no_match},
    wire::Code,
};

/// A view is made within milliseconds, unless a proxy has died while it had the collection.
const PATIENCE_IN_LEASES: u32 = 3;
const POLL: Duration = Duration::from_millis(20);

/// The collation under which `aggregation` runs, which a view that it searches must have too.
pub async fn collation(call: &Call<'_>, aggregation: &Aggregation, sources: &Sources) -> Result<Option<DocBuf>> {
    let own = aggregation.arguments.as_doc().doc("collation").filter(|collation| !collation.is_empty());
    let Some(name) = aggregation.target.as_value().as_str().filter(|_| own.is_none()) else {
        return Ok(own.map(Doc::to_buf));
    };
    let known = sources.views.get(name).or(sources.rolling.get(name).map(|routing| &routing.layout.template.options));
    let options = match known {
        Some(options) => options.clone(),
        None => {
            let namespace = call.namespace();
            let found = call.in_time(call.proxy.roller.collections(&namespace).describe(name)).await?;
            found.map_err(unavailable)?.map(|found| found.options).unwrap_or_default()
        }
    };
    Ok(options.as_doc().doc("collation").map(Doc::to_buf))
}

/// Asks for the view of `layout` that has `search`, and waits a moment for it. The request has waited `since` then.
pub async fn request(call: &mut Call<'_>, layout: &Layout, search: Doc<'_>, since: Instant) -> Result<()> {
    let (namespace, roller): (&Namespace, _) = (&layout.namespace, &call.proxy.roller);
    if layout.format < Format::V2 {
        return Err(unsupported("$graphLookup from it, until `mongoroll apply --upgrade`").into());
    }
    if since.elapsed() > roller.catalog.lease_length() * PATIENCE_IN_LEASES {
        let cause =
            format!("mongoroll has not been able to make the view for a $graphLookup from {namespace}; try again");
        return Err(Code::ExceededTimeLimit.refuse(cause).into());
    }
    call.authorise(doc! { "find": namespace.collection(), "filter": no_match() }, &[]).await?;
    if !call.in_time(roller.request_view(namespace, search, POLL)).await?.map_err(unavailable)? {
        let cause = format!("$graphLookup from it under more than {MOST_SEARCH_VIEWS} collations and views; use fewer");
        return Err(unsupported(cause).into());
    }
    Ok(())
}
