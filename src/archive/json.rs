//! Extended JSON. It is written straight from the bytes, since the `bson` crate would first build a tree many
//! times the size of the document. Pure.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use base64::{display::Base64Display, prelude::BASE64_STANDARD};
use bson::{Bson, Document};
use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer, ser::Error};
use serde_json::json;

use crate::{
    doc,
    value::{Doc, DocBuf, Millis, Tag, TimeFormat, Value},
};

#[derive(Clone, Copy)]
pub struct Json<'a> {
    value: Value<'a>,
    is_canonical: bool,
}

impl<'a> Json<'a> {
    /// Numbers and dates as other tools expect them.
    pub fn relaxed(value: impl Into<Value<'a>>) -> Self {
        Json { value: value.into(), is_canonical: false }
    }

    /// Every type kept.
    pub fn canonical(value: impl Into<Value<'a>>) -> Self {
        Json { value: value.into(), is_canonical: true }
    }
}

/// Reads a document in Extended JSON, relaxed or canonical.
pub fn parse(text: &str) -> Result<DocBuf> {
    let document = match serde_json::from_str::<Document>(text) {
        Ok(document) => document,
        Err(error) => lenient(&serde_json::from_str(text)?).as_document().cloned().ok_or(error)?,
    };
    Ok(Doc::at(&document.to_vec()?).context("not a document")?.to_buf())
}

/// A stored document can have a field named like `$date` that holds something else. Such an object is read as a plain
/// one. This way of reading sorts the fields by name.
fn lenient(value: &serde_json::Value) -> Bson {
    match value {
        serde_json::Value::Array(values) => values.iter().map(lenient).collect(),
        serde_json::Value::Object(fields) => Bson::deserialize(value).unwrap_or_else(|_| {
            Bson::Document(fields.iter().map(|(name, value)| (name.clone(), lenient(value))).collect())
        }),
        _ => Bson::deserialize(value).unwrap_or(Bson::Null),
    }
}

