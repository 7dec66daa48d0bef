//! A layout: one version of a rolling collection's entry in the catalog.

mod announcement;
mod carry;
mod changes;
mod delay;
mod grouping;
mod live_views;
mod size_cap;
mod unroll;
mod watch;

use bson::{Uuid, oid::ObjectId};
use serde::{Deserialize, Serialize};

pub use self::{
    announcement::{Announcement, Level, Settled},
    carry::Carry,
    delay::{Delay, DelayCause},
    grouping::{GroupingPhase, RECORD_LIFE},
    live_views::{LiveView, MOST_SEARCH_VIEWS},
    size_cap::{END_OF_TIME, Overflow, Trimmed, Trimming},
    unroll::{Unroll, UnrollBatch},
    watch::{BatchRun, Watched},
};
use self::{grouping::Grouping, watch::Watch};
use super::{
    Cutoff, Format, Namespace, Period, Periods, Placement, Retired, Rule, Slot, Span, State, Template, names,
    range_index::RangeIndex,
};
use crate::value::{DocBuf, Millis, ValueBuf};

/// Nothing is destroyed until its time has come by every proxy's idea of the upstream's clock.
pub const CLOCK_MARGIN: Millis = 500;

/// How long nothing must have been written around the proxies before the base is measured again.
const STRAYS_ENDED_AFTER: Millis = 10 * 60_000;

/// Names one running proxy, or one run of a subcommand.
pub type ProxyId = ObjectId;

/// Three fields are state machines, and the others are facts that hold in any of their states: `periods` goes through
/// the steps of a roll, `altering` through a change of definition, and `unroll` through an unroll.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layout {
    #[serde(rename = "_id")]
    pub namespace: Namespace,
    pub format: Format,
    /// Counts every change.
    pub version: i64,
    /// Tells apart two layouts of one version, as a rollback can leave them. From format 2 on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<ObjectId>,
    /// How far its announcements are known to have settled. From format 2 on.
    #[serde(default, skip_serializing_if = "Settled::is_empty")]
    pub settled: Settled,
    /// The last version after which a read on an earlier one could miss a document.
    #[serde(rename = "shape")]
    pub routing_version: i64,
    pub rule: Rule,
    /// A rule with a longer retention, which takes over at the next roll.
    pub next_rule: Option<Rule>,
    /// The length of new periods, where the config leaves it to the lifetimes that are written. From format 2 on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chosen_period: Option<Span>,
    #[serde(default, skip_serializing_if = "Trimming::is_default")]
    pub trimming: Trimming,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trimmed: Option<Trimmed>,
    pub template: Template,
    /// What the names of periods start with: the collection's name, shortened if need be.
    #[serde(rename = "stem")]
    pub prefix: String,
    /// The names of its current and recent collections that do not look like its periods' names.
    pub aliases: Vec<String>,
    /// Where expired documents are set aside that must make room for others, but may not be destroyed yet.
    pub aside: Option<Aside>,
    /// The name under which the next such collection is being made, and what tells this try from others. Version 0.1.0
    /// erases it, which costs another try.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_aside: Option<(String, ObjectId)>,
    /// The views that read it, directly or through other views, as `listCollections` gives them.
    pub views: Vec<DocBuf>,
    /// The views that the proxies keep. From format 2 on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub live_views: Vec<LiveView>,
    pub periods: Periods,
    #[serde(rename = "leftovers")]
    pub retired: Vec<Retired>,
    /// The proxy that is rolling, retiring or altering this collection.
    pub owner: Option<ProxyId>,
    /// A roll that another proxy asks of an owner who is building indexes. Only a hint, like [`Layout::delay`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wanted_roll: Option<Slot>,
    /// See [`Layout::is_fencing`].
    pub fencing: bool,
    /// A client's command has changed the base, or is about to, and the periods must follow.
    pub altering: Option<Alteration>,
    /// The version since which documents may move. Until then, reads need not allow for moves.
    pub moves_since: Option<i64>,
    pub move_holds: Vec<MoveHold>,
    /// The version since which a writer marks a closed period before it changes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub marks_since: Option<i64>,
    /// Every write that began before `marks_since` has ended, so readers may cache what closed periods give.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cached: bool,
    /// The copying of many survivors that is under way. From format 2 on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub carry: Option<Carry>,
    /// The cluster time at which survivors were last copied. An earlier snapshot would not find them.
    pub carried_at: Option<ValueBuf>,
    /// The version at which a client last dropped the collection.
    #[serde(rename = "cleared")]
    pub last_dropped: i64,
    /// An operator has stopped all destruction.
    pub paused: bool,
    /// How the stored periods differ from this list, which stops destruction until `mongoroll repair`.
    pub mismatch: Option<String>,
    /// When a client was last seen writing to the base directly. The base has no zone for a while after.
    pub stray_at: Option<Millis>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delay: Option<Delay>,
    #[serde(default, skip_serializing_if = "Grouping::is_default")]
    pub grouping: Grouping,
    /// Set once a change stream has covered the collection. From format 2 on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watch: Option<Watch>,
    /// The database may have query settings for it. From format 2 on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_query_settings: bool,
    #[serde(flatten)]
    pub unroll: Unroll,
    #[serde(skip)]
    pub index: RangeIndex,
}

