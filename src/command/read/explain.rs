//! `explain`: which periods a command would read and why not the others, with the server's plans.

use super::{aggregate::Aggregation, find::document, stats::sum};
use crate::{
    array,
    catalog::Level,
    command::{Answer, Kind},
    doc,
    exec::{Call, Result, unsupported},
    model::Namespace,
    plan::{
        Routing, Selector,
        pipeline::{self, Divided},
    },
    upstream::Role,
    value::{ArrayBuf, Doc, DocBuf, ValueBuf},
};

/// Keeps a reply under the size limit, however many periods there are.
const MOST_PLANS: usize = 100;
const TOTALS: [&str; 4] = ["nReturned", "executionTimeMillis", "totalKeysExamined", "totalDocsExamined"];

pub async fn explain(call: &mut Call<'_>) -> Result<Answer> {
    let request = call.request();
    let inner = request.target.as_doc().unwrap_or(Doc::EMPTY);
    let Some((name, target)) = inner.first() else { return Ok(Answer::Relay(None)) };
    let (kind, namespace) = (
        Kind::of(str::from_utf8(name).unwrap_or_default()),
        Namespace::new(request.db, target.as_str().unwrap_or("$cmd")),
    );
    let is_rolling = call.turn_to(namespace.clone(), Level::Read, false).await?;
    if !is_rolling && (kind != Kind::Aggregate || call.proxy.catalog.snapshot().view(&namespace).is_none()) {
        return Ok(Answer::Relay(None));
    }
    if inner.array("pipeline").docs().next().is_some_and(|stage| stage.has("$changeStream")) {
        return Ok(Answer::Relay(None));
    }
    call.check_wellformed()?;
    // The command is taken apart below, so the server first checks it as it is.
    call.exchange.run(Role::Read, doc! { "explain": inner, "verbosity": "queryPlanner" }).await?;
    let options = request.arguments(&[]);
    // Where the statement is, and the name of its filter.
    let (list, key) = match kind {
        Kind::Aggregate => {
            let arguments = inner.without(&["aggregate", "pipeline", "cursor"]);
            let aggregation = Aggregation { target, stages: inner.array("pipeline").docs().collect(), arguments };
            return pipeline(call, &aggregation, options).await.map(Answer::Body);
        }
        Kind::Find => (None, "filter"),
        Kind::Count | Kind::Distinct | Kind::FindAndModify => (None, "query"),
        Kind::Update => (Some("updates"), "q"),
        Kind::Delete => (Some("deletes"), "q"),
        _ => {
            return Err(unsupported("explaining this command; explain it on one period, on a direct connection").into());
        }
    };
    let statement = list
        .map_or(Some(inner), |list| inner.array(list).docs().next().filter(|_| inner.array(list).iter().count() == 1));
    let Some((statement, Ok(filter))) = statement.map(|statement| (statement, document(statement, key))) else {
        return Err(call.malformed().await);
    };

    let scope = call.scope(Level::Read).await?;
    let (routing, selector) =
        (&scope.routing, Selector::new(&scope.routing.layout, filter, statement.doc("collation")));
    let (mut newest, mut totals, mut plans) = (None::<DocBuf>, DocBuf::new(), Vec::new());
    for period in routing.candidates(&selector).into_iter().rev().take(MOST_PLANS) {
        let statement = statement.set(key, routing.live(period, filter));
        let command = list
            .map_or_else(|| statement.clone(), |list| inner.set(list, array![&statement]))
            .as_doc()
            .set(name, &period.name);
        let reply = call.exchange.run(Role::Read, doc! { "explain": command }.and(options.as_doc())).await?;
        let work = reply.body().doc("executionStats").map(|stats| stats.only(&TOTALS));
        totals = sum(totals.as_doc(), work.as_ref().map_or(Doc::EMPTY, DocBuf::as_doc), &|_| true);
        let plan = reply.body().doc("queryPlanner").and_then(|planner| planner.get("winningPlan"));
        plans.push((&period.name, doc! { "winningPlan": plan, "executionStats": work }));
        newest.get_or_insert_with(|| reply.body().to_buf());
    }
    let newest = newest.unwrap_or_default();
    let stats = newest.as_doc().doc("executionStats").map(|stats| totals.and(stats.without(&TOTALS).as_doc()));
    Ok(Answer::Body(
        newest.as_doc().set("executionStats", stats).with("mongoroll", verdicts(routing, &selector, &plans)),
    ))
}

/// Explains a pipeline as one that the server runs whole.
pub async fn pipeline(call: &mut Call<'_>, aggregation: &Aggregation<'_>, options: DocBuf) -> Result<DocBuf> {
    let resolved = aggregation.resolve(call, Level::Read).await?;
    let (mut root, mut stages, mut summary) = (resolved.root.clone(), resolved.stages.clone(), None);
    if let Some(routing) = &resolved.routing {
        let list: Vec<_> = resolved.stages.as_doc().docs().collect();
        let filter = pipeline::leading_filter(&list);
        let selector = Selector::new(&routing.layout, filter.as_doc(), resolved.arguments.as_doc().doc("collation"));
        let periods = routing.candidates(&selector);
        let whole = || Ok(Divided { branch: resolved.stages.clone(), tail: ArrayBuf::default() });
        let Divided { branch, tail } =
            if periods.len() == 1 { whole() } else { pipeline::divide(&list) }.map_err(unsupported)?;
        (root, stages) = (ValueBuf::new(&periods[0].name), pipeline::union(routing, &periods, &branch));
        stages.extend(tail.as_doc().values());
        summary = Some(verdicts(routing, &selector, &[]));
    }
    let command = doc! { "aggregate": root, "pipeline": stages, "cursor": doc! {} }.and(resolved.arguments.as_doc());
    let reply = call.exchange.run(Role::Read, doc! { "explain": command }.and(options.as_doc())).await?;
    Ok(reply.body().to_buf().with("mongoroll", summary))
}

fn verdicts(routing: &Routing, selector: &Selector, plans: &[(&String, DocBuf)]) -> DocBuf {
    let verdict = |period: &crate::model::Period| {
        let kept = selector.admits(routing, period);
        let reason = match period.zone.as_ref() {
            _ if kept && !period.is_closed() => "it is open",
            None if kept => "it has not been measured yet",
            _ if kept => "its zone allows a match",
            Some(zone) if zone.is_empty() => "it is empty",
            _ if !routing.may_hold_live(period) => "all of it has expired",
            _ => "the filter lies outside its zone",
        };
        let plan = plans.iter().find(|(name, _)| **name == period.name).map_or(Doc::EMPTY, |(_, plan)| plan.as_doc());
        doc! { "name": &period.name, "kept": kept, "reason": reason }.and(plan)
    };
    doc! {
        "namespace": routing.layout.namespace.as_str(),
        "periods": routing.layout.periods.iter().map(verdict).collect::<ArrayBuf>(),
    }
}
