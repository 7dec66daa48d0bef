//! A rule: how one collection's documents state their time, and how long they are kept.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Archive, Class, Compression, IndexRetention, Span};
use crate::value::{Doc, Millis, Tag, TimeFormat, Value, path};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub time_field: String,
    pub time_format: TimeFormat,
    /// That of the documents which are in no class and have none of their own.
    pub retention: Retention,
    /// The first class that a document is in gives it its retention. From format 2 on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retention_for: Vec<Class>,
    pub period: Span,
    pub max_periods: usize,
    /// The bytes of data and indexes on disk beyond which the oldest periods expire early. From format 2 on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_size: Option<i64>,
    /// That of new periods, in place of the base's. From format 2 on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compression: Option<Compression>,
    /// The indexes that periods do without from some age on. From format 2 on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub index_retention: Vec<IndexRetention>,
    pub placement: Placement,
    /// The template for the names of periods.
    pub name: Option<String>,
    pub split_by: Option<SplitBy>,
    pub lookup_keys: Vec<String>,
    pub stamp: bool,
    pub lineage: bool,
    pub ttl_field: Option<String>,
    pub archive: Option<Archive>,
    /// The name of the live view for readers that cannot use the proxy. From format 2 on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub direct_view: Option<String>,
    pub follows: Follows,
}

