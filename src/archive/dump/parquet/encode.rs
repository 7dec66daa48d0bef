//! Encoding documents as the row groups of a Parquet file, in memory.
//!
//! The columns are written one after another, each by a walk over the documents, so that only one is held at a time.

use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use parquet::{
    basic::{Compression, Encoding, ZstdLevel},
    data_type::{AsBytes, BoolType, ByteArray, ByteArrayType, DataType, DoubleType, Int64Type},
    file::{
        metadata::SortingColumn,
        properties::{EnabledStatistics, WriterProperties},
        writer::{SerializedColumnWriter, SerializedFileWriter},
    },
    schema::types::{SchemaDescriptor, TypePtr},
};

use super::schema::{REST, Scalar, Shape, Struct, as_list};
use crate::{
    archive::json::Json,
    value::{Doc, DocBuf, Millis, TimeFormat, Value, hex},
};

const ZSTD_LEVEL: i32 = 3;
/// How many values are handed to a column's writer at a time.
const BATCH: usize = 4096;
const LARGE_VALUE: usize = 1 << 20;

pub struct Row {
    pub time: Option<Millis>,
    /// A column's writer shares these bytes, and so needs no copy of a string.
    bytes: Bytes,
}

impl Row {
    pub fn new(time: Option<Millis>, doc: DocBuf) -> Self {
        struct Owner(DocBuf);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                self.0.as_doc().bytes()
            }
        }
        Row { time, bytes: Bytes::from_owner(Owner(doc)) }
    }

    fn doc(&self) -> Doc<'_> {
        Doc::at(&self.bytes).unwrap_or(Doc::EMPTY)
    }

    fn share(&self, part: &[u8]) -> ByteArray {
        self.bytes.slice_ref(part).into()
    }
}

/// One step from a document towards the values of a column.
#[derive(Clone)]
enum Step {
    Field(String),
    Elements,
}

struct Column {
    path: Vec<Step>,
    scalar: Scalar,
    is_large: bool,
}

fn list_columns(shape: &Shape, path: Vec<Step>, columns: &mut Vec<Column>) {
    let further = |step| path.iter().cloned().chain([step]).collect();
    match shape {
        &Shape::Scalar { scalar, is_large } => columns.push(Column { path, scalar, is_large }),
        Shape::List(element) => list_columns(element, further(Step::Elements), columns),
        Shape::Struct(inner) => {
            inner
                .fields
                .iter()
                .for_each(|field| list_columns(&field.shape, further(Step::Field(field.name.clone())), columns));
        }
    }
}

/// What all files of one archive have in common.
pub struct FileFormat {
    root: Struct,
    columns: Vec<Column>,
    pub schema: TypePtr,
    properties: Arc<WriterProperties>,
}

impl FileFormat {
    pub fn new(root: Struct) -> Result<Self> {
        let (schema, mut columns) = (root.file_schema()?, Vec::new());
        root.fields
            .iter()
            .for_each(|field| list_columns(&field.shape, vec![Step::Field(field.name.clone())], &mut columns));
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::try_new(ZSTD_LEVEL)?))
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_sorting_columns(Some(vec![SortingColumn { column_idx: 0, descending: false, nulls_first: true }]))
            // A dictionary of values that seldom repeat only adds to their size.
            .set_dictionary_page_size_limit(128 << 10)
            // Ending a page takes three copies of it. This puts that off until a large value's own text has been freed.
            .set_column_data_page_size_limit(REST.into(), usize::MAX);
        let kinds = columns.iter().map(|column| (column.scalar, column.is_large));
        let kinds = [(Scalar::Time, false)].into_iter().chain(kinds).chain([(Scalar::String, true)]);
        for ((scalar, is_large), column) in kinds.zip(SchemaDescriptor::new(schema.clone()).columns()) {
            let path = || column.path().clone();
            if scalar == Scalar::Time {
                properties = properties.set_column_dictionary_enabled(path(), false);
                properties = properties.set_column_encoding(path(), Encoding::DELTA_BINARY_PACKED);
            } else if is_large {
                // Each would hold further copies of a value.
                properties = properties.set_column_dictionary_enabled(path(), false);
                properties = properties.set_column_statistics_enabled(path(), EnabledStatistics::None);
            }
        }
        Ok(FileFormat { root, columns, schema, properties: properties.build().into() })
    }
}

/// Parquet's definition and repetition levels, which place a value or a null in its nested row.
#[derive(Clone, Copy)]
struct Levels {
    definition: i16,
    repetition: i16,
    /// How many lists lie above.
    lists: i16,
}

impl Levels {
    const TOP: Levels = Levels { definition: 0, repetition: 0, lists: 0 };

    fn defined(self, more: i16) -> Self {
        Levels { definition: self.definition + more, ..self }
    }
}

/// Calls `each` with every value or null that `path` leads to from `value`. `levels` are those of a null in its place.
fn shred<'a>(value: Value<'a>, path: &[Step], levels: Levels, each: &mut impl FnMut(Option<Value<'a>>, Levels)) {
    match path {
        [] => each(Some(value), levels),
        [Step::Field(name), rest @ ..] => match value.as_doc().map(|doc| doc.get(name)) {
            None => each(None, levels),
            Some(None) => each(None, levels.defined(1)),
            Some(Some(inner)) => shred(inner, rest, levels.defined(1), each),
        },
        [Step::Elements, rest @ ..] => match as_list(value) {
            None => each(None, levels),
            Some(list) if list.is_empty() => each(None, levels.defined(1)),
            Some(list) => {
                let mut levels = Levels { lists: levels.lists + 1, ..levels.defined(2) };
                for element in list.values() {
                    shred(element, rest, levels, each);
                    levels.repetition = levels.lists;
                }
            }
        },
    }
}

