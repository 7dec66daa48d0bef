//! Unique indexes: the keys that a document takes, and how to look for their holders.

use std::cmp::Ordering;

use crate::{
    array, doc,
    value::{ArrayBuf, Doc, DocBuf, Sought, Tag, Value, compare, filter::both, hex, path},
    wire::Code,
};

/// One value for each field of an index.
pub type Key<'a> = Vec<Value<'a>>;

/// Compares keys field by field, with strings as bytes.
pub fn compare_keys(a: &Key, b: &Key) -> Ordering {
    a.iter().zip(b).map(|(a, b)| compare(*a, *b)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

#[derive(Clone, Debug)]
pub struct UniqueIndex {
    spec: DocBuf,
    name: String,
    pub fields: Vec<String>,
    /// The paths that decide whether a partial index covers a document.
    conditions: Vec<String>,
}

fn filter_paths(filter: Doc, paths: &mut Vec<String>) {
    for (name, value) in filter.iter() {
        match value.as_array() {
            Some(clauses) if name.starts_with(b"$") => clauses.docs().for_each(|clause| filter_paths(clause, paths)),
            _ => paths.push(String::from_utf8_lossy(name).into_owned()),
        }
    }
}

impl UniqueIndex {
    pub fn new(spec: Doc) -> Self {
        let (mut fields, mut conditions) = (Vec::new(), Vec::new());
        filter_paths(spec.doc("key").unwrap_or(Doc::EMPTY), &mut fields);
        filter_paths(spec.doc("partialFilterExpression").unwrap_or(Doc::EMPTY), &mut conditions);
        UniqueIndex { spec: spec.to_buf(), name: spec.str("name").unwrap_or_default().to_owned(), fields, conditions }
    }

    pub fn spec(&self) -> Doc<'_> {
        self.spec.as_doc()
    }

    pub fn collation(&self) -> Option<Doc<'_>> {
        self.spec().doc("collation").filter(|collation| collation.str("locale") != Some("simple"))
    }

    pub fn partial(&self) -> Option<Doc<'_>> {
        self.spec().doc("partialFilterExpression")
    }

    /// Every path on which a document's keys depend.
    pub fn paths(&self) -> impl Iterator<Item = &str> + Clone {
        self.fields.iter().chain(&self.conditions).map(String::as_str)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_id(&self) -> bool {
        self.name == "_id_"
    }

    /// The keys of `doc`, if a partial index covers it.
    pub fn keys<'a>(&self, doc: Doc<'a>) -> Vec<Key<'a>> {
        if self.is_id() {
            // The server gives a document without one a new ObjectId, and refuses these types.
            let id =
                doc.get("_id").filter(|id| !matches!(id.tag, Tag::Array | Tag::RegularExpression | Tag::Undefined));
            return id.map(|id| vec![id]).into_iter().collect();
        }
        let sparse = self.spec().flag("sparse");
        let fields: Vec<_> = self.fields.iter().map(String::as_bytes).collect();
        let keys = path::index_keys(doc, &fields).into_iter().filter(|key| !sparse || key.iter().any(Option::is_some));
        keys.map(|key| key.into_iter().map(|value| value.unwrap_or(Value::NULL)).collect()).collect()
    }

    /// A filter that matches every holder of one of `keys`, and for odd keys a few other documents.
    pub fn holders_of(&self, keys: &[&Key]) -> DocBuf {
        let is_plain = |value: Value| !matches!(value.tag, Tag::Null | Tag::Undefined | Tag::RegularExpression);
        let filter = match &self.fields[..] {
            [field] if keys.iter().all(|key| is_plain(key[0])) => {
                doc! { field: doc! { "$in": keys.iter().map(|key| Sought(key[0])).collect::<ArrayBuf>() } }
            }
            fields => {
                let clause = |key: &&Key| {
                    let tests = fields.iter().zip(key.iter()).map(|(field, value)| equals(field, *value));
                    doc! { "$and": tests.collect::<ArrayBuf>() }
                };
                doc! { "$or": keys.iter().map(clause).collect::<ArrayBuf>() }
            }
        };
        both(filter.as_doc(), self.partial())
    }

    /// The order of two keys in the index.
    pub fn order(&self, a: &Key, b: &Key) -> Ordering {
        let descending = self.spec().doc("key").unwrap_or(Doc::EMPTY).values().map(|way| way.as_int() < Some(0));
        let pairs = a.iter().zip(b).zip(descending).map(|((a, b), descends)| if descends { (b, a) } else { (a, b) });
        pairs.map(|(a, b)| compare(*a, *b)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }

    /// Whether two keys are equal. Under a collation, which only the server can judge, strings pass.
    pub fn may_equal(&self, a: &Key, b: &Key) -> bool {
        let collated = self.collation().is_some();
        a.iter().zip(b).all(|(a, b)| compare(*a, *b).is_eq() || (collated && a.is_collatable() && b.is_collatable()))
    }

    /// The server's write error for a second holder of `key`, whose strings may be collation keys.
    pub fn duplicate(&self, namespace: &str, key: &Key, is_collated: bool, names_collation_keys: bool) -> DocBuf {
        let collation = self.collation();
        let digits = |value: Value| (is_collated && value.tag == Tag::String).then(|| hex(value.text()));
        let fields = |before: &str, after: &str| {
            let mut doc = DocBuf::new();
            for (field, value) in self.fields.iter().zip(key) {
                match digits(*value) {
                    Some(digits) => doc.push(field, format!("{before}{digits}{after}")),
                    None => doc.push(field, value),
                }
            }
            doc
        };
        let shown = if names_collation_keys { fields("CollationKey(0x", ")") } else { fields("0x", "") };
        let message = format!(
            "E11000 duplicate key error collection: {namespace} index: {}{} dup key: {}",
            self.name,
            collation.map(|collation| format!(" collation: {collation}")).unwrap_or_default(),
            shown.as_doc(),
        );
        let encoded = key.iter().map(|value| digits(*value).is_some());
        doc! {
            "code": Code::DuplicateKey as i32,
            "errmsg": message,
            "keyPattern": self.spec().get("key"),
            "keyValue": fields("", ""),
            "hexEncoded": encoded.clone().any(|hex| hex).then(|| encoded.collect::<ArrayBuf>()),
            "collation": collation,
        }
    }
}

/// Matches the documents whose index key at `field` may be `value`.
fn equals(field: &str, value: Value) -> DocBuf {
    let either = |a: DocBuf, b: DocBuf| doc! { "$or": array![doc! { field: a }, doc! { field: b }] };
    match value.tag {
        Tag::Undefined => either(doc! { "$eq": array![] }, doc! { "$type": "undefined" }),
        // Below an array, an element that is no document is keyed as null but does not match it.
        Tag::Null if field.contains('.') => {
            let arrays = field.match_indices('.').map(|(dot, _)| doc! { (&field[..dot]): doc! { "$type": "array" } });
            doc! { "$or": arrays.collect::<ArrayBuf>().with(doc! { field: value }) }
        }
        _ => doc! { field: doc! { "$eq": Sought(value) } },
    }
}
