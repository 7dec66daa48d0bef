//! `aggregate`: on a rolling collection, on a view of one, or reading or writing one from elsewhere.

use super::{
    query_settings,
    read::{cursors, explain, parse},
    schema::replace::replace,
    write,
};
use crate::{
    array,
    catalog::{Level, Pin, Snapshot},
    doc,
    exec::{Answer, Call, Result, read, unsupported},
    model::{Layout, Namespace},
    plan::{
        Stamp,
        pipeline::{self, MergeInto, Output},
        read::{Aggregation, Read},
    },
    upstream::{Fault, Role},
    value::{Doc, DocBuf, Value, filter::no_match},
    wire::Code,
};

pub async fn aggregate(call: &mut Call<'_>) -> Result<Answer> {
    let (request, command) = (call.request(), call.request().body());
    let namespace = Namespace::new(request.db, request.target.as_str().unwrap_or("$cmd.aggregate"));
    let (stages, mut output_pin) = (command.array("pipeline"), None);
    // The server refuses an output stage in a transaction, and does not run one that it explains.
    let output = Output::of(request.db, stages).filter(|_| !request.in_transaction() && !command.flag("explain"));
    if let Some(output) = output {
        let pin = Box::pin(pin_target(call, &output.target)).await?;
        let target = pin.snapshot.rolling(&output.target).filter(|layout| !takes_output_in_base(layout, &output));
        if let Some(target) = target.cloned() {
            drop(pin);
            call.exchange.namespace = Some(namespace);
            return Box::pin(write_output(call, &output, &target)).await.map(Answer::Body);
        }
        output_pin = Some(pin);
    }
    call.pin_collection(namespace.clone(), Level::Read, false).await?;
    let snapshot = call.proxy.catalog.snapshot();
    if !sources(&namespace, stages).any(|source| is_rolling_or_view(&snapshot, &source)) {
        return Ok(Answer::Relay(output_pin));
    }
    let (mut aggregation, first) = parse::aggregate(call, command, request.arguments(&[])).await?;
    if command.flag("explain") {
        return explain::pipeline(call, &aggregation, doc! { "verbosity": "queryPlanner" }).await.map(Answer::Body);
    }
    if query_settings::may_apply(call) {
        aggregation.arguments = Box::pin(query_settings::of_request(call)).await?.apply(aggregation.arguments);
    }
    let batch = read::run(call, &Read::Aggregate(aggregation), &first).await?;
    Ok(Answer::Body(cursors::reply(call, "firstBatch", &batch)))
}

/// Everything that `stages` read when they run on `namespace`.
fn sources(namespace: &Namespace, stages: Doc) -> impl Iterator<Item = Namespace> {
    [namespace.clone()].into_iter().chain(pipeline::named_in(stages).into_iter().map(|name| namespace.sibling(name)))
}

fn is_rolling_or_view(snapshot: &Snapshot, source: &Namespace) -> bool {
    snapshot.rolling(source).is_some() || snapshot.view(source).is_some()
}

/// Keeps the collection that a pipeline writes to from rolling. If it is empty and a rule matches it, it gets its layout.
async fn pin_target(call: &mut Call<'_>, target: &Namespace) -> Result<Pin> {
    call.pin_collection(target.clone(), Level::Write, !call.exchange.link.member.is_secondary).await?;
    call.take_pin().ok_or_else(|| Code::InternalError.refuse("the pipeline's target was not pinned").into())
}

/// Whether the server's own output stage is right, although it knows only the base.
fn takes_output_in_base(layout: &Layout, output: &Output) -> bool {
    let rule = &layout.rule;
    let expires = !rule.keeps_forever() || rule.lineage;
    // `$out` removes documents, which the retry of a grouped insert must not bring back.
    let needs_proxy = if output.is_merge { expires } else { layout.grouping.receipts.is_some() };
    layout.is_base_only() && !rule.stamp && !needs_proxy
}

/// Runs a pipeline that ends in `output`, whose target has `layout`.
async fn write_output(call: &mut Call<'_>, output: &Output<'_>, layout: &Layout) -> Result<DocBuf> {
    let (request, namespace) = (call.request(), call.namespace());
    let (whole, _) = parse::aggregate(call, request.body(), request.arguments(&[])).await?;
    check_output(call, &whole, output.is_merge).await?;
    call.pin_collection(namespace.clone(), Level::Read, false).await?;
    call.take_pin();
    let (snapshot, Aggregation { target, stages, arguments }) = (call.proxy.catalog.snapshot(), whole);
    let read: Vec<_> = sources(&namespace, stages.as_doc()).collect();
    let reads_rolling = read.iter().any(|source| is_rolling_or_view(&snapshot, source));
    let stages = array![].and(stages.as_doc().values().take(stages.len() - 1));
    let outcome = if output.is_merge {
        let reads_target = read.iter().any(|source| *source == output.target || snapshot.view(source).is_some());
        let plan = MergeInto::new(output, &layout.template, call.exchange.can(), reads_target);
        let arguments = if reads_target { arguments.as_doc().set("allowDiskUse", true) } else { arguments };
        let source = Aggregation { target, stages: stages.and(plan.last_stages().as_doc().values()), arguments };
        write::merge(call, source, reads_rolling, &output.target, &plan).await?
    } else {
        let stamp = layout.rule.stamp.then(|| Stamp::of(&layout.rule, call.proxy.catalog.upstream.now())).flatten();
        let source = Aggregation { target, stages: stages.with(stamp.map(|stamp| stamp.stage())), arguments };
        replace(call, source, reads_rolling, output).await?
    };
    let cursor = doc! { "firstBatch": array![], "id": 0_i64, "ns": namespace.as_str() };
    Ok(doc! { "cursor": cursor }.and(outcome.as_doc()))
}

/// Fails as the server would before it ran the pipeline. The server never gets the output stage to run, so it is asked to
/// explain it, which also authorises the user.
async fn check_output(call: &mut Call<'_>, whole: &Aggregation, is_merge: bool) -> Result<(), Fault> {
    let stage = if is_merge { "$merge" } else { "$out" };
    if !call.exchange.can().has_exact_errors() {
        let cause = format!("{stage} into it on an engine other than MongoDB; write the rows with `update`");
        return Err(unsupported(cause).into());
    }
    let level = call.request().read_concern.and_then(Value::as_doc).and_then(|concern| concern.str("level"));
    let stages = whole.stages.as_doc();
    // A pipeline that runs on no collection must start with a stage that gives rows.
    let first = stages.docs().next().filter(|_| whole.target.as_value().as_str().is_none() && whole.stages.len() > 1);
    let harmless = array![first, doc! { "$match": no_match() }, stages.docs().last()];
    let command =
        pipeline::command(&whole.target, &harmless, 0).and(whole.arguments.as_doc().without(&["hint"]).as_doc());
    call.exchange.run(Role::NoSession, doc! { "explain": command, "verbosity": "queryPlanner" }).await?;
    if level == Some("linearizable") {
        let cause = format!("{stage} cannot be used with a 'linearizable' read concern level");
        return Err(Code::InvalidOptions.refuse(cause).into());
    }
    if is_merge && call.exchange.link.member.is_secondary {
        return Err(unsupported("$merge into it on a secondary; use the read preference `primary`").into());
    }
    Ok(())
}
