//! The filters that a partial index takes: as a test on one document, and as a filter that no collation affects.
//!
//! The proxy adds such a filter to commands that have a collation of their own, and must get the same matches under each.

use std::{cmp::Ordering, fmt, sync::Arc};

use serde::{Deserialize, Serialize, Serializer};

use super::{ArrayBuf, Doc, DocBuf, Tag, Value, ValueBuf, compare, path};
use crate::{array, doc};

/// A longer string would make a pattern that is nested more deeply than the server's regular expressions may be.
const LONGEST_STRING: usize = 200;
/// The server allows a partial filter four levels.
const MOST_LEVELS: usize = 8;

const NUMBERS: &[u8] = &[1, 16, 18, 19];
/// The names that `$type` takes, in the order of their numbers from 1 on.
const TYPE_NAMES: &str = "double string object array binData undefined objectId bool date null regex dbPointer \
    javascript symbol javascriptWithScope int timestamp long decimal";

/// A filter of equalities, ranges, `$in`, `$exists: true`, `$type`, `$and` and `$or`. Strings compare by their bytes.
#[derive(Clone, Deserialize)]
#[serde(try_from = "DocBuf")]
pub struct Matcher(Arc<Parsed>);

struct Parsed {
    source: DocBuf,
    root: Node,
    uncollated: DocBuf,
}

enum Node {
    All(Vec<Node>),
    Any(Vec<Node>),
    Field(String, Test),
}

enum Test {
    Exists,
    /// The bytes that mark these types in BSON.
    Types(Vec<u8>),
    Among(Vec<ValueBuf>),
    Range {
        operator: String,
        side: Ordering,
        or_equal: bool,
        bound: ValueBuf,
    },
}

impl Matcher {
    /// Fails with the reason if `filter` has anything else.
    pub fn new(filter: Doc) -> Result<Self, String> {
        let root = Node::parse(filter, MOST_LEVELS)?;
        Ok(Matcher(Arc::new(Parsed { source: filter.to_buf(), uncollated: root.uncollated(), root })))
    }

    /// The filter as it was given.
    pub fn source(&self) -> Doc<'_> {
        self.0.source.as_doc()
    }

    /// A filter with the same matches under every collation. It tests strings by regular expressions, which ignore one.
    pub fn uncollated(&self) -> Doc<'_> {
        self.0.uncollated.as_doc()
    }

    /// Whether a collation could change the matches of [`Matcher::source`].
    pub fn compares_strings(&self) -> bool {
        self.0.root.fields().iter().any(|(_, test)| test.operands().iter().any(|value| is_text(value.as_value())))
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.root.fields().into_iter().map(|(path, _)| path)
    }

    pub fn matches(&self, doc: Doc) -> bool {
        self.0.root.matches(doc)
    }
}

impl Node {
    fn parse(filter: Doc, levels: usize) -> Result<Node, String> {
        let mut all = Vec::new();
        for (name, value) in filter.iter() {
            let name = String::from_utf8_lossy(name);
            let clauses = || {
                let listed = value.as_array().filter(|list| !list.is_empty() && levels > 0);
                let parse = |clause: Value| Some(Node::parse(clause.as_doc()?, levels - 1));
                let parsed = listed.and_then(|list| list.values().map(parse).collect::<Option<Result<_, _>>>());
                parsed.unwrap_or_else(|| Err(format!("{name} needs a list of filters, at most {MOST_LEVELS} deep")))
            };
            let is_operator = |(name, _): (&[u8], Value)| name.starts_with(b"$");
            match (&*name, value.as_doc().filter(|tests| tests.first().is_some_and(is_operator))) {
                ("$and", _) => all.push(Node::All(clauses()?)),
                ("$or", _) => all.push(Node::Any(clauses()?)),
                (name, _) if !path::is_of_names(name) => return Err(format!("\"{name}\" is no path of field names")),
                (name, None) => all.push(Node::Field(name.to_owned(), Test::parse("$eq", value)?)),
                (name, Some(tests)) => {
                    for (operator, operand) in tests.iter() {
                        all.push(Node::Field(
                            name.to_owned(),
                            Test::parse(&String::from_utf8_lossy(operator), operand)?,
                        ));
                    }
                }
            }
        }
        Ok(Node::All(all))
    }

    fn fields(&self) -> Vec<(&str, &Test)> {
        match self {
            Node::All(nodes) | Node::Any(nodes) => nodes.iter().flat_map(Node::fields).collect(),
            Node::Field(path, test) => vec![(path, test)],
        }
    }

