//! Aggregation pipelines: reading their stages, and running them on periods.

mod accumulator;
mod distinct_scan;
mod fold;
mod graph;
mod group;
mod output;
mod partial;
mod sources;
mod split;

pub use self::{
    distinct_scan::live_within_bounds,
    output::{MergeInto, Output},
    partial::{Combine, Partial},
    sources::{Sources, named_in, nested_statistics},
    split::{Divided, Split, divide, first_rows, hoisted, leaves_alone, split},
};
use super::Routing;
pub use crate::value::stages::{from_rows, mentions, parts, with_rows};
use crate::{
    array, doc,
    model::Period,
    value::{ArrayBuf, Doc, DocBuf, Put, Value, stages::read_metadata},
};

/// A pipeline holds 200 stages on some builds, so larger unions are nested.
const UNION_WIDTH: usize = 40;

/// The rows that skips and limits leave.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub struct Window {
    pub skip: i64,
    pub limit: Option<i64>,
}

impl Window {
    /// How many rows it takes to fill the window.
    pub fn end(self) -> Option<i64> {
        self.limit.map(|limit| limit.saturating_add(self.skip))
    }

    /// How many of `total` rows fall in the window.
    pub fn count(self, total: i64) -> i64 {
        (total - self.skip).clamp(0, self.limit.unwrap_or(i64::MAX))
    }

    /// The window of the skips and limits that `stages` start with, and the stages after those.
    fn leading<'s, 'a>(mut stages: &'s [Doc<'a>]) -> (Self, &'s [Doc<'a>]) {
        let mut window = Window::default();
        while let Some(narrower) = stages.first().and_then(|stage| window.then(*stage)) {
            (window, stages) = (narrower, &stages[1..]);
        }
        (window, stages)
    }

    /// This window narrowed by `stage`, if that is a valid `$skip` or `$limit`.
    fn then(self, stage: Doc) -> Option<Self> {
        let (name, value) = parts(stage);
        let amount = whole_number(value)?;
        let after_skip = || self.limit.map(|limit| (limit - amount).max(0));
        match name {
            b"$skip" if amount >= 0 => Some(Window { skip: self.skip.checked_add(amount)?, limit: after_skip() }),
            b"$limit" if amount > 0 => Some(Window { limit: Some(amount.min(self.limit.unwrap_or(amount))), ..self }),
            _ => None,
        }
    }
}

/// The order in which documents reach a stage.
#[derive(Clone, Copy, PartialEq)]
enum InputOrder<'a> {
    /// Period by period.
    Stored,
    /// By this sort, on fields that the documents still have.
    Sorted(Doc<'a>),
    Unknown,
}

/// A number of any type that has no fraction.
pub fn whole_number(value: Value) -> Option<i64> {
    value.as_int().filter(|int| Some(*int as f64) == value.as_f64())
}

/// Whether the server takes `name` for the result of an accumulator. A stage with another name is left to it whole.
fn is_field_name(name: &[u8]) -> bool {
    is_path_segment(name) && name != b"_id" && !name.contains(&b'.') && !name.starts_with(b"__mongoroll")
}

fn is_path_segment(name: &[u8]) -> bool {
    !name.is_empty() && !name.starts_with(b"$") && !name.contains(&0)
}

/// Whether `sort` is on fields alone, and the server takes it even with one more key.
fn is_field_sort(sort: Doc) -> bool {
    let is_valid = |(at, (path, direction)): (usize, (&[u8], Value))| {
        let is_path = str::from_utf8(path).is_ok() && path.split(|byte| *byte == b'.').all(is_path_segment);
        let is_new = sort.iter().take(at).all(|(earlier, _)| earlier != path);
        at < 31 && is_path && is_new && matches!(whole_number(direction), Some(1 | -1))
    };
    !sort.is_empty() && sort.iter().enumerate().all(is_valid)
}

/// Whether `stage` gives figures of its collection that add up over the periods.
pub fn is_statistics(stage: Doc) -> bool {
    matches!(parts(stage).0, b"$collStats" | b"$indexStats")
}

