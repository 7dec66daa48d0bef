//! Pipelines that read other collections: `$lookup`, `$unionWith`, `$graphLookup` and views.

use std::collections::HashMap;

use super::{Divided, argument, from_rows, parts, reads_root};
use crate::{
    array, doc,
    model::Period,
    plan::{Context, Planned, Routing, Selector, UnionFor, context::most_branches, pipeline},
    value::{ArrayBuf, Doc, DocBuf, Value, path},
    wire::MAX_DOCUMENT,
};

/// The server's own limit on views and on pipelines within pipelines.
const MAX_NESTING: usize = 20;
const TOO_LARGE: &str = "a pipeline that exceeds 12 MB once it is repeated for each period; nest it less deeply, or \
                         narrow it by time";
const LOOKUP_IN_FACET: &str =
    "a $lookup that sorts, limits or groups, inside $facet in a transaction; move it out of the $facet";
const ROWS: &str = "mongoroll_rows";

#[derive(Clone, Copy)]
struct Nesting<'a> {
    context: Context<'a>,
    /// How many more levels are allowed.
    left: usize,
    in_facet: bool,
}

/// Stages that read a collection's search indexes, which its periods do not have.
const SEARCHES: [&str; 7] =
    ["$search", "$searchBeta", "$searchMeta", "$vectorSearch", "$rankFusion", "$scoreFusion", "$listSearchIndexes"];

/// Refuses the stages that cannot run on the periods of a rolling collection.
fn check_runs_on_periods(stages: &[Doc]) -> Planned<()> {
    let mut names = stages.iter().map(|stage| str::from_utf8(parts(*stage).0).unwrap_or_default());
    let Some(name) = names.find(|name| SEARCHES.contains(name)) else { return Ok(()) };
    Err(format!(
        "{name}, which needs all documents in one collection; keep what is searched in a plain collection, or make this \
         one plain with `mongoroll unroll`"
    ))
}

/// The collection that a stage reads, and the pipeline that it runs there.
fn source_of(stage: Doc<'_>) -> Option<(&str, Doc<'_>)> {
    let (name, spec) = parts(stage);
    let inner = spec.as_doc().map_or(Doc::EMPTY, |spec| spec.array("pipeline"));
    let collection = match name {
        b"$unionWith" => spec.as_str().or_else(|| spec.as_doc()?.str("coll")),
        b"$lookup" | b"$graphLookup" => spec.as_doc()?.str("from"),
        _ => return None,
    };
    Some((collection.unwrap_or_default(), inner))
}

/// Every collection that `stages` read, at any depth.
pub fn named_in(stages: Doc<'_>) -> Vec<&str> {
    readers_in(stages).into_iter().filter_map(source_of).map(|(name, _)| name).collect()
}

/// Each `$collStats` or `$indexStats` that starts a pipeline within `stages`, with the collection that it describes.
pub fn nested_statistics(stages: Doc<'_>) -> impl Iterator<Item = (&str, Doc<'_>)> {
    let sources = readers_in(stages).into_iter().filter_map(source_of);
    let firsts = sources.filter_map(|(name, inner)| Some((name, inner.docs().next()?)));
    firsts.filter(|(_, first)| pipeline::is_statistics(*first))
}

