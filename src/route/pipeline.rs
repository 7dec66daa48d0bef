//! Splits an aggregation into what each period runs and what runs on their union.

use super::{Period, View};
use crate::{
    array, doc,
    value::{ArrayBuf, Doc, DocBuf, Tag, Value},
};

/// The field that carries a document's text score past a union, which drops the metadata.
const SCORE: &str = "__mongoroll_score";
/// A pipeline holds 200 stages on some builds, so larger unions are nested.
const UNION_WIDTH: usize = 40;

/// How the rows of several periods become the result.
pub enum Split {
    /// The proxy merges, skips and limits. `sort` is set if the periods' rows come sorted.
    Merge { branch: ArrayBuf, sort: Option<DocBuf>, window: Window },
    /// Each period gives `{n}`. The result is `shape` with the sum, cut to the window, in `field`.
    Count { branch: ArrayBuf, window: Window, shape: DocBuf, field: Vec<u8> },
    /// The server runs `tail` on the rows of all periods.
    Tail { branch: ArrayBuf, tail: ArrayBuf },
}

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

    /// This window narrowed by `stage`, if that is a valid `$skip` or `$limit`.
    fn then(self, stage: Doc) -> Option<Self> {
        let (name, value) = parts(stage);
        let amount = value.as_int().filter(|amount| Some(*amount as f64) == value.as_f64())?;
        match name {
            b"$skip" if amount >= 0 => Some(Window {
                skip: self.skip.checked_add(amount)?,
                limit: self.limit.map(|limit| (limit - amount).max(0)),
            }),
            b"$limit" if amount > 0 => Some(Window { limit: Some(amount.min(self.limit.unwrap_or(amount))), ..self }),
            _ => None,
        }
    }
}

/// A stage's name and argument. A malformed stage has no name, and goes to the server as it is.
pub fn parts(stage: Doc<'_>) -> (&[u8], Value<'_>) {
    stage.first().filter(|_| stage.iter().nth(1).is_none()).unwrap_or((b"", Value::NULL))
}

fn argument<'a>(stage: Option<&Doc<'a>>, name: &str) -> Option<Doc<'a>> {
    let (found, value) = parts(*stage?);
    value.as_doc().filter(|_| found == name.as_bytes())
}

fn is_per_document(stage: Doc) -> bool {
    matches!(
        parts(stage).0,
        b"$match"
            | b"$project"
            | b"$addFields"
            | b"$set"
            | b"$unset"
            | b"$unwind"
            | b"$replaceRoot"
            | b"$replaceWith"
            | b"$redact"
            | b"$lookup"
            | b"$graphLookup"
    )
}

