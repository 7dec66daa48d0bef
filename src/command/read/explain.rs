//! `explain`: the proxy's plan, with the periods that it reads and why not the others, and the server's plans.

use super::parse;
use crate::{
    array,
    catalog::Level,
    command::{Answer, Kind},
    doc,
    exec::{Call, Result, cache, fanout, read, unsupported},
    model::Namespace,
    plan::{
        Routing, Selector,
        cache::cached_part,
        pipeline::{Window, leading_filter},
        query_settings::Settings,
        read::{Aggregation, FIRST_BATCH, Query, Read, ReadPlan, statistics::sum},
    },
    upstream::Role,
    value::{ArrayBuf, Doc, DocBuf},
};

/// Keeps a reply under the size limit, however many periods there are.
const MOST_PLANS: usize = 100;
const UNKNOWN_COMMAND: &str = "explaining this command; explain it on one period, on a direct connection";
const TOTALS: [&str; 4] = ["nReturned", "executionTimeMillis", "totalKeysExamined", "totalDocsExamined"];

pub async fn explain(call: &mut Call<'_>) -> Result<Answer> {
    let request = call.request();
    let inner = request.target.as_doc().unwrap_or(Doc::EMPTY);
    let Some((name, target)) = inner.first().filter(|_| parse::change_stream(inner).is_none()) else {
        return Ok(Answer::Relay(None));
    };
    let name = str::from_utf8(name).unwrap_or_default();
    let (kind, namespace) = (Kind::of(name), Namespace::new(request.db, target.as_str().unwrap_or("$cmd")));
    let is_rolling = call.pin_collection(namespace.clone(), Level::Read, false).await?;
    if !is_rolling && (kind != Kind::Aggregate || call.proxy.catalog.snapshot().view(&namespace).is_none()) {
        return Ok(Answer::Relay(None));
    }
    call.check_wellformed()?;
    // The command is taken apart below, so the server first checks it as it is.
    let on_base = call.exchange.run(Role::Read, doc! { "explain": inner, "verbosity": "queryPlanner" }).await?;
    // Query settings are made for the hash of the client's own shape, and for no period's.
    let with_shape =
        |reply: DocBuf| Answer::Body(reply.as_doc().set("queryShapeHash", on_base.body().get("queryShapeHash")));
    let settled = Settings::of(on_base.body()).apply(inner.to_buf());
    let inner = settled.as_doc();
    let (options, others) = (request.arguments(&[]), |own: &[&str]| inner.without(&[own, &[name]].concat()));
    if kind == Kind::Aggregate {
        let (aggregation, _) = parse::aggregate(call, inner, others(&[])).await?;
        return pipeline(call, &aggregation, options).await.map(with_shape);
    }
    // Where the statement is, and the name of its filter.
    let (list, key) = match kind {
        Kind::Find => (None, "filter"),
        Kind::Count | Kind::Distinct | Kind::FindAndModify => (None, "query"),
        Kind::Update => (Some("updates"), "q"),
        Kind::Delete => (Some("deletes"), "q"),
        _ => return Err(unsupported(UNKNOWN_COMMAND).into()),
    };
    let statement = list.map_or(inner, |list| inner.array(list).docs().next().unwrap_or(Doc::EMPTY));
    let filter = statement.doc(key).unwrap_or(Doc::EMPTY);
    // A write looks for its documents in the same periods as a `find` does.
    let read = match kind.is_write() {
        true => Read::Find(Query::new(filter, statement.only(&["collation"]))),
        false => parse::query(kind, inner, others).0,
    };
    let (scopes, plan) = read::plan(call, &read, Level::Read).await?;
    let (routing, (method, kept)) = (&scopes[0].routing, plan.outline());
    let newest_first = (0..routing.layout.periods.len()).rev();
    let explained: Vec<_> = newest_first.filter(|at| kept.contains(at)).take(MOST_PLANS).collect();
    let mut commands = Vec::new();
    for period in routing.periods(&explained) {
        let bounded = cached_part(&plan).and_then(|parts| parts.scan.distinct_within_bounds(routing, period));
        let statement = statement.set(key, bounded.unwrap_or_else(|| routing.live(period, filter)));
        let statement = routing.layout.with_usable_hint(period, statement);
        let command = list.map_or_else(|| statement.clone(), |list| inner.set(list, array![&statement]));
        commands.push(doc! { "explain": command.as_doc().set(name, &period.name) }.and(options.as_doc()));
    }
    let replies = fanout::all(call, &commands).await?;
    let (mut totals, mut plans) = (DocBuf::new(), Vec::new());
    for (at, reply) in explained.into_iter().zip(replies.as_doc().docs()) {
        let work = reply.doc("executionStats").map(|stats| stats.only(&TOTALS));
        totals = sum(totals.as_doc(), work.as_ref().map_or(Doc::EMPTY, DocBuf::as_doc), &|_| true);
        let plan = reply.doc("queryPlanner").and_then(|planner| planner.get("winningPlan"));
        plans.push((at, doc! { "winningPlan": plan, "executionStats": work }));
    }
    let newest = replies.as_doc().docs().next().unwrap_or(Doc::EMPTY);
    let stats = newest.doc("executionStats").map(|stats| totals.and(stats.without(&TOTALS).as_doc()));
    let cached = cache_verdicts(call, routing, &plan).await?;
    let summary = summary(routing, filter, statement, method, &kept, &plans, &cached);
    Ok(with_shape(newest.set("executionStats", stats).with("mongoroll", summary)))
}