    fn matches(&self, doc: Doc) -> bool {
        match self {
            Node::All(nodes) => nodes.iter().all(|node| node.matches(doc)),
            Node::Any(nodes) => nodes.iter().any(|node| node.matches(doc)),
            Node::Field(path, test) => reaches(doc, path.as_bytes(), &|value| test.passes(value)),
        }
    }

    fn uncollated(&self) -> DocBuf {
        let joined = |operator: &str, mut clauses: Vec<DocBuf>| match clauses.len() {
            0 | 1 => clauses.pop().unwrap_or_default(),
            _ => doc! { operator: clauses.iter().collect::<ArrayBuf>() },
        };
        match self {
            Node::All(nodes) => joined("$and", nodes.iter().map(Node::uncollated).collect()),
            Node::Any(nodes) => joined("$or", nodes.iter().map(Node::uncollated).collect()),
            Node::Field(path, test) => {
                joined("$or", test.uncollated().iter().map(|test| doc! { path: test }).collect())
            }
        }
    }
}

/// Whether a value at `path` passes. None stands for a missing one. An array is tested whole and element by element.
fn reaches(doc: Doc, path: &[u8], passes: &impl Fn(Option<Value>) -> bool) -> bool {
    let (name, rest) = path::split(path);
    let Some(value) = doc.get(name) else { return passes(None) };
    match (rest, value.as_array()) {
        (None, array) => passes(Some(value)) || array.is_some_and(|all| all.values().any(|one| passes(Some(one)))),
        (Some(rest), Some(array)) => array.docs().any(|doc| reaches(doc, rest, passes)),
        (Some(rest), None) => value.as_doc().map_or_else(|| passes(None), |doc| reaches(doc, rest, passes)),
    }
}

fn is_text(value: Value) -> bool {
    matches!(value.tag, Tag::String | Tag::Symbol)
}

impl Test {
    fn parse(operator: &str, operand: Value) -> Result<Test, String> {
        let range = |side, or_equal| match operand.tag {
            Tag::Null => Err(format!("{operator} cannot take null")),
            _ => Ok(Test::Range { operator: operator.to_owned(), side, or_equal, bound: comparable(operand)? }),
        };
        match (operator, operand.as_array()) {
            ("$eq", _) => Ok(Test::Among(vec![comparable(operand)?])),
            ("$in", Some(list)) => list.values().map(comparable).collect::<Result<_, _>>().map(Test::Among),
            ("$gt" | "$gte", _) => range(Ordering::Greater, operator == "$gte"),
            ("$lt" | "$lte", _) => range(Ordering::Less, operator == "$lte"),
            ("$exists", _) if operand.is_truthy() => Ok(Test::Exists),
            ("$type", list) => {
                let types = list.map_or(vec![operand], |list| list.values().collect());
                let tags = types.into_iter().map(tags_of).collect::<Option<Vec<_>>>().filter(|tags| !tags.is_empty());
                tags.map(|tags| Test::Types(tags.concat())).ok_or(format!("$type does not take {operand}"))
            }
            _ => Err(format!(
                "{operator}: {operand} cannot be used; use $eq, $in, $gt, $gte, $lt, $lte, $type, $exists: true, $and or $or"
            )),
        }
    }

    fn operands(&self) -> &[ValueBuf] {
        match self {
            Test::Among(values) => values,
            Test::Range { bound, .. } => std::slice::from_ref(bound),
            Test::Exists | Test::Types(_) => &[],
        }
    }

    fn passes(&self, value: Option<Value>) -> bool {
        match self {
            Test::Exists => value.is_some(),
            Test::Types(tags) => value.is_some_and(|value| tags.contains(&(value.tag as u8))),
            Test::Among(values) => {
                values.iter().any(|wanted| compare(value.unwrap_or(Value::NULL), wanted.as_value()).is_eq())
            }
            Test::Range { side, or_equal, bound, .. } => value.is_some_and(|value| {
                let (bound, is_nan) = (bound.as_value(), |value: Value| value.as_f64().is_some_and(f64::is_nan));
                let is_alike = value.tag == bound.tag
                    || (is_text(value) && is_text(bound))
                    || [value, bound].iter().all(|value| NUMBERS.contains(&(value.tag as u8)));
                // NaN sorts below every number, but is neither less nor greater than any.
                let (order, is_ordered) = (compare(value, bound), !is_nan(value) && !is_nan(bound));
                is_alike && ((order == *side && is_ordered) || (order.is_eq() && *or_equal))
            }),
        }
    }

