//! Comparing a layout with the collections that its database has, as after a restore.

use std::collections::HashMap;

use bson::Uuid;

use crate::{
    doc,
    model::{
        Aside, Layout, Period, is_fence, is_idle,
        names::{escaped, split_period_name},
    },
    value::{DocBuf, Millis},
};

/// A collection as `listCollections` gives it.
pub struct Described {
    pub uuid: Option<Uuid>,
    pub options: DocBuf,
}

/// Collections by name.
pub type Listing = HashMap<String, Described>;

impl Described {
    /// Whether it spells its validation level out, as [`Layout::period_options`] makes every period do.
    pub fn is_marked(&self) -> bool {
        self.options.as_doc().has("validationLevel")
    }
}

/// A `listCollections` filter for the collections that `layout` lists, or that are named like its periods.
pub fn filter(layout: &Layout) -> DocBuf {
    let others = layout.hidden_names().filter(|name| layout.slot_named(name).is_none());
    let others: String = others.map(|name| format!("|{}", escaped(name))).collect();
    doc! { "name": doc! { "$regex": format!("^({}{others})$", layout.names_pattern()) } }
}

/// The period that a proxy must have made as the collection `name`, if one has.
fn as_period(layout: &Layout, name: &str, found: &Described, lacks_periods: bool) -> Option<Period> {
    let (slot, options) = (layout.slot_named(name), found.options.as_doc());
    // Survivors are mere copies for as long as the periods that they came from exist.
    let is_named_so = slot.is_some() || (lacks_periods && name.starts_with(&layout.helper_name("kept")));
    // Under a `name` template, a table that was never attached can have such a name. If it has a validator, it has a
    // validation level too, and cannot be told from a period.
    let is_certain = split_period_name(name).is_some()
        || options.doc("validator").is_none_or(|own| own.is_empty() || is_fence(options) || is_idle(options));
    (is_named_so && is_certain).then(|| Period::new(name.to_owned(), found.uuid, slot))
}

/// `layout` as it must be to match `listing`, with the cause in its `mismatch`; none if it matches.
///
/// `unclaimed` are the marked collections of the listing that no layout in the catalog lists.
pub fn matched(layout: &Layout, listing: &Listing, unclaimed: &[&String], now: Millis) -> Option<Layout> {
    let uuid = |name: &str| listing.get(name).and_then(|found| found.uuid);
    let periods = || layout.periods.iter().filter(|period| !layout.is_base(period));
    let lacks_periods = layout.is_base_only() || periods().any(|period| !listing.contains_key(&period.name));
    let mut found: Vec<_> =
        unclaimed.iter().filter_map(|name| as_period(layout, name, listing.get(*name)?, lacks_periods)).collect();
    found.retain(|period| layout.hidden_names().all(|listed| listed != period.name));
    found.sort_by(|a, b| (a.slot, &a.name).cmp(&(b.slot, &b.name)));
    let cause = match periods().find(|period| uuid(&period.name) != period.uuid).map(|period| &period.name) {
        Some(name) if listing.contains_key(name) => format!("{name} is not the collection that the catalog listed"),
        Some(name) => format!("{name} is gone"),
        None => format!("{} was not in the catalog", found.first()?.name),
    };

    let (mut new, base) = (layout.clone(), layout.namespace.collection());
    new.periods.iter_mut().filter(|period| period.name != base).for_each(|period| period.uuid = uuid(&period.name));
    for retired in new.retired.iter_mut().filter(|retired| retired.uuid.is_some()) {
        retired.uuid = uuid(&retired.name).or(retired.uuid);
    }
    new.aside = new.aside.and_then(|aside| Some(Aside { uuid: uuid(&aside.name)?, ..aside }));
    found.into_iter().for_each(|period| new.list(period, now));
    // What the base holds is older than any period, so the newest period opens in its place.
    if layout.is_base_only() && new.rule.closes_periods() && new.periods.iter().any(|period| period.slot.is_some()) {
        new.edit_periods(|periods| {
            let (base, newest) = (periods.pop(), periods.pop());
            periods.splice(0..0, base.map(|base| base.closed(now)));
            periods.extend(newest.map(|newest| Period::new(newest.name, newest.uuid, newest.slot)));
        });
    }
    new.mismatch.get_or_insert(cause);
    Some(new)
}

/// Whether readers rely on the base gaining nothing, and no maintenance is changing it.
pub fn has_closed_base(layout: &Layout) -> bool {
    layout.rule.closes_periods()
        && layout.period(layout.namespace.collection()).is_none_or(Period::is_closed)
        && !layout.has_retired_base()
        && layout.altering.is_none()
        && !layout.is_unrolling()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::layout;

    fn uuid(byte: u8) -> Option<Uuid> {
        Some(Uuid::from_bytes([byte; 16]))
    }

    /// The cause, and the periods, that an audit gives for a layout whose periods have the UUID 1.
    fn audit(keys: &str, days: i64, stored: &[(&str, u8)], options: DocBuf) -> Option<(String, String)> {
        let mut layout = layout(keys, Vec::new(), days);
        layout.periods.iter_mut().filter(|period| period.slot.is_some()).for_each(|period| period.uuid = uuid(1));
        let described =
            |(name, byte): &(&str, u8)| (name.to_string(), Described { uuid: uuid(*byte), options: options.clone() });
        let listing: Listing = stored.iter().map(described).collect();
        let new = matched(&layout, &listing, &listing.keys().collect::<Vec<_>>(), 0)?;
        let names: Vec<_> = new.periods.iter().map(|period| period.name.as_str()).collect();
        Some((new.mismatch.clone()?, names.join(" ")))
    }

    #[test]
    fn layout_takes_in_what_the_database_has_and_names_the_first_difference() {
        let (first, second, kept) = (("events_p19700101", 1), ("events_p19700102", 1), ("events_pkept", 1));
        for (days, stored, expected) in [
            (2, vec![("p0", 1), ("p1", 1), ("other", 1)], None),
            (2, vec![("p0", 1), ("p1", 1), kept], None),
            (2, vec![("p0", 2), ("p1", 1)], Some(("p0 is not the collection that the catalog listed", "p0 p1"))),
            (2, vec![("p1", 1), kept], Some(("p0 is gone", "events_pkept p0 p1"))),
            (
                0,
                vec![second, first],
                Some(("events_p19700101 was not in the catalog", "events events_p19700101 events_p19700102")),
            ),
        ] {
            let expected = expected.map(|(cause, periods)| (cause.to_owned(), periods.to_owned()));
            assert_eq!(audit("", days, &stored, doc! {}), expected, "{stored:?}");
        }
    }

    #[test]
    fn table_with_a_validator_is_not_taken_for_a_period_by_its_name() {
        let audit = |options| audit("name = 'log_%Y%m%d'", 0, &[("log_19700101", 1)], options);
        assert!(audit(doc! {}).is_some());
        assert!(audit(doc! { "validator": doc! { "n": 1 } }).is_none());
    }
}
