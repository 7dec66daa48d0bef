//! The *backlog* of an adopted collection: the documents that had expired when it was adopted.
//!
//! The base is due only when its newest document has expired, a whole retention later. The backlog need not wait for that.

use crate::{
    model::{CLOCK_MARGIN, Cutoff, Format, Layout, Period, Slot},
    value::Millis,
};

/// Fewer expired documents are not worth a copy of the live ones.
const FEWEST_WORTH_A_COPY: i64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backlog {
    /// When the base closed.
    adopted_at: Millis,
    /// The rule has an archive, which is to get the backlog even if that takes deleting it one by one.
    pub is_archived: bool,
    /// The times of the base's live documents. Their copies form a period with this slot, which expires whole.
    pub live: Slot,
}

impl Backlog {
    /// None unless `period` is a base that is not due yet, and had expired documents of over a period length.
    pub fn of(layout: &Layout, period: &Period, now: Millis) -> Option<Self> {
        let is_waiting = layout.is_base(period) && !period.is_backlog_reviewed && period.expires_early_at.is_none();
        let adopted_at = period.closed_at.filter(|_| is_waiting && layout.format >= Format::V2)?;
        let (rule, earliest) = (&layout.rule, period.zone.as_ref()?.times?.earliest);
        let (edge, latest) = (rule.edge_of_any(adopted_at)?, layout.review_time(period)?);
        let is_due = Some(latest) <= rule.edge_of_any(now - CLOCK_MARGIN);
        let live = Slot { start: edge.min(latest), end: latest + 1, part: 0 };
        (earliest <= layout.period_length().before(edge) && !is_due).then_some(Backlog {
            adopted_at,
            is_archived: rule.archive.is_some(),
            live,
        })
    }

    /// Whether to copy the `survivors` among so many `documents` out of the base, and empty it. Copying a document costs
    /// about as much as deleting one, and half as much as setting one aside for the archive.
    pub fn is_worth_a_copy(&self, survivors: i64, documents: i64) -> bool {
        let expired = documents - survivors;
        expired >= FEWEST_WORTH_A_COPY && survivors <= expired * if self.is_archived { 2 } else { 1 }
    }

    /// What had expired at the adoption. A sweep goes no further, since the rest will be dropped whole.
    pub fn cutoff<'p>(&self, layout: &Layout, base: &'p Period, now: Millis) -> Cutoff<'p> {
        layout.cutoff(base, self.adopted_at.min(now - CLOCK_MARGIN))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{
            Times, Zone,
            testing::{layout, noon},
        },
        plan::maintenance::{Now, Requested, Step, plan},
    };

    /// Adopted on day 500 with documents from the day `first` on.
    fn adopted(keys: &str, first: i64) -> Layout {
        let mut layout = layout(keys, Vec::new(), 501);
        let mut base = Period::base(&layout.namespace).closed(noon(500));
        let times = Some(Times { earliest: noon(first), latest: noon(500) });
        base.zone = Some(Zone { times, documents: 5000, ..Zone::default() });
        layout.edit_periods(|periods| drop(periods.splice(..500, [base])));
        layout
    }

    #[test]
    fn base_is_reviewed_once_for_its_backlog_and_again_when_it_is_due() {
        let is_reviewed = |layout: &Layout, today| {
            let steps = plan(layout, &Requested::default(), &Now { now: noon(today), doubt: None }).steps;
            (
                steps.contains(&Step::Review("events".into())),
                Backlog::of(layout, &layout.periods[0], noon(today)).is_some(),
            )
        };
        let mut layout = adopted("", 0);
        assert_eq!([500, 531].map(|today| is_reviewed(&layout, today)), [(true, true), (true, false)]);
        layout.edit("events", |base| base.is_backlog_reviewed = true);
        assert_eq!([500, 531].map(|today| is_reviewed(&layout, today)), [(false, false), (true, false)]);
        // A TTL index had kept this one short.
        assert_eq!(is_reviewed(&adopted("", 470), 510), (false, false));
        assert_eq!(is_reviewed(&Layout { format: Format::V1, ..adopted("", 0) }, 500), (false, false));
    }

    #[test]
    fn live_documents_are_copied_if_that_costs_less_than_the_backlog_would() {
        for (keys, verdicts) in
            [("", [true, false, false, false]), ("archive.url = 's3://a'", [true, true, false, false])]
        {
            let layout = adopted(keys, 0);
            let backlog = Backlog::of(&layout, &layout.periods[0], noon(500)).unwrap();
            let counts = [(300, 5000), (3000, 5000), (4000, 5000), (1, 900)];
            assert_eq!(counts.map(|(survivors, documents)| backlog.is_worth_a_copy(survivors, documents)), verdicts);
        }
    }
}
