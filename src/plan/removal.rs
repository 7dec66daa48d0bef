//! The commands that remove documents which have been read, and that copy them elsewhere first if need be.

use crate::{
    array, doc,
    model::Contents,
    value::{
        ArrayBuf, Doc, DocBuf,
        filter::{both, by_ids},
    },
};

/// A filter for the documents that are just like one of `docs`. The server hashes such a list.
pub fn one_of<'a>(docs: impl Iterator<Item = Doc<'a>>) -> DocBuf {
    let place = doc! { "$indexOfArray": array![doc! { "$literal": docs.collect::<ArrayBuf>() }, "$$ROOT"] };
    doc! { "$expr": doc! { "$gte": array![place, 0] } }
}

/// To be run in one transaction, where there are such.
pub struct Removal {
    /// The last one deletes.
    pub commands: Vec<DocBuf>,
    /// How many documents it copies, if it does. The transaction is given up unless just so many go.
    pub copies: Option<usize>,
}

impl Removal {
    /// Deletes those of `rows` that still match `guard`, under the collation and variables in `options`.
    pub fn new<'a>(collection: &str, rows: impl Iterator<Item = Doc<'a>>, guard: Doc, options: Doc) -> Self {
        let filter = both(by_ids(rows).as_doc(), Some(guard));
        let entry = doc! { "q": filter, "limit": 0, "collation": options.get("collation") };
        let delete = doc! { "delete": collection, "deletes": array![entry], "let": options.get("let") };
        Removal { commands: vec![delete], copies: None }
    }

    /// Deletes whole documents. One that has changed since it was read stays, as does another that has got its `_id`.
    pub fn exactly<'a>(collection: &str, docs: impl Iterator<Item = Doc<'a>> + Clone) -> Self {
        Removal::new(collection, docs.clone(), one_of(docs).as_doc(), Doc::EMPTY)
    }

    /// The same, after the command `copy` has stored them elsewhere.
    pub fn after<'a>(copy: DocBuf, collection: &str, docs: impl Iterator<Item = Doc<'a>> + Clone) -> Self {
        let commands = [copy].into_iter().chain(Removal::exactly(collection, docs.clone()).commands).collect();
        Removal { commands, copies: Some(docs.count()) }
    }

    /// Takes the first of `docs` to the collection `aside`.
    pub fn to_aside<'a>(collection: &str, docs: impl Iterator<Item = Doc<'a>> + Clone, aside: &str) -> Self {
        let rows = Contents::set_aside(docs.clone());
        Removal::after(doc! { "insert": aside, "documents": &rows }, collection, docs.take(rows.len()))
    }
}
