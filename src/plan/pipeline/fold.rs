//! Combining the periods' groups in the proxy, which saves a round trip and costs a fraction of the server's time.
//!
//! Each function gives None for values that only the server can treat rightly, such as strings under a collation or
//! decimals in a sum. The server then combines the rows.

use std::{
    cmp::Ordering,
    collections::{HashMap, HashSet},
    hash::{Hash, Hasher},
};

use smallvec::SmallVec;

use super::{
    accumulator::{Accumulator, Kind, Rank, Take, VALUE},
    mentions,
};
use crate::value::{ArrayBuf, Doc, DocBuf, Tag, Value, ValueBuf, compare, write_canonical};

/// A value that the proxy compares as the server does.
#[derive(Clone, Copy)]
struct Comparable<'a>(Value<'a>);

impl<'a> Comparable<'a> {
    /// The server's engines disagree on whether undefined is null.
    fn new(value: Value<'a>, collated: bool) -> Option<Self> {
        let needs_server = |value: Value| match value.tag {
            Tag::String | Tag::Symbol => collated,
            tag => matches!(tag, Tag::Undefined | Tag::JavaScriptCodeWithScope | Tag::DbPointer),
        };
        (!mentions(value, &needs_server)).then_some(Comparable(value))
    }
}

impl PartialEq for Comparable<'_> {
    fn eq(&self, other: &Self) -> bool {
        compare(self.0, other.0).is_eq()
    }
}

impl Eq for Comparable<'_> {}

impl Hash for Comparable<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        write_canonical(self.0, &mut |bytes| hasher.write(bytes));
    }
}

/// `rows` in the order of `sort`. Ties keep their places.
pub fn sorted<'a>(rows: impl Iterator<Item = Doc<'a>>, sort: Doc, collated: bool) -> Option<Vec<Doc<'a>>> {
    let key = |row: Doc<'a>, path: &[u8]| {
        let mut value = Value::from(row);
        for name in path.split(|byte| *byte == b'.') {
            value = value.as_doc().and_then(|doc| doc.get(name)).unwrap_or(Value::NULL);
            if value.tag == Tag::Array {
                return None;
            }
        }
        Comparable::new(value, collated)
    };
    let descends: Vec<_> = sort.values().map(|direction| direction.as_int() < Some(0)).collect();
    let keys = |row| sort.iter().map(|(path, _)| key(row, path)).collect::<Option<SmallVec<[_; 2]>>>();
    let mut keyed = rows.map(|row| Some((keys(row)?, row))).collect::<Option<Vec<_>>>()?;
    keyed.sort_by(|(a, _), (b, _)| {
        let mut orders = a.iter().zip(b).zip(&descends).map(|((a, b), descends)| directed(a.0, b.0, *descends));
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    });
    Some(keyed.into_iter().map(|(_, row)| row).collect())
}

fn directed(a: Value, b: Value, descends: bool) -> Ordering {
    if descends { compare(b, a) } else { compare(a, b) }
}

/// One partial row for each `_id` among the partial `rows`.
pub fn merge_groups(accumulators: &[Accumulator], rows: Doc, collated: bool) -> Option<ArrayBuf> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<SmallVec<[Doc; 2]>>::new());
    for row in rows.docs() {
        let place = *places.entry(Comparable::new(row.get("_id")?, collated)?).or_insert(groups.len());
        match groups.get_mut(place) {
            Some(group) => group.push(row),
            None => groups.push(SmallVec::from_slice(&[row])),
        }
    }
    let mut merged = ArrayBuf::default();
    for group in groups {
        if let [only] = group[..] {
            merged.push(only);
            continue;
        }
        let mut row = DocBuf::new().with("_id", group[0].get("_id"));
        for accumulator in accumulators {
            merge_into(&mut row, accumulator, &group, collated)?;
        }
        merged.push(row);
    }
    Some(merged)
}

fn column<'a>(rows: &[Doc<'a>], name: &str) -> impl Iterator<Item = Value<'a>> {
    rows.iter().map(move |row| row.get(name).unwrap_or(Value::NULL))
}

/// Adds to `row` the partial result of `accumulator` for all of `group`.
fn merge_into(row: &mut DocBuf, accumulator: &Accumulator, group: &[Doc], collated: bool) -> Option<()> {
    let name = &accumulator.name;
    let lists = || column(group, name).filter_map(Value::nested);
    match &accumulator.kind {
        Kind::Sum => row.push(name, sum(column(group, name))?),
        Kind::Average { count } => row.extend([(name, sum(column(group, name))?), (count, sum(column(group, count))?)]),
        Kind::Deviation { count, mean, greatest, .. } => {
            let spread = |row: &Doc| {
                let deviation = row.get(name)?.as_f64()?;
                let mean = row.get(if deviation == 0.0 { greatest } else { mean })?.as_f64()?;
                Some(Spread { count: row.int(count)? as f64, mean, variance: deviation * deviation })
            };
            // A period without numbers has null for each of these.
            let all = group.iter().filter_map(spread).reduce(Spread::with);
            let number = |of: fn(Spread) -> f64| all.map(of).map_or(ValueBuf::new(Value::NULL), ValueBuf::new);
            row.extend([(name, number(|all| all.variance.sqrt())), (count, sum(column(group, count))?)]);
            row.extend([mean, greatest].map(|field| (field, number(|all| all.mean))));
        }
        Kind::Set => {
            let (mut seen, mut set) = (HashSet::new(), ArrayBuf::default());
            for value in lists().flat_map(Doc::values) {
                set.push(seen.insert(Comparable::new(value, collated)?).then_some(value));
            }
            row.push(name, set);
        }
        Kind::MergedObjects => {
            // A field keeps its first place and takes its last value.
            let mut last: HashMap<_, _> = lists().flat_map(Doc::iter).collect();
            row.push(name, lists().flat_map(Doc::iter).map(|(key, _)| (key, last.remove(key))).collect::<DocBuf>());
        }
        Kind::Pick { by, from_end, take } => {
            let values = match take {
                Take::One => column(group, name).collect(),
                _ => lists().flat_map(Doc::values).collect(),
            };
            let ranked = ranked(values, by, collated)?;
            let count = match take {
                Take::One => 1,
                Take::UpTo(count) => *count,
                Take::All | Take::AllMerged => usize::MAX,
            };
            let mut picked = ranked.iter().skip(if *from_end { ranked.len().saturating_sub(count) } else { 0 });
            match take {
                Take::One => row.push(name, picked.next().unwrap_or(&Value::NULL)),
                _ => row.push(name, picked.take(count).collect::<ArrayBuf>()),
            }
        }
    }
    Some(())
}

