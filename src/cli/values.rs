//! Values on the command line.

use anyhow::{Context, Result};
use jiff::{Timestamp, civil::DateTime, tz::Offset};

use crate::{
    archive::json,
    model::Namespace,
    value::{DocBuf, Millis},
};

impl std::str::FromStr for Namespace {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Namespace::parse(text).ok_or("write db.collection")
    }
}

pub fn filter(text: &str) -> Result<DocBuf, String> {
    json::parse(text).map_err(|error| format!("{error}; write one JSON object, with its field names in double quotes"))
}

pub fn time(text: &str) -> Result<Millis> {
    let time = text.parse::<Timestamp>().or_else(|_| Offset::UTC.to_timestamp(text.parse::<DateTime>()?));
    Ok(time.context("write a time as 2027-01-02 or 2027-01-02T15:04:05Z")?.as_millisecond())
}
