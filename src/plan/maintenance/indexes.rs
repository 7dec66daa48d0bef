//! The stages in which old periods lose the indexes that the rule's `index_retention` names.

use crate::{
    model::{IndexDrop, Layout, Period, READER_GRACE},
    value::Millis,
};

/// The most periods in one step. A roll waits for the step that is under way.
const MOST_PERIODS: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub enum IndexStep {
    /// List the indexes that periods have outlived, so that requests stop hinting them.
    List,
    /// Take these periods to the stage that follows `drop`, which is the latest of theirs.
    Advance { periods: Vec<String>, drop: IndexDrop },
}

fn unlisted(layout: &Layout, period: &Period, now: Millis) -> Vec<String> {
    layout.outlived_indexes(period, now).filter(|name| !period.dropped_indexes.contains(*name)).cloned().collect()
}

impl IndexStep {
    pub(super) fn due(layout: &Layout, now: Millis) -> Option<Self> {
        if layout.rule.index_retention.is_empty() {
            return None;
        }
        if layout.periods.iter().any(|period| !unlisted(layout, period, now).is_empty()) {
            return Some(IndexStep::List);
        }
        let under_way = layout.periods.iter().filter_map(|period| Some((&period.name, period.index_drop?)));
        let is_hidden = under_way.clone().map(|(_, drop)| drop.is_hidden).min()?;
        let alike: Vec<_> = under_way.filter(|(_, drop)| drop.is_hidden == is_hidden).take(MOST_PERIODS).collect();
        let drop = alike.iter().map(|(_, drop)| *drop).max_by_key(|drop| drop.since)?;
        Some(IndexStep::Advance { periods: alike.into_iter().map(|(name, _)| name.clone()).collect(), drop })
    }

    /// Makes the version of `layout` that says that this step has been taken.
    pub fn record(&self, layout: &mut Layout, now: Millis) {
        let begun = IndexDrop { is_hidden: false, since: layout.version, grace_until: now + READER_GRACE };
        match self {
            IndexStep::List => {
                let due: Vec<_> = layout.periods.iter().map(|period| unlisted(layout, period, now)).collect();
                for (period, names) in layout.periods.iter_mut().zip(due).filter(|(_, names)| !names.is_empty()) {
                    period.dropped_indexes.extend(names);
                    period.index_drop = Some(begun);
                }
            }
            IndexStep::Advance { periods, drop } => {
                let next = (!drop.is_hidden).then_some(IndexDrop { is_hidden: true, ..begun });
                periods.iter().for_each(|name| layout.edit(name, |period| period.index_drop = next));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        doc,
        model::testing::{layout, noon},
    };

    #[test]
    fn index_is_listed_then_hidden_then_dropped_each_under_a_version_of_its_own() {
        let indexes = ["a", "b"].map(|name| doc! { "key": doc! { name: 1 }, "name": name });
        let (mut layout, mut taken) =
            (layout("index_retention = { a = '7d', b = '8d' }", indexes.into(), 4), Vec::new());
        while let Some(step) = IndexStep::due(&layout, noon(9)) {
            layout.version += 1;
            step.record(&mut layout, noon(9));
            taken.push(match step {
                IndexStep::List => "list".to_owned(),
                IndexStep::Advance { periods, drop } => format!("{periods:?} {} {}", drop.is_hidden, drop.since),
            });
        }
        assert_eq!(taken, ["list", r#"["p0", "p1"] false 2"#, r#"["p0", "p1"] true 3"#]);
        let dropped: Vec<_> = layout.periods.iter().map(|period| period.dropped_indexes.concat()).collect();
        assert_eq!(dropped, ["ab", "a", "", ""]);
    }
}
