//! `aggregate`: on a rolling collection, on a view of one, or reading one from elsewhere.

use super::{
    cursors::{self, Opening},
    find::{self, Query},
    stats,
};
use crate::{
    catalog::{Level, Pin, Snapshot},
    command::{Answer, stream},
    doc,
    exec::{
        Call, Result, Scope,
        cursor::{FIRST_BATCH, Merge, Order, Rows, Scan, Selection, dry_run, lanes, on_rows},
        unsupported,
    },
    model::{Namespace, Period, Retention, collation_or_simple},
    plan::{
        Routing, Selector,
        pipeline::{self, Divided, Split, Window},
        sources::{self, Sources},
    },
    value::{ArrayBuf, Doc, DocBuf, Value, ValueBuf, compare},
    wire::{Code, MAX_DOCUMENT},
};

/// The most bytes of groups that are brought to the proxy and back, where a union could do instead.
const FEW_GROUPS: usize = 1 << 20;
const TOO_MANY_ROWS: &str = "a pipeline that brings more than 16 MB together where $unionWith cannot: in a transaction, \
    under a hint, with a very large filter, or before Amazon DocumentDB 8.0.3; narrow its $match";

/// A pipeline to run, whichever command asked for it.
pub struct Aggregation<'a> {
    /// The collection's name, or 1.
    pub target: Value<'a>,
    pub stages: Vec<Doc<'a>>,
    /// Collation, hint and whatever else each period gets unchanged.
    pub arguments: DocBuf,
}

pub async fn aggregate(call: &mut Call<'_>) -> Result<Answer> {
    let (request, command) = (call.request(), call.request().body());
    let first = command.array("pipeline").docs().next().map_or(&b""[..], |stage| pipeline::parts(stage).0);
    if first == b"$changeStream" {
        return stream::open(call).await;
    }
    let namespace = Namespace::new(request.db, request.target.as_str().unwrap_or("$cmd.aggregate"));
    let is_rolling = call.turn_to(namespace.clone(), Level::Read, false).await?;
    let (snapshot, output) = (call.proxy.catalog.snapshot(), output_of(request.db, command.array("pipeline")));
    let concerns = |name: &str| is_ours(&snapshot, &namespace.sibling(name));
    let is_read =
        concerns(namespace.collection()) || sources::named_in(command.array("pipeline")).into_iter().any(concerns);
    let output_pin = match &output {
        Some((target, merges)) => Some(admit_output(call, target, *merges).await?),
        None => None,
    };
    if !is_read {
        return Ok(Answer::Relay(output_pin));
    }
    call.check_wellformed()?;
    let (Some(stages), Ok(batch_size)) =
        (request.message.documents("pipeline"), cursors::first_batch_size(command, FIRST_BATCH))
    else {
        return Err(call.malformed().await);
    };
    let aggregation = Aggregation {
        target: request.target,
        stages,
        arguments: request.arguments(&["pipeline", "cursor", "explain"]),
    };
    if command.flag("explain") {
        return super::explain::pipeline(call, &aggregation, doc! { "verbosity": "queryPlanner" })
            .await
            .map(Answer::Body);
    }
    if !cursors::has_cursor_option(command) {
        return Err(call.malformed().await);
    }
    if is_rolling && matches!(first, b"$collStats" | b"$indexStats") {
        return stats::stage(call, &aggregation, batch_size).await.map(Answer::Body);
    }
    let opening = Opening { batch_size, ..Opening::default() };
    aggregation.open(call, opening, output.is_some()).await.map(Answer::Body)
}