/// The collection in which expired documents are set aside.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Aside {
    pub name: String,
    pub uuid: Uuid,
    pub opened: Millis,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Alteration {
    /// Indexes or options. If a period cannot build an index, only those named in `keep` stay.
    Change { keep: Vec<String> },
    /// The base, which has this UUID, is dropped.
    Drop {
        base: Option<Uuid>,
        /// Another collection is renamed over it.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_replaced: bool,
    },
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
            prefix: names::prefix_for(namespace.collection(), longest_name),
            aliases: Vec::new(),
            aside: None,
            next_aside: None,
            wanted_roll: None,
            periods: Periods::of_base(&namespace),
            namespace,
            format: Format::NEWEST,
            version: 1,
            revision: None,
            settled: Settled::default(),
            routing_version: 1,
            rule,
            next_rule: None,
            chosen_period: None,
            trimming: Trimming::default(),
            trimmed: None,
            views: Vec::new(),
            live_views: Vec::new(),
            template,
            retired: Vec::new(),
            owner: None,
            fencing: false,
            altering: None,
            moves_since: None,
            move_holds: Vec::new(),
            marks_since: None,
            is_cached: false,
            carry: None,
            carried_at: None,
            last_dropped: 0,
            paused: false,
            mismatch: None,
            stray_at: None,
            delay: None,
            grouping: Grouping::default(),
            watch: None,
            has_query_settings: false,
            unroll: Unroll::NotBegun,
            index: RangeIndex::default(),
        }
    }

    /// The period that takes documents with no better place: the open one, or under `placement = "time"` the base.
    pub fn open(&self) -> &Period {
        match self.rule.placement {
            Placement::Current => &self.periods[self.periods.len() - 1 - usize::from(self.next().is_some())],
            Placement::Time => &self.periods[0],
        }
    }

    pub fn next(&self) -> Option<&Period> {
        match self.rule.placement {
            Placement::Current => self.periods.last().filter(|last| last.is_next()),
            Placement::Time => self.periods.iter().find(|period| period.is_next()),
        }
    }

    /// The period that a roll closes; none under `placement = "time"`.
    pub fn closing(&self) -> Option<&Period> {
        self.rule.closes_periods().then(|| self.open())
    }

    /// Whether a roll may raise the fence on the open period at any moment.
    pub fn is_fencing(&self) -> bool {
        self.fencing && self.next().is_some()
    }

    pub fn is_unrolling(&self) -> bool {
        matches!(self.unroll, Unroll::Running | Unroll::Frozen(_))
    }

    pub fn is_unrolled(&self) -> bool {
        self.unroll == Unroll::Done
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

    /// Whether `period` was made for the survivors of others.
    pub fn is_of_survivors(&self, period: &Period) -> bool {
        period.slot.is_none() && !self.is_base(period)
    }

    /// Whether the base holds everything, so that the collection is a plain one but for expiry.
    pub fn is_base_only(&self) -> bool {
        matches!(&self.periods[..], [only] if self.is_base(only))
    }

    /// Every collection that belongs to this one and must not show, the base aside.
    pub fn hidden_names(&self) -> impl Iterator<Item = &str> {
        let retired =
            self.retired.iter().map(|retired| &retired.name).chain(self.carry.iter().map(|carry| &carry.into.name));
        let aside = self.aside.iter().map(|aside| &aside.name).chain(self.next_aside.iter().map(|(name, _)| name));
        let names =
            self.periods.iter().map(|period| &period.name).chain(retired).chain(aside).chain(&self.grouping.receipts);
        let names = names.chain(self.batches()).map(String::as_str).chain(self.view_names());
        names.filter(|name| *name != self.namespace.collection())
    }

    /// The [`names::numbered`] that it has not given out.
    pub fn unused_names<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = String> {
        names::numbered(prefix).filter(|name| self.hidden_names().all(|taken| taken != name))
    }

    /// The length of new periods.
    pub fn period_length(&self) -> Span {
        self.chosen_period.unwrap_or(self.rule.period)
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

    pub fn may_drop(&self, retired: &Retired) -> bool {
        !(retired.unarchived || (retired.has_expired() && self.is_halted()))
    }

    /// Whether the base gains documents although it is closed, and so must have no zone.
    pub fn base_gains(&self, now: Millis) -> bool {
        self.is_unrolling() || self.stray_at.is_some_and(|seen| now < seen + STRAYS_ENDED_AFTER)
    }

    /// Whether requests must wait for a later version.
    pub fn is_frozen(&self) -> bool {
        matches!(self.unroll, Unroll::Frozen(_)) || self.is_swapping_base()
    }

    /// Whether a rename is under way, during which a read could mix the periods with a base that is not theirs.
    pub fn is_swapping_base(&self) -> bool {
        let is_read =
            |period: &Period| self.is_base(period) && !period.zone.as_ref().is_some_and(|zone| zone.is_empty());
        match self.altering {
            Some(Alteration::Rename { .. }) => true,
            Some(Alteration::Drop { is_replaced: true, .. }) => {
                !self.is_base_only() && self.periods.iter().any(is_read)
            }
            _ => false,
        }
    }

    /// Whether it has periods that close, and every proxy knows how to mark them.
    pub fn may_be_cached(&self) -> bool {
        self.format >= Format::V2 && self.rule.closes_periods()
    }

    /// Whether readers may have cached results of `period`, so that a writer must mark it first.
    pub fn needs_mark(&self, period: &Period) -> bool {
        self.marks_since.is_some() && period.is_closed()
    }

    /// Whether a write may call for a new period.
    pub fn may_roll(&self) -> bool {
        self.has_room() && !self.is_unrolling()
    }

    /// `text` with the logical name in place of each period's.
    pub fn logical(&self, text: &str) -> String {
        let mut named: Vec<_> = self.hidden_names().filter(|name| text.contains(name)).collect();
        named.sort_by_key(|name| std::cmp::Reverse(name.len()));
        named.into_iter().fold(text.to_owned(), |text, name| text.replace(name, self.namespace.collection()))
    }

    /// How many more collections `max_periods` allows.
    pub fn room(&self) -> usize {
        self.rule
            .max_periods
            .saturating_sub(self.periods.len() + self.retired.len() + usize::from(self.carry.is_some()))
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
        let own = if let Some(compression) = self.rule.compression { compression.added_to(own.as_doc()) } else { own };
        own.with("validationLevel", (!options.has("validationLevel")).then_some("strict"))
    }

    /// Whether the collection of that name still exists for a reader that began on an earlier version.
    pub fn still_has(&self, period: &Period, now: Millis) -> bool {
        let same = |name: &str, uuid| name == period.name && (self.is_base(period) || uuid == period.uuid);
        let is_listed = |other: &Period| same(&other.name, other.uuid) && other.last_unrolled == period.last_unrolled;
        let is_kept = |other: &Retired| same(&other.name, other.uuid) && other.awaits_readers(now + CLOCK_MARGIN);
        !self.is_swapping_base() && (self.periods.iter().any(is_listed) || self.retired.iter().any(is_kept))
    }

    /// Whether every period is known to have the template's index of that name, and to obey it.
    /// Writers obey a unique one sooner.
    pub fn has_built(&self, index: &str) -> bool {
        let Some(Alteration::Change { keep }) = &self.altering else { return true };
        index == "_id_" || keep.iter().any(|name| name == index)
    }

    pub fn renamed_to(&self) -> Option<&Namespace> {
        if let Some(Alteration::Rename { to, .. }) = &self.altering { Some(to) } else { None }
    }

    /// Whether `period` hides times that the rule alone would keep.
    pub fn hides_kept_times(&self, period: &Period, now: Millis) -> bool {
        period.hidden_until > self.rule.retention.edge(now)
            || !period.former_rules.is_empty()
            || period.expires_early_at.is_some()
    }

    /// The paths whose update takes a document out of a closed period: the zone depends on them, or a former rule
    /// or early expiry could hide the updated document.
    pub fn moving_paths(&self) -> impl Iterator<Item = &str> {
        let former = self.index.former_paths.get_or_init(|| {
            let rules = self.periods.iter().flat_map(|period| &period.former_rules);
            let early = self.periods.iter().any(|period| period.expires_early_at.is_some()).then_some(&self.rule);
            rules.map(|former| &former.rule).chain(early).flat_map(Rule::expiry_paths).map(str::to_owned).collect()
        });
        self.rule.zoned_paths().chain(former.iter().map(String::as_str))
    }

    /// The time whose expiry makes `period` worth a look.
    pub fn review_time(&self, period: &Period) -> Option<Millis> {
        let end = period.slot.map(|slot| slot.end - 1);
        match period.state() {
            State::Next => None,
            State::Open if self.rule.placement == Placement::Time => {
                end.map(|end| end + self.rule.time_format.slack().1).or(Some(Millis::MIN))
            }
            State::Open => end,
            State::Closed => {
                let (times, closed_at) = (period.zone.as_ref()?.times, period.closed_at?);
                if self.is_of_survivors(period) {
                    return times.map(|times| times.earliest).or(period.unbounded_since.map(|_| closed_at));
                }
                // A time far beyond the period's own is a survivor's, and is not waited for.
                let latest = times.map(|times| times.latest).filter(|latest| {
                    *latest <= closed_at + self.period_length().longest() + self.rule.time_format.slack().1
                });
                latest.or(end.map(|end| end.min(closed_at + self.period_length().longest()))).or(Some(closed_at))
            }
        }
    }

    /// What has expired in `period` at `now`.
    pub fn cutoff<'p>(&self, period: &'p Period, now: Millis) -> Cutoff<'p> {
        let now = if period.expires_early_at.is_some_and(|at| at <= now) { END_OF_TIME } else { now };
        Cutoff { now, edge: self.rule.retention.edge(now).max(period.hidden_until), former: &period.former_rules }
    }
}