    /// Tests of which one must hold.
    fn uncollated(&self) -> Vec<DocBuf> {
        let text = |value: &ValueBuf| {
            is_text(value.as_value()).then(|| String::from_utf8_lossy(value.as_value().text()).into_owned())
        };
        match self {
            Test::Exists => vec![doc! { "$exists": true }],
            Test::Types(tags) => {
                vec![doc! { "$type": tags.iter().map(|tag| i32::from(*tag as i8)).collect::<ArrayBuf>() }]
            }
            Test::Among(values) => {
                let equal =
                    |text: String| doc! { "$regex": format!("^{}\\z", text.chars().map(escaped).collect::<String>()) };
                let mut tests: Vec<_> = values.iter().filter_map(text).map(equal).collect();
                let others = array![].and(values.iter().filter(|value| !is_text(value.as_value())));
                tests.extend((!others.is_empty() || tests.is_empty()).then(|| doc! { "$in": others }));
                tests
            }
            Test::Range { operator, side, or_equal, bound } => vec![match text(bound) {
                Some(text) if side.is_gt() => doc! { "$regex": format!("^{}", above(&text, *or_equal)) },
                Some(text) => doc! { "$regex": format!("^(?!{})", above(&text, !or_equal)) },
                None => doc! { operator: bound },
            }],
        }
    }
}

fn comparable(value: Value) -> Result<ValueBuf, String> {
    use Tag::*;
    match value.tag {
        String | Symbol if !str::from_utf8(value.text()).is_ok_and(|text| text.chars().count() <= LONGEST_STRING) => {
            Err(format!("a string may have {LONGEST_STRING} characters at most"))
        }
        String | Symbol | Double | Int32 | Int64 | Decimal128 | Boolean | Null | DateTime | Timestamp | ObjectId
        | Binary => Ok(ValueBuf::new(value)),
        _ => Err(format!("{value} cannot be compared with; give a single value, such as a string or a number")),
    }
}

/// The types that one name or number in `$type` stands for.
fn tags_of(given: Value) -> Option<Vec<u8>> {
    let number = match given.as_str() {
        Some("number") => return Some(NUMBERS.to_vec()),
        Some("minKey") => -1,
        Some("maxKey") => 127,
        Some(name) => TYPE_NAMES.split(' ').position(|known| known == name)? as i64 + 1,
        None => given.as_int()?,
    };
    matches!(number, -1 | 1..=19 | 127).then(|| vec![number as u8])
}

fn escaped(character: char) -> String {
    if character.is_ascii_alphanumeric() { character.into() } else { format!("\\x{{{:x}}}", u32::from(character)) }
}

/// A pattern for the start of each string that is greater than `bound`. UTF-8 sorts as its characters do.
fn above(bound: &str, or_equal: bool) -> String {
    let end = if or_equal { "" } else { "[\\s\\S]" }.to_owned();
    bound.chars().rev().map(escaped).fold(end, |rest, first| format!("(?:[^\\x{{0}}-{first}]|{first}{rest})"))
}

impl TryFrom<DocBuf> for Matcher {
    type Error = String;

    fn try_from(filter: DocBuf) -> Result<Self, String> {
        Matcher::new(filter.as_doc())
    }
}

/// JSON gets the filter itself. The catalog gets its bytes, since not every server stores names with `$` or dots.
impl Serialize for Matcher {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => bson::Document::from_reader(self.source().bytes()).unwrap_or_default().serialize(serializer),
            false => self.0.source.serialize(serializer),
        }
    }
}

impl PartialEq for Matcher {
    fn eq(&self, other: &Self) -> bool {
        self.0.source == other.0.source
    }
}

impl Eq for Matcher {}

impl fmt::Debug for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.source.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_the_server_can_judge_is_refused() {
        for filter in [
            doc! { "a": doc! { "$exists": false } },
            doc! { "a": doc! { "$ne": 1 } },
            doc! { "a": doc! { "$in": 1 } },
            doc! { "a": doc! { "$gt": Value::NULL } },
            doc! { "a": doc! { "$type": "text" } },
            doc! { "a": doc! { "b": "x" } },
            doc! { "a": "x".repeat(LONGEST_STRING + 1) },
            doc! { "a.0": 1 },
            doc! { "$nor": array![doc! { "a": 1 }] },
            doc! { "$or": array![] },
            doc! { "$or": array![1] },
        ] {
            assert!(Matcher::new(filter.as_doc()).is_err(), "{filter:?}");
        }
    }

    #[test]
    fn only_strings_depend_on_a_collation() {
        let filter = |value: Value| doc! { "n": 1, "$or": array![doc! { "a.b": doc! { "$in": array![value] } }] };
        for (value, compares_strings) in [(ValueBuf::new("x"), true), (ValueBuf::new(1), false)] {
            let matcher = Matcher::new(filter(value.as_value()).as_doc()).unwrap();
            assert_eq!((matcher.compares_strings(), matcher.paths().collect()), (compares_strings, vec!["n", "a.b"]));
        }
    }
}
