//! From the config to the catalog: what a rule would change, whether that needs `apply`, and how a layout takes it.

use std::fmt;

use crate::{
    model::{Layout, Namespace, Rule},
    upstream::Capabilities,
    value::Millis,
};

/// Of a limit on collections, rolls leave so many for the application's own, for survivors and for the catalog.
const SPARE_COLLECTIONS: usize = 20;

pub struct Proposal {
    pub namespace: Namespace,
    pub action: Action,
    pub rule: Rule,
    /// The rule that it replaces.
    pub from: Option<Rule>,
    /// How many documents the new rule would expire at once, if they were counted.
    pub expiring: i64,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// The collection is absent or empty, and rolls from its first write.
    Start,
    /// The collection has data.
    Adopt,
    /// The collection has periods, and the catalog has lost its entry.
    Recover,
    /// The rule changes, and expires nothing sooner.
    Change,
    /// The same, but `apply` has set the rule that is in force, so the config may be an outdated one.
    Overrule,
    /// The rule changes in a way that can hide or destroy what is kept now.
    Shorten,
    Refuse(String),
}

/// What the database and the catalog say of a collection.
#[derive(Default)]
pub struct Facts {
    pub has_data: bool,
    /// Why it cannot roll, if it cannot.
    pub obstacle: Option<String>,
    pub has_unlisted_periods: bool,
    /// A change of its rule has needed `apply` before.
    pub is_rule_applied: bool,
}

impl Action {
    /// What it takes to give `rule` to a collection that rolls under `from`, or does not roll yet.
    pub fn of(namespace: &Namespace, rule: &Rule, from: Option<&Rule>, facts: Facts) -> Self {
        let old = match (from, facts.obstacle) {
            (None, _) if facts.has_unlisted_periods => return Action::Recover,
            (_, Some(obstacle)) => return Action::Refuse(obstacle),
            (None, _) => return if facts.has_data { Action::Adopt } else { Action::Start },
            (Some(old), _) => old,
        };
        let keeps_data = rule.covers(old)
            && rule.max_size.is_none_or(|new| old.max_size.is_some_and(|old| new >= old))
            && (rule.stamp, rule.lineage, &rule.ttl_field) == (old.stamp, old.lineage, &old.ttl_field);
        // An archive can outlast all data, so it is at risk in an empty collection too.
        let archives = |old| rule.archive.as_ref().is_some_and(|archive| archive.keeps_all_of(old));
        match fixed_key(rule, old).filter(|_| facts.has_data) {
            Some(key) => Action::Refuse(format!(
                "{key} cannot change while there are data; run `mongoroll unroll {namespace}`, then `mongoroll apply` \
                 with the new rule"
            )),
            None if (facts.has_data && !keeps_data) || !old.archive.as_ref().is_none_or(archives) => Action::Shorten,
            None if facts.is_rule_applied => Action::Overrule,
            None => Action::Change,
        }
    }
}

/// The number of collections in the deployment at which no further period is made, if there is one.
pub fn most_periods(can: &Capabilities) -> Option<usize> {
    can.most_collections().map(|most| most - SPARE_COLLECTIONS)
}

/// Why the upstream's limits would keep a collection from rolling under `rule`. `first` is its layout if it is new.
pub fn exceeded_limit(rule: &Rule, first: Option<&Layout>, can: &Capabilities) -> Option<String> {
    let needed = rule.periods_needed();
    if let Some(most) = most_periods(can).filter(|most| needed > *most) {
        return Some(format!("it needs {needed} periods, and this cluster has room for {most}; lengthen `period`"));
    }
    let (length, most) = first.map(|layout| (layout.longest_period_name(), can.longest_name(layout.namespace.db())))?;
    (length > most).then(|| {
        format!("its periods would have names of {length} bytes, and the database allows {most}; give a shorter `name`")
    })
}

