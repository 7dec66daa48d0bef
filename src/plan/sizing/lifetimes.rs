//! Choosing the length of periods from the lifetimes of the documents that are written.
//!
//! An expired document stays on disk for about one period. So with periods of at most half the usual lifetime, what is
//! stored stays within twice what is live.

use crate::{
    model::{Format, Layout, Retention, Span},
    value::{Doc, Millis},
};

/// How many of the latest documents are read at a time.
pub const MOST_LIFETIMES: usize = 200;
/// A choice rests on at least so many documents, and a period is long enough to get as many. Fewer are not worth a roll.
const FEWEST: i64 = 16;

/// Whether only the documents can tell how long they live, and every proxy would use a length that is chosen.
pub fn may_choose_period(layout: &Layout) -> bool {
    let rule = &layout.rule;
    let varies = !rule.has_one_retention() || rule.retention == Retention::For(Span::Seconds(0));
    layout.format >= Format::V2 && rule.closes_periods() && rule.name.is_none() && varies
}

/// Those of the documents that have arrived since the last choice.
pub struct Lifetimes {
    since: Millis,
    arrivals: i64,
    sample: Vec<Millis>,
}

/// The period that cuts a lifetime into 4 to 12.
fn period_for(lifetime: Millis) -> Span {
    Retention::For(Span::Seconds((lifetime / 1000).clamp(1, i32::MAX.into()))).default_period()
}

impl Lifetimes {
    pub fn new(now: Millis) -> Self {
        Lifetimes { since: now, arrivals: 0, sample: Vec::new() }
    }

    /// Takes in that so many documents have just arrived, of which these are the `latest`. Gives the length that periods
    /// should have, if that is far from the one that they have.
    pub fn note<'a>(
        &mut self,
        layout: &Layout,
        arrivals: i64,
        latest: impl Iterator<Item = Doc<'a>>,
        now: Millis,
    ) -> Option<Span> {
        let rule = &layout.rule;
        // A burst is not judged by the lull before it.
        if arrivals >= FEWEST {
            *self = Lifetimes::new(now);
        }
        // History has old times, and is kept for as long as any other document.
        let lifetime = |doc| Some(rule.end_of(doc)?.saturating_sub(rule.time_of(doc)?.min(now)));
        self.sample.extend(latest.map(|doc| lifetime(doc).unwrap_or(Millis::MAX)));
        self.arrivals += arrivals;
        if (self.sample.len() as i64) < FEWEST {
            return None;
        }
        let Lifetimes { since, arrivals, mut sample } = std::mem::replace(self, Lifetimes::new(now));
        sample.sort_unstable();
        let (median, time_to_fill) = (sample[(sample.len() - 1) / 2], (now - since) * FEWEST / arrivals.max(FEWEST));
        let longest = [rule.period, Span::Seconds(86_400)].into_iter().max_by_key(|span| span.longest())?;
        let wanted =
            [period_for(median.max(12 * time_to_fill)), longest].into_iter().min_by_key(|span| span.longest())?;
        let current = layout.period_length().longest();
        (current > 2 * wanted.longest() || 3 * current < wanted.longest()).then_some(wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        doc,
        model::testing::{layout, noon},
        value::Date,
    };

    /// The length that is chosen after `count` documents, `gap` apart, of which each lives for the next of `seconds`.
    fn choice(current: i64, count: usize, gap: Millis, seconds: &[i64]) -> Option<String> {
        let (mut layout, mut lifetimes) = (layout("retention = '0s'", Vec::new(), 1), Lifetimes::new(noon(0)));
        layout.chosen_period = Some(Span::Seconds(current));
        let arrivals = (1..).map(|at| noon(0) + at * gap).zip(seconds.iter().cycle()).take(count);
        let mut choices = arrivals.filter_map(|(now, seconds)| {
            let doc = doc! { "ts": Date(now + seconds * 1000) };
            lifetimes.note(&layout, 1, [doc.as_doc()].into_iter(), now)
        });
        choices.next().map(|span| span.to_string())
    }

    #[test]
    fn period_follows_the_usual_lifetime_unless_few_documents_come() {
        const DAY: i64 = 86_400;
        for (current, count, gap, seconds, expected) in [
            (DAY, 16, 1, &[5][..], Some("1s")),
            (DAY, 15, 1, &[5], None),
            (DAY, 16, 1, &[300, 300, 30 * DAY], Some("30s")),
            (DAY, 16, 1, &[-60], Some("1s")),
            (DAY, 16, 60_000, &[5], Some("30min")),
            (1, 16, 1, &[3600], Some("5min")),
            (1, 16, 1, &[900 * DAY], Some("1d")),
            (30, 16, 1, &[500], None),
        ] {
            assert_eq!(
                choice(current, count, gap, seconds).as_deref(),
                expected,
                "{seconds:?} in periods of {current}s"
            );
        }
    }
}