fn ranked<'a>(mut values: Vec<Value<'a>>, by: &Rank, collated: bool) -> Option<Vec<Value<'a>>> {
    match by {
        Rank::Position => {}
        Rank::Least | Rank::Greatest => {
            values.retain(|value| !value.is_nullish());
            values.iter().try_for_each(|value| Comparable::new(*value, collated).map(drop))?;
            values.sort_by(|a, b| directed(*a, *b, *by == Rank::Greatest));
        }
        Rank::Keys { sort, .. } => {
            let sorted = sorted(values.iter().filter_map(|value| value.as_doc()), sort.as_doc(), collated)?;
            values = sorted.into_iter().map(Value::from).collect();
        }
    }
    Some(values)
}

/// The server's `$sum`, which has the widest type among the numbers, or a wider one where it must.
fn sum<'a>(numbers: impl Iterator<Item = Value<'a>>) -> Option<ValueBuf> {
    let (mut integers, mut has_long, mut doubles) = (0_i128, false, SmallVec::<[f64; 8]>::new());
    for number in numbers {
        match number.tag {
            Tag::Int32 | Tag::Int64 => integers += i128::from(number.as_int()?),
            Tag::Double => doubles.push(number.as_f64()?),
            _ => return None,
        }
        has_long |= number.tag == Tag::Int64;
    }
    match (i32::try_from(integers), i64::try_from(integers)) {
        (Ok(int), _) if doubles.is_empty() && !has_long => return Some(ValueBuf::new(int)),
        (_, Ok(long)) if doubles.is_empty() => return Some(ValueBuf::new(long)),
        _ => {}
    }
    // Like the server, this keeps what each addition rounds away.
    let mut total = integers as f64;
    let mut lost = (integers - total as i128) as f64;
    for double in doubles {
        let next = total + double;
        lost += if total.abs() >= double.abs() { (total - next) + double } else { (double - next) + total };
        total = next;
    }
    Some(ValueBuf::new(if total.is_finite() { total + lost } else { total }))
}

/// What a standard deviation needs to know of some numbers.
#[derive(Clone, Copy)]
struct Spread {
    count: f64,
    mean: f64,
    variance: f64,
}

impl Spread {
    fn with(self, other: Spread) -> Spread {
        let (count, distance) = (self.count + other.count, other.mean - self.mean);
        let (ours, theirs) = (self.count / count, other.count / count);
        let variance = ours * self.variance + theirs * other.variance + ours * theirs * distance * distance;
        Spread { count, mean: self.mean + theirs * distance, variance }
    }
}

/// The groups' results, from the one partial row that each has among `rows`.
pub fn finish_groups(accumulators: &[Accumulator], rows: Doc) -> Option<ArrayBuf> {
    let finish = |row: Doc| {
        let mut group = DocBuf::with_capacity(row.bytes().len()).with("_id", row.get("_id"));
        accumulators.iter().try_for_each(|accumulator| finish_into(&mut group, accumulator, row)).map(|()| group)
    };
    rows.docs().map(finish).collect()
}

fn finish_into(group: &mut DocBuf, accumulator: &Accumulator, row: Doc) -> Option<()> {
    let (name, partial) = (&accumulator.name, row.get(&accumulator.name)?);
    match &accumulator.kind {
        Kind::Average { .. } if partial.tag == Tag::Decimal128 => return None,
        Kind::Pick { take: Take::AllMerged, .. } => return None,
        Kind::Average { count } => match row.int(count)? {
            0 => group.push(name, Value::NULL),
            count => group.push(name, partial.as_f64()? / count as f64),
        },
        Kind::Deviation { is_sample: true, count, .. } => match row.int(count)? as f64 {
            ..2.0 => group.push(name, Value::NULL),
            count => group.push(name, partial.as_f64()? * (count / (count - 1.0)).sqrt()),
        },
        Kind::Pick { by: Rank::Keys { .. }, take: Take::One, .. } => {
            group.push(name, partial.as_doc()?.get(VALUE).unwrap_or(Value::NULL));
        }
        Kind::Pick { by: Rank::Keys { .. }, take, .. } => {
            // `$push` leaves a missing value out, and the others give null for it.
            let missing = (*take != Take::All).then_some(Value::NULL);
            let values = partial.as_array()?.docs().map(|ranked| ranked.get(VALUE).or(missing));
            group.push(name, values.collect::<ArrayBuf>());
        }
        _ => group.push(name, partial),
    }
    Some(())
}
