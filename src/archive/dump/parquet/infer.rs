//! Choosing the columns for a set of documents, in bounded memory. Pure.

use std::collections::{HashMap, HashSet};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::schema::{Field, MOST_COLUMNS, REST, Scalar, Shape, Struct, TIME, as_list};
use crate::{
    archive::dump::manifest::ColumnTypes,
    value::{Doc, Tag, Value},
};

/// A field is rare if fewer than one in so many documents have it.
const RARE: u64 = 100;
/// How many fields are counted at a time. Documents can have data in their field names, and so any number.
const MOST_COUNTED: usize = 10_000;
/// Rare fields make room for others once in so many documents.
const FORGET_EVERY: u64 = 1000;
const DEEPEST: usize = 16;
const LONGEST_NAME: usize = 255;
const LARGE_VALUE: usize = 64 << 10;
/// How many columns' types an archive hands on to the next.
const MOST_TYPES: usize = 4 * MOST_COLUMNS;
/// The name of the folders that partition the files, which readers make a column of.
const PARTITION: &str = "date";

/// The one type that a field's values have had so far, nulls aside.
#[derive(Default)]
enum Seen {
    #[default]
    Nothing,
    Scalar(Scalar),
    Struct(HashMap<Vec<u8>, Tally>),
    List(Box<Tally>),
    Mixed,
}

#[derive(Default)]
struct Tally {
    /// Rises in the order in which fields were first met.
    id: u64,
    seen: Seen,
    /// How many documents have a value here, and the number of the last.
    documents: u64,
    last_document: u64,
    is_large: bool,
}

#[derive(Default)]
struct Counts {
    documents: u64,
    ids: u64,
    tallies: usize,
}

impl Counts {
    fn new_tally(&mut self) -> Tally {
        (self.ids, self.tallies) = (self.ids + 1, self.tallies + 1);
        Tally { id: self.ids, ..Tally::default() }
    }
}

impl Tally {
    fn add(&mut self, value: Value, depth: usize, counts: &mut Counts) {
        if value.tag == Tag::Null {
            return;
        }
        self.documents += u64::from(self.last_document != counts.documents);
        self.last_document = counts.documents;
        self.is_large |= value.bytes.len() > LARGE_VALUE;
        if matches!(self.seen, Seen::Nothing) {
            self.seen = match value.tag {
                Tag::EmbeddedDocument if depth < DEEPEST => Seen::Struct(HashMap::new()),
                Tag::Array if depth < DEEPEST => Seen::List(counts.new_tally().into()),
                _ => Scalar::of(value).map_or(Seen::Mixed, Seen::Scalar),
            };
        }
        match (&mut self.seen, value.tag, Scalar::of(value)) {
            (Seen::Scalar(seen), _, Some(found)) if *seen == found => {}
            // JavaScript stores a number as either, by its value.
            (Seen::Scalar(seen @ (Scalar::Int | Scalar::Double)), _, Some(Scalar::Int | Scalar::Double)) => {
                *seen = Scalar::Double;
            }
            (Seen::List(element), Tag::Array, _) => {
                as_list(value)
                    .into_iter()
                    .flat_map(Doc::values)
                    .for_each(|value| element.add(value, depth + 1, counts));
            }
            (Seen::Struct(fields), Tag::EmbeddedDocument, _) => {
                for (name, value) in value.as_doc().into_iter().flat_map(Doc::iter) {
                    if let Some(field) = fields.get_mut(name) {
                        field.add(value, depth + 1, counts);
                    } else if counts.tallies < MOST_COUNTED && (1..=LONGEST_NAME).contains(&name.len()) {
                        fields.entry(name.to_vec()).or_insert(counts.new_tally()).add(value, depth + 1, counts);
                    }
                }
            }
            (seen, ..) => *seen = Seen::Mixed,
        }
    }

    /// Forgets the fields within this one that are rare among `documents`. Gives how many tallies are left.
    fn forget_rare(&mut self, documents: u64) -> usize {
        1 + match &mut self.seen {
            Seen::Struct(fields) => {
                fields.retain(|_, field| field.documents * RARE >= documents);
                fields.values_mut().map(|field| field.forget_rare(documents)).sum()
            }
            Seen::List(element) => element.forget_rare(documents),
            _ => 0,
        }
    }

