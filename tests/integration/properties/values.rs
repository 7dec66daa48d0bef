//! Strategies for BSON values, drawn from few enough that they often collide.

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Decimal128, Document, JavaScriptCodeWithScope, Regex, Timestamp, doc};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::fixture::setting;

/// Draws values from `PROPERTY_SEED`.
pub struct Sampler(TestRunner);

impl Sampler {
    pub fn new() -> Self {
        let rng_seed = RngSeed::Fixed(setting("PROPERTY_SEED", 1));
        Self(TestRunner::new(Config { rng_seed, ..Config::default() }))
    }

    pub fn draw<S: Strategy>(&mut self, strategy: &S) -> S::Value {
        strategy.new_tree(&mut self.0).expect("a value").current()
    }
}

/// Numbers that are equal, or nearly so, across types.
fn number() -> impl Strategy<Value = Bson> {
    const EDGE: i64 = 1 << 53;
    let decimals =
        ["1", "1.0", "-0", "0.5", "9007199254740993", "1E+400", "-1E+400", "1E-400", "NaN", "Infinity", "-Infinity"];
    let doubles =
        [0.0, -0.0, 0.5, 1.0, EDGE as f64, i64::MAX as f64, f64::MAX, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
    prop_oneof![
        (-2..3).prop_map(Bson::Int32),
        select(vec![0, 1, EDGE, EDGE + 1, i64::MAX, i64::MIN]).prop_map(Bson::Int64),
        select(doubles.to_vec()).prop_map(Bson::Double),
        select(decimals.to_vec()).prop_map(|text| text.parse::<Decimal128>().expect("a decimal").into()),
    ]
}

fn text() -> impl Strategy<Value = String> {
    select(vec!["", "a", "A", "ab", "a\0b", "é"]).prop_map(str::to_owned)
}

/// A value of any type that holds no other.
pub fn scalar() -> impl Strategy<Value = Bson> {
    let subtype = select(vec![BinarySubtype::Generic, BinarySubtype::UserDefined(0x80)]);
    let bytes = prop::collection::vec(0..2_u8, 0..3);
    let regex = |(pattern, options): (&str, &str)| Regex {
        pattern: pattern.try_into().expect("a pattern"),
        options: options.try_into().expect("options"),
    };
    prop_oneof![
        6 => number(),
        2 => text().prop_map(Bson::String),
        1 => text().prop_map(Bson::Symbol),
        1 => text().prop_map(Bson::JavaScriptCode),
        1 => (text(), 0..2).prop_map(|(code, n)| JavaScriptCodeWithScope { code, scope: doc! { "n": n } }.into()),
        1 => (subtype, bytes).prop_map(|(subtype, bytes)| Binary { subtype, bytes }.into()),
        1 => select(vec![0, 0x7f, 0xff]).prop_map(|byte| ObjectId::from_bytes([byte; 12]).into()),
        1 => (0..2_u32, 1..3_u32).prop_map(|(time, increment)| Timestamp { time: time * u32::MAX, increment }.into()),
        1 => select(vec![("a", ""), ("a", "i"), ("ab", "")]).prop_map(move |parts| regex(parts).into()),
        1 => select(vec![-1, 0, i64::MAX]).prop_map(|millis| DateTime::from_millis(millis).into()),
        2 => select(vec![Bson::Null, Bson::MinKey, Bson::MaxKey, true.into(), false.into()]),
    ]
}

/// `leaf`, or arrays and documents of it.
pub fn nested(leaf: impl Strategy<Value = Bson> + 'static) -> impl Strategy<Value = Bson> {
    leaf.prop_recursive(2, 6, 3, |inner| {
        let field = (select(vec!["a", "b"]).prop_map(str::to_owned), inner.clone());
        prop_oneof![
            prop::collection::vec(inner, 0..3).prop_map(Bson::Array),
            prop::collection::vec(field, 0..3).prop_map(|fields| Document::from_iter(fields).into()),
        ]
    })
}
