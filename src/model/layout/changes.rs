//! The changes that make one version of a layout into the next.

use std::collections::HashSet;

use bson::Uuid;

use super::{Alteration, Layout};
use crate::{
    model::{Contents, Leftover, Period, Placement, Rule, State, Template, names::stem_of},
    value::Millis,
};

/// How many names of dropped periods are remembered.
const FORMER_ALIASES: usize = 200;

impl Layout {
    /// Applies `change` to the period of that name, if it is still listed.
    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut Period)) {
        self.periods.iter_mut().find(|period| period.name == name).map(change);
    }

    /// Brings [`Layout::aliases`] up to date. Those of dropped periods stay for a while, for change streams.
    pub fn note_aliases(&mut self) {
        let is_told = |name: &&str| stem_of(name).is_some_and(|(stem, _)| stem == self.namespace.collection());
        let current: Vec<_> = self.hidden_names().filter(|name| !is_told(name)).map(str::to_owned).collect();
        let listed: HashSet<_> = current.iter().collect();
        self.aliases.retain(|name| !listed.contains(name));
        self.aliases.drain(..self.aliases.len().saturating_sub(FORMER_ALIASES));
        self.aliases.extend(current);
    }

    /// Takes a collection that has expired off the books, to be archived if the rule says so, and dropped.
    pub fn leave(&mut self, name: &str, uuid: Option<Uuid>, contents: Contents, deadline: Millis) {
        let (contents, unarchived) = (Some(contents), self.coming_rule().archive.is_some());
        self.leftovers.push(Leftover { deadline, contents, unarchived, ..Leftover::new(name, uuid, self.version) });
    }

    /// Lists a collection that has documents already, where its slot belongs, and closed if periods close.
    pub fn list(&mut self, mut period: Period, now: Millis) {
        let by_time = self.rule.placement == Placement::Time;
        if !by_time {
            (period.state, period.closed_at) = (State::Closed, Some(now));
        }
        let is_later = |other: &Period| other.slot > period.slot || !(by_time || other.is_closed());
        self.periods.insert(self.periods.iter().position(is_later).unwrap_or(self.periods.len()), period);
        self.reshape();
    }

    /// Closes the open period, whose fence is up, and opens the next.
    pub fn switch(&mut self, now: Millis) {
        if self.rule.placement == Placement::Current {
            self.edit(&self.open().name.clone(), |open| {
                (open.state, open.fenced, open.closed_at, open.review_at) = (State::Closed, true, Some(now), None)
            });
        }
        if let Some(rule) = self.next_rule.take() {
            self.lengthen(rule, now);
        }
        self.periods.iter_mut().filter(|period| period.state == State::Next).for_each(|next| next.state = State::Open);
    }

    /// Takes a rule that keeps more, without bringing back what has expired in the periods so far.
    pub fn lengthen(&mut self, rule: Rule, now: Millis) {
        let (edge, by_time) = (self.rule.retention.edge(now), self.rule.placement == Placement::Time);
        let takes_late_documents =
            |period: &Period| if by_time { period.slot.is_none() } else { period.state == State::Next };
        for period in self.periods.iter_mut().filter(|period| !takes_late_documents(period)) {
            period.floor = period.floor.max(edge);
        }
        self.take_rule(rule);
    }

    pub fn take_rule(&mut self, rule: Rule) {
        if !rule.zoned_paths().eq(self.rule.zoned_paths()) {
            self.forget_zones(Period::is_closed);
        }
        if rule.archive.is_none() {
            self.leftovers.iter_mut().for_each(|left| left.unarchived = false);
        }
        self.rule = rule;
        // The base's TTL index may now have to be parked.
        self.alter();
    }

    /// Marks the periods as having to follow the base.
    pub fn alter(&mut self) {
        let keep = self.template.indexes().filter_map(|index| index.str("name")).map(str::to_owned).collect();
        self.altering.get_or_insert(Alteration::Change { keep });
    }

    /// Forgets what was measured of the periods that `which` picks.
    pub fn forget_zones(&mut self, which: impl Fn(&Period) -> bool) {
        for period in self.periods.iter_mut().filter(|period| which(period)) {
            (period.zone, period.disturbed) = (None, self.version);
        }
        self.reshape();
    }

    /// Leaves the base as the only period, and marks all others to be dropped at once.
    pub fn clear(&mut self) {
        let periods = std::mem::replace(&mut self.periods, vec![Period::base(&self.namespace)]);
        let since = self.version;
        self.leftovers.extend(periods.iter().map(|period| Leftover::new(&period.name, period.uuid, since)));
        if let Some(aside) = self.aside.take() {
            self.leave(&aside.name, Some(aside.uuid), Contents::SetAside, 1);
        }
        (self.mismatch, self.stray_at, self.unrolling) = (None, None, false);
        self.leftovers.retain(|left| left.name != self.namespace.collection());
        self.rule = self.next_rule.take().unwrap_or_else(|| self.rule.clone());
        (self.template, self.moves_since, self.cleared) = (Template::default(), None, self.version);
        self.reshape();
    }

    /// [`Layout::clear`] for a collection that a client has dropped, with what had expired of it.
    pub fn clear_all(&mut self) {
        self.clear();
        self.leftovers.iter_mut().for_each(|left| left.deadline = 0);
    }

    /// Marks the change being made as one that reads in flight must not miss.
    pub fn reshape(&mut self) {
        self.shape = self.version;
    }
}