/// What a rule takes from the collection's own TTL index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Follows {
    pub field: bool,
    pub retention: bool,
    pub period: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SplitBy {
    pub field: String,
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    /// Writes go to the one open period.
    #[default]
    Current,
    /// Each document goes to the period of its own time, and every period stays open.
    Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Retention {
    For(Span),
    Forever,
}

impl Retention {
    /// Times at or before the edge have expired.
    pub fn edge(self, now: Millis) -> Option<Millis> {
        if let Retention::For(span) = self { Some(span.before(now)) } else { None }
    }

    /// When a document of this time expires.
    pub fn end(self, time: Millis) -> Option<Millis> {
        if let Retention::For(span) = self { span.after(time) } else { None }
    }

    /// Whether this keeps every document that `other` keeps, on any day.
    pub fn covers(self, other: Retention) -> bool {
        match (self, other) {
            (Retention::Forever, _) => true,
            (_, Retention::Forever) => false,
            (Retention::For(Span::Months(ours)), Retention::For(Span::Months(theirs))) => ours >= theirs,
            (Retention::For(ours), Retention::For(theirs)) => ours.shortest() >= theirs.longest(),
        }
    }

    /// A round period length that cuts this retention into 4 to 12 periods.
    pub fn default_period(self) -> Span {
        const SECONDS: [i64; 17] =
            [1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400, 259_200, 604_800];
        let months = [1, 3, 6, 12, 24, 60, 120, 300, 600, 1200].map(Span::Months);
        let round = SECONDS.map(Span::Seconds).into_iter().chain([Span::Seconds(14 * 86_400)]).chain(months);
        match self {
            Retention::Forever => Span::Months(1),
            Retention::For(span) if span.longest() == 0 => Span::Seconds(86_400),
            Retention::For(span) => {
                let mut fitting = round.filter(|period| period.longest() * 12 >= span.longest());
                fitting.next().unwrap_or(span)
            }
        }
    }
}

impl Rule {
    /// How many collections it takes to keep documents for `retention`.
    pub fn periods_needed(&self) -> usize {
        let whole = match self.retention {
            Retention::For(span) => (span.longest() / self.period.shortest()) as usize,
            Retention::Forever => 0,
        };
        // The retention also overlaps part of a period at each end, and the base and a spare for survivors count too.
        (whole + 2) * self.split_by.as_ref().map_or(1, |split| split.values.len() + 1) + 2
    }

    /// Whether writes go to one open period and the others are closed. Only then do unique keys hold across periods.
    pub fn closes_periods(&self) -> bool {
        self.placement == Placement::Current
    }

    /// Whether it has a key that a proxy of 0.1.0 would erase.
    pub fn needs_format_2(&self) -> bool {
        let has_parquet = self.archive.as_ref().is_some_and(|archive| archive.parquet);
        let saves_disk = self.compression.is_some() || !self.index_retention.is_empty();
        has_parquet
            || saves_disk
            || self.direct_view.is_some()
            || !self.retention_for.is_empty()
            || self.max_size.is_some()
    }

    /// The period length that suits `retention`, or if that is forever, the longest class that expires.
    pub fn default_period(&self) -> Span {
        let length =
            |retention: &Retention| if let Retention::For(span) = retention { Some(span.longest()) } else { None };
        let leading = length(&self.retention).map(|_| self.retention).or(self.retentions().max_by_key(length));
        leading.unwrap_or(self.retention).default_period()
    }

    /// Calls `each` with every readable time in `doc`.
    pub fn each_time(&self, doc: Doc, mut each: impl FnMut(Millis)) {
        path::visit(doc, self.time_field.as_bytes(), &mut |value| {
            self.time_format.read(value).into_iter().for_each(&mut each)
        });
    }

    /// The time by which `doc` expires: the earliest that it states.
    pub fn time_of(&self, doc: Doc) -> Option<Millis> {
        let mut earliest = None;
        self.each_time(doc, |time| earliest = Some(earliest.map_or(time, |other: Millis| other.min(time))));
        earliest
    }

    /// Under `placement = "time"`: the time that places `doc`, and its [`Slot::part`]. None unless
    /// both come from single values, with no array on the way.
    pub fn place_of(&self, doc: Doc) -> Option<(Millis, u16)> {
        let time = self.time_format.place(path::sole(doc, self.time_field.as_bytes())?)?;
        let Some(split) = &self.split_by else { return Some((time, 0)) };
        let (value, mut reached) = (path::sole(doc, split.field.as_bytes()), None);
        path::visit(doc, split.field.as_bytes(), &mut |value| reached = Some(value));
        (value == reached).then(|| (time, value.map_or(0, |value| split.part_of(value))))
    }

    /// The paths that decide in which period a new document belongs.
    pub fn placing_paths(&self) -> impl Iterator<Item = &str> + Clone {
        [&self.time_field].into_iter().chain(self.split_by.as_ref().map(|split| &split.field)).map(String::as_str)
    }

    /// Those, and the others that a closed period's zone depends on; unique keys aside.
    pub fn zoned_paths(&self) -> impl Iterator<Item = &str> + Clone {
        self.placing_paths().chain(self.ttl_field.iter().chain(&self.lookup_keys).map(String::as_str))
    }
}

impl SplitBy {
    /// The [`Slot::part`] of the documents whose field is `value`.
    pub fn part_of(&self, value: Value) -> u16 {
        let is_text = matches!(value.tag, Tag::String | Tag::Symbol);
        self.values.iter().position(|listed| is_text && listed.as_bytes() == value.text()).map_or(0, |at| at as u16 + 1)
    }
}

/// The terms of the rule, as `check` and `status` state them.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} by {} in periods of {}", self.retention, self.time_field, self.period)?;
        self.retention_for
            .iter()
            .try_for_each(|class| write!(f, ", {} for {}", class.retention, class.members.source()))?;
        self.index_retention
            .iter()
            .try_for_each(|entry| write!(f, ", the index {} for {}", entry.index, entry.retention))?;
        let further = [
            self.follows.retention.then(|| "following its TTL index".to_owned()),
            self.max_size.map(|bytes| format!("within {}", bytesize::ByteSize(bytes.unsigned_abs()).display().si())),
            self.compression.map(|compressor| format!("compressed with {compressor}")),
            self.name.as_ref().map(|name| format!("named {name}")),
            self.split_by.as_ref().map(|split| format!("split by {}", split.field)),
            self.ttl_field.as_ref().map(|field| format!("unless {field} says otherwise")),
            self.stamp.then(|| "stamped".into()),
            self.lineage.then(|| "with old versions".into()),
            (!self.lookup_keys.is_empty()).then(|| format!("looked up by {}", self.lookup_keys.join(" and "))),
            self.direct_view.as_ref().map(|name| format!("with the direct view {name}")),
            self.archive.as_ref().map(|archive| match archive.retention {
                Retention::For(span) => format!("archived for {span}"),
                Retention::Forever => "archived forever".into(),
            }),
        ];
        further.iter().flatten().try_for_each(|term| write!(f, ", {term}"))
    }
}

impl fmt::Display for Retention {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Retention::For(span) => span.fmt(f),
            Retention::Forever => f.write_str("forever"),
        }
    }
}

impl TryFrom<String> for Retention {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("forever") {
            Ok(Retention::Forever)
        } else {
            text.parse().map(Retention::For)
        }
    }
}

impl From<Retention> for String {
    fn from(retention: Retention) -> Self {
        retention.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_period_gives_four_to_twelve_periods() {
        let retentions = std::iter::successors(Some(4), |seconds| Some(seconds + seconds / 20 + 1));
        for seconds in retentions.take_while(|seconds| *seconds < 3_000_000_000) {
            let period = Retention::For(Span::Seconds(seconds)).default_period();
            let count = seconds * 1000 / period.longest();
            assert!((4..=12).contains(&count), "{seconds}s in periods of {period}");
        }
    }

    #[test]
    fn month_and_thirty_days_do_not_cover_each_other() {
        let [month, days] = ["1mo", "30d"].map(|text| Retention::try_from(text.to_owned()).unwrap());
        assert!(!month.covers(days) && !days.covers(month) && month.covers(month));
    }
}
