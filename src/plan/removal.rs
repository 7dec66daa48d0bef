//! The commands that remove documents which have been read, and that copy them elsewhere first if need be.

use crate::{
    array, doc,
    model::Contents,
    upstream::Capabilities,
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
        let (filter, variables) =
            (both(by_ids(rows).as_doc(), Some(guard)), (!variables.is_empty()).then(|| variables.to_buf()));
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

#[cfg(test)]
mod tests {
    use super::*;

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
