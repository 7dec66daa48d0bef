//! Values as the server writes them in messages such as that of a duplicate key.

use std::fmt::{self, Debug, Display, Formatter};

use super::{Doc, DocBuf, Tag, Value};

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// C's `%.16g`, with `.0` after a whole number.
fn double(float: f64) -> String {
    if !float.is_finite() {
        return format!("{}.0", float.to_string().to_lowercase());
    }
    let trim = |digits: &str| match digits.contains('.') {
        true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => digits.to_owned(),
    };
    let scientific = format!("{float:.15e}");
    let (digits, exponent) = scientific.split_once('e').unwrap_or((&scientific, "0"));
    let exponent: i32 = exponent.parse().unwrap_or(0);
    let text = match exponent {
        -4..16 => trim(&format!("{float:.*}", (15 - exponent) as usize)),
        _ => format!("{}e{exponent:+03}", trim(digits)),
    };
    if text.contains('.') { text } else { text + ".0" }
}

fn elements(doc: Doc, named: bool, f: &mut Formatter) -> fmt::Result {
    let (open, close) = if named { ('{', '}') } else { ('[', ']') };
    write!(f, "{open}")?;
    for (at, (name, value)) in doc.iter().enumerate() {
        f.write_str(if at == 0 { " " } else { ", " })?;
        if named {
            write!(f, "{}: ", String::from_utf8_lossy(name))?;
        }
        write!(f, "{value}")?;
    }
    write!(f, "{}{close}", if doc.is_empty() { "" } else { " " })
}

impl Display for Value<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let text = || String::from_utf8_lossy(self.text());
        let nested = self.nested().unwrap_or(Doc::EMPTY);
        match self.tag {
            Tag::Double => f.write_str(&double(f64::from_le_bytes(self.fixed()))),
            Tag::Int32 | Tag::Int64 => write!(f, "{}", self.as_int().unwrap_or(0)),
            Tag::Decimal128 => write!(f, "{}", bson::Decimal128::from_bytes(self.fixed())),
            Tag::String | Tag::Symbol => write!(f, "\"{}\"", text()),
            Tag::JavaScriptCode => f.write_str(&text()),
            Tag::JavaScriptCodeWithScope => write!(f, "CodeWScope( {}, {nested})", text()),
            Tag::EmbeddedDocument => elements(nested, true, f),
            Tag::Array => elements(nested, false, f),
            Tag::Binary => match self.bytes.get(4..).and_then(<[u8]>::split_first) {
                Some((4, id)) if id.len() == 16 => {
                    let id = bson::Uuid::from_bytes(id.try_into().unwrap_or_default());
                    write!(f, "UUID(\"{id}\")")
                }
                Some((kind, bytes)) => write!(f, "BinData({kind}, {})", hex(bytes).to_uppercase()),
                None => Ok(()),
            },
            Tag::ObjectId => write!(f, "ObjectId('{}')", hex(self.bytes)),
            Tag::Boolean => write!(f, "{}", self.is_truthy()),
            Tag::DateTime => write!(f, "new Date({})", i64::from_le_bytes(self.fixed())),
            Tag::Timestamp => {
                let stamp = u64::from_le_bytes(self.fixed());
                write!(f, "Timestamp({}, {})", stamp >> 32, stamp as u32)
            }
            Tag::RegularExpression => {
                let parts = String::from_utf8_lossy(self.bytes);
                let (pattern, options) = parts.split_once('\0').unwrap_or_default();
                write!(f, "/{pattern}/{}", options.trim_end_matches('\0'))
            }
            Tag::DbPointer => {
                let id = &self.bytes[self.bytes.len().saturating_sub(12)..];
                write!(f, "DBRef('{}',{})", text(), hex(id))
            }
            Tag::Null => f.write_str("null"),
            Tag::Undefined => f.write_str("undefined"),
            Tag::MinKey => f.write_str("MinKey"),
            Tag::MaxKey => f.write_str("MaxKey"),
        }
    }
}

impl Display for Doc<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        elements(*self, true, f)
    }
}

impl Debug for Value<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl Debug for Doc<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl Debug for DocBuf {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        Display::fmt(&self.as_doc(), f)
    }
}