/// RFC 3339 with milliseconds; none outside the years 0 to 9999.
pub fn rfc3339(time: Millis) -> Option<String> {
    Timestamp::from_millisecond(time).ok().map(|time| format!("{time:.3}")).filter(|text| !text.starts_with('-'))
}

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let (Json { value, is_canonical }, inner) = (*self, |value| Json { value, ..*self });
        let nested = value.nested().unwrap_or(Doc::EMPTY);
        let wrapped = |key: &str, text: String, out: S| out.collect_map([(key, text)]);
        match value.tag {
            Tag::EmbeddedDocument => {
                out.collect_map(nested.iter().map(|(name, value)| (String::from_utf8_lossy(name), inner(value))))
            }
            Tag::Array => out.collect_seq(nested.values().map(inner)),
            Tag::String => out.serialize_str(&String::from_utf8_lossy(value.text())),
            Tag::Symbol => wrapped("$symbol", String::from_utf8_lossy(value.text()).into(), out),
            Tag::JavaScriptCode => wrapped("$code", String::from_utf8_lossy(value.text()).into(), out),
            Tag::JavaScriptCodeWithScope => {
                json!({ "$code": String::from_utf8_lossy(value.text()), "$scope": inner(nested.into()) }).serialize(out)
            }
            Tag::Null => out.serialize_unit(),
            Tag::Boolean => out.serialize_bool(value.is_truthy()),
            Tag::ObjectId => wrapped("$oid", crate::value::hex(value.bytes), out),
            Tag::Int32 | Tag::Int64 => match value.as_int().unwrap_or(0) {
                int if !is_canonical => out.serialize_i64(int),
                int if value.tag == Tag::Int32 => wrapped("$numberInt", int.to_string(), out),
                int => wrapped("$numberLong", int.to_string(), out),
            },
            Tag::Double => match value.as_f64().unwrap_or(0.0) {
                float if float.is_finite() && !is_canonical => out.serialize_f64(float),
                float => wrapped("$numberDouble", format!("{float:?}").replace("inf", "Infinity"), out),
            },
            Tag::DateTime => {
                let time = TimeFormat::Date.read(value).unwrap_or(0);
                match rfc3339(time).filter(|_| time >= 0 && !is_canonical) {
                    Some(text) => wrapped("$date", text, out),
                    None => json!({ "$date": { "$numberLong": time.to_string() } }).serialize(out),
                }
            }
            Tag::Binary => {
                let (kind, bytes) = value.bytes[4..].split_at(1);
                // The old binary subtype repeats its length.
                let bytes = bytes.get(if kind == [2] { 4 } else { 0 }..).unwrap_or_default();
                // As `format_args`, the text goes to the output in pieces and is never held whole.
                let text = Base64Display::new(bytes, &BASE64_STANDARD);
                let fields = [("base64", format_args!("{text}")), ("subType", format_args!("{:02x}", kind[0]))];
                out.collect_map([("$binary", BTreeMap::from(fields))])
            }
            // The rest are small, and the `bson` crate writes them as the specification does.
            _ => match bson::Document::from_reader(doc! { "": value }.as_doc().bytes()) {
                Ok(holder) => holder.get("").serialize(out),
                Err(_) if value.tag == Tag::RegularExpression || value.tag == Tag::DbPointer => {
                    out.serialize_str(&String::from_utf8_lossy(value.bytes))
                }
                Err(_) => Err(S::Error::custom("a value is not well-formed BSON")),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use bson::{Binary, DateTime, Regex, spec::BinarySubtype};

    use super::*;

    fn both(value: impl Into<Bson>) -> [String; 2] {
        let bytes = bson::doc! { "v": value.into() }.to_vec().unwrap();
        let value = Doc::at(&bytes).unwrap().get("v").unwrap();
        [Json::relaxed(value), Json::canonical(value)].map(|json| serde_json::to_string(&json).unwrap())
    }

    #[test]
    fn only_numbers_and_dates_are_relaxed() {
        assert_eq!(both(7), ["7", r#"{"$numberInt":"7"}"#]);
        assert_eq!(both(i64::MAX), ["9223372036854775807", r#"{"$numberLong":"9223372036854775807"}"#]);
        assert_eq!(both(1.0), ["1.0", r#"{"$numberDouble":"1.0"}"#]);
        assert_eq!(
            both(DateTime::from_millis(1500)),
            [r#"{"$date":"1970-01-01T00:00:01.500Z"}"#, r#"{"$date":{"$numberLong":"1500"}}"#]
        );
    }

    #[test]
    fn other_types_follow_the_specification() {
        let regex = Regex { pattern: "^a".try_into().unwrap(), options: "i".try_into().unwrap() };
        let binary = Binary { subtype: BinarySubtype::Generic, bytes: vec![255, 255] };
        let cases: [(Bson, &str); 10] = [
            (bson::bson!({ "z": ["a\n", null, true], "a": {} }), r#"{"z":["a\n",null,true],"a":{}}"#),
            (f64::NEG_INFINITY.into(), r#"{"$numberDouble":"-Infinity"}"#),
            (f64::NAN.into(), r#"{"$numberDouble":"NaN"}"#),
            (DateTime::from_millis(-1).into(), r#"{"$date":{"$numberLong":"-1"}}"#),
            (bson::oid::ObjectId::from_bytes([0xab; 12]).into(), r#"{"$oid":"abababababababababababab"}"#),
            (binary.into(), r#"{"$binary":{"base64":"//8=","subType":"00"}}"#),
            (regex.into(), r#"{"$regularExpression":{"pattern":"^a","options":"i"}}"#),
            (bson::Timestamp { time: 1, increment: 2 }.into(), r#"{"$timestamp":{"t":1,"i":2}}"#),
            (Bson::Decimal128("1.50".parse().unwrap()), r#"{"$numberDecimal":"1.50"}"#),
            (Bson::MinKey, r#"{"$minKey":1}"#),
        ];
        for (value, expected) in cases {
            let stored = bson::doc! { "v": &value }.to_vec().unwrap();
            assert_eq!(parse(&format!(r#"{{"v":{expected}}}"#)).unwrap().as_doc().bytes(), stored, "{expected}");
            assert_eq!(both(value), [expected; 2]);
        }
    }

    #[test]
    fn field_that_is_only_named_like_a_type_stays_a_field() {
        let parsed = parse(r#"{"a": {"$date": "soon"}, "b": [{"$date": "1970-01-01T00:00:01.500Z"}]}"#).unwrap();
        assert_eq!(parsed, doc! { "a": doc! { "$date": "soon" }, "b": crate::array![crate::value::Date(1500)] });
        for text in ["", "[]", "7", "{a: 1}", r#"{"a": 1} {}"#] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
