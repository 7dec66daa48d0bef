//! A layout: one version of a rolling collection's entry in the catalog.

mod changes;

use bson::{Uuid, oid::ObjectId};
use serde::{Deserialize, Serialize};

use super::{Cutoff, Leftover, Namespace, Period, Placement, Rule, State, Template, names, range_index::RangeIndex};
use crate::value::{DocBuf, Millis, ValueBuf};

/// The version of the stored format. A catalog with a later one is refused.
pub const FORMAT: u32 = 1;

/// Nothing is destroyed until its time has come by every proxy's idea of the upstream's clock.
pub const CLOCK_MARGIN: Millis = 500;

/// How long nothing must have been written around the proxies before the base is measured again.
const STRAYS_ENDED_AFTER: Millis = 10 * 60_000;

/// Names one running proxy, or one run of a subcommand.
pub type ProxyId = ObjectId;

#[derive(Clone, Serialize, Deserialize)]
pub struct Layout {
    #[serde(rename = "_id")]
    pub namespace: Namespace,
    pub format: u32,
    /// Counts every change.
    pub version: i64,
    /// The last version after which a read on an earlier one could miss a document.
    pub shape: i64,
    pub rule: Rule,
    /// A rule with a longer retention, which takes over at the next roll.
    pub next_rule: Option<Rule>,
    pub template: Template,
    /// What the names of periods start with: the collection's name, shortened if need be.
    pub stem: String,
    /// The names, now and lately, of those of its collections that the name alone does not tell as such.
    pub aliases: Vec<String>,
    /// Where expired documents go that must make room, but may not be destroyed yet.
    pub aside: Option<Aside>,
    /// The views that read it, directly or through other views, as `listCollections` gives them.
    pub views: Vec<DocBuf>,
    /// Oldest first. Documents move only towards the end.
    pub periods: Vec<Period>,
    /// Collections that hold nothing that a new request needs, and are to be dropped.
    pub leftovers: Vec<Leftover>,
    /// The proxy that is rolling, retiring or altering this collection.
    pub owner: Option<ProxyId>,
    /// The fence may rise on the open period at any moment.
    pub fencing: bool,
    /// A client's command has changed the base, or is about to, and the periods must follow.
    pub altering: Option<Alteration>,
    /// The version since which documents may move. Reads of other collections need not allow for it.
    pub moves_since: Option<i64>,
    pub move_holds: Vec<MoveHold>,
    /// The cluster time at which survivors were last carried. An earlier snapshot would not find them.
    pub carried_at: Option<ValueBuf>,
    /// The version at which the collection was last dropped.
    pub cleared: i64,
    /// An operator has stopped all destruction.
    pub paused: bool,
    /// How the stored periods differ from this list, which stops destruction until `mongoroll repair`.
    pub mismatch: Option<String>,
    /// When something was last seen written to the base around the proxies. It has no zone for a while after.
    pub stray_at: Option<Millis>,
    /// An unroll has begun: the base gains the periods' documents, and nothing rolls or retires by itself.
    pub unrolling: bool,
    /// Requests wait while an unroll moves these documents.
    pub merging: Option<Merging>,
    /// It is a plain collection again. The entry stays so that versions never go back.
    pub unrolled: bool,
    #[serde(skip)]
    pub index: RangeIndex,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Aside {
    pub name: String,
    pub uuid: Uuid,
    pub opened: Millis,
}

/// Empty until the batch is known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Merging {
    pub period: String,
    pub filter: DocBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Alteration {
    /// Indexes or options. If a period cannot build an index, only those named in `keep` stay.
    Change { keep: Vec<String> },
    /// The base, which has this UUID, is dropped or has another collection renamed over it.
    Drop { base: Option<Uuid> },
    /// Nothing reads or writes either name until the periods have followed the base.
    Rename { to: Namespace, base: Option<Uuid> },
}

/// One running `updateMany` that no move may overtake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MoveHold {
    pub id: ObjectId,
    pub proxy: ProxyId,
}

impl Layout {
    /// A collection in which the base serves.
    pub fn new(namespace: Namespace, rule: Rule, template: Template, longest_name: usize) -> Self {
        Layout {
            stem: names::stem_for(namespace.collection(), longest_name),
            aliases: Vec::new(),
            aside: None,
            periods: vec![Period::base(&namespace)],
            namespace,
            format: FORMAT,
            version: 1,
            shape: 1,
            rule,
            next_rule: None,
            views: Vec::new(),
            template,
            leftovers: Vec::new(),
            owner: None,
            fencing: false,
            altering: None,
            moves_since: None,
            move_holds: Vec::new(),
            carried_at: None,
            cleared: 0,
            paused: false,
            mismatch: None,
            stray_at: None,
            unrolling: false,
            merging: None,
            unrolled: false,
            index: RangeIndex::default(),
        }
    }

    /// The period that takes documents with no better place: the open one, or under
    /// `placement = "time"` the base. The catalog refuses a layout that has none.
    pub fn open(&self) -> &Period {
        let mut open = self.periods.iter().filter(|period| period.state == State::Open);
        let found = if self.rule.placement == Placement::Time { open.next() } else { open.next_back() };
        found.unwrap_or(&self.periods[0])
    }

    pub fn next(&self) -> Option<&Period> {
        let among = if self.rule.placement == Placement::Time { 0 } else { self.periods.len().saturating_sub(1) };
        self.periods[among..].iter().rfind(|period| period.state == State::Next)
    }

    pub fn period(&self, name: &str) -> Option<&Period> {
        self.periods.iter().rfind(|period| period.name == name)
    }

    /// The place in [`Layout::periods`] of a period borrowed from there.
    pub fn position(&self, period: &Period) -> usize {
        self.periods.element_offset(period).unwrap_or(0)
    }