/// The values of one column that have not been handed to its writer yet.
struct Batch<T> {
    values: Vec<T>,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
}

impl<T> Batch<T> {
    /// `levels` are those of a null.
    fn push(&mut self, value: Option<T>, levels: Levels) {
        self.definitions.push(levels.definition + i16::from(value.is_some()));
        self.repetitions.push(levels.repetition);
        self.values.extend(value);
    }
}

/// Writes what `add` gives for each row.
fn write_column<T: DataType, R>(
    mut writer: SerializedColumnWriter,
    rows: impl IntoIterator<Item = R>,
    mut add: impl FnMut(R, &mut Batch<T::T>) -> Result<()>,
) -> Result<()> {
    let mut rows = rows.into_iter().peekable();
    while rows.peek().is_some() {
        let mut batch = Batch { values: Vec::new(), definitions: Vec::new(), repetitions: Vec::new() };
        while let Some(row) = rows.next_if(|_| batch.definitions.len() < BATCH) {
            add(row, &mut batch)?;
        }
        let is_large = batch.values.iter().any(|value| value.as_bytes().len() > LARGE_VALUE);
        // The allocator would keep what each copy of such a value has used for a while.
        let release = || is_large.then(|| mimalloc::collect(true));
        release();
        writer.typed::<T>().write_batch(&batch.values, Some(&batch.definitions), Some(&batch.repetitions))?;
        drop(batch);
        release();
    }
    Ok(writer.close()?)
}

impl Column {
    fn write(&self, writer: SerializedColumnWriter, rows: &[Row]) -> Result<()> {
        let text = |writer, convert: fn(Value) -> String| {
            self.write_as::<ByteArrayType>(writer, rows, |_, value| Some(convert(value).into_bytes().into()))
        };
        fn sixteen(value: Value) -> [u8; 16] {
            value.bytes.last_chunk().copied().unwrap_or_default()
        }
        match self.scalar {
            Scalar::Bool => self.write_as::<BoolType>(writer, rows, |_, value| Some(value.is_truthy())),
            Scalar::Int => self.write_as::<Int64Type>(writer, rows, |_, value| value.as_int()),
            Scalar::Double => self.write_as::<DoubleType>(writer, rows, |_, value| value.as_f64()),
            Scalar::Time => self.write_as::<Int64Type>(writer, rows, |_, value| TimeFormat::Date.read(value)),
            Scalar::String => self.write_as::<ByteArrayType>(writer, rows, |row, value| Some(row.share(value.text()))),
            Scalar::Binary => {
                self.write_as::<ByteArrayType>(writer, rows, |row, value| Some(row.share(&value.bytes[5..])))
            }
            Scalar::ObjectId => text(writer, |value| hex(value.bytes)),
            Scalar::Uuid => text(writer, |value| bson::Uuid::from_bytes(sixteen(value)).to_string()),
            Scalar::Decimal => text(writer, |value| bson::Decimal128::from_bytes(sixteen(value)).to_string()),
        }
    }

    fn write_as<T: DataType>(
        &self,
        writer: SerializedColumnWriter,
        rows: &[Row],
        convert: impl Fn(&Row, Value) -> Option<T::T>,
    ) -> Result<()> {
        write_column::<T, _>(writer, rows, |row, batch| {
            // The row itself is never null, and so counts for no level.
            shred(row.doc().into(), &self.path, Levels::TOP.defined(-1), &mut |value, levels| {
                batch.push(
                    value.filter(|value| self.scalar.holds(*value)).and_then(|value| convert(row, value)),
                    levels,
                );
            });
            Ok(())
        })
    }
}

/// One file. Each method gives the bytes that follow those of the last.
pub struct Encoder {
    format: Arc<FileFormat>,
    file: SerializedFileWriter<Vec<u8>>,
}

impl Encoder {
    pub fn new(format: &Arc<FileFormat>) -> Result<Self> {
        let file = SerializedFileWriter::new(Vec::new(), format.schema.clone(), format.properties.clone())?;
        Ok(Encoder { format: format.clone(), file })
    }

    pub fn row_groups(&self) -> usize {
        self.file.flushed_row_groups().len()
    }

    /// `rows` must be in the order of their times.
    pub fn row_group(&mut self, rows: Vec<Row>) -> Result<Bytes> {
        const NO_COLUMN: &str = "the schema lacks a column";
        let mut group = self.file.next_row_group()?;
        write_column::<Int64Type, _>(group.next_column()?.context(NO_COLUMN)?, &rows, |row, batch| {
            batch.push(row.time, Levels::TOP);
            Ok(())
        })?;
        for column in &self.format.columns {
            column.write(group.next_column()?.context(NO_COLUMN)?, &rows)?;
        }
        write_column::<ByteArrayType, _>(group.next_column()?.context(NO_COLUMN)?, rows, |row, batch| {
            let rest = self.format.root.rest_of(row.doc());
            drop(row);
            let json = rest.map(|rest| serde_json::to_vec(&Json::relaxed(rest.as_doc()))).transpose()?;
            batch.push(json.map(ByteArray::from), Levels::TOP);
            Ok(())
        })?;
        group.close()?;
        self.file.flush()?;
        Ok(std::mem::take(self.file.inner_mut()).into())
    }

    pub fn footer(self) -> Result<Bytes> {
        Ok(self.file.into_inner()?.into())
    }
}