/// Whether a stage only picks fields. It cannot fail, so it may run on rows that are then cut.
fn only_picks(stage: Doc) -> bool {
    let is_pick =
        |value: Value| value.tag == Tag::Boolean || value.as_f64().is_some() || value.as_doc().is_some_and(is_score);
    match parts(stage) {
        (b"$project", fields) => fields.as_doc().is_some_and(|fields| fields.values().all(is_pick)),
        (name, _) => name == b"$unset",
    }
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
pub fn on_live(view: &View, period: &Period, stages: Doc) -> ArrayBuf {
    let first = stages.docs().next();
    // `$geoNear`, and a `$match` with `$text`, must stay the first stage.
    let (head, replaced) = match (argument(first.as_ref(), "$geoNear"), argument(first.as_ref(), "$match")) {
        (Some(near), _) => {
            (doc! { "$geoNear": near.set("query", view.live(period, near.doc("query").unwrap_or(Doc::EMPTY))) }, 1)
        }
        (_, filter) => {
            (doc! { "$match": view.live(period, filter.unwrap_or(Doc::EMPTY)) }, usize::from(filter.is_some()))
        }
    };
    let mut pipeline = array![head];
    pipeline.extend(stages.values().skip(replaced));
    pipeline
}

/// The stages that run `branch` on each of `periods`, to be run on the first of them.
pub fn union(view: &View, periods: &[&Period], branch: Doc) -> ArrayBuf {
    let Some((first, rest)) = periods.split_first() else { return ArrayBuf::default() };
    let mut pipeline = on_live(view, first, branch);
    for group in rest.chunks(rest.len().div_ceil(UNION_WIDTH).max(1)) {
        pipeline.push(doc! { "$unionWith": doc! { "coll": &group[0].name, "pipeline": union(view, group, branch) } });
    }
    pipeline
}

/// Stages that turn any collection into the documents of the array that `rows` evaluates to.
/// Unlike `$documents`, they run on every version and keep the collection's collation.
pub fn from_rows(rows: impl crate::value::Put) -> ArrayBuf {
    array![
        doc! { "$match": doc! { "_id": doc! { "$in": array![] } } },
        doc! { "$facet": doc! { "none": array![doc! { "$limit": 1 }] } },
        doc! { "$project": doc! { "row": rows } },
        doc! { "$unwind": "$row" },
        doc! { "$replaceRoot": doc! { "newRoot": "$row" } },
    ]
}

/// The error names what cannot be split.
pub fn split(stages: &[Doc]) -> Result<Split, &'static str> {
    let near = argument(stages.first(), "$geoNear");
    let head = usize::from(near.is_some());
    let head = head + stages[head..].iter().take_while(|stage| is_per_document(**stage)).count();
    let mut branch: ArrayBuf = stages[..head].iter().collect();
    let rest = &stages[head..];
    let sort = argument(rest.first(), "$sort");
    let (mut window, mut picks, mut used) = (Window::default(), Vec::new(), usize::from(sort.is_some()));
    while let Some(&stage) = rest.get(used) {
        match window.then(stage) {
            Some(narrower) => window = narrower,
            None if only_picks(stage) => picks.push(stage),
            None => break,
        }
        used += 1;
    }
    let limit = window.end().map(|end| doc! { "$limit": end.max(1) });
    let sort_stage = sort.map(|sort| doc! { "$sort": sort });
    if near.is_some() && sort.is_none() {
        return Ok(nearest_first(branch.with(limit), rest));
    }
    if used == rest.len() {
        branch.extend([sort_stage, limit]);
        branch.extend(picks);
        return Ok(Split::Merge { branch, sort: sort.map(Doc::to_buf), window });
    }
    if let ([last], None, true) = (&rest[used..], sort, picks.is_empty())
        && let Some((shape, field)) = counter(*last)
    {
        return Ok(Split::Count { branch: branch.with(limit).with(doc! { "$count": "n" }), window, shape, field });
    }
    if limit.is_some() {
        branch.extend([sort_stage, limit]);
    } else if let Some((partial, total)) = argument(rest.first(), "$group").and_then(partial_group) {
        let tail = total.into_iter().chain(rest[1..].iter().map(|stage| stage.to_buf())).collect();
        return Ok(Split::Tail { branch: branch.with(partial), tail });
    }
    carry_score(branch, rest)
}

/// Each period gives its rows nearest first, and so must their union.
fn nearest_first(branch: ArrayBuf, rest: &[Doc]) -> Split {
    let branch = branch.with(doc! { "$addFields": doc! { SCORE: doc! { "$meta": "geoNearDistance" } } });
    let mut tail = array![doc! { "$sort": doc! { SCORE: 1 } }, doc! { "$unset": SCORE }];
    tail.extend(rest);
    Split::Tail { branch, tail }
}

fn is_score(doc: Doc) -> bool {
    doc.str("$meta") == Some("textScore")
}

fn mentions(value: Value, found: &impl Fn(Value) -> bool) -> bool {
    found(value) || value.nested().is_some_and(|doc| doc.values().any(|value| mentions(value, found)))
}

fn with_score_field(value: Value, into: &mut DocBuf, key: &[u8]) {
    let Some(doc) = value.nested().filter(|_| value.tag != Tag::JavaScriptCodeWithScope) else {
        return into.push(key, value);
    };
    if is_score(doc) {
        return into.push(key, format!("${SCORE}"));
    }
    let mut copy = DocBuf::new();
    doc.iter().for_each(|(key, value)| with_score_field(value, &mut copy, key));
    into.push(key, Value { tag: value.tag, bytes: copy.as_doc().bytes() });
}