fn is_ours(snapshot: &Snapshot, namespace: &Namespace) -> bool {
    snapshot.rolling(namespace).is_some() || snapshot.view(namespace).is_some()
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
pub async fn admit_output(call: &Call<'_>, target: &Namespace, merges: bool) -> Result<Pin> {
    let pin = call.proxy.catalog.pin(Some(target), Level::Write).await.map_err(crate::exec::unavailable)?;
    let is_plain = pin
        .snapshot
        .rolling(target)
        .is_none_or(|layout| layout.is_base_only() && (!merges || layout.rule.retention == Retention::Forever));
    match is_plain && pin.snapshot.owner_of(target).is_none() {
        true => Ok(pin),
        false => {
            Err(unsupported("writing a pipeline's output into it; write to a plain collection, or insert the rows")
                .into())
        }
    }
}

/// A pipeline with every view expanded and every other rolling collection spelt out.
pub struct Resolved {
    /// The collection that it runs on, or 1.
    pub root: ValueBuf,
    /// The root's, if it rolls.
    pub routing: Option<Routing>,
    pub stages: ArrayBuf,
    pub arguments: DocBuf,
    pub scopes: Vec<Scope>,
}

impl Aggregation<'_> {
    /// The reply with the first batch. One that `writes` is never run twice.
    pub async fn open(&self, call: &mut Call<'_>, mut opening: Opening, writes: bool) -> Result<DocBuf> {
        for attempt in 0.. {
            let resolved = self.resolve(call, cursors::level_of(attempt)).await?;
            let rows;
            (rows, opening.exact) = resolved.rows(call).await?;
            match cursors::open(call, resolved.scopes, rows, &opening).await? {
                Some(reply) => return Ok(reply),
                None if writes => break,
                None => {}
            }
        }
        Err(Code::QueryPlanKilled
            .refuse("part of the collection was dropped while the pipeline wrote its output; run it again")
            .into())
    }

    /// The server refuses a view under any collation but its own, and no longer sees the view once it is expanded.
    async fn check_view_collations(&self, call: &mut Call<'_>, sources: &Sources) -> Result<()> {
        let stages: ArrayBuf = self.stages.iter().filter(|stage| !stage.has("$out") && !stage.has("$merge")).collect();
        let joins_view = sources::named_in(stages.as_doc()).iter().any(|name| sources.views.contains_key(*name));
        let any_is_collated = sources.views.values().any(|view| view.as_doc().has("collation"))
            || sources.rolling.values().any(|routing| routing.layout.template.collation().is_some());
        if sources.views.is_empty() || !(self.arguments.as_doc().has("collation") || (joins_view && any_is_collated)) {
            return Ok(());
        }
        let command = doc! { "aggregate": self.target, "pipeline": stages, "cursor": doc! { "batchSize": 0 } };
        dry_run(&mut call.exchange, command.and(self.arguments.as_doc().only(&["collation", "let"]).as_doc())).await
    }

    pub async fn resolve(&self, call: &mut Call<'_>, level: Level) -> Result<Resolved> {
        let namespace = call.namespace();
        let mut sources = Sources {
            in_transaction: call.request().in_transaction(),
            lacks_unions: !call.exchange.can().has_unions(),
            ..Sources::default()
        };
        let (snapshot, stages, mut scopes) =
            (call.proxy.catalog.snapshot(), self.stages.iter().collect::<ArrayBuf>(), Vec::new());
        let mut pending: Vec<_> = sources::named_in(stages.as_doc()).into_iter().chain(self.target.as_str()).collect();
        while let Some(name) = pending.pop() {
            let source = namespace.sibling(name);
            if sources.rolling.contains_key(name) || sources.views.contains_key(name) {
            } else if let Some(view) = snapshot.view(&source).and_then(|view| view.doc("options")) {
                pending.extend(sources::named_in(view.array("pipeline")).into_iter().chain(view.str("viewOn")));
                sources.views.insert(name.to_owned(), view.to_buf());
            } else if snapshot.rolling(&source).is_some() && call.turn_to(source, level, false).await? {
                scopes.push(call.scope(level).await?);
                sources.rolling.extend(scopes.last().map(|scope| (name.to_owned(), scope.routing.clone())));
            }
            call.exchange.namespace = Some(namespace.clone());
        }

        self.check_view_collations(call, &sources).await?;
        let mut arguments = self.arguments.clone();
        if let Some(view) = self.target.as_str().and_then(|name| sources.views.get(name)) {
            // A view has its own collation, and does not inherit its collection's.
            arguments = arguments.as_doc().set("collation", collation_or_simple(view.as_doc().doc("collation")));
        }
        let (root, mut stages) = sources.expand(self.target.as_str().unwrap_or_default());
        stages.extend(&self.stages);
        Ok(Resolved {
            root: if root.is_empty() { ValueBuf::new(self.target) } else { ValueBuf::new(root) },
            routing: sources.rolling.get(root).cloned(),
            stages: sources.rewrite(root, &stages).map_err(unsupported)?,
            arguments,
            scopes,
        })
    }
}

impl Resolved {
    /// The rows of a pipeline that needs nothing added.
    pub fn prepared(&self, collection: ValueBuf, stages: ArrayBuf, arguments: DocBuf) -> Result<Rows> {
        let routing = &self
            .scopes
            .first()
            .ok_or_else(|| {
                Code::QueryPlanKilled.refuse("a collection or view that the pipeline reads has just been dropped")
            })?
            .routing;
        let scan = Scan { selection: Selection::Prepared(collection, stages), arguments };
        Ok(Merge::new(routing, &[routing.layout.open()], scan, None, Window::default()).into())
    }

    /// The rows of `tail` run on `rows`.
    pub async fn on_rows(
        &self,
        call: &mut Call<'_>,
        routing: &Routing,
        rows: ArrayBuf,
        tail: ArrayBuf,
    ) -> Result<Rows> {
        let (collection, stages) = on_rows(&mut call.exchange, &routing.layout, &rows, tail.as_doc()).await?;
        self.prepared(ValueBuf::new(collection), stages, self.arguments.as_doc().without(&["hint"]))
    }

    /// Whether `$unionWith` can run `branch` on `periods`.
    fn can_unite(&self, call: &Call<'_>, routing: &Routing, periods: &[&Period], branch: &ArrayBuf) -> bool {
        let arguments = self.arguments.as_doc();
        call.exchange.can().has_unions()
            && !call.request().in_transaction()
            && !find::is_backwards(arguments)
            && !hint_selects(routing, arguments)
            && pipeline::fits(periods, branch)
    }

