//! One accumulator of a `$group` in two steps: what each period computes, and how the server combines those results.

use super::{InputOrder, is_field_name, is_field_sort, parts, whole_number};
use crate::{
    array, doc,
    plan::order::is_plain_sort,
    upstream::Capabilities,
    value::{ArrayBuf, Doc, DocBuf, Put, Tag, Value, filter::is_number_from, path},
};

/// The fields of a ranked value, which carries the fields that it is sorted by from a period to the merge.
const KEYS: &str = "k";
pub const VALUE: &str = "v";

#[derive(Clone, Debug, PartialEq)]
pub struct Accumulator {
    /// The field that holds its result, and its partial result.
    pub name: String,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Sum,
    /// A period gives the sum, and in the field `count` how many numbers it has added.
    Average {
        count: String,
    },
    /// A period gives its population's deviation, and these fields. A mean is rounded, so where all numbers are equal
    /// their greatest stands for it, and the result is exactly zero.
    Deviation {
        is_sample: bool,
        count: String,
        mean: String,
        greatest: String,
    },
    Set,
    MergedObjects,
    /// Some of the values, from one end of an order.
    Pick {
        by: Rank,
        from_end: bool,
        take: Take,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Rank {
    /// As the documents are stored, which is period by period.
    Position,
    Least,
    Greatest,
    /// By `sort`, whose paths start at [`KEYS`]. The server ranks by `$top` and its like, or else by a `$sort` stage.
    /// The two differ where a path leads through an array.
    Keys {
        sort: DocBuf,
        by_top: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Take {
    /// One value, which is in no array.
    One,
    UpTo(usize),
    All,
    /// All, which are objects and become one.
    AllMerged,
}

impl Accumulator {
    /// Reads the accumulator `spec`, and adds what a period must compute for it to `partial`. None if its results
    /// cannot be combined, or if it is malformed, which the server must then see unchanged.
    pub fn split(name: &[u8], spec: Doc, order: InputOrder, can: &Capabilities, partial: &mut DocBuf) -> Option<Self> {
        let name = str::from_utf8(name).ok().filter(|name| is_field_name(name.as_bytes()))?;
        let (operator, input) = parts(spec);
        let is_basic = matches!(operator, b"$sum" | b"$count" | b"$avg" | b"$min" | b"$max" | b"$first" | b"$last");
        if input.tag == Tag::Array || !(is_basic || can.has_known_accumulators()) {
            return None;
        }
        let helper = |role: &str| format!("__mongoroll_{role}_{name}");
        let is_number = || is_number_from(input, f64::NAN);
        let numbers = || doc! { "$sum": doc! { "$cond": array![is_number(), 1, 0] } };
        let (kind, fields) = match operator {
            b"$sum" | b"$count" => (Kind::Sum, doc! { name: spec }),
            b"$addToSet" => (Kind::Set, doc! { name: spec }),
            b"$mergeObjects" if order == InputOrder::Stored => (Kind::MergedObjects, doc! { name: spec }),
            b"$avg" => {
                let count = helper("count");
                let fields = doc! { name: doc! { "$sum": input }, count: numbers() };
                (Kind::Average { count }, fields)
            }
            b"$stdDevPop" | b"$stdDevSamp" => {
                let [count, mean, greatest] = ["count", "mean", "greatest"].map(helper);
                let fields = doc! {
                    name: doc! { "$stdDevPop": input },
                    count: numbers(),
                    mean: doc! { "$avg": input },
                    greatest: doc! { "$max": doc! { "$cond": array![is_number(), input, Value::NULL] } },
                };
                (Kind::Deviation { is_sample: operator == b"$stdDevSamp", count, mean, greatest }, fields)
            }
            _ => split_pick(spec, order, can).map(|(kind, spec)| (kind, doc! { name: spec }))?,
        };
        partial.extend(fields.as_doc().iter());
        Some(Accumulator { name: name.into(), kind })
    }

    /// Whether the server, to combine the periods' results, must hold them all at once.
    pub fn holds_lists(&self) -> bool {
        match &self.kind {
            Kind::Set | Kind::Pick { take: Take::UpTo(_) | Take::All | Take::AllMerged, .. } => true,
            Kind::Pick { by: Rank::Keys { by_top, .. }, .. } => !by_top,
            _ => false,
        }
    }

    /// The fields of the `$group` over the periods' rows.
    pub fn totals(&self) -> DocBuf {
        let (name, own) = (&self.name, field(&self.name));
        let total = match &self.kind {
            Kind::Pick { .. } if self.holds_lists() => doc! { "$push": own },
            Kind::Set => doc! { "$push": own },
            Kind::Sum => doc! { "$sum": own },
            Kind::Average { count } => return doc! { name: doc! { "$sum": own }, count: doc! { "$sum": field(count) } },
            Kind::Deviation { count, mean, greatest, .. } => {
                let mean = doc! { "$cond": array![&own, field(mean), field(greatest)] };
                let mean = doc! { "$convert": doc! { "input": mean, "to": "double", "onError": f64::NAN } };
                doc! { "$push": doc! { "count": field(count), "mean": mean, "deviation": own } }
            }
            Kind::MergedObjects => doc! { "$mergeObjects": own },
            Kind::Pick { by: Rank::Position, from_end, take } => by_position(*from_end, *take, own),
            Kind::Pick { by: Rank::Least, .. } => doc! { "$min": own },
            Kind::Pick { by: Rank::Greatest, .. } => doc! { "$max": own },
            Kind::Pick { by: Rank::Keys { sort, .. }, from_end, take } => {
                by_keys(name, sort.as_doc(), *from_end, *take)
            }
        };
        doc! { name: total }
    }

    /// The expression that turns [`Accumulator::totals`] into the result, unless they are the result already.
    pub fn result(&self) -> Option<DocBuf> {
        let own = field(&self.name);
        let joined = |operator: &str| {
            let both = doc! { operator: array!["$$value", "$$this"] };
            doc! { "$reduce": doc! { "input": &own, "initialValue": array![], "in": both } }
        };
        Some(match &self.kind {
            Kind::Sum | Kind::MergedObjects | Kind::Pick { take: Take::One, .. } => return None,
            Kind::Average { count } => {
                doc! { "$cond": array![field(count), doc! { "$divide": array![&own, field(count)] }, Value::NULL] }
            }
            Kind::Deviation { is_sample, .. } => pooled_deviation(&own, *is_sample),
            Kind::Set => joined("$setUnion"),
            Kind::Pick { by: Rank::Keys { .. }, .. } | Kind::Pick { take: Take::All | Take::AllMerged, .. } => {
                joined("$concatArrays")
            }
            Kind::Pick { by, from_end, take: Take::UpTo(n) } => match (by, joined("$concatArrays")) {
                (Rank::Least, all) => doc! { "$minN": doc! { "n": n, "input": all } },
                (Rank::Greatest, all) => doc! { "$maxN": doc! { "n": n, "input": all } },
                (_, all) => doc! { "$slice": array![all, if *from_end { -(*n as i64) } else { *n as i64 }] },
            },
        })
    }

    /// If [`Accumulator::result`] leaves a list of ranked values: the stages that sort it and pick from it, in a row
    /// that has `all` accumulators. Ties keep their places, so that two lists of one group stay in step.
    pub fn ranking(&self, all: &[Accumulator]) -> Option<ArrayBuf> {
        const PLACE: &str = "__mongoroll_place";
        const OTHERS: &str = "__mongoroll_others";
        let Kind::Pick { by: Rank::Keys { sort, by_top }, from_end, take } = &self.kind else { return None };
        let (name, own) = (&self.name, field(&self.name));
        let picked = match by_top {
            true => by_keys(name, sort.as_doc(), *from_end, *take),
            false => by_position(*from_end, *take, format!("{own}.{VALUE}")),
        };
        // Only a list's first row carries the other fields, or a sort would hold them once for each value.
        let others = all.iter().map(|other| &other.name).filter(|other| *other != name);
        let others: DocBuf = others.map(|other| (other, field(other))).collect();
        let carried = doc! { "$cond": array![field(PLACE), Value::NULL, others] };
        let restored = |other: &String| if other == name { own.clone() } else { format!("${OTHERS}.{other}") };
        let mut row = doc! { "_id": "$_id" };
        row.extend(all.iter().map(|other| (&other.name, restored(&other.name))));
        self.holds_lists().then(|| {
            array![
                doc! { "$unwind": doc! { "path": &own, "includeArrayIndex": PLACE } },
                doc! { "$project": doc! { name: 1, PLACE: 1, OTHERS: carried } },
                (!by_top).then(|| doc! { "$sort": under(name, sort.as_doc()).with(PLACE, 1) }),
                doc! { "$group": doc! { "_id": "$_id", name: picked, OTHERS: doc! { "$max": field(OTHERS) } } },
                doc! { "$replaceRoot": doc! { "newRoot": row } },
            ]
        })
    }
}

/// An accumulator that picks values by an order, and the one that each period runs for it.
fn split_pick(spec: Doc, order: InputOrder, can: &Capabilities) -> Option<(Kind, DocBuf)> {
    let (operator, input) = parts(spec);
    let options = input.as_doc().unwrap_or(Doc::EMPTY);
    let n = options.get("n").and_then(whole_number);
    let take = match operator {
        b"$push" => Take::All,
        b"$mergeObjects" => Take::AllMerged,
        _ if operator.ends_with(b"N") => Take::UpTo(n.filter(|n| (1..=i32::MAX.into()).contains(n))? as usize),
        _ => Take::One,
    };
    let from_end = matches!(operator, b"$last" | b"$lastN" | b"$bottom" | b"$bottomN");
    let unchanged = |by| Some((Kind::Pick { by, from_end, take }, spec.to_buf()));
    // The sort, and the option that holds the value if the accumulator has options.
    let (sort, option) = match (operator, order) {
        (b"$min" | b"$minN", _) => return unchanged(Rank::Least),
        (b"$max" | b"$maxN", _) => return unchanged(Rank::Greatest),
        (b"$first" | b"$last" | b"$push" | b"$firstN" | b"$lastN", InputOrder::Stored) => {
            return unchanged(Rank::Position);
        }
        (b"$first" | b"$last" | b"$push" | b"$mergeObjects", InputOrder::Sorted(sort)) => (sort, None),
        (b"$firstN" | b"$lastN", InputOrder::Sorted(sort)) => (sort, Some("input")),
        (b"$top" | b"$bottom" | b"$topN" | b"$bottomN", _) => {
            (options.doc("sortBy").filter(|sort| is_field_sort(*sort))?, Some("output"))
        }
        _ => return None,
    };
    let roots = path::projection(sort.iter().filter_map(|(path, _)| str::from_utf8(path).ok()));
    let key = |(root, _)| (root, field(&String::from_utf8_lossy(root)));
    let keys: DocBuf = roots.as_doc().iter().map(key).collect();
    let ranked = |value: Value| doc! { KEYS: &keys, VALUE: value };
    let input = match option {
        Some(option) => options.set(option, ranked(options.get(option)?)),
        None => ranked(input),
    };
    let by_top = option == Some("output") || (take == Take::One && is_plain_sort(sort) && can.has_top_accumulators());
    let by = Rank::Keys { sort: under(KEYS, sort), by_top };
    let operator = if take == Take::AllMerged { b"$push" } else { operator };
    Some((Kind::Pick { by, from_end, take }, doc! { operator: input }))
}

/// The accumulator that picks by `sort` from the ranked values in the field `name`.
fn by_keys(name: &str, sort: Doc, from_end: bool, take: Take) -> DocBuf {
    let options = doc! { "sortBy": under(name, sort), "output": format!("${name}.{VALUE}") };
    match take {
        Take::UpTo(n) => doc! { (if from_end { "$bottomN" } else { "$topN" }): options.with("n", n) },
        _ => doc! { (if from_end { "$bottom" } else { "$top" }): options },
    }
}

/// The accumulator that picks from `input` in the order in which the rows come.
fn by_position(from_end: bool, take: Take, input: impl Put) -> DocBuf {
    match take {
        Take::One => doc! { (if from_end { "$last" } else { "$first" }): input },
        Take::UpTo(n) => doc! { (if from_end { "$lastN" } else { "$firstN" }): doc! { "n": n, "input": input } },
        Take::All => doc! { "$push": input },
        Take::AllMerged => doc! { "$mergeObjects": input },
    }
}

/// The standard deviation of all numbers, from a list of each period's `count`, `mean` and `deviation`.
fn pooled_deviation(periods: &str, is_sample: bool) -> DocBuf {
    let bind = |variables: DocBuf, body: DocBuf| doc! { "$let": doc! { "vars": variables, "in": body } };
    let weighted_sum = |term: DocBuf| {
        let weighted = doc! { "$multiply": array!["$$this.count", term] };
        doc! { "$sum": doc! { "$map": doc! { "input": "$$periods", "in": weighted } } }
    };
    let square = |value: DocBuf| bind(doc! { "root": value }, doc! { "$multiply": array!["$$root", "$$root"] });
    // Means are taken relative to one of them, which keeps the digits in which they differ.
    let offset = || doc! { "$subtract": array!["$$this.mean", doc! { "$arrayElemAt": array!["$$periods.mean", 0] }] };
    let within = doc! { "$multiply": array!["$$this.deviation", "$$this.deviation"] };
    let between = square(doc! { "$subtract": array![offset(), "$$offset"] });
    let freedom = || doc! { "$subtract": array!["$$count", i32::from(is_sample)] };
    let variance = doc! { "$divide": array![weighted_sum(doc! { "$add": array![within, between] }), freedom()] };
    let mean_offset = doc! { "$divide": array![weighted_sum(offset()), "$$count"] };
    let deviation = bind(doc! { "offset": mean_offset }, doc! { "$sqrt": variance });
    let or_null = doc! { "$cond": array![doc! { "$gt": array![freedom(), 0] }, deviation, Value::NULL] };
    let with_numbers = doc! { "$filter": doc! { "input": periods, "cond": "$$this.count" } };
    bind(doc! { "periods": with_numbers, "count": doc! { "$sum": format!("{periods}.count") } }, or_null)
}

/// The expression that reads a top-level field.
pub fn field(name: &str) -> String {
    format!("${name}")
}

/// `sort` for documents that hold the sorted ones in the field `parent`.
fn under(parent: &str, sort: Doc) -> DocBuf {
    sort.iter().map(|(path, direction)| ([parent.as_bytes(), b".", path].concat(), direction)).collect()
}
