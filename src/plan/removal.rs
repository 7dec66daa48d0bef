//! The commands that remove documents which have been read, and the searches by which a delete finds what no client
//! can see: expired documents that are still on disk, and old versions.

use super::{Planned, Selector, WriteContext, delete_events, statement::can_go_by_id, uses_operator};
use crate::{
    array, doc,
    model::{Contents, Events, Period},
    upstream::Capabilities,
    value::filter::{both, by_ids},
    value::{ArrayBuf, Doc, DocBuf, Value},
};

/// Documents removed with one command.
pub const ERASURE_BATCH: usize = 1000;
const ROW: &str = "__mongoroll_row";
/// The field in which a row that was set aside gives the `_id` of its document.
const OWNER: &str = "owner";

/// A filter for the documents that are just like one of `docs`. The server hashes such a list.
pub fn one_of<'a>(docs: impl Iterator<Item = Doc<'a>>) -> DocBuf {
    let place = doc! { "$indexOfArray": array![doc! { "$literal": docs.collect::<ArrayBuf>() }, "$$ROOT"] };
    doc! { "$expr": doc! { "$gte": array![place, 0] } }
}

/// The deletion of documents that have been read, to be run in one transaction where there are such.
pub struct Removal {
    /// The command that stores the documents elsewhere first.
    copy: Option<DocBuf>,
    collection: String,
    filter: DocBuf,
    variables: Option<DocBuf>,
    /// How many documents it copies, if it does. The transaction is given up unless just so many go.
    pub copies: Option<usize>,
}

impl Removal {
    /// Deletes those of `rows` that still match `guard`, which may use `variables` and must need no index of its own.
    pub fn new<'a>(collection: &str, rows: impl Iterator<Item = Doc<'a>>, guard: Doc, variables: Doc) -> Self {
        let filter = both(by_ids(rows).as_doc(), Some(guard));
        let variables = (!variables.is_empty()).then(|| variables.to_buf());
        Removal { copy: None, collection: collection.to_owned(), filter, variables, copies: None }
    }

    /// The last command deletes. Without the hint, the server may take the guard's time index for each batch of `_id`s,
    /// and so examine all that has expired again and again.
    pub fn commands(&self, can: &Capabilities) -> Vec<DocBuf> {
        let entry = doc! { "q": &self.filter, "limit": 0, "hint": can.takes_delete_hints().then(|| doc! { "_id": 1 }) };
        let delete = doc! { "delete": &self.collection, "deletes": array![entry], "let": &self.variables };
        self.copy.iter().cloned().chain([delete]).collect()
    }

    /// Deletes whole documents. One that has changed since it was read stays, as does another that has got its `_id`.
    pub fn exactly<'a>(collection: &str, docs: impl Iterator<Item = Doc<'a>> + Clone) -> Self {
        Removal::new(collection, docs.clone(), one_of(docs).as_doc(), Doc::EMPTY)
    }

    /// The same, after the command `copy` has stored them elsewhere.
    pub fn after<'a>(copy: DocBuf, collection: &str, docs: impl Iterator<Item = Doc<'a>> + Clone) -> Self {
        Removal { copy: Some(copy), copies: Some(docs.clone().count()), ..Removal::exactly(collection, docs) }
    }

    /// Takes the first of `docs` to the collection `aside`.
    pub fn to_aside<'a>(collection: &str, docs: impl Iterator<Item = Doc<'a>> + Clone, aside: &str) -> Self {
        let rows = Contents::set_aside(docs.clone());
        Removal::after(doc! { "insert": aside, "documents": &rows }, collection, docs.take(rows.len()))
    }
}

/// The search of one collection.
#[derive(Debug, PartialEq)]
pub struct ErasurePlan<'a> {
    pub collection: &'a str,
    /// The period that must be writable meanwhile.
    pub period: &'a Period,
    /// Opens a cursor on the rows to delete.
    pub search: DocBuf,
    /// What must still be true of a row when it is deleted.
    pub guard: DocBuf,
    pub events: Events,
}

