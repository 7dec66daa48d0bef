//! The changes that make one version of a layout into the next.

use std::collections::HashSet;

use bson::Uuid;

use super::{Alteration, END_OF_TIME, Layout, Trimming, Unroll};
use crate::{
    model::{
        Cause, Contents, FormerRule, Period, Periods, Placement, Retention, Retired, Rule, Span, State, Template,
        names::split_period_name,
    },
    value::Millis,
};

/// How many names of dropped periods are remembered.
const FORMER_ALIASES: usize = 200;

impl Layout {
    /// Changes which periods there are, or their states. If none is left open, the base is.
    pub fn edit_periods(&mut self, change: impl FnOnce(&mut Vec<Period>)) {
        let mut list = self.periods.to_vec();
        change(&mut list);
        self.periods =
            Periods::new(list, self.rule.placement, self.version).unwrap_or_else(|| Periods::of_base(&self.namespace));
    }

    /// Applies `change` to the period of that name, if it is still listed.
    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut Period)) {
        self.periods.iter_mut().find(|period| period.name == name).map(change);
    }

    /// Brings [`Layout::aliases`] up to date. Those of dropped periods stay for a while, for change streams.
    pub fn note_aliases(&mut self) {
        let has_period_name =
            |name: &&str| split_period_name(name).is_some_and(|(stem, _)| stem == self.namespace.collection());
        let current: Vec<_> = self.hidden_names().filter(|name| !has_period_name(name)).map(str::to_owned).collect();
        let listed: HashSet<_> = current.iter().collect();
        self.aliases.retain(|name| !listed.contains(name));
        self.aliases.drain(..self.aliases.len().saturating_sub(FORMER_ALIASES));
        self.aliases.extend(current);
    }

    /// Lists a collection of expired documents as retired, to be archived if the rule says so, and dropped.
    pub fn retire(&mut self, name: &str, uuid: Option<Uuid>, contents: Contents, grace_until: Option<Millis>) {
        let (contents, unarchived) = (Some(contents), self.coming_rule().archive.is_some());
        let (name, cause) = (name.to_owned(), Cause::Expired { grace_until });
        self.retired.push(Retired { name, uuid, since: self.version, cause, contents, unarchived });
    }

    /// Lists a collection that has documents already, where its slot belongs, and closed if periods close.
    pub fn list(&mut self, period: Period, now: Millis) {
        let period = if self.rule.placement == Placement::Time { period } else { period.closed(now) };
        let at = self.periods.iter().take_while(|other| other.slot <= period.slot).count();
        self.edit_periods(|periods| periods.insert(at, period.clone()));
        self.pass_over_expired(&period, now);
        self.invalidate_reads();
    }

    /// Lists the period that the roll will open, and warns writes of the fence.
    pub fn list_next(&mut self, next: Period) {
        self.retired.retain(|reserved| reserved.name != next.name);
        self.edit_periods(|periods| periods.push(next.in_state(State::Next)));
        (self.fencing, self.wanted_roll) = (self.closing().is_some(), None);
        self.invalidate_reads();
    }

    /// Closes the open period, whose fence is up, and opens the next.
    pub fn switch(&mut self, now: Millis) {
        if let Some(rule) = self.next_rule.take() {
            self.lengthen(rule, now);
        }
        let closes = self.closing().is_some() && self.next().is_some();
        self.edit_periods(|periods| {
            for period in periods {
                if period.is_next() {
                    *period = period.clone().in_state(State::Open);
                } else if period.is_open() && closes {
                    (period.fenced, period.review_at) = (true, None);
                    *period = period.clone().closed(now);
                }
            }
        });
        self.fencing = false;
    }

    /// Takes a rule that keeps more, without bringing back what has expired in the periods so far.
    pub fn lengthen(&mut self, rule: Rule, now: Millis) {
        let (edge, by_time) = (self.rule.retention.edge(now), self.rule.placement == Placement::Time);
        let takes_late_documents = |period: &Period| if by_time { period.slot.is_none() } else { period.is_next() };
        for period in self.periods.iter_mut().filter(|period| !takes_late_documents(period)) {
            // What has expired early would come back if the new rule kept it for ever.
            let until = if period.expires_early_at.is_some() { END_OF_TIME } else { now };
            if self.rule.retention_for.is_empty() && until == now {
                period.hidden_until = period.hidden_until.max(edge);
            } else {
                period.former_rules.push(FormerRule { rule: self.rule.for_expiry_alone(), until });
            }
        }
        self.take_rule(rule);
    }

    pub fn take_rule(&mut self, rule: Rule) {
        let takes_hidden_times = rule.retention_for.is_empty() && rule.time_field == self.rule.time_field;
        for period in self.periods.iter_mut() {
            // The new rule hides all that these do, and takes their place if it is replaced in its turn.
            period.former_rules.retain(|former| !former.rule.covers(&rule) || former.rule.ttl_field != rule.ttl_field);
            if let Some(until) = period.hidden_until.take_if(|_| !takes_hidden_times) {
                let rule = Rule { retention: Retention::For(Span::Seconds(0)), ..self.rule.for_expiry_alone() };
                period.former_rules.push(FormerRule { rule, until });
            }
        }
        if !rule.zoned_paths().eq(self.rule.zoned_paths()) {
            self.forget_zones(Period::is_closed);
        }
        if rule.archive.is_none() {
            self.retired.iter_mut().for_each(|retired| retired.unarchived = false);
        }
        self.chosen_period.take_if(|_| rule.period != self.rule.period || !rule.closes_periods());
        (self.rule, self.trimming) = (rule, Trimming::default());
        // The base's TTL index may now have to be disabled.
        self.alter();
    }

    /// Gives new periods this `length`, or the rule's. Reviews that were put off for the old length come due again.
    pub fn choose_period(&mut self, length: Option<Span>) {
        self.chosen_period = length;
        self.periods
            .iter_mut()
            .filter(|period| period.expires_early_at.is_none())
            .for_each(|period| period.review_at = None);
    }

    /// Marks the periods as having to follow the base.
    pub fn alter(&mut self) {
        self.abandon_carry();
        let keep = self.template.index_names().map(str::to_owned).collect();
        self.altering.get_or_insert(Alteration::Change { keep });
    }

    /// Forgets what was measured of the periods that `which` picks.
    pub fn forget_zones(&mut self, which: impl Fn(&Period) -> bool) {
        for period in self.periods.iter_mut().filter(|period| which(period)) {
            (period.zone, period.zone_reset) = (None, self.version);
            period.automatic_filters.iter_mut().for_each(|filter| filter.withdraw(self.version));
        }
        self.invalidate_reads();
    }

    /// Leaves the base as the only period, and marks all others to be dropped at once.
    pub fn clear(&mut self) {
        self.abandon_carry();
        let periods = std::mem::replace(&mut self.periods, Periods::of_base(&self.namespace));
        let since = self.version;
        self.retired.extend(periods.iter().map(|period| Retired::discarded(&period.name, period.uuid, since)));
        if let Some(aside) = self.aside.take() {
            self.retire(&aside.name, Some(aside.uuid), Contents::SetAside, None);
        }
        self.retired.extend(self.next_aside.take().map(|(name, _)| Retired::reserved(&name)));
        (self.wanted_roll, self.trimming) = (None, Trimming::default());
        (self.mismatch, self.stray_at, self.unroll) = (None, None, Unroll::NotBegun);
        self.retired.retain(|retired| retired.name != self.namespace.collection());
        self.rule = self.next_rule.take().unwrap_or_else(|| self.rule.clone());
        (self.template, self.moves_since, self.last_dropped) = (Template::default(), None, self.version);
        self.grouping.start_afresh();
        self.discard_batches();
        self.invalidate_reads();
    }

    /// [`Layout::clear`] for a collection that a client has dropped, with what had expired of it.
    pub fn clear_all(&mut self) {
        self.clear();
        self.retired.iter_mut().for_each(|retired| retired.cause = Cause::Discarded);
    }

    /// Marks the change being made as one that reads in flight must not miss.
    pub fn invalidate_reads(&mut self) {
        self.routing_version = self.version;
    }
}
