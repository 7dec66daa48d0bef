//! Which periods an operator may add, attach or drop.

use anyhow::{Context, Result, bail, ensure};

use crate::{
    model::{Layout, Period, Rule, Slot},
    value::{Doc, Millis, instant},
};

/// The slot for a period of `time` and `part`. Where periods close, it is never before the open period's.
pub fn slot_to_add(layout: &Layout, time: Millis, part: u16) -> Result<Slot> {
    let slot = Slot { part, ..layout.period_length().slot(time).context("that time is outside the calendar")? };
    ensure!(layout.may_roll(), "no period was added: `max_periods` is reached, or an unroll has begun");
    match layout.periods.iter().find(|period| period.slot == Some(slot)) {
        _ if layout.rule.closes_periods() => Ok(layout.open().slot.map_or(slot, |open| open.max(slot))),
        Some(period) => bail!("no period was added: {} is that period", period.name),
        None => Ok(slot),
    }
}

/// The period of that name, if an operator may drop it.
pub fn droppable<'a>(layout: &'a Layout, name: &str) -> Result<&'a Period> {
    let namespace = &layout.namespace;
    let unknown = || format!("{namespace} has no period {name}; `mongoroll period list` shows them");
    let period = layout.period(name).with_context(unknown)?;
    ensure!(!layout.is_halted(), "{namespace} is paused, or waits for `mongoroll repair`");
    ensure!(
        period.name != layout.open().name && !period.is_next(),
        "{name} takes the writes; under `placement = \"current\"`, close it first with `mongoroll period add`"
    );
    Ok(period)
}

/// The times in a collection that is to be attached.
#[derive(Default)]
pub struct Spread {
    /// The earliest and the latest, each with its [`Slot::part`].
    ends: Option<[(Millis, u16); 2]>,
    has_misplaced: bool,
}

impl Spread {
    pub fn add(&mut self, rule: &Rule, doc: Doc) {
        let place = if rule.closes_periods() { rule.time_of(doc).map(|time| (time, 0)) } else { rule.place_of(doc) };
        let Some(place) = place else { return self.has_misplaced |= !rule.closes_periods() };
        let [first, last] = self.ends.unwrap_or([place; 2]);
        self.has_misplaced |= first.1 != place.1;
        self.ends = Some([first.min(place), last.max(place)]);
    }

    /// The slot that the collection `name` would have as a period of `layout`.
    pub fn slot(&self, layout: &Layout, name: &str) -> Result<Slot> {
        let (rule, table) = (&layout.rule, layout.namespace.sibling(name));
        ensure!(
            !self.has_misplaced,
            "{table} has documents without exactly one readable time, or of several values of `split_by`"
        );
        let Some([(first, part), (last, _)]) = self.ends else {
            let undated = || format!("{table} has no readable time in {}", rule.time_field);
            return layout.slot_named(name).with_context(undated);
        };
        if rule.closes_periods() {
            return Ok(Slot { start: first, end: last.saturating_add(1), part });
        }
        let slot = rule.period.slot(first).filter(|slot| slot.holds(last)).map(|slot| Slot { part, ..slot });
        let [first, last] = [first, last].map(instant);
        slot.with_context(|| {
            format!("the times in {table} run from {first} to {last}, which is not one period of {}", rule.period)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        doc,
        model::testing::{day, layout, noon},
        value::Date,
    };

    const BY_TIME: &str = "placement = 'time'";

    #[test]
    fn added_period_never_precedes_the_open_one_nor_doubles_a_placed_one() {
        for (keys, at, expected) in [("", 0, Some(2)), ("", 5, Some(5)), (BY_TIME, 0, None), (BY_TIME, 5, Some(5))] {
            assert_eq!(slot_to_add(&layout(keys, Vec::new(), 3), noon(at), 0).ok(), expected.map(day));
        }
    }

    #[test]
    fn only_a_period_that_takes_no_writes_is_dropped_and_none_during_a_pause() {
        let mut layout = layout("", Vec::new(), 2);
        assert_eq!(["p0", "p1", "p2"].map(|name| droppable(&layout, name).is_ok()), [true, false, false]);
        layout.paused = true;
        assert!(droppable(&layout, "p0").is_err());
    }

    #[test]
    fn attached_collection_spans_its_times_or_must_fit_one_period() {
        let spanning = Slot { start: noon(1), end: noon(2) + 1, part: 0 };
        for (keys, days, expected) in [
            ("", vec![Some(2), None, Some(1)], Some(spanning)),
            ("", vec![None], None),
            (BY_TIME, vec![Some(1), Some(1)], Some(day(1))),
            (BY_TIME, vec![Some(1), Some(2)], None),
            (BY_TIME, vec![Some(1), None], None),
        ] {
            let (layout, mut spread) = (layout(keys, Vec::new(), 1), Spread::default());
            days.iter().for_each(|day| spread.add(&layout.rule, doc! { "ts": day.map(noon).map(Date) }.as_doc()));
            assert_eq!(spread.slot(&layout, "old").ok(), expected, "{keys} {days:?}");
        }
    }
}