/// The `_id` of the document that a row of [`ErasurePlan::search`] stands for.
pub fn owner_of(row: Doc<'_>) -> Option<Value<'_>> {
    row.get(OWNER).or(row.get("_id"))
}

/// Whether anything that has expired can still be on disk.
pub(super) fn has_hidden_documents(cx: WriteContext) -> bool {
    let may_have_expired = |period| cx.routing.expired(period).is_some();
    cx.current.aside.is_some() || !cx.current.retired.is_empty() || cx.layout().periods.iter().any(may_have_expired)
}

impl<'a> ErasurePlan<'a> {
    /// The searches for the hidden matches of `filter`, under the collation and `let` in `options`.
    pub fn all(cx: WriteContext<'a>, filter: Doc, options: Doc) -> Planned<Vec<Self>> {
        // Amazon DocumentDB has no `getMore` in a transaction.
        let batch = if cx.in_transaction { i32::MAX as usize } else { ERASURE_BATCH };
        // The delete goes by the `_id` index, which these would rule out. No client can change a hidden document.
        let can_repeat = can_go_by_id(filter, options);
        let find = |collection: &'a str, period, expired: Option<Doc>, events| {
            let find = doc! { "find": collection, "filter": both(filter, expired), "projection": doc! { "_id": 1 } };
            let guard = both(if can_repeat { filter } else { Doc::EMPTY }, expired);
            ErasurePlan { collection, period, search: find.with("batchSize", batch).and(options), guard, events }
        };
        let (selector, open) = (Selector::new(cx.layout(), filter, options.doc("collation")), cx.layout().open());
        let mut plans = Vec::new();
        for period in cx.layout().periods.iter().filter(|period| selector.reaches(cx.routing, period)) {
            let Some(expired) = cx.routing.expired(period) else { continue };
            for (part, events) in delete_events::split(cx.current, &period.name, expired.as_doc()) {
                plans.push(find(&period.name, period, Some(part.as_doc()), events));
            }
        }
        // Retired collections wait to be archived or dropped, and also hold copies of survivors.
        let mut asides: Vec<_> = cx.current.aside.iter().map(|aside| &aside.name).collect();
        for retired in cx.current.retired.iter().filter(|retired| cx.layout().period(&retired.name).is_none()) {
            match retired.contents {
                Some(Contents::SetAside) => asides.push(&retired.name),
                Some(_) => plans.push(find(&retired.name, open, None, Events::Hidden)),
                None => {}
            }
        }
        for collection in asides {
            if uses_operator(filter, &["$text", "$where"]) {
                return Err("deleteMany by $text or $where while expired documents are set aside; find the _ids, and delete by those".into());
            }
            let unwrapped = doc! { "$mergeObjects": array![format!("${}", Contents::SET_ASIDE), doc! { ROW: "$_id" }] };
            let stages = array![
                doc! { "$replaceRoot": doc! { "newRoot": unwrapped } },
                doc! { "$match": filter },
                doc! { "$project": doc! { "_id": format!("${ROW}"), OWNER: "$_id" } },
            ];
            let options = options.set("collation", options.doc("collation").or(cx.current.template.collation()));
            let search = doc! { "aggregate": collection, "pipeline": stages, "cursor": doc! { "batchSize": batch } };
            let search = search.and(options.as_doc());
            plans.push(ErasurePlan { collection, period: open, search, guard: doc! {}, events: Events::Hidden });
        }
        Ok(plans)
    }

    /// The search, cut short at its first row.
    pub fn first_look(&self) -> DocBuf {
        let search = self.search.as_doc();
        match search.has("find") {
            true => search.to_buf().with("limit", 1),
            false => search.set("pipeline", array![].and(search.array("pipeline").values()).with(doc! { "$limit": 1 })),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::target::testing::Scene;

    #[test]
    fn only_periods_that_may_hide_a_match_are_searched() {
        let (any, collated) = (doc! { "n": 1 }, doc! { "collation": doc! { "locale": "en" } });
        // The collections, and whether the delete tests the filter again.
        for (words, filter, options, collections, repeats) in [
            ("", &any, doc! {}, vec!["p2"], true),
            ("expired", &any, doc! {}, vec!["p0", "p1", "p2"], true),
            ("lineage", &doc! { "_id": 150, "n": 1 }, doc! {}, vec!["p1", "p2"], true),
            ("", &any, collated, vec!["p2"], false),
            ("", &any.clone().with("$text", doc! { "$search": "a" }), doc! {}, vec!["p2"], false),
        ] {
            let scene = Scene::new(words);
            let plans = ErasurePlan::all(scene.context(), filter.as_doc(), options.as_doc()).unwrap();
            assert_eq!(plans.iter().map(|plan| plan.collection).collect::<Vec<_>>(), collections, "{words} {filter:?}");
            assert!(plans.iter().all(|plan| plan.guard.as_doc().has("n") == repeats), "{words} {filter:?}");
        }
    }

    #[test]
    fn copy_comes_first_and_the_delete_goes_by_id_where_it_can_be_told_to() {
        let row = doc! { "_id": 1 };
        let removal = Removal::to_aside("p0", [row.as_doc()].into_iter(), "aside");
        for (can, is_hinted) in [(Capabilities::replica_set(), true), (Capabilities::documentdb("2.0.1"), false)] {
            let [copy, delete] = &removal.commands(&can)[..] else { panic!("two commands") };
            assert_eq!((copy.as_doc().str("insert"), removal.copies), (Some("aside"), Some(1)));
            assert_eq!(delete.as_doc().array("deletes").docs().all(|entry| entry.has("hint")), is_hinted);
        }
    }
}
