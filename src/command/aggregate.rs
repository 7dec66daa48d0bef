//! `aggregate`.

use super::{
    Call, Result,
    cursors::{self, Opening},
    find::Query,
    unsupported,
};
use crate::{
    cursor::{FIRST_BATCH, Merge, Order, Rows, Scan, Selection},
    doc,
    route::{
        Period, Selector, View,
        pipeline::{self, Split, Window},
    },
    value::{ArrayBuf, Doc, DocBuf},
    wire::MAX_DOCUMENT,
};

pub async fn aggregate(call: &mut Call<'_>) -> Result<DocBuf> {
    let (request, command) = (call.request(), call.request().body());
    let (Some(stages), Ok(batch_size), true) = (
        request.message.documents("pipeline"),
        cursors::first_batch_size(command, FIRST_BATCH),
        command.doc("cursor").is_some(),
    ) else {
        return Err(call.malformed().await);
    };
    let arguments = request.arguments(&["pipeline", "cursor"]);
    let mut attempt = 0;
    loop {
        let scope = call.scope(cursors::level_of(attempt)).await?;
        let (rows, exact) = plan(call, &scope.view, &stages, &arguments).await?;
        if let Some(reply) =
            cursors::open(call, scope, rows, &Opening { batch_size, exact, ..Opening::default() }).await?
        {
            return Ok(reply);
        }
        attempt += 1;
    }
}

/// The rows of a pipeline, and whether it reads a single document.
async fn plan(call: &mut Call<'_>, view: &View, stages: &[Doc<'_>], arguments: &DocBuf) -> Result<(Rows, bool)> {
    let filter = pipeline::leading_filter(stages);
    let selector = Selector::new(&view.layout, filter.as_doc(), arguments.as_doc().doc("collation"));
    let periods = view.candidates(&selector);
    let merge = |periods: &[&Period], selection, order, window| {
        Rows::from(Merge::new(view, periods, Scan { selection, arguments: arguments.clone() }, order, window))
    };
    let plain = |periods: &[&Period], selection| merge(periods, selection, None, Window::default());
    if periods.len() == 1 {
        return Ok((plain(&periods, Selection::Stages(stages.iter().collect())), false));
    }
    let on_rows = |rows: ArrayBuf, tail: &mut dyn Iterator<Item = Doc>| {
        let mut stages = pipeline::from_rows(doc! { "$literal": rows });
        stages.extend(tail);
        let scan = Scan { selection: Selection::Prepared(stages), arguments: arguments.as_doc().without(&["hint"]) };
        Rows::from(Merge::new(view, &[view.layout.open()], scan, None, Window::default()))
    };
    let leads_with_match = |stage: &&Doc| pipeline::parts(**stage).0 == b"$match";
    if selector.is_point
        && view.layout.moves_since.is_some()
        && stages.first().is_some_and(|stage| leads_with_match(&stage))
    {
        // Its one document may be moving, which only a `find` allows for.
        let query = Query {
            filter: filter.as_doc(),
            projection: Doc::EMPTY,
            window: Window::default(),
            arguments: arguments.as_doc().only(&["collation", "hint", "let"]),
        };
        let found = query.merge(view, false).first(&mut call.exchange).await?;
        return Ok((
            on_rows(
                found.iter().map(|(_, doc)| doc).collect(),
                &mut stages.iter().skip_while(leads_with_match).copied(),
            ),
            true,
        ));
    }
    let rows = match pipeline::split(stages).map_err(unsupported)? {
        Split::Merge { branch, sort: None, window } => merge(&periods, Selection::Stages(branch), None, window),
        Split::Merge { mut branch, sort: Some(sort), window } => {
            let collated = arguments.as_doc().has("collation") || view.layout.template.collation().is_some();
            let names = || {
                branch
                    .as_doc()
                    .docs()
                    .map(|stage| pipeline::parts(stage).0)
                    .filter(|name| !matches!(*name, b"$match" | b"$limit"))
            };
            let order = Order::new(sort.as_doc(), collated, names().last() == Some(b"$sort"));
            let order = if names().next() == Some(b"$sort") { order } else { order.unbounded() };
            branch.push(
                order.key_projection().map(|key| doc! { "$addFields": doc! { (Order::KEY): doc! { "$meta": key } } }),
            );
            merge(&periods, Selection::Stages(branch), Some(order), window)
        }
        Split::Count { branch, window, shape, field } => {
            let counts = gather(call, plain(&periods, Selection::Stages(branch))).await?;
            let count = window.count(counts.as_doc().docs().filter_map(|row| row.int("n")).sum());
            Rows::Ready((count > 0).then(|| shape.with(field, count as usize)).into_iter().collect())
        }
        Split::Tail { branch, tail } if call.request().in_transaction() || hint_selects(view, arguments.as_doc()) => {
            on_rows(gather(call, plain(&periods, Selection::Stages(branch))).await?, &mut tail.as_doc().docs())
        }
        Split::Tail { branch, tail } => {
            let mut stages = pipeline::union(view, &periods, branch.as_doc());
            stages.extend(tail.as_doc().values());
            plain(&periods[..1], Selection::Prepared(stages))
        }
    };
    Ok((rows, false))
}

/// Whether the hinted index leaves documents out. A union's hint reaches only its first period.
fn hint_selects(view: &View, arguments: Doc) -> bool {
    let Some(hint) = arguments.get("hint") else { return false };
    let mut indexes = view.layout.template.indexes().filter(|index| {
        index.get("name") == Some(hint) || index.get("key").is_some_and(|key| crate::value::compare(key, hint).is_eq())
    });
    indexes.any(|index| index.flag("sparse") || index.has("partialFilterExpression"))
}

/// All of `rows`, which must fit in one command.
async fn gather(call: &mut Call<'_>, mut rows: Rows) -> Result<ArrayBuf> {
    let all = rows.batch(&mut call.exchange, usize::MAX).await?;
    if rows.is_done() && all.size() < MAX_DOCUMENT - call.request().body().bytes().len() {
        return Ok(all);
    }
    rows.close(&mut call.exchange).await?;
    Err(unsupported("a pipeline that brings more than 16 MB together in a transaction, or under a hint of a partial index; narrow its $match, or run it outside the transaction").into())
}
