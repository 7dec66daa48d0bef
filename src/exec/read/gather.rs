//! Runs a pipeline whose periods' rows come to the proxy, and go back to the server for any later stages.

use super::rows::prepared;
use crate::{
    array, doc,
    exec::{
        Call, Result, cache,
        cursor::{Merge, Rows, on_rows},
        fanout, unsupported,
    },
    model::Layout,
    plan::{
        Routing,
        pipeline::Combine,
        read::{Aggregation, FanOut, Gather, MergePlan, Scan, statistics},
    },
    upstream::Fault,
    value::{ArrayBuf, Doc},
    wire::MAX_DOCUMENT,
};

const TOO_MANY_ROWS: &str = "a pipeline that brings more than 16 MB together where $unionWith cannot: in a transaction, \
    under a hint, with a very large filter, or before Amazon DocumentDB 8.0.3; narrow its $match";
/// The codes for a row that is too large: for an accumulator, for a reply, for a buffer, and for `$facet`.
const ROW_TOO_LARGE: [i64; 4] = [146, 10334, 13548, 4031700];
/// The largest result that a cursor holds in the proxy. The server holds a larger one.
const HELD_BYTES: usize = 4 << 20;
/// Combining more bytes of rows takes milliseconds, for which other requests must not wait.
const COMBINED_IN_PLACE: usize = 256 << 10;

pub async fn run(call: &mut Call<'_>, routing: &Routing, gather: Gather, mut later: Aggregation) -> Result<Rows> {
    let (layout, room) = (&routing.layout, MAX_DOCUMENT.saturating_sub(call.request().body().bytes().len()));
    let rows = match gather {
        Gather::Document(plan) => array![Merge::new(routing, plan).first(&mut call.exchange).await?.unzip().1],
        Gather::Rows(parts) => {
            fanout::scan(call, routing, &parts, room).await?.ok_or_else(|| unsupported(TOO_MANY_ROWS))?
        }
        Gather::FirstRows { merge, union } => {
            let periods = merge.periods.len();
            let Some(rows) = merged(call, routing, merge, room).await? else {
                return instead(call, routing, union, periods);
            };
            rows
        }
        Gather::Groups { parts, combine, union } => {
            let rows = partial_rows(call, routing, &parts, &combine, union.is_some(), room).await?;
            let Some(rows) = rows else { return instead(call, routing, union, parts.periods.len()) };
            let _charge = call.proxy.catalog.upstream.budget.charge_if_large(rows.size());
            let (rows, stages) = conclude(combine, rows).await?;
            if stages.is_empty() && rows.size() <= HELD_BYTES {
                return Ok(Rows::Ready(rows.as_doc().docs().map(Doc::to_buf).collect()));
            }
            later.stages = stages;
            rows
        }
        Gather::Statistics(stage) => statistics(call, layout, stage.as_doc()).await?,
    };
    let (collection, stages) = on_rows(&mut call.exchange, layout, &rows, later.stages.as_doc()).await?;
    Ok(prepared(call, routing, Scan::prepared(collection, stages, later.arguments), 1))
}

/// The rows of a `$collStats` or `$indexStats` stage, summed over the base and the periods.
pub async fn statistics(call: &mut Call<'_>, layout: &Layout, stage: Doc<'_>) -> Result<ArrayBuf> {
    let command = |name| doc! { "aggregate": name, "pipeline": array![stage], "cursor": doc! {} };
    let commands: Vec<_> = statistics::collections(layout).map(command).collect();
    Ok(statistics::total_rows(layout, fanout::all(call, &commands).await?.as_doc()))
}

/// [`Combine::conclude`], on a thread of its own if the rows are many.
async fn conclude(combine: Combine, rows: ArrayBuf) -> Result<(ArrayBuf, ArrayBuf)> {
    if rows.size() <= COMBINED_IN_PLACE {
        return Ok(combine.conclude(rows));
    }
    Ok(tokio::task::spawn_blocking(move || combine.conclude(rows)).await.map_err(std::io::Error::from)?)
}

/// The rows of the `union` over so many `periods`, which takes the place of rows that the proxy has not gathered.
fn instead(call: &mut Call, routing: &Routing, union: Option<Scan>, periods: usize) -> Result<Rows> {
    Ok(prepared(call, routing, union.ok_or_else(|| unsupported(TOO_MANY_ROWS))?, periods))
}

/// All rows of `plan`; none if they come to more than `room` bytes.
async fn merged(call: &mut Call<'_>, routing: &Routing, plan: MergePlan, room: usize) -> Result<Option<ArrayBuf>> {
    // With room for one more row, each period's cursor ends with its batch.
    let count = plan.window.limit.unwrap_or(0) as usize + 1;
    let mut merge = Rows::Merged(Box::new(Merge::new(routing, plan)));
    let rows = merge.batch(&mut call.exchange, count).await;
    let is_whole = merge.is_done();
    if !matches!(rows, Err(Fault::Io(_))) {
        merge.close(&mut call.exchange).await?;
    }
    Ok(Some(rows?).filter(|rows| is_whole && rows.size() <= room))
}

/// The rows of `parts`; none if they come to more than `room` bytes, or if there is a union and that is quicker. A
/// period's partial result can be too large for the server although the pipeline's result is not, so that error also
/// leaves it to the union.
async fn partial_rows(
    call: &mut Call<'_>,
    routing: &Routing,
    parts: &FanOut,
    combine: &Combine,
    has_union: bool,
    room: usize,
) -> Result<Option<ArrayBuf>> {
    let is_too_large = |error: Doc| error.int("code").is_some_and(|code| ROW_TOO_LARGE.contains(&code));
    let rows = async {
        if combine.reduces()
            && let Some(rows) = cache::rows(call, routing, parts, &|rows| combine.merge(rows), room).await?
        {
            return Ok(Some(rows));
        }
        let is_quicker = !has_union
            || (combine.reduces() && !combine.suits_a_union())
            || fanout::sockets(call, parts.periods.len()).await? > 1;
        if is_quicker { fanout::uncached(call, routing, parts, room).await } else { Ok(None) }
    };
    match rows.await {
        Err(Fault::Refused(refusal)) if has_union && is_too_large(refusal.0.as_doc()) => Ok(None),
        rows => rows,
    }
}
