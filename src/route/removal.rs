//! The commands that remove documents which have been read, and that set them aside first if need be.

use super::{Contents, both, by_ids};
use crate::{
    array, doc,
    value::{ArrayBuf, Doc, DocBuf},
};

/// A filter for a document that is just like `doc`.
pub fn equal_to(doc: Doc) -> DocBuf {
    let (stored, given) = (doc! { "$mergeObjects": "$$ROOT" }, doc! { "$mergeObjects": doc! { "$literal": doc } });
    doc! { "$expr": doc! { "$eq": array![stored, given] } }
}

/// To be run in one transaction, where there are such.
pub struct Removal {
    /// The last one deletes.
    pub commands: Vec<DocBuf>,
    /// How many documents it sets aside, if it does.
    pub set_aside: Option<usize>,
}

impl Removal {
    /// Deletes those of `rows` that still match `guard`.
    pub fn new<'a>(collection: &str, rows: impl Iterator<Item = Doc<'a>>, guard: Option<Doc>) -> Self {
        let entry = doc! { "q": both(by_ids(rows).as_doc(), guard), "limit": 0 };
        Removal { commands: vec![doc! { "delete": collection, "deletes": array![entry] }], set_aside: None }
    }

    /// Takes the first of `rows`, which are whole documents, to the collection `aside`. Another expired document
    /// may have got the `_id` of one since it was read, and that must stay until it has been copied itself.
    pub fn to_aside<'a>(collection: &str, rows: impl Iterator<Item = Doc<'a>> + Clone, aside: &str) -> Self {
        let copies = Contents::set_aside(rows.clone());
        let entry = |doc: Doc| doc! { "q": by_ids(std::iter::once(doc)).and(equal_to(doc).as_doc()), "limit": 0 };
        let entries: ArrayBuf = rows.take(copies.len()).map(entry).collect();
        Removal {
            set_aside: Some(copies.len()),
            commands: vec![
                doc! { "insert": aside, "documents": copies },
                doc! { "delete": collection, "deletes": entries },
            ],
        }
    }
}
