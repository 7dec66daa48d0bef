//! The plan for a pipeline: on a rolling collection, on a view of one, or reading one from elsewhere.

use super::{CountPlan, Counting, FanOut, Gather, Matches, MergePlan, Query, ReadPlan, Scan, Selection};
use crate::{
    model::{Period, collation_or_simple},
    plan::{
        Context, Planned, Routing, Selector, UnionFor,
        context::is_backwards,
        pipeline::{self, Divided, Split, Window, sources::Sources},
    },
    value::{ArrayBuf, Doc, DocBuf, ValueBuf, stages::end_in_output},
};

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
    /// Whether it ends in `$out` or `$merge`.
    pub fn writes(&self) -> bool {
        end_in_output(self.stages.as_doc())
    }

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
            && matches!(pipeline::parts(*first).0, b"$collStats" | b"$indexStats")
            && !self.is_on_view
        {
            return Ok(self.gathered(Gather::Statistics(first.to_buf()), later.iter().collect()));
        }
        let filter = pipeline::leading_filter(&list);
        let selector = Selector::new(&routing.layout, filter.as_doc(), options.doc("collation"));
        let mut periods = routing.candidates(&selector);
        if is_backwards(options) {
            periods.reverse();
        }
        let merge = |branch, order, window| {
            let plan = MergePlan::new(routing, &periods, self.scan(branch), order, window);
            ReadPlan::Merge(plan.expecting(Matches::Many, routing, self.context))
        };
        if periods.len() == 1 {
            return Ok(merge(stages.clone(), None, Window::default()));
        }
        let filters = list.iter().take_while(|stage| pipeline::parts(**stage).0 == b"$match").count();
        if selector.is_point && routing.moves_among(&periods) && filters > 0 {
            let query = Query::new(filter.as_doc(), options.only(&["collation", "hint", "let"]));
            let document = Gather::Document(query.find(routing, self.context, false)?);
            return Ok(self.gathered(document, list[filters..].iter().collect()));
        }
        let collated = options.has("collation") || routing.layout.template.collation().is_some();
        Ok(match pipeline::split(&list, collated, self.context.can.has_sort_keys())? {
            Split::Merge { branch, order, window } => merge(branch, order, window),
            Split::Count { branch, window, row } => {
                let parts = FanOut::new(routing, self.context, &periods, self.scan(branch));
                ReadPlan::Count(CountPlan { parts, method: Counting::Sum, window, row, is_exact: false })
            }
            Split::Server(divided) => self.divided(routing, &periods, divided),
        })
    }

    /// The plan for a pipeline whose later stages only the server can run.
    fn divided(&self, routing: &Routing, periods: &[&Period], divided: Divided) -> ReadPlan {
        let parts = FanOut::new(routing, self.context, periods, self.scan(divided.branch.clone()));
        if parts.scan.union_width(routing, self.context, UnionFor::LaterStages) < periods.len() {
            return self.gathered(Gather::Rows(parts), divided.tail);
        }
        let union = self.union(routing, periods, &divided);
        match divided.groups() {
            true => self.gathered(Gather::Groups { parts, union }, divided.tail),
            false => ReadPlan::Server { scan: union, periods: parts.periods },
        }
    }

    /// The pipeline over `periods` as one that the server runs whole, which is the only kind that it can explain.
    pub fn as_one_pipeline(&self, periods: &[usize]) -> Planned<Scan> {
        let Aggregation { target, stages, arguments } = &self.pipeline;
        let Some(routing) = self.routing.filter(|_| !periods.is_empty()) else {
            return Ok(Scan::prepared(target, stages.clone(), arguments.clone()));
        };
        let divided = match periods {
            [_] => Divided { branch: stages.clone(), tail: ArrayBuf::default() },
            _ => pipeline::divide(&stages.as_doc().docs().collect::<Vec<Doc>>())?,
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
