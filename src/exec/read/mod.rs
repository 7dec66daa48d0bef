//! Pins what a read needs and runs it up to its first batch, and again if the layout has changed under it.

mod batches;
mod count;
pub mod cursors;
mod distinct;
mod gather;
mod history;
mod rows;
mod sample;
mod search_views;
mod skip;
mod top;

use std::time::Instant;

pub use self::batches::Batches;
use self::cursors::CursorBatch;
pub(super) use self::history::History;
use super::{
    Call, Result, Scope,
    cursor::{Rows, dry_run},
    unsupported,
};
use crate::{
    catalog::Level,
    plan::{
        pipeline::{self, Sources, named_in, nested_statistics},
        read::{Aggregation, Read, ReadPlan},
    },
    upstream::{Fault, LARGE},
    value::{ArrayBuf, Doc, DocBuf, stages::end_in_output},
    wire::{Code, Refusal},
};

/// How the client wants its first batch.
pub struct FirstBatch {
    pub size: usize,
    /// The client wants no cursor, even if rows are left.
    pub is_last: bool,
}

/// Pins the layouts that `read` needs, and plans it. There is at least one scope, and the plan is for the first.
pub async fn plan(call: &mut Call<'_>, read: &Read<'_>, level: Level) -> Result<(Vec<Scope>, ReadPlan)> {
    let query = match read {
        Read::Find(query) | Read::Count(query) | Read::Distinct(query) => query,
        Read::Aggregate(aggregation) => {
            let (scopes, sources) = Box::pin(pin_all(call, aggregation, level)).await?;
            let plan = aggregation.expand(&sources, call.context()).and_then(|expanded| expanded.plan());
            return Ok((scopes, plan.map_err(unsupported)?));
        }
    };
    let scope = call.scope(level).await?;
    let plan = match read {
        Read::Count(_) => ReadPlan::Count(query.count(&scope.routing, call.context())),
        Read::Distinct(_) => query.distinct(&scope.routing, call.context()),
        _ => {
            let merge = query.find(&scope.routing, call.context(), false).map_err(unsupported)?;
            merge.with_shortcut(&scope.routing, call.context())
        }
    };
    Ok((vec![scope], plan))
}

/// The first batch of `read`, with a cursor for the rest. This is the one place where a read is repeated.
pub async fn run(call: &mut Call<'_>, read: &Read<'_>, first: &FirstBatch) -> Result<CursorBatch> {
    let mut level = Level::Read;
    loop {
        let (scopes, plan) = plan(call, read, level).await?;
        let is_exact = plan.is_exact();
        let mut rows = rows::start(call, &scopes[0].routing, plan).await?;
        let copied = rows.copied_bytes();
        let _charge = if copied > LARGE {
            let room = Box::pin(call.in_time(call.proxy.catalog.upstream.budget.reserve(copied, false))).await?;
            Some(room.ok_or_else(|| Refusal::out_of_memory("the rows of the periods"))?)
        } else {
            None
        };
        let outcome = async {
            let batch = rows.batch(&mut call.exchange, first.size).await?;
            let is_whole = first.is_last || rows.is_done();
            Ok(call.all_stand(&scopes, is_exact && is_whole).await?.then_some(batch))
        };
        let outcome = outcome.await;
        if let Rows::Merged(merge) = &rows
            && let Some((shape, periods)) = merge.periods_needed()
        {
            call.proxy.history.note(shape, periods);
        }
        let keeps_cursor = matches!(outcome, Ok(Some(_))) && !first.is_last && !rows.is_done();
        if !keeps_cursor && !matches!(outcome, Err(Fault::Io(_))) {
            rows.close(&mut call.exchange).await?;
        }
        if let Some(batch) = outcome? {
            let batch = CursorBatch { rows: batch, cursor: 0, namespace: call.namespace(), resume_token: None };
            return if keeps_cursor { Box::pin(cursors::keep(call, batch, rows, scopes)).await } else { Ok(batch) };
        }
        if matches!(read, Read::Aggregate(aggregation) if end_in_output(aggregation.stages.as_doc())) {
            let cause = "part of the collection was dropped while the pipeline wrote its output; run it again";
            return Err(Code::QueryPlanKilled.refuse(cause).into());
        }
        // A pin at this level holds changes back, so the layout cannot change under the next attempt as well.
        level = Level::Write;
    }
}

/// Finds the rolling collections and views that a pipeline reads, and pins their layouts. There is at least one scope.
/// If the collection that the pipeline runs on rolls, the first is its own.
pub async fn pin_all(call: &mut Call<'_>, aggregation: &Aggregation, level: Level) -> Result<(Vec<Scope>, Sources)> {
    let (stages, mut asked) = (aggregation.stages.as_doc(), None);
    loop {
        let (scopes, mut sources) = pin_sources(call, aggregation, level).await?;
        check_view_collations(call, aggregation, &sources).await?;
        if sources.searches(stages).next().is_some() {
            sources.collation = Box::pin(search_views::collation(call, aggregation, &sources)).await?;
        }
        let Some((layout, search)) = sources.missing_view(stages, call.context()) else {
            sources.statistics = nested_sums(call, &sources, stages).await?;
            return Ok((scopes, sources));
        };
        drop(scopes);
        Box::pin(search_views::request(call, layout, search.as_doc(), *asked.get_or_insert_with(Instant::now))).await?;
    }
}

/// [`Sources::statistics`] for a request with these `stages`.
async fn nested_sums(
    call: &mut Call<'_>,
    sources: &Sources,
    stages: Doc<'_>,
) -> Result<Vec<(String, DocBuf, ArrayBuf)>> {
    let (wanted, mut sums): (Vec<_>, _) = (sources.pipelines(stages).flat_map(nested_statistics).collect(), Vec::new());
    for (name, stage) in wanted {
        if let Some(routing) = sources.rolling.get(name) {
            sums.push((
                name.to_owned(),
                stage.to_buf(),
                Box::pin(gather::statistics(call, &routing.layout, stage)).await?,
            ));
        }
    }
    Ok(sums)
}

async fn pin_sources(call: &mut Call<'_>, aggregation: &Aggregation, level: Level) -> Result<(Vec<Scope>, Sources)> {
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
    let readers = stages.len() - usize::from(end_in_output(stages.as_doc()));
    let reading: ArrayBuf = stages.as_doc().docs().take(readers).collect();
    let options = arguments.as_doc().only(&["collation", "let"]);
    dry_run(&mut call.exchange, pipeline::command(target, &reading, 0).and(options.as_doc())).await
}
