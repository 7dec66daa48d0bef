//! Splits an aggregation into what each period runs and what runs on their union.

use super::{Partial, Window, argument, group::counter, mentions, parts, read_metadata, reads_root, removing, union};
use crate::{
    array, doc,
    model::Period,
    plan::{Routing, order::Order},
    upstream::Capabilities,
    value::{ArrayBuf, Doc, DocBuf, Tag, Value, ValueBuf, path},
};

/// The most stages that one is moved past.
const HOIST: usize = 32;
/// The field that carries a document's text score or distance past a union, which drops the metadata.
const SCORE: &str = "__mongoroll_score";
/// The stages that leave [`SCORE`] in each document.
const KEEP_SCORE: [&[u8]; 8] =
    [b"$sort", b"$skip", b"$limit", b"$match", b"$addFields", b"$set", b"$unwind", b"$lookup"];
const TOO_LATE: &str =
    "a text score this late in the pipeline; copy it to a field with $addFields right after the $match";

/// How the rows of several periods become the result.
#[derive(Debug, PartialEq)]
pub enum Split {
    /// The proxy merges, skips and limits. `order` is set if the periods' rows come sorted.
    Merge { branch: ArrayBuf, order: Option<Order>, window: Window },
    /// Each period gives `{n}`, and the window cuts the sum. `row` has the other fields of the result, and the name of its count.
    Count { branch: ArrayBuf, window: Window, row: (DocBuf, Vec<u8>) },
    /// Each period gives partial results, such as its own groups.
    Partial(Partial),
    /// Only the server can run the later stages.
    Server(Divided),
}

/// The server runs `tail` on the rows that `branch` gives in all periods.
#[derive(Debug, PartialEq)]
pub struct Divided {
    pub branch: ArrayBuf,
    pub tail: ArrayBuf,
}

impl Divided {
    /// The whole pipeline, to be run on the first of `periods`.
    pub fn on_union(&self, routing: &Routing, periods: &[&Period]) -> ArrayBuf {
        union(routing, periods, &self.branch).and(self.tail.as_doc().values())
    }
}

/// Whether a stage gives one row for each that it gets, so that a skip or limit may go before it.
fn is_one_to_one(name: &[u8]) -> bool {
    matches!(name, b"$set" | b"$addFields" | b"$project" | b"$unset" | b"$lookup")
}

pub(super) fn is_per_document(stage: Doc) -> bool {
    let name = parts(stage).0;
    is_one_to_one(name)
        || matches!(name, b"$match" | b"$unwind" | b"$replaceRoot" | b"$replaceWith" | b"$redact" | b"$graphLookup")
}

/// Whether a stage only picks fields. It cannot fail, so it may run on rows that are then cut.
fn only_picks(stage: Doc) -> bool {
    let is_pick = |value: Value| value.is_switch() || is_score(value);
    match parts(stage) {
        (b"$project", fields) => fields.as_doc().is_some_and(|fields| fields.values().all(is_pick)),
        (name, _) => name == b"$unset",
    }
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
        let unsets = |paths: Doc| paths.values().any(|path| touches(path.text()));
        return !fields.as_array().map_or(touches(fields.text()), unsets);
    };
    match fields.iter().find(|(path, _)| touches(path)) {
        Some((path, how)) => path == field && how.as_doc().is_none() && how.is_truthy(),
        None => field == b"_id" || !fields.values().any(Value::is_truthy),
    }
}

/// Whether a filter on a top-level field gives the same before `stage` as after it.
pub fn leaves_alone(stage: Doc, field: &[u8]) -> bool {
    match parts(stage) {
        (b"$match" | b"$sort", _) => true,
        (b"$set" | b"$addFields", fields) => {
            fields.as_doc().is_some_and(|fields| fields.iter().all(|(path, _)| !path::overlap(path, field)))
        }
        _ => only_picks(stage) && keeps(stage, field),
    }
}

/// `stages` with filters before the sort that they follow, and limits before stages that give one
/// row for each. The server does the same, and each period can then stop early.
pub fn hoisted<'a>(stages: &[Doc<'a>]) -> Vec<Doc<'a>> {
    let mut ordered: Vec<Doc> = Vec::with_capacity(stages.len());
    for &stage in stages {
        let passes = |earlier: &&Doc| match (parts(stage), parts(**earlier).0) {
            ((b"$match", filter), b"$sort") => filter.as_doc().is_some_and(|filter| !filter.has("$text")),
            ((b"$limit" | b"$skip", _), name) => is_one_to_one(name),
            _ => false,
        };
        let passed = ordered.iter().rev().take(HOIST).take_while(passes).count();
        ordered.insert(ordered.len() - passed, stage);
    }
    ordered
}

