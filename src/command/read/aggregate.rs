//! `aggregate`: on a rolling collection, on a view of one, or reading or writing one from elsewhere.

use super::{cursors, explain, parse};
use crate::{
    catalog::{Level, Pin},
    command::Answer,
    doc,
    exec::{Call, Result, read, unsupported},
    model::{Layout, Namespace},
    plan::{pipeline, read::Read},
    value::Doc,
};

pub async fn aggregate(call: &mut Call<'_>) -> Result<Answer> {
    let (request, command) = (call.request(), call.request().body());
    let namespace = Namespace::new(request.db, request.target.as_str().unwrap_or("$cmd.aggregate"));
    call.pin_collection(namespace.clone(), Level::Read, false).await?;
    let (snapshot, stages) = (call.proxy.catalog.snapshot(), command.array("pipeline"));
    let output_pin = match output_of(request.db, stages) {
        Some((target, merges)) => Some(admit_output(call, &target, merges).await?),
        None => None,
    };
    let is_ours = |source: Namespace| snapshot.rolling(&source).is_some() || snapshot.view(&source).is_some();
    if !is_ours(namespace.clone()) && !pipeline::named_in(stages).iter().any(|name| is_ours(namespace.sibling(name))) {
        return Ok(Answer::Relay(output_pin));
    }
    let (aggregation, first) = parse::aggregate(call, command, request.arguments(&[])).await?;
    if command.flag("explain") {
        return explain::pipeline(call, &aggregation, doc! { "verbosity": "queryPlanner" }).await.map(Answer::Body);
    }
    let batch = read::run(call, &Read::Aggregate(aggregation), &first).await?;
    Ok(Answer::Body(cursors::reply(call, "firstBatch", &batch)))
}

/// The collection that a pipeline writes to, and whether it merges into what is there.
fn output_of(db: &str, stages: Doc) -> Option<(Namespace, bool)> {
    let (target, merges) = match pipeline::parts(stages.docs().last()?) {
        (b"$out", target) => (target, false),
        (b"$merge", spec) => (spec.as_doc().and_then(|spec| spec.get("into")).unwrap_or(spec), true),
        _ => return None,
    };
    let namespace = match target.as_doc() {
        Some(target) => Namespace::new(target.str("db").unwrap_or(db), target.str("coll")?),
        None => Namespace::new(db, target.as_str()?),
    };
    Some((namespace, merges))
}

/// Refuses output that the server would put in the base alone. The pin keeps the target from rolling.
async fn admit_output(call: &Call<'_>, target: &Namespace, merges: bool) -> Result<Pin> {
    let pin = call.pin_catalog(Some(target), Level::Write).await?;
    let is_plain = |layout: &Layout| layout.is_base_only() && (!merges || layout.rule.keeps_forever());
    if pin.snapshot.rolling(target).is_some_and(|layout| !is_plain(layout)) || pin.snapshot.owner_of(target).is_some() {
        let cause = "writing a pipeline's output into it; write to a plain collection, or insert the rows";
        return Err(unsupported(cause).into());
    }
    Ok(pin)
}