    /// All that `branch` gives in `periods`, unless that is more than `most` bytes.
    async fn fan_out(
        &self,
        call: &mut Call<'_>,
        routing: &Routing,
        periods: &[&Period],
        branch: ArrayBuf,
        most: usize,
    ) -> Result<Option<ArrayBuf>> {
        let unites = self.can_unite(call, routing, periods, &branch) && !self.arguments.as_doc().has("hint");
        let scan = Scan { selection: Selection::Stages(branch), arguments: self.arguments.clone() };
        scan.fan_out(&call.proxy.catalog.upstream, &mut call.exchange, routing, periods, unites, most).await
    }

    /// The rows of a pipeline whose tail the server must run.
    async fn divided(
        &self,
        call: &mut Call<'_>,
        routing: &Routing,
        periods: &[&Period],
        divided: Divided,
    ) -> Result<Rows> {
        let can_unite = self.can_unite(call, routing, periods, &divided.branch);
        if !can_unite
            || (divided.groups() && lanes(&call.proxy.catalog.upstream, &mut call.exchange, periods.len()).await? > 1)
        {
            let most =
                if can_unite { FEW_GROUPS } else { MAX_DOCUMENT.saturating_sub(call.request().body().bytes().len()) };
            match self.fan_out(call, routing, periods, divided.branch.clone(), most).await? {
                Some(rows) => return self.on_rows(call, routing, rows, divided.tail).await,
                None if can_unite => {}
                None => return Err(unsupported(TOO_MANY_ROWS).into()),
            }
        }
        let mut stages = pipeline::union(routing, periods, &divided.branch);
        stages.extend(divided.tail.as_doc().values());
        call.exchange.touch(periods.len() - 1);
        self.prepared(ValueBuf::new(&periods[0].name), stages, self.arguments.clone())
    }

    /// The result, and whether it comes from a single document.
    pub async fn rows(&self, call: &mut Call<'_>) -> Result<(Rows, bool)> {
        let (stages, arguments): (Vec<_>, _) = (self.stages.as_doc().docs().collect(), self.arguments.as_doc());
        let Some(routing) = &self.routing else {
            return Ok((self.prepared(self.root.clone(), self.stages.clone(), self.arguments.clone())?, false));
        };
        let filter = pipeline::leading_filter(&stages);
        let selector = Selector::new(&routing.layout, filter.as_doc(), arguments.doc("collation"));
        let mut periods = routing.candidates(&selector);
        if find::is_backwards(arguments) {
            periods.reverse();
        }
        let merge = |periods: &[&Period], branch, order, window| {
            Rows::from(Merge::new(
                routing,
                periods,
                Scan { selection: Selection::Stages(branch), arguments: self.arguments.clone() },
                order,
                window,
            ))
        };
        if periods.len() == 1 {
            return Ok((merge(&periods, self.stages.clone(), None, Window::default()), false));
        }
        let filters = stages.iter().take_while(|stage| pipeline::parts(**stage).0 == b"$match").count();
        if selector.is_point && routing.layout.moves_since.is_some() && filters > 0 {
            // Its one document may be moving, which only a `find` allows for.
            let arguments = arguments.only(&["collation", "hint", "let"]);
            let query = Query { filter: filter.as_doc(), projection: Doc::EMPTY, window: Window::default(), arguments };
            let found = query.merge(routing, false, call.exchange.can())?.first(&mut call.exchange).await?;
            let (rows, tail) = (found.iter().map(|(_, doc)| doc).collect(), stages[filters..].iter().collect());
            return Ok((self.on_rows(call, routing, rows, tail).await?, true));
        }
        let collated = arguments.has("collation") || routing.layout.template.collation().is_some();
        let rows = match pipeline::split(&stages, collated, call.exchange.can().has_sort_keys()).map_err(unsupported)? {
            Split::Merge { mut branch, sort, window } => {
                let order = sort.map(|sort| {
                    Order::new(sort.keys.as_doc(), collated, sort.survives).on_stored_fields(sort.is_on_stored_fields)
                });
                let key = order.as_ref().and_then(Order::key_projection);
                branch.push(key.map(|key| doc! { "$addFields": doc! { (Order::KEY): doc! { "$meta": key } } }));
                merge(&periods, branch, order, window)
            }
            Split::Count { branch, window, shape, field } => {
                let counts = self.fan_out(call, routing, &periods, branch, usize::MAX).await?.unwrap_or_default();
                let count = window.count(counts.as_doc().docs().filter_map(|row| row.int("n")).sum());
                Rows::Ready((count > 0).then(|| shape.with(field, count as usize)).into_iter().collect())
            }
            Split::Server(divided) => self.divided(call, routing, &periods, divided).await?,
        };
        Ok((rows, false))
    }
}

/// Whether the hinted index leaves documents out. A union's hint reaches only its first period.
fn hint_selects(routing: &Routing, arguments: Doc) -> bool {
    let Some(hint) = arguments.get("hint") else { return false };
    let is_hinted =
        |index: &Doc| index.get("name") == Some(hint) || index.get("key").is_some_and(|key| compare(key, hint).is_eq());
    routing
        .layout
        .template
        .indexes()
        .filter(is_hinted)
        .any(|index| index.flag("sparse") || index.has("partialFilterExpression"))
}
