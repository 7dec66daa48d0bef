//! The plan for a pipeline: on a rolling collection, on a view of one, or reading one from elsewhere.

use super::{
    CountPlan, Counting, FanOut, Gather, Matches, MergePlan, Query, Read, ReadPlan, SamplePlan, Scan, Selection,
};
use crate::{
    array, doc,
    model::{Period, collation_or_simple},
    plan::{
        Context, Planned, Routing, Selector, UnionFor,
        change::VOLATILE_VARIABLES,
        context::is_backwards,
        pipeline::{self, Divided, Partial, Sources, Split, Window},
    },
    value::{ArrayBuf, Doc, DocBuf, Value, ValueBuf, path},
};

/// The most documents that the proxy merges from the periods and sends back for a pipeline's later stages.
const FIRST_ROWS: i64 = 1000;

/// A pipeline to run, whichever command asked for it.
#[derive(Debug, PartialEq)]
pub struct Aggregation {
    /// The name of a collection or view, or 1.
    pub target: ValueBuf,
    pub stages: ArrayBuf,
    /// Collation, hint and whatever else each period gets unchanged.
    pub arguments: DocBuf,
}

/// A pipeline with every view expanded, and every rolling collection that its stages name spelt out as periods.
pub struct Expanded<'s> {
    /// Its target is the collection under all views.
    pipeline: Aggregation,
    /// The target's, if it rolls.
    routing: Option<&'s Routing>,
    context: Context<'s>,
    is_on_view: bool,
}

impl Aggregation {
    pub fn expand<'s>(&self, sources: &'s Sources, context: Context<'s>) -> Planned<Expanded<'s>> {
        let name = self.target.as_value().as_str().unwrap_or_default();
        let (view, (root, mut stages)) = (sources.views.get(name), sources.expand(name));
        stages.extend(self.stages.as_doc().docs());
        let (mut target, mut arguments) = (self.target.clone(), self.arguments.clone());
        if let Some(view) = view {
            target = ValueBuf::new(root);
            // A view has its own collation, and does not inherit its collection's.
            arguments = arguments.as_doc().set("collation", collation_or_simple(view.as_doc().doc("collation")));
        }
        for routing in sources.rolling.values() {
            arguments = context.allowing_large_sorts(&routing.layout, arguments);
        }
        let pipeline = Aggregation { target, stages: sources.rewrite(root, &stages, context)?, arguments };
        Ok(Expanded { pipeline, routing: sources.rolling.get(root), context, is_on_view: view.is_some() })
    }
}

