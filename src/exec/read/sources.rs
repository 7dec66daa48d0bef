//! Finds the rolling collections and views that a pipeline reads, and pins their layouts.

use crate::{
    catalog::Level,
    exec::{Call, Result, Scope, cursor::dry_run},
    plan::{
        pipeline::{
            self,
            sources::{Sources, named_in},
        },
        read::Aggregation,
    },
    value::ArrayBuf,
    wire::Code,
};

/// There is at least one scope. If the collection that the pipeline runs on rolls, the first is its own.
pub async fn pin(call: &mut Call<'_>, aggregation: &Aggregation, level: Level) -> Result<(Vec<Scope>, Sources)> {
    let (namespace, snapshot) = (call.namespace(), call.proxy.catalog.snapshot());
    let (mut sources, mut scopes) = (Sources::default(), Vec::new());
    let mut pending = named_in(aggregation.stages.as_doc());
    pending.extend(aggregation.target.as_value().as_str());
    while let Some(name) = pending.pop() {
        let source = namespace.sibling(name);
        if sources.has(name) {
        } else if let Some(view) = snapshot.view(&source).and_then(|view| view.doc("options")) {
            pending.extend(named_in(view.array("pipeline")).into_iter().chain(view.str("viewOn")));
            sources.views.insert(name.to_owned(), view.to_buf());
        } else if snapshot.rolling(&source).is_some() && call.pin_collection(source, level, false).await? {
            let scope = call.scope(level).await?;
            sources.rolling.insert(name.to_owned(), scope.routing.clone());
            scopes.push(scope);
        }
        call.exchange.namespace = Some(namespace.clone());
    }
    if scopes.is_empty() {
        let cause = "a collection or view that the pipeline reads has just been dropped";
        return Err(Code::QueryPlanKilled.refuse(cause).into());
    }
    check_view_collations(call, aggregation, &sources).await?;
    Ok((scopes, sources))
}

/// The server refuses a view under any collation but its own, and no longer sees the view once it is expanded.
async fn check_view_collations(call: &mut Call<'_>, aggregation: &Aggregation, sources: &Sources) -> Result<()> {
    let Aggregation { target, stages, arguments } = aggregation;
    let joins_view = || named_in(stages.as_doc()).iter().any(|name| sources.views.contains_key(*name));
    let any_is_collated = sources.views.values().any(|view| view.as_doc().has("collation"))
        || sources.rolling.values().any(|routing| routing.layout.template.collation().is_some());
    if sources.views.is_empty() || !(arguments.as_doc().has("collation") || (any_is_collated && joins_view())) {
        return Ok(());
    }
    let reading: ArrayBuf = stages.as_doc().docs().take(stages.len() - usize::from(aggregation.writes())).collect();
    let options = arguments.as_doc().only(&["collation", "let"]);
    dry_run(&mut call.exchange, pipeline::command(target, &reading, 0).and(options.as_doc())).await
}
