//! Values on the command line.

use anyhow::{Context, Result};
use jiff::{Timestamp, civil::DateTime, tz::Offset};

use crate::{model::Namespace, value::Millis};

pub fn namespace(text: &str) -> Result<Namespace> {
    Namespace::parse(text).context("write db.collection")
}

pub fn time(text: &str) -> Result<Millis> {
    let time = text.parse::<Timestamp>().or_else(|_| Offset::UTC.to_timestamp(text.parse::<DateTime>()?));
    Ok(time.context("write a time as 2027-01-02 or 2027-01-02T15:04:05Z")?.as_millisecond())
}