/// The first key that differs between the rules, of those on which the stored documents depend.
fn fixed_key(new: &Rule, old: &Rule) -> Option<&'static str> {
    let keys = [
        ("`time_field`", new.time_field != old.time_field && !(new.follows.field && new.follows.retention)),
        ("`time_format`", new.time_format != old.time_format),
        ("`placement`", new.placement != old.placement),
        ("`split_by`", new.split_by != old.split_by),
        ("`period` under `placement = \"time\"`", !new.closes_periods() && new.period != old.period),
        ("`ttl_field`", old.ttl_field.is_some() && new.ttl_field != old.ttl_field),
        ("`lineage`", old.lineage && !new.lineage),
    ];
    keys.into_iter().find_map(|(key, differs)| differs.then_some(key))
}

impl Proposal {
    /// Whether it waits for an operator.
    pub fn needs_apply(&self) -> bool {
        self.risks_data() || self.action == Action::Overrule
    }

    pub fn risks_data(&self) -> bool {
        matches!(self.action, Action::Adopt | Action::Shorten)
    }

    /// Whether agreeing to this change of a rule also covers `action`, which it has come to be since.
    pub fn covers(&self, action: &Action) -> bool {
        *action == Action::Change || *action == self.action || (*action == Action::Overrule && self.needs_apply())
    }

    /// What a proxy says when it leaves the proposal undone.
    pub fn warning(&self) -> String {
        let namespace = &self.namespace;
        match self.action {
            Action::Adopt => format!("{namespace} has data, and is served as it is until you run `mongoroll apply`"),
            Action::Shorten => format!("{namespace} keeps its old rule until you run `mongoroll apply`"),
            Action::Overrule => format!(
                "{namespace} keeps the rule that `mongoroll apply` set, and not this config's; update the config, or \
                 run `mongoroll apply` with it"
            ),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Proposal { namespace, rule, expiring, .. } = self;
        match (&self.action, &self.from) {
            (Action::Refuse(cause), _) => write!(f, "{namespace}: the rule is not used: {cause}"),
            (_, Some(from)) => write!(f, "{namespace}: keep {rule}, not {from}"),
            (Action::Adopt, _) => write!(f, "{namespace}: adopt its data and keep {rule}"),
            (Action::Recover, _) => {
                write!(f, "{namespace}: list its periods again, which the catalog has lost, and keep {rule}")
            }
            _ => write!(f, "{namespace}: keep {rule}, from the first write"),
        }?;
        let beyond = if rule.max_size.is_some() { ", and then the oldest periods beyond `max_size`" } else { "" };
        let subject = if *expiring == 1 { "document expires" } else { "documents expire" };
        if self.risks_data() { write!(f, "; {expiring} {subject} at once{beyond}") } else { Ok(()) }
    }
}

/// The rule that the `configured` one gives a rolling collection, if that is not the one that it has.
pub fn differing_rule(configured: &Rule, layout: &Layout) -> Option<Rule> {
    let current = layout.coming_rule();
    configured.following(&layout.template, Some(current), true, layout.format).filter(|rule| rule != current)
}

/// When a layout takes a rule.
#[derive(Clone, Copy)]
pub enum Takeover {
    /// It keeps no more than the old one, so nothing that has expired can come back.
    Now,
    /// It keeps more, from the next roll on. Where periods do not close, it does so from this time on.
    AtRoll(Millis),
    /// It has kept more since this time, at which a TTL was changed.
    Since(Millis),
}

pub fn set_rule(layout: &mut Layout, rule: &Rule, takeover: Takeover) {
    // An open period that hides old times needs a roll before late documents can be kept. A next rule that is the
    // present one asks for that roll, and changes nothing else.
    let mut needs_roll = layout.next_rule.as_ref() == Some(&layout.rule);
    layout.periods.iter_mut().for_each(|period| (period.review_at, period.is_backlog_reviewed) = (None, false));
    match takeover {
        Takeover::Now => layout.take_rule(rule.clone()),
        Takeover::AtRoll(_) if rule.closes_periods() => needs_roll = true,
        Takeover::AtRoll(time) | Takeover::Since(time) => {
            layout.lengthen(rule.clone(), time);
            needs_roll = rule.closes_periods();
        }
    }
    layout.next_rule = needs_roll.then(|| rule.clone());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::testing::{layout, noon, rule},
        value::DAY,
    };

