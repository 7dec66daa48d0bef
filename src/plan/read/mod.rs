//! Plans for `find`, `count`, `distinct` and `aggregate`: which periods to read, in which order and in which commands.
//!
//! A plan names a period by its position in the layout. It is valid for the [`super::Routing`] that it was made from.

mod aggregation;
mod count;
mod merge;
mod opening;
mod query;
mod sample;
mod scan;
mod skip;
pub mod statistics;
#[cfg(test)]
pub mod testing;

pub use self::{
    aggregation::Aggregation,
    count::{CountPlan, Counting},
    merge::{Matches, MergePlan},
    opening::{Opening, Progress, SORTED_HERE, next_step},
    query::Query,
    sample::SamplePlan,
    scan::{FanOut, Scan, Selection},
};
pub use super::order::Order;
use super::pipeline::Combine;
use crate::value::DocBuf;

/// The server's size of a first batch.
pub const FIRST_BATCH: usize = 101;

/// A client's read, parsed.
pub enum Read<'a> {
    Find(Query<'a>),
    Count(Query<'a>),
    Distinct(Query<'a>),
    Aggregate(Aggregation),
}

/// How to get the rows of a read. A `count` has the one row `{n}`, or none; a `distinct` has the one row `{values}`.
#[derive(Debug, PartialEq)]
pub enum ReadPlan {
    /// The proxy merges the periods' cursors.
    Merge(MergePlan),
    /// The same, once the server has counted most of the rows that are skipped.
    Skip(MergePlan),
    /// The first few rows in an order of which zones say nothing. They are picked from `parts`, each period's own first,
    /// where those are cached. Otherwise the proxy runs `merge`.
    Top { parts: FanOut, merge: Box<MergePlan> },
    /// The proxy adds up the periods' counts.
    Count(CountPlan),
    /// The proxy unites the periods' values. If they are `collated`, only the server can tell which are equal.
    Distinct { parts: FanOut, collated: bool },
    /// The server runs one pipeline, which reads `periods` in a union.
    Server { scan: Scan, periods: Vec<usize> },
    /// The proxy draws documents at random, and the server runs the pipeline on those.
    Sample(SamplePlan),
    /// The proxy gathers rows, and the server runs the pipeline's later stages on them.
    Gathered(Gather, Aggregation),
}

/// The rows that the proxy gathers for the later stages of a pipeline.
#[derive(Debug, PartialEq)]
pub enum Gather {
    /// The one document that can match. It may be moving, which only a merge allows for.
    Document(MergePlan),
    /// All that the periods give, where no union may be used.
    Rows(FanOut),
    /// The few documents that a sort and a limit leave. If they are too large, the server runs `union` instead.
    FirstRows { merge: MergePlan, union: Option<Scan> },
    /// Each period's partial results, such as its groups. `combine` has all later stages. The server runs `union`
    /// instead where that is quicker, or where the partial results are too large.
    Groups { parts: FanOut, combine: Combine, union: Option<Scan> },
    /// The sums of what this `$collStats` or `$indexStats` stage gives for the base and each period.
    Statistics(DocBuf),
}

impl ReadPlan {
    /// Whether a result that fits one batch must have every match, also one that moves while it is read.
    pub fn is_exact(&self) -> bool {
        match self {
            ReadPlan::Merge(merge) | ReadPlan::Skip(merge) => matches!(merge.scan.selection, Selection::Find(_)),
            ReadPlan::Top { merge, .. } => matches!(merge.scan.selection, Selection::Find(_)),
            ReadPlan::Count(count) => count.is_exact,
            ReadPlan::Gathered(rows, _) => matches!(rows, Gather::Document(_)),
            ReadPlan::Distinct { .. } | ReadPlan::Server { .. } | ReadPlan::Sample(_) => false,
        }
    }

    /// What `explain` says of the plan: its method, and the periods whose documents it may read, in order.
    pub fn outline(&self) -> (&'static str, Vec<usize>) {
        match self {
            ReadPlan::Merge(merge)
            | ReadPlan::Gathered(Gather::Document(merge) | Gather::FirstRows { merge, .. }, _) => {
                ("merge", merge.periods.iter().copied().collect())
            }
            ReadPlan::Skip(merge) => ("skip", merge.periods.iter().copied().collect()),
            ReadPlan::Top { parts, .. } => ("merge", parts.periods.clone()),
            ReadPlan::Count(count) => ("count", count.parts.periods.clone()),
            ReadPlan::Distinct { parts, .. } => ("distinct", parts.periods.clone()),
            ReadPlan::Server { periods, .. } => ("union", periods.clone()),
            ReadPlan::Sample(sample) => ("sample", sample.periods.clone()),
            ReadPlan::Gathered(Gather::Rows(parts), _) => ("gather", parts.periods.clone()),
            ReadPlan::Gathered(Gather::Groups { parts, .. }, _) => ("group", parts.periods.clone()),
            ReadPlan::Gathered(Gather::Statistics(_), _) => ("statistics", Vec::new()),
        }
    }
}

#[cfg(test)]
mod tests;