/// The server explains a pipeline as a union, however the proxy would run it.
pub async fn pipeline(call: &mut Call<'_>, aggregation: &Aggregation, options: DocBuf) -> Result<DocBuf> {
    let (scopes, sources) = read::pin_all(call, aggregation, Level::Read).await?;
    let (routing, expanded) = (&scopes[0].routing, aggregation.expand(&sources, call.context()).map_err(unsupported)?);
    let plan = expanded.plan().map_err(unsupported)?;
    let (method, mut kept) = plan.outline();
    kept.sort_unstable();
    kept.dedup();
    let scan = expanded.as_one_pipeline(&kept).map_err(unsupported)?;
    let command = scan.command(routing, routing.layout.open(), Window::default(), FIRST_BATCH, false);
    let reply = call.exchange.run(Role::Read, doc! { "explain": command }.and(options.as_doc())).await?;
    let filter = leading_filter(&aggregation.stages.as_doc().docs().collect::<Vec<_>>());
    let cached = cache_verdicts(call, routing, &plan).await?;
    let summary = || summary(routing, filter.as_doc(), aggregation.arguments.as_doc(), method, &kept, &[], &cached);
    Ok(reply.body().to_buf().with("mongoroll", (!kept.is_empty()).then(summary)))
}

async fn cache_verdicts(call: &mut Call<'_>, routing: &Routing, plan: &ReadPlan) -> Result<Vec<cache::Verdict>> {
    let Some(parts) = cached_part(plan) else { return Ok(Vec::new()) };
    cache::verdicts(call, routing, parts).await
}

fn summary(
    routing: &Routing,
    filter: Doc,
    options: Doc,
    method: &str,
    kept: &[usize],
    plans: &[(usize, DocBuf)],
    cached: &[cache::Verdict],
) -> DocBuf {
    let selector = Selector::new(&routing.layout, filter, options.doc("collation"));
    let verdict = |(at, period)| {
        let is_kept = kept.contains(&at);
        let plan = plans.iter().find(|(own, _)| *own == at).map_or(Doc::EMPTY, |(_, plan)| plan.as_doc());
        let reason = routing.pruning_reason(&selector, period, is_kept);
        let cache = cached.iter().find(|(own, _)| *own == at).map(|(_, verdict)| match verdict {
            Ok(is_hit) => (if *is_hit { "hit" } else { "miss" }).to_owned(),
            Err(cause) => format!("not cached: {cause}"),
        });
        doc! { "name": &period.name, "kept": is_kept, "reason": reason, "cache": cache }.and(plan)
    };
    let periods: ArrayBuf = routing.layout.periods.iter().enumerate().map(verdict).collect();
    let count = |is_hit| cached.iter().filter(|(_, verdict)| *verdict == Ok(is_hit)).count();
    let cache = (!cached.is_empty()).then(|| doc! { "hits": count(true), "misses": count(false) });
    doc! { "namespace": routing.layout.namespace.as_str(), "method": method, "cache": cache, "periods": periods }
}