/// `collated` says whether strings sort by a collation. A server that lacks sort keys also keeps an order only if
/// `$sort` is the last stage. The error names what cannot be split.
pub fn split(stages: &[Doc], collated: bool, can: &Capabilities) -> Result<Split, &'static str> {
    let (outline, has_sort_keys) = (Outline::of(stages), can.has_sort_keys());
    let Outline { window, picks, sort, .. } = &outline;
    let order = sort.map(|keys| {
        let rows_keep_keys = keys.iter().all(|(field, _)| picks.iter().all(|pick| keeps(*pick, field)));
        let mut order = Order::new(keys, collated, rows_keep_keys);
        order.is_on_stored_fields = outline.head.iter().all(|stage| parts(*stage).0 == b"$match");
        order
    });
    // After any other stage than a filter, the server gives `{$meta: "sortKey"}` as an empty array.
    let can_merge = |order: &Order| !order.is_keyed || (has_sort_keys && order.is_on_stored_fields);
    match outline.remainder {
        _ if outline.is_by_distance() => {}
        [] if order.as_ref().is_none_or(can_merge) => {
            let mut branch = outline.branch(true).and(picks);
            let is_sort_last = picks.is_empty() && window.end().is_none();
            branch.push(sort.filter(|_| !has_sort_keys && !is_sort_last).map(|sort| doc! { "$sort": sort }));
            let metadata = order.as_ref().and_then(|order| order.metadata);
            branch.push(metadata.map(|key| doc! { "$addFields": doc! { (Order::KEY): doc! { "$meta": key } } }));
            return Ok(Split::Merge { branch, order, window: *window });
        }
        [last] if sort.is_none() && picks.is_empty() && !(can.gives_zero_counts() && last.has("$count")) => {
            if let Some(row) = counter(*last) {
                let branch = outline.branch(false).with(doc! { "$count": "n" });
                return Ok(Split::Count { branch, window: *window, row });
            }
        }
        _ => {}
    }
    match Partial::of(stages, collated, can) {
        Some(partial) => Ok(Split::Partial(partial)),
        None => divide(stages, can).map(Split::Server),
    }
}

/// How many of `stages` pick at most `most` documents, as they are stored or in the order of `field`. None if the
/// pipeline starts otherwise, or if its later stages need more of a document than its fields.
pub fn first_rows(stages: &[Doc], field: &str, most: i64) -> Option<usize> {
    let Outline { head, sort, window, remainder, .. } = Outline::of(stages);
    let is_by_field = sort.is_none_or(|sort| sort.first().is_some_and(|(first, _)| first == field.as_bytes()));
    let only_filters = head.iter().all(|stage| parts(*stage).0 == b"$match");
    let is_few = window.end().is_some_and(|end| end <= most);
    (is_few && is_by_field && only_filters && !read_metadata(remainder)).then_some(stages.len() - remainder.len())
}

/// Leaves to each period as much as can be done there. The error names what cannot be divided.
pub fn divide(stages: &[Doc], can: &Capabilities) -> Result<Divided, &'static str> {
    if let Some(Partial { branch, combine }) = Partial::of(stages, true, can)
        && combine.suits_a_union()
    {
        return Ok(Divided { branch, tail: combine.stages() });
    }
    let outline = Outline::of(stages);
    let (branch, rest) = (outline.branch(false), outline.rest);
    if outline.is_by_distance() {
        let branch = branch.with(doc! { "$addFields": doc! { SCORE: doc! { "$meta": "geoNearDistance" } } });
        let tail = array![doc! { "$sort": doc! { SCORE: 1 } }, removing([SCORE])].and(rest);
        return Ok(Divided { branch, tail });
    }
    carry_score(branch, rest)
}

fn is_score(value: Value) -> bool {
    value.as_doc().is_some_and(|doc| doc.str("$meta") == Some("textScore"))
}

fn with_score_field(value: Value, into: &mut DocBuf, key: &[u8]) {
    let Some(doc) = value.nested().filter(|_| value.tag != Tag::JavaScriptCodeWithScope) else {
        return into.push(key, value);
    };
    if is_score(value) {
        return into.push(key, format!("${SCORE}"));
    }
    let mut copy = DocBuf::new();
    doc.iter().for_each(|(key, value)| with_score_field(value, &mut copy, key));
    into.push(key, Value { tag: value.tag, bytes: copy.as_doc().bytes() });
}

/// Carries a text score past a union: the tail reads it from a field, for as long as that field cannot be seen.
fn carry_score(branch: ArrayBuf, rest: &[Doc]) -> Result<Divided, &'static str> {
    // A pipeline inside a stage has its own score.
    let reads_score =
        |stage: &Doc| !matches!(parts(*stage).0, b"$lookup" | b"$unionWith") && mentions((*stage).into(), &is_score);
    let Some(last) = rest.iter().rposition(reads_score) else {
        return Ok(Divided { branch, tail: rest.iter().collect() });
    };
    let keeps_score = rest[..last].iter().all(|stage| KEEP_SCORE.contains(&parts(*stage).0));
    if !keeps_score || rest[..=last].iter().copied().any(reads_root) || parts(rest[last]).0 == b"$facet" {
        return Err(TOO_LATE);
    }
    let descending = ValueBuf::new(-1);
    let sort_key = |(key, how)| if is_score(how) { (SCORE.as_bytes(), descending.as_value()) } else { (key, how) };
    let mut tail = ArrayBuf::default();
    for stage in &rest[..=last] {
        let mut rewritten = DocBuf::new();
        match argument(Some(stage), "$sort") {
            Some(keys) => rewritten.push("$sort", keys.iter().map(sort_key).collect::<DocBuf>()),
            None if !reads_score(stage) => rewritten = stage.to_buf(),
            None => stage.iter().for_each(|(name, value)| with_score_field(value, &mut rewritten, name)),
        }
        tail.push(rewritten);
    }
    let tail = tail.with(removing([SCORE])).and(&rest[last + 1..]);
    Ok(Divided { branch: branch.with(doc! { "$addFields": doc! { SCORE: doc! { "$meta": "textScore" } } }), tail })
}