/// The stages that have a [`source_of`], at any depth.
pub(super) fn readers_in(stages: Doc<'_>) -> Vec<Doc<'_>> {
    let mut readers = Vec::new();
    let mut pending = vec![stages];
    while let Some(stages) = pending.pop() {
        for stage in stages.docs() {
            if let Some((_, inner)) = source_of(stage) {
                readers.push(stage);
                pending.push(inner);
            }
            pending
                .extend(argument(Some(&stage), "$facet").into_iter().flat_map(Doc::values).filter_map(Value::as_array));
        }
    }
    readers
}

/// The rolling collections and the views over them that one request reads, by name.
#[derive(Default)]
pub struct Sources {
    pub rolling: HashMap<String, Routing>,
    /// Each view's `viewOn`, `pipeline` and `collation`.
    pub views: HashMap<String, DocBuf>,
    /// The rows of each of the [`nested_statistics`] of rolling collections: the collection, the stage and the sums.
    pub statistics: Vec<(String, DocBuf, ArrayBuf)>,
    /// That under which the request runs, if it has [`Sources::searches`].
    pub collation: Option<DocBuf>,
}

impl Sources {
    pub fn has(&self, name: &str) -> bool {
        self.rolling.contains_key(name) || self.views.contains_key(name)
    }

    /// `pipeline`, and those of the views.
    pub fn pipelines<'s>(&'s self, pipeline: Doc<'s>) -> impl Iterator<Item = Doc<'s>> {
        self.views.values().map(|view| view.as_doc().array("pipeline")).chain([pipeline])
    }

    /// The collection under all views of that name, and the stages that they put before a reader's.
    pub fn expand<'s>(&'s self, mut name: &'s str) -> (&'s str, Vec<Doc<'s>>) {
        let mut stages = Vec::new();
        for _ in 0..MAX_NESTING {
            let Some(view) = self.views.get(name).map(DocBuf::as_doc) else { break };
            stages.splice(0..0, view.array("pipeline").docs());
            name = view.str("viewOn").unwrap_or_default();
        }
        (name, stages)
    }

    /// `stages` that run on `root`, reading the live documents of all periods wherever they name a rolling collection.
    pub fn rewrite(&self, root: &str, stages: &[Doc], context: Context) -> Planned<ArrayBuf> {
        if self.rolling.contains_key(root) {
            check_runs_on_periods(stages)?;
        }
        self.rewrite_within(stages, Nesting { context, left: 2 * MAX_NESTING, in_facet: false })
    }

    fn rewrite_within(&self, stages: &[Doc], nesting: Nesting) -> Planned<ArrayBuf> {
        let left = nesting.left.checked_sub(1).ok_or("pipelines or views nested more than 40 deep")?;
        let nesting = Nesting { left, ..nesting };
        let reads_ours =
            |(name, inner): &(&str, Doc)| self.has(name) || named_in(*inner).iter().any(|name| self.has(name));
        let mut rewritten = ArrayBuf::default();
        for stage in pipeline::hoisted(stages) {
            if rewritten.size() > MAX_DOCUMENT {
                return Err(TOO_LARGE.into());
            }
            if let Some(facets) = argument(Some(&stage), "$facet") {
                let mut all = DocBuf::new();
                for (name, facet) in facets.iter() {
                    let stages: Vec<_> = facet.as_array().unwrap_or(Doc::EMPTY).docs().collect();
                    all.push(name, self.rewrite_within(&stages, Nesting { in_facet: true, ..nesting })?);
                }
                rewritten.push(doc! { "$facet": all });
            } else if let Some((name, inner)) = source_of(stage).filter(reads_ours) {
                rewritten.extend(self.rewrite_reader(stage, name, inner, nesting)?);
            } else {
                rewritten.push(stage);
            }
        }
        Ok(rewritten)
    }

    fn rewrite_reader(&self, stage: Doc, name: &str, inner: Doc, nesting: Nesting) -> Planned<Vec<DocBuf>> {
        if let Some(options) = argument(Some(&stage), "$graphLookup") {
            return Ok(vec![self.rewrite_search(options, nesting.context)?]);
        }
        let (kind, spec) = parts(stage);
        let mut spec = spec.as_doc().unwrap_or(Doc::EMPTY).without(&["from", "coll", "pipeline"]);
        let (root, mut stages) = self.expand(name);
        // The join must come after a view's own stages, where the server would put it before them.
        let foreign = spec.as_doc().str("foreignField").filter(|_| kind == b"$lookup").map(path::root);
        let is_reshaped =
            foreign.is_some_and(|field| !stages.iter().all(|stage| pipeline::leaves_alone(*stage, field.as_bytes())));
        let join = if is_reshaped { explicit_join(&mut spec)? } else { None };
        stages.extend(join.as_ref().map(DocBuf::as_doc));
        stages.extend(inner.docs());
        if self.rolling.contains_key(root) {
            check_runs_on_periods(&stages)?;
        }
        let stages = self.rewrite_within(&stages, nesting)?;
        let key = if kind == b"$unionWith" { "coll" } else { "from" };
        let reading = |collection: &str, stages: ArrayBuf| {
            let from = doc! { key: (!collection.is_empty()).then_some(collection) };
            doc! { kind: from.and(spec.as_doc()).with("pipeline", stages) }
        };
        let Some(routing) = self.rolling.get(root) else { return Ok(vec![reading(root, stages)]) };

        if !nesting.context.can.has_unions() {
            return Err("a $lookup from it before Amazon DocumentDB 8.0.3; read it with a query of its own".into());
        }
        let list: Vec<_> = stages.as_doc().docs().collect();
        if let Some(stages) = self.summed(root, &list).or_else(|| pipeline::cached_plans(routing, &list)) {
            if spec.as_doc().has("localField") {
                return Err("a $lookup of its statistics with `localField`; join with `let` and a $match".into());
            }
            return Ok(vec![reading(root, stages)]);
        }
        // The collation is the outer pipeline's, so strings prune nothing.
        let filter = pipeline::leading_filter(&list);
        let periods = routing.candidates(&Selector::new(&routing.layout, filter.as_doc(), Some(Doc::EMPTY)));
        if let [only] = periods[..] {
            return Ok(vec![reading(&only.name, pipeline::on_live(routing, only, stages.as_doc()))]);
        }
        let divided = pipeline::divide(&list, nesting.context.can)?;
        let branch_size = divided.branch.size();
        if periods.len() > most_branches(branch_size) {
            return Err(TOO_LARGE.into());
        }
        let width = nesting.context.union_width(UnionFor::LaterStages, &routing.layout, Doc::EMPTY, branch_size);
        // `localField` would filter only the first period of a union.
        if kind == b"$unionWith" || (width >= periods.len() && !spec.as_doc().has("localField")) {
            return Ok(vec![reading(&periods[0].name, divided.on_union(routing, &periods))]);
        }
        lookup_in_each(routing, &periods, spec.as_doc(), divided, nesting)
    }

    /// `stages` on the summed statistics of `collection`, if their first asks for those.
    fn summed(&self, collection: &str, stages: &[Doc]) -> Option<ArrayBuf> {
        let (first, later) = stages.split_first()?;
        let (.., rows) =
            self.statistics.iter().find(|(name, stage, _)| name == collection && stage.as_doc() == *first)?;
        Some(from_rows(doc! { "$literal": rows }).and(later))
    }
}