/// The argument of `stage`, if it is the stage `name` and that is a document.
pub fn argument<'a>(stage: Option<&Doc<'a>>, name: &str) -> Option<Doc<'a>> {
    let (found, value) = parts(*stage?);
    value.as_doc().filter(|_| found == name.as_bytes())
}

/// What every document that enters the pipeline's work must match.
pub fn leading_filter(stages: &[Doc]) -> DocBuf {
    let near = argument(stages.first(), "$geoNear").and_then(|near| near.doc("query"));
    let matches = stages.iter().map_while(|stage| argument(Some(stage), "$match"));
    match near.into_iter().chain(matches).collect::<Vec<_>>()[..] {
        [] => DocBuf::new(),
        [only] => only.to_buf(),
        ref all => doc! { "$and": all.iter().collect::<ArrayBuf>() },
    }
}

/// `stages` as they run on the live documents of one period.
pub fn on_live(routing: &Routing, period: &Period, stages: Doc) -> ArrayBuf {
    let first = stages.docs().next();
    let [near, filter] = ["$geoNear", "$match"].map(|name| argument(first.as_ref(), name));
    let live = |filter: Option<Doc>| routing.live(period, filter.unwrap_or(Doc::EMPTY));
    let later = stages.values().skip(usize::from(near.or(filter).is_some()));
    // `$geoNear`, and a `$match` with `$text`, must stay the first stage.
    let head = match near {
        Some(near) => doc! { "$geoNear": near.set("query", live(near.doc("query"))) },
        None => {
            let key = distinct_scan::grouped_field(later.clone().filter_map(Value::as_doc));
            let bounded = key.and_then(|key| live_within_bounds(routing, period, filter.unwrap_or(Doc::EMPTY), key));
            doc! { "$match": bounded.unwrap_or_else(|| live(filter)) }
        }
    };
    array![head].and(later)
}

/// The `aggregate` that runs `stages` on `target`, with a first batch of so many rows.
pub fn command(target: impl Put, stages: &ArrayBuf, batch: usize) -> DocBuf {
    doc! { "aggregate": target, "pipeline": stages, "cursor": doc! { "batchSize": batch } }
}

/// The stages that run `branch` on each of `periods`, to be run on the first of them.
pub fn union(routing: &Routing, periods: &[&Period], branch: &ArrayBuf) -> ArrayBuf {
    union_of(periods, &|period| on_live(routing, period, branch.as_doc()))
}

/// The same with a branch of its own for each period, which sees expired documents too.
pub fn union_of(periods: &[&Period], branch: &impl Fn(&Period) -> ArrayBuf) -> ArrayBuf {
    let Some((first, rest)) = periods.split_first() else { return ArrayBuf::default() };
    let mut pipeline = branch(first);
    for group in rest.chunks(rest.len().div_ceil(UNION_WIDTH).max(1)) {
        pipeline.push(doc! { "$unionWith": doc! { "coll": &group[0].name, "pipeline": union_of(group, branch) } });
    }
    pipeline
}

/// `stages` on the plans that the base and all periods have cached, to be run on the base. None unless they start with
/// `$planCacheStats`.
pub fn cached_plans(routing: &Routing, stages: &[Doc]) -> Option<ArrayBuf> {
    let (first, later) = stages.split_first().filter(|(first, _)| first.has("$planCacheStats"))?;
    let (layout, base) = (&routing.layout, Period::base(&routing.layout.namespace));
    let all: Vec<_> =
        [&base].into_iter().chain(layout.periods.iter().filter(|period| !layout.is_base(period))).collect();
    Some(union_of(&all, &|_| array![first]).and(later))
}

/// The stage that removes `fields`. Amazon DocumentDB 5.0 has no `$unset`.
pub fn removing(fields: impl IntoIterator<Item = impl AsRef<[u8]>>) -> DocBuf {
    doc! { "$project": fields.into_iter().map(|field| (field, 0)).collect::<DocBuf>() }
}

/// Whether an expression in `doc` reads the whole document.
fn reads_root(doc: Doc) -> bool {
    mentions(doc.into(), &|value| matches!(value.as_str(), Some("$$ROOT" | "$$CURRENT")))
}

#[cfg(test)]
mod tests;
