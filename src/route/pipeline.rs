//! Splits an aggregation into what each period runs and what runs on their union.

use super::{Period, View};
use crate::{
    array, doc,
    value::{ArrayBuf, Doc, DocBuf, Tag, Value, path},
};

/// The field that carries a document's text score past a union, which drops the metadata.
const SCORE: &str = "__mongoroll_score";
/// A pipeline holds 200 stages on some builds, so larger unions are nested.
const UNION_WIDTH: usize = 40;

/// How the rows of several periods become the result.
pub enum Split {
    /// The proxy merges, skips and limits. `sort` is set if the periods' rows come sorted.
    Merge {
        branch: ArrayBuf,
        sort: Option<Sort>,
        window: Window,
    },
    /// Each period gives `{n}`. The result is `shape` with the sum, cut to the window, in `field`.
    Count {
        branch: ArrayBuf,
        window: Window,
        shape: DocBuf,
        field: Vec<u8>,
    },
    Server(Divided),
}

pub struct Sort {
    pub keys: DocBuf,
    /// It follows nothing but filters, so zones bound it and the server can tell its keys.
    pub is_on_stored_fields: bool,
    /// The rows that leave the branch still have the fields sorted by.
    pub survives: bool,
}

/// The server runs `tail` on the rows that `branch` gives in all periods.
pub struct Divided {
    pub branch: ArrayBuf,
    pub tail: ArrayBuf,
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

pub(super) fn argument<'a>(stage: Option<&Doc<'a>>, name: &str) -> Option<Doc<'a>> {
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

/// A pipeline in its parts: per-document stages, then perhaps a sort, a window and picks of fields.
struct Outline<'s, 'a> {
    head: &'s [Doc<'a>],
    /// All that follows the head.
    rest: &'s [Doc<'a>],
    sort: Option<Doc<'a>>,
    window: Window,
    picks: Vec<Doc<'a>>,
    /// What follows those.
    remainder: &'s [Doc<'a>],
}

impl<'s, 'a> Outline<'s, 'a> {
    fn of(stages: &'s [Doc<'a>]) -> Self {
        let near = usize::from(argument(stages.first(), "$geoNear").is_some());
        let (head, rest) =
            stages.split_at(near + stages[near..].iter().take_while(|stage| is_per_document(**stage)).count());
        let sort = argument(rest.first(), "$sort");
        let (mut window, mut picks, mut remainder) =
            (Window::default(), Vec::new(), &rest[usize::from(sort.is_some())..]);
        while let [stage, later @ ..] = remainder {
            match window.then(*stage) {
                Some(narrower) => window = narrower,
                None if only_picks(*stage) => picks.push(*stage),
                None => break,
            }
            remainder = later;
        }
        Outline { head, rest, sort, window, picks, remainder }
    }

    /// Whether the rows must come nearest first.
    fn is_by_distance(&self) -> bool {
        self.sort.is_none() && argument(self.head.first(), "$geoNear").is_some()
    }

    /// The head, and the first rows of its order if the window ends.
    fn branch(&self, sorted: bool) -> ArrayBuf {
        let limit = self.window.end().map(|end| doc! { "$limit": end.max(1) });
        let sort = self.sort.filter(|_| sorted || limit.is_some()).map(|sort| doc! { "$sort": sort });
        self.head.iter().collect::<ArrayBuf>().with(sort).with(limit)
    }
}

/// Whether a stage that only picks fields lets a top-level field through whole.
fn keeps(pick: Doc, field: &[u8]) -> bool {
    let (name, fields) = parts(pick);
    let touches = |path: &[u8]| path::overlap(path, field);
    let Some(fields) = fields.as_doc().filter(|_| name == b"$project") else {
        return !fields
            .as_array()
            .map_or(touches(fields.text()), |paths| paths.values().any(|path| touches(path.text())));
    };
    match fields.iter().find(|(path, _)| touches(path)) {
        Some((path, how)) => path == field && how.as_doc().is_none() && how.is_truthy(),
        None => field == b"_id" || !fields.values().any(Value::is_truthy),
    }
}

/// `collated` says whether strings sort by a collation. The error names what cannot be split.
pub fn split(stages: &[Doc], collated: bool) -> Result<Split, &'static str> {
    let outline = Outline::of(stages);
    let Outline { window, picks, .. } = &outline;
    let sort = outline.sort.map(|keys| Sort {
        keys: keys.to_buf(),
        is_on_stored_fields: outline.head.iter().all(|stage| parts(*stage).0 == b"$match"),
        survives: keys.iter().all(|(field, _)| picks.iter().all(|pick| keeps(*pick, field))),
    });
    // After any other stage than a filter, the server gives `{$meta: "sortKey"}` as an empty array.
    let has_keys =
        |sort: &Sort| sort.is_on_stored_fields || (sort.survives && !collated && is_plain_sort(sort.keys.as_doc()));
    match outline.remainder {
        _ if outline.is_by_distance() => {}
        [] if sort.as_ref().is_none_or(has_keys) => {
            let mut branch = outline.branch(true);
            branch.extend(picks);
            return Ok(Split::Merge { branch, sort, window: *window });
        }
        [last] if sort.is_none() && picks.is_empty() => {
            if let Some((shape, field)) = counter(*last) {
                let branch = outline.branch(false).with(doc! { "$count": "n" });
                return Ok(Split::Count { branch, window: *window, shape, field });
            }
        }
        _ => {}
    }
    divide(stages).map(Split::Server)
}

/// Whether a sort is on top-level fields, so that a row's keys can be read off it.
pub fn is_plain_sort(sort: Doc) -> bool {
    sort.iter().all(|(path, direction)| !path.contains(&b'.') && direction.as_f64().is_some())
}

/// Leaves to each period as much as can be done there. The error names what cannot be divided.
pub fn divide(stages: &[Doc]) -> Result<Divided, &'static str> {
    let outline = Outline::of(stages);
    let (branch, rest) = (outline.branch(false), outline.rest);
    if outline.is_by_distance() {
        let branch = branch.with(doc! { "$addFields": doc! { SCORE: doc! { "$meta": "geoNearDistance" } } });
        let mut tail = array![doc! { "$sort": doc! { SCORE: 1 } }, doc! { "$unset": SCORE }];
        tail.extend(rest);
        return Ok(Divided { branch, tail });
    }
    if let Some((partial, total)) = argument(rest.first(), "$group").and_then(partial_group) {
        let tail = total.into_iter().chain(rest[1..].iter().map(|stage| stage.to_buf())).collect();
        return Ok(Divided { branch: branch.with(partial), tail });
    }
    carry_score(branch, rest)
}

fn is_score(doc: Doc) -> bool {
    doc.str("$meta") == Some("textScore")
}

pub(super) fn mentions(value: Value, found: &impl Fn(Value) -> bool) -> bool {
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
fn carry_score(branch: ArrayBuf, rest: &[Doc]) -> Result<Divided, &'static str> {
    let reads_score = |stage: &Doc| mentions((*stage).into(), &|value| value.as_doc().is_some_and(is_score));
    let Some(last) = rest.iter().rposition(reads_score) else {
        return Ok(Divided { branch, tail: rest.iter().collect() });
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
    Ok(Divided { branch: branch.with(doc! { "$addFields": doc! { SCORE: doc! { "$meta": "textScore" } } }), tail })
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