/// The stages that do the work of one `$lookup` with a `$lookup` for each period, and then join their matches.
fn lookup_in_each(
    routing: &Routing,
    periods: &[&Period],
    spec: Doc,
    divided: Divided,
    nesting: Nesting,
) -> Planned<Vec<DocBuf>> {
    let (Divided { branch, tail }, variables) = (divided, spec.doc("let").unwrap_or(Doc::EMPTY));
    if reads_root(variables) {
        return Err("a $lookup with both `localField` and $$ROOT in `let`; name the fields that it needs".into());
    }
    let fields: Vec<_> = (0..periods.len()).map(|at| format!("__{ROWS}{at}")).collect();
    let one = |(period, field): (&&Period, &String)| {
        let is_plain_join = spec.has("localField") && !spec.has("let") && branch.is_empty();
        let needs_stages = !is_plain_join || routing.expired(period).is_some();
        let stages = needs_stages.then(|| pipeline::on_live(routing, period, branch.as_doc()));
        (needs_stages, doc! { "$lookup": spec.set("as", field).with("from", &period.name).with("pipeline", stages) })
    };
    let mut lookups: Vec<_> = periods.iter().zip(&fields).map(one).collect();
    // The server joins several times as fast without a pipeline, up to the first `$lookup` that has one.
    lookups.sort_by_key(|(needs_stages, _)| *needs_stages);
    let mut lookups: Vec<_> = lookups.into_iter().map(|(_, lookup)| lookup).collect();
    let rows = doc! { "$concatArrays": fields.iter().map(|field| format!("${field}")).collect::<ArrayBuf>() };
    if let Some(target) = spec.str("as").filter(|target| tail.is_empty() && !target.contains('.')) {
        lookups.push(doc! { "$addFields": doc! { target: rows } });
    } else {
        let (variable, one) = (format!("$${ROWS}"), doc! { "$limit": 1 });
        let stages = match nesting.in_facet {
            false => from_rows(variable),
            true if nesting.context.in_transaction => return Err(LOOKUP_IN_FACET.into()),
            // No $facet may stand in another. If there are rows, some period has a document to put them on.
            true => pipeline::with_rows(pipeline::union(routing, periods, &array![&one]).with(&one), variable),
        };
        let lookup = doc! { "from": &periods[0].name, "as": spec.get("as"), "let": variables.set(ROWS, rows) };
        lookups.push(doc! { "$lookup": lookup.with("pipeline", stages.and(tail.as_doc().values())) });
    }
    lookups.push(pipeline::removing(&fields));
    Ok(lookups)
}

/// Takes `localField` and `foreignField` out of a `$lookup`, and gives the stage that does their work.
fn explicit_join(spec: &mut DocBuf) -> Planned<Option<DocBuf>> {
    let Some((local, foreign)) = spec.as_doc().str("localField").zip(spec.as_doc().str("foreignField")) else {
        return Ok(None);
    };
    if [local, foreign].iter().any(|path| path::has_position(path) || path.matches('.').count() > 1) {
        return Err("a $lookup from a view that computes the joined field, by a path with a position or of three \
                    parts; $set it to a top-level field first"
            .into());
    }
    let listed = |value: &str| {
        let alone = array![doc! { "$ifNull": array![value, Value::NULL] }];
        doc! { "$cond": array![doc! { "$isArray": array![value] }, value, alone] }
    };
    let values = |path: &str| {
        let list = listed(&format!("${path}"));
        // A path through an array of documents that hold arrays gives a list of lists.
        let flat = doc! { "$concatArrays": array!["$$value", listed("$$this")] };
        let flattened = doc! { "$reduce": doc! { "input": &list, "initialValue": array![], "in": flat } };
        if path.contains('.') { flattened } else { list }
    };
    let shared = doc! { "$setIntersection": array![format!("$${ROWS}_key"), values(foreign)] };
    let variables = spec.as_doc().doc("let").unwrap_or(Doc::EMPTY).set(format!("{ROWS}_key"), values(local));
    *spec = spec.as_doc().without(&["localField", "foreignField", "let"]).with("let", variables);
    Ok(Some(doc! { "$match": doc! { "$expr": doc! { "$gt": array![doc! { "$size": shared }, 0] } } }))
}