    pub fn is_base(&self, period: &Period) -> bool {
        period.name == self.namespace.collection()
    }

    /// Whether the base holds everything, so that the collection is a plain one but for expiry.
    pub fn is_base_only(&self) -> bool {
        matches!(&self.periods[..], [only] if self.is_base(only))
    }

    /// Every collection that belongs to this one and must not show, the base aside.
    pub fn hidden_names(&self) -> impl Iterator<Item = &str> {
        let names = self.periods.iter().map(|period| &period.name).chain(self.leftovers.iter().map(|left| &left.name));
        let names = names.chain(self.aside.iter().map(|aside| &aside.name));
        names.map(String::as_str).filter(|name| *name != self.namespace.collection())
    }

    /// The rule that is in force, or is about to be.
    pub fn coming_rule(&self) -> &Rule {
        self.next_rule.as_ref().unwrap_or(&self.rule)
    }

    /// Whether expiry must destroy nothing for now.
    pub fn is_halted(&self) -> bool {
        self.paused || self.mismatch.is_some()
    }

    /// Whether an expired document that must go is set aside, and not deleted.
    pub fn sets_aside(&self) -> bool {
        self.is_halted() || self.coming_rule().archive.is_some()
    }

    pub fn may_drop(&self, left: &Leftover) -> bool {
        !(left.unarchived || (left.has_expired() && self.is_halted()))
    }

    /// Whether the base gains documents although it is closed, and so must have no zone.
    pub fn base_gains(&self, now: Millis) -> bool {
        self.unrolling || self.stray_at.is_some_and(|seen| now < seen + STRAYS_ENDED_AFTER)
    }

    /// Whether requests must wait for a later version.
    pub fn is_frozen(&self) -> bool {
        self.merging.is_some() || self.renamed_to().is_some()
    }

    /// Whether a write may call for a new period.
    pub fn may_roll(&self) -> bool {
        self.has_room() && !self.unrolling
    }

    /// `text` with the logical name in place of each period's.
    pub fn logical(&self, text: &str) -> String {
        let mut named: Vec<_> = self.hidden_names().filter(|name| text.contains(name)).collect();
        named.sort_by_key(|name| std::cmp::Reverse(name.len()));
        named.into_iter().fold(text.to_owned(), |text, name| text.replace(name, self.namespace.collection()))
    }

    /// How many more collections `max_periods` allows.
    pub fn room(&self) -> usize {
        self.rule.max_periods.saturating_sub(self.periods.len() + self.leftovers.len())
    }

    /// Whether another period may be made. One stays spare, for the survivors of one being retired.
    pub fn has_room(&self) -> bool {
        self.room() > 1
    }

    /// The options of a period. A clustered collection's expiry is the rule's job if it is by `_id`.
    /// The validation level is always spelt out, which with its name tells a period without the catalog.
    pub fn period_options(&self) -> DocBuf {
        let options = self.template.options.as_doc();
        let own = options.without(if self.rule.time_field == "_id" { &["expireAfterSeconds"] } else { &[] });
        own.with("validationLevel", (!options.has("validationLevel")).then_some("strict"))
    }

    /// Whether the collection of that name still exists for a reader that began on an earlier version.
    pub fn still_has(&self, period: &Period, now: Millis) -> bool {
        let same = |name: &str, uuid| name == period.name && (self.is_base(period) || uuid == period.uuid);
        let is_listed =
            self.periods.iter().any(|other| same(&other.name, other.uuid) && other.drained == period.drained);
        self.renamed_to().is_none()
            && (is_listed
                || self.leftovers.iter().any(|left| same(&left.name, left.uuid) && left.deadline > now + CLOCK_MARGIN))
    }

    /// Whether every period is known to have the template's index of that name, and to obey it.
    /// Writers obey a unique one sooner.
    pub fn has_built(&self, index: &str) -> bool {
        index == "_id_"
            || !matches!(
                &self.altering,
                Some(Alteration::Change { keep }) if keep.iter().all(|name| name != index)
            )
    }

    pub fn renamed_to(&self) -> Option<&Namespace> {
        match &self.altering {
            Some(Alteration::Rename { to, .. }) => Some(to),
            _ => None,
        }
    }

    /// Whether `period` hides times that the rule alone would keep.
    pub fn has_floor(&self, period: &Period, now: Millis) -> bool {
        period.floor > self.rule.retention.edge(now)
    }

    /// The time whose expiry makes `period` worth a look.
    pub fn horizon(&self, period: &Period) -> Option<Millis> {
        let end = period.slot.map(|slot| slot.end - 1);
        match period.state {
            State::Next => None,
            State::Open if self.rule.placement == Placement::Time => {
                end.map(|end| end + self.rule.time_format.slack().1).or(Some(Millis::MIN))
            }
            State::Open => end,
            State::Closed => {
                let (times, closed_at) = (period.zone.as_ref()?.times, period.closed_at?);
                if period.slot.is_none() && !self.is_base(period) {
                    return times.map(|times| times.earliest).or(period.loose_since.map(|_| closed_at));
                }
                // A time far beyond the period's own is a survivor's, and is not waited for.
                let latest = times.map(|times| times.latest).filter(|latest| {
                    *latest <= closed_at + self.rule.period.longest() + self.rule.time_format.slack().1
                });
                latest.or(end.map(|end| end.min(closed_at + self.rule.period.longest()))).or(Some(closed_at))
            }
        }
    }

    /// What has expired in `period` at `now`.
    pub fn cutoff(&self, period: &Period, now: Millis) -> Cutoff {
        Cutoff { now, edge: self.rule.retention.edge(now).max(period.floor) }
    }
}
