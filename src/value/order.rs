//! MongoDB's order of BSON values, with strings compared as bytes.

use std::cmp::Ordering;

use bigdecimal::BigDecimal;

use super::{Doc, Tag, Value};

fn rank(tag: Tag) -> u8 {
    match tag {
        Tag::MinKey => 0,
        Tag::Undefined => 1,
        Tag::Null => 2,
        Tag::Double | Tag::Int32 | Tag::Int64 | Tag::Decimal128 => 3,
        Tag::String | Tag::Symbol => 4,
        Tag::EmbeddedDocument => 5,
        Tag::Array => 6,
        Tag::Binary => 7,
        Tag::ObjectId => 8,
        Tag::Boolean => 9,
        Tag::DateTime => 10,
        Tag::Timestamp => 11,
        Tag::RegularExpression => 12,
        Tag::DbPointer => 13,
        Tag::JavaScriptCode => 14,
        Tag::JavaScriptCodeWithScope => 15,
        Tag::MaxKey => 16,
    }
}

/// Compares two values as the server does under the simple collation.
#[inline]
pub fn compare(a: Value, b: Value) -> Ordering {
    if a.tag != b.tag && rank(a.tag) != rank(b.tag) {
        return rank(a.tag).cmp(&rank(b.tag));
    }
    match a.tag {
        Tag::DateTime => i64::from_le_bytes(a.fixed()).cmp(&i64::from_le_bytes(b.fixed())),
        Tag::Timestamp => u64::from_le_bytes(a.fixed()).cmp(&u64::from_le_bytes(b.fixed())),
        Tag::Double | Tag::Int32 | Tag::Int64 | Tag::Decimal128 => numbers(a, b),
        Tag::String | Tag::Symbol | Tag::JavaScriptCode => a.text().cmp(b.text()),
        Tag::EmbeddedDocument | Tag::Array => documents(a, b),
        Tag::JavaScriptCodeWithScope => a.text().cmp(b.text()).then_with(|| documents(a, b)),
        Tag::Binary | Tag::DbPointer => (a.bytes.len(), a.bytes).cmp(&(b.bytes.len(), b.bytes)),
        _ => a.bytes.cmp(b.bytes),
    }
}

/// Calls `write` with bytes to hash. Values that [`compare`] holds equal give the same bytes, and others rarely do.
pub fn write_canonical(value: Value, write: &mut impl FnMut(&[u8])) {
    write(&[rank(value.tag)]);
    match value.tag {
        Tag::Double | Tag::Int32 | Tag::Int64 | Tag::Decimal128 => {
            let float = value.as_f64().filter(|float| !float.is_nan());
            // Adding zero turns -0 into 0.
            write(&float.map_or(u64::MAX, |float| (float + 0.0).to_bits()).to_le_bytes());
        }
        Tag::EmbeddedDocument | Tag::Array => {
            for (name, value) in members(value) {
                write(name);
                write_canonical(value, write);
            }
            write(&[0]);
        }
        Tag::JavaScriptCodeWithScope => write(value.text()),
        _ => write(value.bytes),
    }
}

/// Compares documents or arrays as an index does, which ignores the keys of an array's elements.
fn members(container: Value<'_>) -> impl Iterator<Item = (&[u8], Value<'_>)> {
    let members = container.nested().unwrap_or(Doc::EMPTY).iter();
    members.map(move |(name, value)| (if container.tag == Tag::Array { &[] } else { name }, value))
}

fn documents(a: Value, b: Value) -> Ordering {
    let [mut a, mut b] = [a, b].map(members);
    loop {
        let order = match (a.next(), b.next()) {
            (Some((a_name, a)), Some((b_name, b))) => {
                (rank(a.tag), a_name).cmp(&(rank(b.tag), b_name)).then_with(|| compare(a, b))
            }
            (a, b) => return a.is_some().cmp(&b.is_some()),
        };
        if order.is_ne() {
            return order;
        }
    }
}

fn numbers(a: Value, b: Value) -> Ordering {
    let is_int = |value: Value| matches!(value.tag, Tag::Int32 | Tag::Int64);
    if is_int(a) && is_int(b) {
        return a.as_int().cmp(&b.as_int());
    }
    let [x, y] = [a, b].map(|value| value.as_f64().unwrap_or(f64::NAN));
    let is_exact = |value: Value| matches!(value.tag, Tag::Int32 | Tag::Double);
    // Rounding keeps order, so only numbers that round to one double need exact arithmetic.
    match x.partial_cmp(&y) {
        None => y.is_nan().cmp(&x.is_nan()),
        Some(Ordering::Equal) if !(is_exact(a) && is_exact(b)) => match (exact(a), exact(b)) {
            (Some(a), Some(b)) => a.cmp(&b),
            (a, b) if x > 0.0 => a.is_none().cmp(&b.is_none()),
            (a, b) => b.is_none().cmp(&a.is_none()),
        },
        Some(order) => order,
    }
}

/// The exact value of a finite number.
fn exact(value: Value) -> Option<BigDecimal> {
    match value.tag {
        Tag::Double => BigDecimal::try_from(value.as_f64()?).ok(),
        Tag::Decimal128 => bson::Decimal128::from_bytes(value.fixed()).to_string().parse().ok(),
        _ => value.as_int().map(BigDecimal::from),
    }
}