/// A tail that reads the text score from a field, for as long as that field cannot be seen.
fn carry_score(branch: ArrayBuf, rest: &[Doc]) -> Result<Split, &'static str> {
    let reads_score = |stage: &Doc| mentions((*stage).into(), &|value| value.as_doc().is_some_and(is_score));
    let Some(last) = rest.iter().rposition(reads_score) else {
        return Ok(Split::Tail { branch, tail: rest.iter().collect() });
    };
    let reads_root =
        |stage: &Doc| mentions((*stage).into(), &|value| matches!(value.as_str(), Some("$$ROOT" | "$$CURRENT")));
    let keeps_score = |stage: &Doc| {
        matches!(
            parts(*stage).0,
            b"$sort" | b"$skip" | b"$limit" | b"$match" | b"$addFields" | b"$set" | b"$unwind" | b"$lookup"
        )
    };
    if !rest[..last].iter().all(keeps_score) || rest[..=last].iter().any(reads_root) || parts(rest[last]).0 == b"$facet"
    {
        return Err(
            "a text score this late in the pipeline; copy it to a field with $addFields right after the $match",
        );
    }
    let mut tail = ArrayBuf::default();
    for stage in &rest[..=last] {
        let mut rewritten = DocBuf::new();
        match argument(Some(stage), "$sort") {
            Some(keys) => {
                let mut sort = DocBuf::new();
                keys.iter().for_each(|(key, how)| {
                    if how.as_doc().is_some_and(is_score) { sort.push(SCORE, -1) } else { sort.push(key, how) }
                });
                rewritten.push("$sort", sort);
            }
            None => stage.iter().for_each(|(name, value)| with_score_field(value, &mut rewritten, name)),
        }
        tail.push(rewritten);
    }
    tail.push(doc! { "$unset": SCORE });
    tail.extend(&rest[last + 1..]);
    Ok(Split::Tail { branch: branch.with(doc! { "$addFields": doc! { SCORE: doc! { "$meta": "textScore" } } }), tail })
}

/// If `stage` counts its input: the other fields of its one row, and the name of the count.
fn counter(stage: Doc) -> Option<(DocBuf, Vec<u8>)> {
    let is_name = |name: &[u8]| {
        !name.is_empty() && name != b"_id" && !name.starts_with(b"$") && !name.contains(&b'.') && !name.contains(&0)
    };
    match parts(stage) {
        (b"$count", name) if name.tag == Tag::String && is_name(name.text()) => {
            Some((DocBuf::new(), name.text().to_vec()))
        }
        (b"$group", group) => match group.as_doc()?.iter().collect::<Vec<_>>()[..] {
            [(b"_id", id), (field, sum)] if matches!(id.tag, Tag::Null | Tag::Int32) && is_name(field) => {
                (sum.as_doc()? == doc! { "$sum": 1 }.as_doc()).then(|| (doc! { "_id": id }, field.to_vec()))
            }
            _ => None,
        },
        _ => None,
    }
}

/// A `$group` for each period, and the stages that combine their rows, if every accumulator allows it.
fn partial_group(group: Doc) -> Option<(DocBuf, Vec<DocBuf>)> {
    let (mut partial, mut total, mut averages) =
        (doc! { "_id": group.get("_id")? }, doc! { "_id": "$_id" }, DocBuf::new());
    let mut counts = ArrayBuf::default();
    for (at, (field, accumulator)) in group.iter().filter(|(field, _)| *field != b"_id").enumerate() {
        let field = str::from_utf8(field)
            .ok()
            .filter(|field| !field.is_empty() && !field.starts_with('$') && !field.contains('.'))?;
        let (own, accumulator) = (format!("${field}"), accumulator.as_doc()?);
        match parts(accumulator) {
            (operator @ (b"$sum" | b"$min" | b"$max" | b"$first" | b"$last" | b"$count"), _) => {
                partial.push(field, accumulator);
                total.push(field, doc! { (if operator == b"$count" { b"$sum" } else { operator }): &own });
            }
            (b"$avg", input) if input.tag != Tag::Array => {
                let name = format!("__mongoroll_count{at}");
                let count = format!("${name}");
                partial.push(field, doc! { "$sum": input });
                partial
                    .push(&name, doc! { "$sum": doc! { "$cond": array![doc! { "$isNumber": array![input] }, 1, 0] } });
                total.extend([(field, doc! { "$sum": &own }), (&name, doc! { "$sum": &count })]);
                averages.push(
                    field,
                    doc! { "$cond": array![&count, doc! { "$divide": array![&own, &count] }, Value::NULL] },
                );
                counts.push(name);
            }
            _ => return None,
        }
    }
    let mut stages = vec![doc! { "$group": total }];
    if !counts.is_empty() {
        stages.extend([doc! { "$addFields": averages }, doc! { "$unset": counts }]);
    }
    Some((doc! { "$group": partial }, stages))
}