    fn scalars<'a>(&'a self, found: &mut Vec<&'a Tally>) {
        match &self.seen {
            Seen::Scalar(_) => found.push(self),
            Seen::Struct(fields) => fields.values().for_each(|field| field.scalars(found)),
            Seen::List(element) => element.scalars(found),
            Seen::Nothing | Seen::Mixed => {}
        }
    }

    /// None unless one of the `chosen` scalars is within it.
    fn shape(&self, chosen: &HashSet<u64>) -> Option<Shape> {
        match &self.seen {
            Seen::Scalar(scalar) if chosen.contains(&self.id) => {
                Some(Shape::Scalar { scalar: *scalar, is_large: self.is_large })
            }
            Seen::List(element) => Some(Shape::List(element.shape(chosen)?.into())),
            Seen::Struct(fields) => {
                let mut fields: Vec<_> = fields.iter().collect();
                fields.sort_by_key(|(_, field)| field.id);
                let field = |(name, field): (&Vec<u8>, &Tally)| {
                    let name = str::from_utf8(name).ok()?;
                    Some(Field { name: name.into(), column: name.into(), shape: field.shape(chosen)? })
                };
                let fields: Vec<_> = fields.into_iter().filter_map(field).collect();
                (!fields.is_empty()).then(|| Shape::Struct(Struct::new(fields)))
            }
            _ => None,
        }
    }
}

/// What has been seen of the documents so far.
#[derive(Default)]
pub struct Inference {
    root: Tally,
    counts: Counts,
}

impl Inference {
    pub fn add(&mut self, doc: Doc) {
        let Inference { root, counts } = self;
        counts.documents += 1;
        root.add(doc.into(), 0, counts);
        if counts.tallies >= MOST_COUNTED && counts.documents.is_multiple_of(FORGET_EVERY) {
            // Against all documents so far, a field that has only just appeared would be rare for long.
            counts.tallies = root.forget_rare(FORGET_EVERY);
        }
    }

    /// The columns. `types` has those of earlier archives, and gets these.
    pub fn finish(mut self, types: &mut ColumnTypes) -> Struct {
        self.root.forget_rare(self.counts.documents);
        let mut scalars = Vec::new();
        self.root.scalars(&mut scalars);
        scalars.sort_by_key(|scalar| (std::cmp::Reverse(scalar.documents), scalar.id));
        let chosen = scalars.iter().take(MOST_COLUMNS).map(|scalar| scalar.id).collect();
        let Some(Shape::Struct(mut root)) = self.root.shape(&chosen) else { return Struct::new(Vec::new()) };
        name_columns(&mut root, 0, &[TIME, REST, PARTITION], types);
        root
    }
}

fn path_of(column: &str, parent: u64) -> u64 {
    xxh3_64_with_seed(column.to_lowercase().as_bytes(), parent)
}

fn key_of(column: &str, parent: u64) -> String {
    format!("{:016x}", path_of(column, parent))
}

/// Those of the columns in `fields` that `types` has. `parent` is the hash of the path to them.
pub fn known_columns(fields: Struct, parent: u64, types: &ColumnTypes) -> Struct {
    fn known(shape: Shape, path: u64, types: &ColumnTypes) -> Option<Shape> {
        match shape {
            Shape::Scalar { .. } => Some(shape),
            Shape::List(element) => Some(Shape::List(known(*element, path, types)?.into())),
            Shape::Struct(inner) => {
                Some(known_columns(inner, path, types)).filter(|inner| !inner.fields.is_empty()).map(Shape::Struct)
            }
        }
    }
    let listed = fields.fields.into_iter().filter(|field| types.contains_key(&key_of(&field.column, parent)));
    let known_part = |Field { name, column, shape }| {
        Some(Field { shape: known(shape, path_of(&column, parent), types)?, name, column })
    };
    Struct::new(listed.filter_map(known_part).collect())
}

