//! A rule's `index_retention`: the indexes that old periods do without, and those that none can.
//!
//! The base keeps every index, so the application sees them all.

use serde::{Deserialize, Serialize};

use super::{Layout, Period, Span, TTL};
use crate::value::{Doc, DocBuf, Millis, Value, compare};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexRetention {
    /// The index's name.
    pub index: String,
    pub retention: Span,
}

/// How far the removal of a period's [`Period::dropped_indexes`] has come. The server kills a cursor whose index is
/// dropped. So requests first stop hinting an index, then it is hidden from the query planner, and then it is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexDrop {
    pub is_hidden: bool,
    /// The next stage waits for the requests that began before this version.
    pub since: i64,
    /// It waits for cursors and transactions only until this time.
    pub grace_until: Millis,
}

fn first_field(key: Doc<'_>) -> Option<&[u8]> {
    key.first().map(|(field, _)| field)
}

impl Layout {
    /// Why every period needs `index`, if it does.
    fn need_for(&self, index: Doc) -> Option<&'static str> {
        let key = index.doc("key").unwrap_or(Doc::EMPTY);
        let shard_key = self.template.sharding.as_ref().and_then(|sharding| sharding.as_doc().doc("key"));
        let is_ordinary = key.iter().all(|(path, how)| how.as_f64().is_some() && !path.ends_with(b"$**"));
        Some(match () {
            _ if index.flag("unique") || index.flag("prepareUnique") || index.str("name") == Some("_id_") => {
                "it is unique"
            }
            _ if !is_ordinary => "it is a text, geospatial, hashed or wildcard index",
            _ if first_field(key) == Some(self.rule.time_field.as_bytes()) => "it starts with the time field",
            _ if index.has(TTL) => "it is a TTL index",
            _ if index.flag("sparse") || index.has("partialFilterExpression") => {
                "it is sparse or partial, so a hint on it changes the result"
            }
            _ if shard_key.is_some_and(|shard_key| first_field(shard_key) == first_field(key)) => {
                "it starts as the shard key does"
            }
            _ => return None,
        })
    }

    /// The first index in the rule's `index_retention` that every period needs, with the cause and the way out.
    pub fn needed_index(&self) -> Option<String> {
        self.rule.index_retention.iter().find_map(|IndexRetention { index, .. }| {
            let need = self.need_for(self.template.index(index)?)?;
            Some(format!("every period needs the index {index}, since {need}; take it out of `index_retention`"))
        })
    }

    /// The first name in `index_retention` that no index has, once a period is old enough to do without it.
    pub fn unknown_index(&self, now: Millis) -> Option<String> {
        let is_unknown = |entry: &&IndexRetention| {
            self.template.index(&entry.index).is_none()
                && self.periods.iter().any(|period| self.is_older(period, entry.retention, now) == Some(true))
        };
        let name = &self.rule.index_retention.iter().find(is_unknown)?.index;
        Some(format!("no index is named {name}; correct the name, or take it out of `index_retention`"))
    }

    /// How long periods keep the index of that name; none if they keep it for good.
    pub fn retention_of_index(&self, name: &str) -> Option<Span> {
        let entry = self.rule.index_retention.iter().find(|entry| entry.index == name)?;
        self.need_for(self.template.index(name)?).is_none().then_some(entry.retention)
    }

    /// Whether `period` closed, or its newest document is dated, at least `age` ago. None until it has been measured.
    fn is_older(&self, period: &Period, age: Span, now: Millis) -> Option<bool> {
        let Some(closed_at) = period.closed_at.filter(|_| !self.is_base(period)) else { return Some(false) };
        let times = period.zone.as_ref()?.times;
        Some(times.map_or(closed_at, |times| times.latest.min(closed_at)) <= age.before(now))
    }

    /// The names of the indexes that the rule has `period` do without at `now`.
    pub fn outlived_indexes<'a>(&'a self, period: &'a Period, now: Millis) -> impl Iterator<Item = &'a String> {
        self.rule.index_retention.iter().map(|entry| &entry.index).filter(move |name| {
            let is_older = |age| self.is_older(period, age, now).unwrap_or(period.dropped_indexes.contains(*name));
            self.retention_of_index(name).is_some_and(is_older)
        })
    }

    /// The name of the index that the hint in `options` names, if `period` does without it. A hint that the server
    /// would refuse, as one of a hidden index, names none.
    pub fn dropped_hint<'p>(&self, period: &'p Period, options: Doc) -> Option<&'p str> {
        period.dropped_indexes.first()?;
        let hint = options.get("hint")?;
        let is_key = |key: Value| compare(key, hint).is_eq();
        let is_hinted = |index: &Doc| index.get("name") == Some(hint) || index.get("key").is_some_and(is_key);
        let mut hinted = self.template.indexes().filter(|index| !index.flag("hidden")).filter(is_hinted);
        let name = hinted.next().filter(|_| hinted.next().is_none())?.str("name")?;
        period.dropped_indexes.iter().map(String::as_str).find(|dropped| *dropped == name)
    }

    /// A command or a statement for `period`, without its hint if the period does without that index.
    pub fn with_usable_hint(&self, period: &Period, command: DocBuf) -> DocBuf {
        match self.dropped_hint(period, command.as_doc()) {
            Some(_) => command.as_doc().without(&["hint"]),
            None => command,
        }
    }

    /// Whether some period does without an index that passes `test`.
    pub fn has_dropped_index(&self, test: impl Fn(&str) -> bool) -> bool {
        !self.rule.index_retention.is_empty()
            && self.periods.iter().flat_map(|period| &period.dropped_indexes).any(|name| test(name))
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        doc,
        model::{
            TTL,
            testing::{layout, noon},
        },
        value::{DocBuf, ValueBuf},
    };

    const WEEK: &str = "index_retention = { a = '7d' }";

    fn index(key: DocBuf) -> DocBuf {
        doc! { "key": key, "name": "a" }
    }

    #[test]
    fn index_that_answers_depend_on_is_needed_in_every_period() {
        let plain = || index(doc! { "user": 1, "ts": -1 });
        for (index, need) in [
            (plain(), None),
            (plain().with("hidden", true), None),
            (plain().with("collation", doc! { "locale": "fr" }), None),
            (plain().with("unique", true), Some("unique")),
            (plain().with("prepareUnique", true), Some("unique")),
            (plain().with("sparse", true), Some("sparse")),
            (plain().with("partialFilterExpression", doc! { "n": 1 }), Some("partial")),
            (index(doc! { "seen": 1 }).with(TTL, 60), Some("TTL")),
            (index(doc! { "user": 1, "_fts": "text", "_ftsx": 1 }), Some("text")),
            (index(doc! { "place": "2dsphere" }), Some("geospatial")),
            (index(doc! { "user": "hashed" }), Some("hashed")),
            (index(doc! { "tags.$**": 1 }), Some("wildcard")),
            (index(doc! { "ts": -1, "user": 1 }), Some("time field")),
            (index(doc! { "tenant": 1, "user": 1 }), Some("shard key")),
        ] {
            let mut layout = layout(WEEK, vec![index.clone()], 3);
            layout.template.sharding = Some(doc! { "key": doc! { "tenant": 1 } });
            let cause = layout.needed_index();
            assert_eq!(
                cause.map(|cause| need.is_some_and(|need| cause.contains(need))),
                need.map(|_| true),
                "{index:?}"
            );
            assert_eq!(layout.outlived_indexes(&layout.periods[0], noon(20)).count(), usize::from(need.is_none()));
        }
    }

    #[test]
    fn closed_period_outlives_an_index_by_its_newest_document() {
        let mut layout = layout(WEEK, vec![index(doc! { "user": 1 })], 3);
        let outlived = |layout: &crate::model::Layout, today| -> Vec<_> {
            layout.periods.iter().map(|period| layout.outlived_indexes(period, noon(today)).count()).collect()
        };
        assert_eq!([7, 8, 20].map(|today| outlived(&layout, today)), [[0, 0, 0], [1, 0, 0], [1, 1, 0]]);

        // Without zones, each stays as it is.
        layout.edit("p0", |period| period.dropped_indexes.push("a".into()));
        layout.forget_zones(|_| true);
        assert_eq!(outlived(&layout, 20), [1, 0, 0]);
    }

    #[test]
    fn period_is_spared_only_a_hint_that_the_server_would_take() {
        let user = || index(doc! { "user": 1 });
        let twin = doc! { "key": doc! { "user": 1 }, "name": "b", "collation": doc! { "locale": "fr" } };
        let (by_name, by_key) = (|| ValueBuf::new("a"), || ValueBuf::new(doc! { "user": 1.0 }));
        for (indexes, hint, stays) in [
            (vec![user()], by_name(), false),
            (vec![user()], by_key(), false),
            (vec![user(), twin.clone()], by_name(), false),
            (vec![user(), twin], by_key(), true),
            (vec![user().with("hidden", true)], by_name(), true),
            (vec![user()], ValueBuf::new("_id_"), true),
        ] {
            let mut layout = layout(WEEK, indexes, 3);
            layout.edit("p0", |period| period.dropped_indexes.push("a".into()));
            let has_hint =
                |at: usize| layout.with_usable_hint(&layout.periods[at], doc! { "hint": &hint }).as_doc().has("hint");
            assert_eq!([0, 1].map(has_hint), [stays, true], "{:?}", layout.template);
        }
    }
}
