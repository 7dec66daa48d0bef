//! Values of every BSON type.

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, JavaScriptCodeWithScope, Regex, Timestamp, bson, doc};

use crate::fixture::Dice;

/// Words that collations order and equate differently.
pub const WORDS: [&str; 10] = ["", "a", "A", "á", "b", "B", "item10", "item9", "Zebra", "éclair"];

/// A value that a filter can compare with and that no rule reads as a time.
pub fn comparable(dice: &mut Dice) -> Bson {
    match dice.below(10) {
        0..3 => {
            let number = dice.within(-2..4);
            any_numeric_type(number, dice)
        }
        3 => dice.pick(&[
            bson!(0.5),
            bson!(-0.0),
            bson!(f64::NAN),
            bson!(f64::INFINITY),
            bson!(f64::NEG_INFINITY),
            bson!(i64::MAX),
            bson!(i64::MIN),
            bson!(9_007_199_254_740_993_i64),
            bson!(9_007_199_254_740_992.0),
            decimal("0.1"),
            bson!(0.1),
            decimal("1E+400"),
        ]),
        4 | 5 => dice.pick(&WORDS).into(),
        6 => dice.pick(&[bson!({}), bson!({ "a": 1 }), bson!({ "a": "A", "b": 2 }), bson!({ "b": [1] })]),
        7 => dice.pick(&[Bson::Null, bson!(true), bson!(false)]),
        8 => Bson::Binary(Binary {
            subtype: dice.pick(&[BinarySubtype::Generic, BinarySubtype::UserDefined(0x80)]),
            bytes: vec![dice.pick(&[0, 255]); dice.below(3)],
        }),
        _ => Bson::Timestamp(Timestamp { time: dice.pick(&[1, u32::MAX]), increment: 1 }),
    }
}

pub fn any(dice: &mut Dice) -> Bson {
    match dice.below(10) {
        0 => (0..dice.below(4)).map(|_| any(dice)).collect(),
        1 => DateTime::from_millis(dice.pick(&[-1, 0, 1_700_000_000_000])).into(),
        2 => ObjectId::from_bytes([dice.pick(&[0, 0x7f, 0xff]); 12]).into(),
        3 => dice.pick(&rare()),
        _ => comparable(dice),
    }
}

/// The same number, as indexes see it, in one of the four types.
pub fn any_numeric_type(number: i32, dice: &mut Dice) -> Bson {
    match dice.below(4) {
        0 => number.into(),
        1 => i64::from(number).into(),
        2 => f64::from(number).into(),
        _ => decimal(&format!("{number}.0")),
    }
}

fn decimal(text: &str) -> Bson {
    Bson::Decimal128(text.parse().expect("a decimal"))
}

fn rare() -> [Bson; 8] {
    let regex = Regex { pattern: "^a".try_into().expect("a pattern"), options: "i".try_into().expect("options") };
    // The crate offers no other way to make this deprecated type.
    let pointer = serde_json::json!({ "$dbPointer": { "$ref": "a.b", "$id": { "$oid": "0".repeat(24) } } });
    [
        Bson::MinKey,
        Bson::MaxKey,
        Bson::Undefined,
        Bson::Symbol("b".into()),
        Bson::RegularExpression(regex),
        Bson::JavaScriptCode("f()".into()),
        Bson::JavaScriptCodeWithScope(JavaScriptCodeWithScope { code: "g()".into(), scope: doc! { "a": 1 } }),
        serde_json::from_value(pointer).expect("a pointer"),
    ]
}