    fn action(keys: &str, rolls: bool, facts: Facts) -> Action {
        Action::of(&Namespace::new("app", "events"), &rule(keys), rolls.then(|| rule("")).as_ref(), facts)
    }

    #[test]
    fn only_what_risks_nothing_and_undoes_no_apply_goes_by_itself() {
        let data = || Facts { has_data: true, ..Facts::default() };
        let refused = || Facts { obstacle: Some("search".into()), ..Facts::default() };
        for (keys, rolls, facts, expected) in [
            ("", false, Facts::default(), Action::Start),
            ("", false, data(), Action::Adopt),
            ("", false, refused(), Action::Refuse("search".into())),
            ("", false, Facts { has_unlisted_periods: true, ..refused() }, Action::Recover),
            ("retention = '60d'", true, data(), Action::Change),
            ("retention = '60d'", true, Facts { is_rule_applied: true, ..data() }, Action::Overrule),
            ("retention = '1d'", true, data(), Action::Shorten),
            ("max_size = '1GB'", true, data(), Action::Shorten),
            ("retention = '1d'", true, Facts::default(), Action::Change),
            ("time_field = 'at'", true, Facts::default(), Action::Change),
        ] {
            assert_eq!(action(keys, rolls, facts), expected, "{keys}");
        }
        assert!(matches!(action("time_field = 'at'", true, data()), Action::Refuse(_)));
    }

    #[test]
    fn rule_that_cannot_fit_a_shared_cluster_is_refused_only_there() {
        for (keys, cause) in [
            (String::new(), None),
            ("period = '1h'".into(), Some("724 periods")),
            (format!("name = '{}%Y%m%d'", "n".repeat(83)), None),
            (format!("name = '{}%Y%m%d'", "n".repeat(84)), Some("92 bytes")),
        ] {
            let layout = layout(&keys, Vec::new(), 1);
            let exceeded = |can| exceeded_limit(&layout.rule, Some(&layout), &can);
            let found = exceeded(Capabilities::atlas_free_cluster());
            assert_eq!(
                found.as_ref().map(|found| cause.is_some_and(|cause| found.contains(cause))),
                cause.map(|_| true)
            );
            assert_eq!(exceeded(Capabilities::replica_set()), None, "{keys}");
        }
    }

    #[test]
    fn change_that_has_become_graver_since_it_was_proposed_is_not_made() {
        use Action::{Change, Overrule, Shorten};
        for (action, covered) in [(Change, [true, false, false]), (Overrule, [true, true, false]), (Shorten, [true; 3])]
        {
            let proposal =
                Proposal { namespace: Namespace::new("a", "b"), action, rule: rule(""), from: None, expiring: 0 };
            assert_eq!([Change, Overrule, Shorten].map(|action| proposal.covers(&action)), covered);
        }
    }

    #[test]
    fn longer_retention_hides_what_had_expired_when_it_took_over() {
        let (time, by_time) = (noon(40), "placement = 'time'");
        for (keys, takeover, is_taken, rolls) in [
            ("", Takeover::AtRoll(time), false, true),
            ("", Takeover::Since(time), true, true),
            (by_time, Takeover::AtRoll(time), true, false),
            (by_time, Takeover::Since(time), true, false),
        ] {
            let (mut layout, longer) = (layout(keys, Vec::new(), 2), rule(&format!("retention = '60d'\n{keys}")));
            set_rule(&mut layout, &longer, takeover);
            assert_eq!((layout.rule == longer, layout.next_rule.is_some()), (is_taken, rolls));
            assert_eq!(layout.period("p1").unwrap().hidden_until, is_taken.then_some(time - 30 * DAY));
        }
    }

    #[test]
    fn roll_that_late_documents_need_outlasts_another_change() {
        let mut layout = layout("", Vec::new(), 2);
        set_rule(&mut layout, &rule("retention = 'forever'"), Takeover::Since(noon(40)));
        set_rule(&mut layout, &rule("retention = '60d'"), Takeover::Now);
        assert_eq!(layout.next_rule, Some(rule("retention = '60d'")));
    }
}
