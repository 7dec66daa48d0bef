//! A rule: how one collection's documents state their time, and how long they are kept.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Archive, Slot, Span};
use crate::{
    doc,
    value::{Doc, DocBuf, Millis, TimeFormat, path},
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub time_field: String,
    pub time_format: TimeFormat,
    pub retention: Retention,
    pub period: Span,
    pub max_periods: usize,
    pub placement: Placement,
    pub archive: Option<Archive>,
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
        match self {
            Retention::For(span) => Some(span.before(now)),
            Retention::Forever => None,
        }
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

    /// The time of a document whose time field is one readable value, with no array on the way.
    pub fn sole_time_of(&self, doc: Doc) -> Option<Millis> {
        let value = self
            .time_field
            .split('.')
            .try_fold(doc.into(), |value: crate::value::Value, name| value.as_doc()?.get(name));
        self.time_format.read(value?)
    }

    /// A filter for the documents with a time at or before `edge`; none if there can be none.
    pub fn expired_at(&self, edge: Millis) -> Option<DocBuf> {
        Some(doc! { (&self.time_field): doc! { "$lte": self.time_format.last_value_at(edge)? } })
    }

    /// The name of a slot's period, before any suffix that makes it unique.
    pub fn period_name(&self, collection: &str, slot: Slot) -> String {
        let format = match self.period {
            Span::Seconds(seconds) if seconds % 60 != 0 => "%Y%m%d_%H%M%S",
            Span::Seconds(seconds) if seconds % 86_400 != 0 => "%Y%m%d_%H%M",
            _ => "%Y%m%d",
        };
        format!("{collection}_p{}", Timestamp::from_millisecond(slot.start).unwrap_or_default().strftime(format))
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