impl Expanded<'_> {
    pub fn plan(&self) -> Planned<ReadPlan> {
        let Aggregation { stages, arguments, .. } = &self.pipeline;
        let Some(routing) = self.routing else {
            return Ok(ReadPlan::Server { scan: self.as_one_pipeline(&[])?, periods: Vec::new() });
        };
        let (list, options): (Vec<_>, _) = (stages.as_doc().docs().collect(), arguments.as_doc());
        if let [first, later @ ..] = &list[..]
            && pipeline::is_statistics(*first)
            && !self.is_on_view
        {
            return Ok(self.gathered(Gather::Statistics(first.to_buf()), later.iter().collect()));
        }
        if let Some(stages) = pipeline::cached_plans(routing, &list) {
            let scan = Scan::prepared(&self.pipeline.target, stages, arguments.clone());
            return Ok(ReadPlan::Server { scan, periods: Vec::new() });
        }
        let filter = pipeline::leading_filter(&list);
        let selector = Selector::new(&routing.layout, filter.as_doc(), options.doc("collation"));
        let mut periods = routing.candidates(&selector);
        if is_backwards(options) {
            periods.reverse();
        }
        let merge = |branch, order, window| {
            let plan = MergePlan::new(routing, &periods, self.scan(branch), order, window);
            plan.expecting(Matches::Many, routing, self.context)
        };
        if periods.len() == 1 {
            return Ok(ReadPlan::Merge(merge(stages.clone(), None, Window::default())));
        }
        let filters = list.iter().take_while(|stage| pipeline::parts(**stage).0 == b"$match").count();
        if selector.is_point && routing.moves_among(&periods) && filters > 0 {
            let query = Query::new(filter.as_doc(), options.only(&["collation", "hint", "let"]));
            let document = Gather::Document(query.find(routing, self.context, false)?);
            return Ok(self.gathered(document, list[filters..].iter().collect()));
        }
        let (can, collated) = (self.context.can, self.is_collated(routing));
        let fan_out = |branch| FanOut::new(routing, self.context, &periods, self.scan(branch));
        let divided = match pipeline::split(&list, collated, can)? {
            Split::Merge { branch, order, window } => {
                return Ok(merge(branch, order, window).with_shortcut(routing, self.context));
            }
            Split::Count { branch, window, row } => {
                let parts = fan_out(branch);
                return Ok(ReadPlan::Count(CountPlan { parts, method: Counting::Sum, window, row, is_exact: false }));
            }
            Split::Partial(Partial { branch, combine }) => {
                let divided = pipeline::divide(&list, can).ok();
                let union = divided.and_then(|divided| self.allowed_union(routing, &periods, &divided));
                // Each command has a `$$NOW` of its own, which could split a group. In a filter it only moves the edge.
                let variables = options.doc("let");
                let needs_one_command = branch.as_doc().docs().skip(filters).chain(variables).any(reads_clock);
                let union = match union {
                    Some(scan) if needs_one_command => {
                        return Ok(ReadPlan::Server { scan, periods: routing.positions(&periods) });
                    }
                    union => union,
                };
                let groups = Gather::Groups { parts: fan_out(branch), combine, union };
                return Ok(self.gathered(groups, ArrayBuf::default()));
            }
            Split::Server(divided) => divided,
        };
        let union = self.allowed_union(routing, &periods, &divided);
        // The merge reads only the periods that it needs, where a union takes the first rows of each.
        if let Some(stages) = pipeline::first_rows(&list, &routing.layout.rule.time_field, FIRST_ROWS)
            && let Split::Merge { branch, order, window } = pipeline::split(&list[..stages], collated, can)?
        {
            let rows = Gather::FirstRows { merge: merge(branch, order, window), union };
            return Ok(self.gathered(rows, list[stages..].iter().collect()));
        }
        let Some(union) = union else { return Ok(self.gathered(Gather::Rows(fan_out(divided.branch)), divided.tail)) };
        let periods = routing.positions(&periods);
        Ok(match SamplePlan::size(&list, options, &routing.layout, can) {
            Some(size) => ReadPlan::Sample(SamplePlan { size, periods, stages: divided.tail, union }),
            None => ReadPlan::Server { scan: union, periods },
        })
    }

    /// Whether strings compare otherwise than by their bytes.
    fn is_collated(&self, routing: &Routing) -> bool {
        let own = self.pipeline.arguments.as_doc().doc("collation").filter(|collation| !collation.is_empty());
        own.or(routing.layout.template.collation()).is_some_and(|collation| collation.str("locale") != Some("simple"))
    }

    /// The whole pipeline as one union, if the request may use one.
    fn allowed_union(&self, routing: &Routing, periods: &[&Period], divided: &Divided) -> Option<Scan> {
        let width = self.scan(divided.branch.clone()).union_width(routing, self.context, UnionFor::LaterStages);
        (width >= periods.len()).then(|| self.union(routing, periods, divided))
    }

    /// The pipeline over `periods` as one that the server runs whole, which is the only kind that it can explain.
    pub fn as_one_pipeline(&self, periods: &[usize]) -> Planned<Scan> {
        let Aggregation { target, stages, arguments } = &self.pipeline;
        let Some(routing) = self.routing.filter(|_| !periods.is_empty()) else {
            return Ok(Scan::prepared(target, stages.clone(), arguments.clone()));
        };
        let divided = match periods {
            [_] => Divided { branch: stages.clone(), tail: ArrayBuf::default() },
            _ => pipeline::divide(&stages.as_doc().docs().collect::<Vec<Doc>>(), self.context.can)?,
        };
        Ok(self.union(routing, &routing.periods(periods), &divided))
    }

    fn union(&self, routing: &Routing, periods: &[&Period], divided: &Divided) -> Scan {
        Scan::prepared(&periods[0].name, divided.on_union(routing, periods), self.pipeline.arguments.clone())
    }

    fn scan(&self, branch: ArrayBuf) -> Scan {
        Scan { selection: Selection::Pipeline(branch), arguments: self.pipeline.arguments.clone() }
    }

    fn gathered(&self, rows: Gather, stages: ArrayBuf) -> ReadPlan {
        let arguments = self.pipeline.arguments.as_doc().without(&["hint"]);
        ReadPlan::Gathered(rows, Aggregation { target: self.pipeline.target.clone(), stages, arguments })
    }
}

impl Read<'_> {
    /// This read on the view named `target`, as the pipeline that the server makes of it.
    pub fn on_view(self, target: Value) -> Aggregation {
        let query = match self {
            Read::Aggregate(aggregation) => return aggregation,
            Read::Find(ref query) | Read::Count(ref query) | Read::Distinct(ref query) => query,
        };
        let stage = |name: &str, argument: Doc| (!argument.is_empty()).then(|| doc! { name: argument });
        let (options, window) = (query.arguments.as_doc(), query.window);
        let mut stages = array![
            stage("$match", query.filter),
            query.sort().and_then(|sort| stage("$sort", sort)),
            (window.skip > 0).then(|| doc! { "$skip": window.skip }),
            window.limit.map(|limit| doc! { "$limit": limit }),
        ];
        match self {
            Read::Count(_) => stages.push(doc! { "$count": "n" }),
            Read::Distinct(_) => push_distinct(&mut stages, options.str("key").unwrap_or_default()),
            _ => stages.push(stage("$project", query.projection)),
        }
        let natural = options.doc("sort").filter(|sort| sort.has("$natural"));
        let hint = options.get("hint").or(natural.map(Value::from));
        let arguments = options.only(&["collation", "let", "allowDiskUse"]).with("hint", hint);
        Aggregation { target: ValueBuf::new(target), stages, arguments }
    }
}

fn reads_clock(expressions: Doc) -> bool {
    let is_clock = |value: Value| value.as_str().is_some_and(|text| VOLATILE_VARIABLES.contains(&path::root(text)));
    pipeline::mentions(expressions.into(), &is_clock)
}

fn push_distinct(stages: &mut ArrayBuf, key: &str) {
    let unwind =
        |path: &str| doc! { "$unwind": doc! { "path": format!("${path}"), "preserveNullAndEmptyArrays": true } };
    for parent in key.match_indices('.').map(|(dot, _)| &key[..dot]) {
        // `distinct` does not look into an array that lies directly in another.
        let is_object = doc! { "$eq": array![doc! { "$type": format!("${parent}") }, "object"] };
        stages.extend([unwind(parent), doc! { "$match": doc! { "$expr": is_object } }]);
    }
    let values = doc! { "$addToSet": format!("${key}") };
    stages.extend([unwind(key), doc! { "$group": doc! { "_id": Value::NULL, "values": values } }]);
}
