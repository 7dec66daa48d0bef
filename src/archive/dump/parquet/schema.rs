//! The columns of a Parquet copy, and which values fit them. Pure.

use std::{collections::HashMap, sync::Arc};

use parquet::{
    basic::{LogicalType, Repetition, TimeUnit, Type as Physical},
    errors::Result,
    schema::types::{Type, TypePtr},
};

use crate::value::{Doc, DocBuf, Millis, Tag, TimeFormat, Value};

/// The column of each document's time by the rule.
pub const TIME: &str = "_time";
/// The JSON column of all that no other column holds.
pub const REST: &str = "_rest";
pub const MOST_COLUMNS: usize = 256;
/// The years 1 to 9999. Readers fail on times far beyond.
pub const TIMES: std::ops::Range<Millis> = -62_135_596_800_000..253_402_300_800_000;
/// The elements of a longer array would take many times its size in memory.
const LONGEST_ARRAY: usize = 256 << 10;

/// The BSON types that can have a column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Bool,
    Int,
    Double,
    String,
    Time,
    ObjectId,
    Uuid,
    Decimal,
    Binary,
}

impl Scalar {
    pub fn of(value: Value) -> Option<Self> {
        Some(match value.tag {
            Tag::Boolean => Scalar::Bool,
            Tag::Int32 | Tag::Int64 => Scalar::Int,
            Tag::Double => Scalar::Double,
            Tag::String => Scalar::String,
            Tag::DateTime => Scalar::Time,
            Tag::ObjectId => Scalar::ObjectId,
            Tag::Decimal128 => Scalar::Decimal,
            Tag::Binary if value.bytes[4] == 0 => Scalar::Binary,
            Tag::Binary if value.bytes[4] == 4 && value.bytes.len() == 5 + 16 => Scalar::Uuid,
            _ => return None,
        })
    }

    /// Whether a column of this type holds `value` exactly.
    pub fn holds(self, value: Value) -> bool {
        match (self, Scalar::of(value)) {
            (Scalar::Double, Some(Scalar::Int)) => value.as_int().is_some_and(|int| int.unsigned_abs() <= 1 << 53),
            (Scalar::String, _) => value.as_str().is_some(),
            (Scalar::Time, _) => TimeFormat::Date.read(value).is_some_and(|time| TIMES.contains(&time)),
            (column, found) => Some(column) == found,
        }
    }

    fn stored_as(self) -> (Physical, Option<LogicalType>) {
        match self {
            Scalar::Bool => (Physical::BOOLEAN, None),
            Scalar::Int => (Physical::INT64, None),
            Scalar::Double => (Physical::DOUBLE, None),
            Scalar::Time => (Physical::INT64, Some(LogicalType::timestamp(true, TimeUnit::MILLIS))),
            Scalar::Binary => (Physical::BYTE_ARRAY, None),
            Scalar::String | Scalar::ObjectId | Scalar::Uuid | Scalar::Decimal => {
                (Physical::BYTE_ARRAY, Some(LogicalType::String))
            }
        }
    }
}

/// The elements of `value`, if a list column can take them.
pub fn as_list(value: Value<'_>) -> Option<Doc<'_>> {
    value.as_array().filter(|_| value.bytes.len() <= LONGEST_ARRAY)
}

pub enum Shape {
    /// `is_large` if one of its values is.
    Scalar {
        scalar: Scalar,
        is_large: bool,
    },
    Struct(Struct),
    List(Box<Shape>),
}

pub struct Field {
    /// As the documents have it.
    pub name: String,
    pub column: String,
    pub shape: Shape,
}

pub struct Struct {
    pub fields: Vec<Field>,
    places: HashMap<Vec<u8>, usize>,
}

impl Shape {
    /// The same for all shapes that a reader can take as one column.
    pub fn type_name(&self) -> String {
        match self {
            Shape::Scalar { scalar: Scalar::Bool, .. } => "bool".into(),
            Shape::Scalar { scalar: Scalar::Int | Scalar::Double, .. } => "number".into(),
            Shape::Scalar { scalar: Scalar::Time, .. } => "time".into(),
            Shape::Scalar { scalar: Scalar::Binary, .. } => "binary".into(),
            Shape::Scalar { .. } => "string".into(),
            Shape::Struct(_) => "struct".into(),
            Shape::List(element) => element.type_name() + "_list",
        }
    }

    /// Whether the columns hold all of `value`. A null column does not tell a null from a missing field.
    fn holds(&self, value: Value) -> bool {
        match self {
            Shape::Scalar { scalar, .. } => scalar.holds(value),
            Shape::Struct(inner) => value.as_doc().is_some_and(|doc| inner.rest_of(doc).is_none()),
            Shape::List(element) => as_list(value).is_some_and(|list| list.values().all(|value| element.holds(value))),
        }
    }

    fn parquet_type(&self, name: &str) -> Result<TypePtr> {
        let group =
            |name, repetition, fields| Type::group_type_builder(name).with_repetition(repetition).with_fields(fields);
        match self {
            Shape::Scalar { scalar, .. } => column(name, scalar.stored_as()),
            Shape::Struct(inner) => group(name, Repetition::OPTIONAL, inner.parquet_types()?).build().map(Arc::new),
            Shape::List(element) => {
                let list = group("list", Repetition::REPEATED, vec![element.parquet_type("element")?]).build()?;
                let outer = group(name, Repetition::OPTIONAL, vec![list.into()]);
                outer.with_logical_type(Some(LogicalType::List)).build().map(Arc::new)
            }
        }
    }
}

fn column(name: &str, (physical, logical): (Physical, Option<LogicalType>)) -> Result<TypePtr> {
    Type::primitive_type_builder(name, physical).with_logical_type(logical).build().map(Arc::new)
}

impl Struct {
    /// Takes at most [`MOST_COLUMNS`] fields.
    pub fn new(fields: Vec<Field>) -> Self {
        let places = fields.iter().enumerate().map(|(at, field)| (field.name.clone().into_bytes(), at)).collect();
        Struct { fields, places }
    }

    /// What the columns do not hold of `doc`, if there is anything. An array is there whole or not at all.
    pub fn rest_of(&self, doc: Doc) -> Option<DocBuf> {
        let (mut rest, mut is_taken) = (None::<DocBuf>, [false; MOST_COLUMNS]);
        for (name, value) in doc.iter() {
            // A column has the first of several fields with one name.
            let place = self.places.get(name).filter(|at| !std::mem::replace(&mut is_taken[**at], true));
            match (place.map(|at| &self.fields[*at].shape), value.as_doc()) {
                (Some(Shape::Struct(inner)), Some(nested)) => {
                    inner.rest_of(nested).inspect(|left| rest.get_or_insert_default().push(name, left));
                }
                (Some(shape), _) if shape.holds(value) => {}
                _ => rest.get_or_insert_default().push(name, value),
            }
        }
        rest
    }

    fn parquet_types(&self) -> Result<Vec<TypePtr>> {
        self.fields.iter().map(|field| field.shape.parquet_type(&field.column)).collect()
    }

    /// The schema of a file whose rows are such documents: [`TIME`], the fields, and [`REST`].
    pub fn file_schema(&self) -> Result<TypePtr> {
        let time = column(TIME, Scalar::Time.stored_as())?;
        // It is marked as a string, since not every reader knows the logical type JSON.
        let rest = column(REST, Scalar::String.stored_as())?;
        let fields = [time].into_iter().chain(self.parquet_types()?).chain([rest]).collect();
        Type::group_type_builder("schema").with_fields(fields).build().map(Arc::new)
    }
}