/// Readers take columns of one name for the same, in any case and any file. So a field whose name is taken, or has had
/// another type, gets its type as a suffix. `parent` is the hash of the path to `fields`.
fn name_columns(fields: &mut Struct, parent: u64, reserved: &[&str], types: &mut ColumnTypes) {
    let mut taken: HashSet<_> = reserved.iter().map(|name| name.to_string()).collect();
    for Field { name, column, shape } in &mut fields.fields {
        let type_name = shape.type_name();
        let key_of = |column: &str| key_of(column, parent);
        let mut tries = 0;
        while taken.contains(&column.to_lowercase()) || types.get(&key_of(column)).is_some_and(|had| *had != type_name)
        {
            tries += 1;
            *column = if tries == 1 { format!("{name}_{type_name}") } else { format!("{name}_{type_name}_{tries}") };
        }
        taken.insert(column.to_lowercase());
        if types.len() < MOST_TYPES {
            types.insert(key_of(column), type_name);
        }
        let mut inner = shape;
        while let Shape::List(element) = inner {
            inner = element;
        }
        if let Shape::Struct(inner) = inner {
            name_columns(inner, path_of(column, parent), &[], types);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{archive::json, doc, value::DocBuf};

    fn describe(shape: &Shape) -> String {
        match shape {
            Shape::Scalar { scalar, .. } => format!("{scalar:?}"),
            Shape::List(element) => format!("[{}]", describe(element)),
            Shape::Struct(inner) => {
                let fields = inner.fields.iter().map(|field| format!("{}: {}", field.column, describe(&field.shape)));
                format!("{{{}}}", fields.collect::<Vec<_>>().join(", "))
            }
        }
    }

    fn infer(docs: impl IntoIterator<Item = DocBuf>, types: &mut ColumnTypes) -> Struct {
        let mut inference = Inference::default();
        docs.into_iter().for_each(|doc| inference.add(doc.as_doc()));
        assert!(inference.counts.tallies <= MOST_COUNTED + DEEPEST);
        inference.finish(types)
    }

    /// `docs` are separated by semicolons.
    fn parsed(docs: &str) -> impl Iterator<Item = DocBuf> {
        docs.split(';').map(|doc| json::parse(&doc.replace('\'', "\"")).unwrap())
    }

    fn columns(docs: impl IntoIterator<Item = DocBuf>, types: &mut ColumnTypes) -> String {
        describe(&Shape::Struct(infer(docs, types)))
    }

    #[test]
    fn fields_of_one_type_get_columns() {
        for (docs, expected) in [
            ("{'a': 1, 'b': {'c': 'x'}}; {'a': null, 'b': {'d': true}}", "{a: Int, b: {c: String, d: Bool}}"),
            ("{'a': 1, 'b': 1, 'c': {'d': 1}}; {'a': 1.5, 'b': 'x', 'c': 2}", "{a: Double}"),
            (
                "{'a': [], 'b': [[1]], 'c': [{'d': 1}], 'e': [1, 'x']}; {'a': ['x']}",
                "{a: [String], b: [[Int]], c: [{d: Int}]}",
            ),
            ("{'a': {}, 'b': [], 'c': null, 'd': {'$minKey': 1}, '': 1}", "{}"),
            (
                "{'date': 1, '_rest': 'x', 'n': 1, 'N': 2}",
                "{date_number: Int, _rest_string: String, n: Int, N_number: Int}",
            ),
        ] {
            assert_eq!(columns(parsed(docs), &mut ColumnTypes::new()), expected, "{docs}");
        }
    }

    #[test]
    fn field_that_changes_its_type_between_archives_gets_another_column() {
        let mut types = ColumnTypes::new();
        for (docs, expected) in [
            ("{'a': 1, 'b': {'c': 1}, 'd': [1]}", "{a: Int, b: {c: Int}, d: [Int]}"),
            ("{'e': 1}", "{e: Int}"),
            (
                "{'a': {'x': 1}, 'b': {'c': 'x'}, 'd': ['x']}",
                "{a_struct: {x: Int}, b: {c_string: String}, d_string_list: [String]}",
            ),
            ("{'a': 1.5, 'a_struct': true}", "{a: Double, a_struct_bool: Bool}"),
        ] {
            assert_eq!(columns(parsed(docs), &mut types), expected, "{docs}");
        }
    }

    #[test]
    fn erasure_gives_no_field_a_column_that_later_archives_do_not_know_of() {
        let (mut types, kept) = (ColumnTypes::new(), "{'a': 1, 'b': [{'c': 1, 'd': 1}], 'e': {'f': 1}}");
        infer(parsed(kept).chain(parsed("{'a': 'x', 'b': [{'d': 'x'}], 'e': {'f': 'x', 'g': 1}}")), &mut types);
        let left = known_columns(infer(parsed(kept), &mut types.clone()), 0, &types);
        assert_eq!(describe(&Shape::Struct(left)), "{b: [{c: Int}]}");
    }

    #[test]
    fn rare_fields_get_no_column_and_crowd_out_no_other() {
        let doc =
            |n: i32| doc! { (n.to_string()): 1, "late": (n > 25_000).then_some(1), "rare": (n < 299).then_some(1) };
        assert_eq!(columns((0..30_000).map(doc), &mut ColumnTypes::new()), "{late: Int}");
        let wide: DocBuf = (0..20_000).map(|n| (n.to_string(), 1)).collect();
        assert_eq!(infer([wide], &mut ColumnTypes::new()).fields.len(), MOST_COLUMNS);
    }

    #[test]
    fn rest_has_just_what_the_columns_lack() {
        let root = infer(parsed("{'n': 1.5, 's': {'a': 1}, 'l': [{'a': 1}]}"), &mut ColumnTypes::new());
        for (doc, rest) in [
            ("{'n': 1, 's': {}, 'l': [{'a': 1}, {}]}", None),
            ("{'n': null, 's': {'a': 1, 'b': 2}, 'x': 3}", Some("{'n': null, 's': {'b': 2}, 'x': 3}")),
            ("{'n': 9007199254740993, 's': 1}", Some("{'n': 9007199254740993, 's': 1}")),
            ("{'l': [{'a': 1}, {'b': 2}]}", Some("{'l': [{'a': 1}, {'b': 2}]}")),
        ] {
            let found = root.rest_of(parsed(doc).next().unwrap().as_doc());
            assert_eq!(found, rest.and_then(|rest| parsed(rest).next()), "{doc}");
        }
        assert_eq!(root.rest_of(doc! { "n": 1, "n": 2 }.as_doc()), Some(doc! { "n": 2 }));
    }
}
