//! The collection's own TTL: how a rule follows it, and when it is disabled so that it cannot outrun the rule.
//!
//! A layout's template has each TTL as the application declared it. The base has the same, unless it is disabled.
//! A period has no TTL on the time field at all.

use super::{Class, Format, Layout, Placement, Retention, Rule, Span, Template};
use crate::value::{Doc, DocBuf, Matcher, Tag, TimeFormat, path};

/// The option that gives an index or a clustered collection its TTL.
pub const TTL: &str = "expireAfterSeconds";

/// The TTL that disables an index's expiry, for which the server has no option. Applications use it too.
pub const DISABLED_TTL: i32 = i32::MAX;

/// The same for a clustered collection, which takes no more seconds than have passed since 1970. Nor does
/// `createIndexes` on early releases of 5.0, where an index has this TTL until `collMod` has disabled it.
pub const DISABLED_COLLECTION_TTL: i64 = 1_700_000_000;

/// The TTL of a stored index or collection, as the server reads it.
///
/// Old servers stored values that are refused today, such as NaN. Those never expire anything.
pub fn stored_ttl(definition: Doc) -> Option<i64> {
    let value = definition.get(TTL)?;
    let whole = value.as_f64().map(if value.tag == Tag::Decimal128 { f64::round_ties_even } else { f64::trunc });
    Some(whole.filter(|seconds| (0.0..DISABLED_TTL.into()).contains(seconds)).unwrap_or(DISABLED_TTL.into()) as i64)
}

/// A TTL index whose work a rule can do.
pub struct TtlIndex<'a> {
    pub field: &'a str,
    pub seconds: i64,
    /// Its partial filter.
    pub members: Option<Matcher>,
}

impl<'a> TtlIndex<'a> {
    /// None also if only the server can tell what its partial filter matches, as under a collation.
    pub fn of(index: Doc<'a>) -> Option<Self> {
        let (seconds, mut fields) = (stored_ttl(index)?, index.doc("key")?.iter().map(|(name, _)| name));
        let field = str::from_utf8(fields.next().filter(|_| fields.next().is_none())?).ok()?;
        let members = index.doc("partialFilterExpression").map(Matcher::new).transpose().ok()?;
        let is_collated = index.doc("collation").is_some_and(|collation| collation.str("locale") != Some("simple"));
        (!(is_collated && members.as_ref().is_some_and(Matcher::compares_strings))).then_some(TtlIndex {
            field,
            seconds,
            members,
        })
    }
}

/// A stored index with a TTL that `createIndexes` accepts.
pub fn with_valid_ttl(index: Doc) -> DocBuf {
    if stored_ttl(index) == Some(DISABLED_TTL.into()) { index.set(TTL, DISABLED_TTL) } else { index.to_buf() }
}

fn lasting(seconds: i64) -> Retention {
    Retention::For(Span::Seconds(seconds))
}

impl Rule {
    /// The seconds of a TTL index on the time field, whose work the rule takes over. Only a rule that has classes takes
    /// over that of a partial one.
    pub fn ttl_of(&self, index: Doc) -> Option<i64> {
        let is_taken = |ttl: &TtlIndex| ttl.members.is_none() || !self.retention_for.is_empty();
        TtlIndex::of(index).filter(|ttl| ttl.field == self.time_field && is_taken(ttl)).map(|ttl| ttl.seconds)
    }

    /// An index as a period has it.
    pub fn period_index(&self, index: Doc) -> DocBuf {
        if self.ttl_of(index).is_some() { index.without(&[TTL]) } else { with_valid_ttl(index) }
    }

    /// This rule with what it leaves out taken from the TTL indexes in `template`.
    ///
    /// `before` is the rule under which the collection rolls already, if it does. Without that and without a TTL
    /// index there is no rule. While the collection `has_data`, the time field stays for as long as it has a TTL index.
    pub fn following(
        &self,
        template: &Template,
        before: Option<&Rule>,
        has_data: bool,
        format: Format,
    ) -> Option<Rule> {
        let (mut rule, follows) = (self.clone(), self.follows);
        if !follows.field && !follows.retention {
            return Some(rule);
        }
        // Classes, and a new time field for stored documents, need former rules in closed periods.
        let has_former_rules = format >= Format::V2 && rule.closes_periods();
        let takes_partial = has_former_rules && (follows.retention || !rule.retention_for.is_empty());
        let mut ttls: Vec<_> = template.indexes().filter_map(TtlIndex::of).collect();
        ttls.retain(|ttl| (ttl.members.is_none() || takes_partial) && !path::has_position(ttl.field));
        ttls.sort_by_key(|ttl| (ttl.members.is_some(), ttl.seconds));
        if follows.field {
            let own = before.map(|before| before.time_field.as_str());
            let may_move = has_former_rules && follows.retention;
            let stays = |own: &&str| has_data && (!may_move || ttls.iter().any(|ttl| ttl.field == *own));
            rule.time_field = own.filter(stays).or(ttls.first().map(|ttl| ttl.field)).or(own)?.to_owned();
        }
        ttls.retain(|ttl| ttl.field == rule.time_field);
        ttls.first().map(drop).or(before.map(drop))?;
        if follows.retention {
            // The server deletes by every index that has the document, so the shortest counts.
            let full = ttls.first().filter(|ttl| ttl.members.is_none()).map(|ttl| ttl.seconds);
            let class = |ttl: &TtlIndex| {
                let seconds = full.map_or(ttl.seconds, |full| full.min(ttl.seconds));
                Some(Class { members: ttl.members.clone()?, retention: lasting(seconds) })
            };
            rule.retention = full.map_or(Retention::Forever, lasting);
            rule.retention_for = ttls.iter().filter_map(class).collect();
        }
        if follows.period {
            // Expiry that is switched off is usually switched on again, and a period of ten years would outlast that.
            let leading = ttls.iter().find(|ttl| ttl.members.is_none()).or(ttls.last());
            let is_off = leading.is_none_or(|ttl| ttl.seconds == i64::from(DISABLED_TTL));
            let kept = before.filter(|_| is_off || (has_data && rule.placement == Placement::Time));
            let usual = if is_off { Retention::Forever.default_period() } else { rule.default_period() };
            rule.period = kept.map_or(usual, |before| before.period);
        }
        Some(rule)
    }

    /// Whether a TTL index can do what the rule does, given the right number of seconds.
    pub fn is_like_a_ttl_index(&self) -> bool {
        self.time_format == TimeFormat::Date && self.ttl_field.is_none()
    }
}

impl Layout {
    /// Whether this index would delete what the rule keeps, archives, or has been told to spare.
    pub fn must_disable(&self, index: Doc) -> bool {
        self.rule.ttl_of(index).is_some_and(|seconds| {
            !(self.rule.is_like_a_ttl_index() && self.ttl_may_run(seconds, index.doc("partialFilterExpression")))
                && seconds != i64::from(DISABLED_TTL)
        })
    }

    /// For a TTL on all documents, or on those that the `partial` filter matches.
    fn ttl_may_run(&self, seconds: i64, partial: Option<Doc>) -> bool {
        // A document of a class is in that class or an earlier one.
        let class = self.rule.retention_for.iter().position(|class| Some(class.members.source()) == partial);
        let mut reached = self.rule.retentions().take(class.map_or(usize::MAX, |at| at + 1));
        reached.all(|kept| lasting(seconds).covers(kept)) && self.rule.ttl_field.is_none() && !self.sets_aside()
    }

    /// Whether any TTL may run on the base, because the retention becomes whatever the TTL is.
    pub fn obeys_any_ttl(&self) -> bool {
        let rule = self.coming_rule();
        rule.follows.retention && rule.is_like_a_ttl_index() && !self.sets_aside()
    }

    pub fn has_disabled_ttl(&self) -> bool {
        self.template.indexes().any(|index| self.must_disable(index)) || self.base_expiry() != self.own_expiry()
    }

    /// Whether the server deletes from the periods by a TTL whose work the rule has not taken over.
    pub fn has_other_ttl(&self) -> bool {
        let runs = |definition: Doc| stored_ttl(definition).is_some_and(|seconds| seconds != i64::from(DISABLED_TTL));
        self.template.indexes().any(|index| runs(index) && self.rule.ttl_of(index).is_none())
            || (runs(self.template.options.as_doc()) && self.own_expiry().is_none())
    }

    /// The declared TTL of a clustered collection, if the rule takes over its work.
    pub fn own_expiry(&self) -> Option<i64> {
        stored_ttl(self.template.options.as_doc()).filter(|_| self.rule.time_field == "_id")
    }

    /// [`Layout::own_expiry`] as the base has it.
    pub fn base_expiry(&self) -> Option<i64> {
        self.own_expiry().map(|seconds| if self.ttl_may_run(seconds, None) { seconds } else { DISABLED_COLLECTION_TTL })
    }

    /// `template` as the base has it.
    pub fn base_template(&self, template: &Template) -> Template {
        let options = template.options.as_doc();
        template.with(
            self.base_expiry().map_or_else(|| options.to_buf(), |seconds| options.set(TTL, seconds)),
            template.indexes().map(|index| self.base_index(index)).collect(),
        )
    }

    pub fn period_template(&self) -> Template {
        self.template
            .with(self.period_options(), self.template.indexes().map(|index| self.rule.period_index(index)).collect())
    }

    /// An index as the base has it.
    pub fn base_index(&self, index: Doc) -> DocBuf {
        if self.must_disable(index) { index.set(TTL, DISABLED_TTL) } else { with_valid_ttl(index) }
    }

    /// The base as the server lists it, with no fence, and with the declared value of each TTL that a proxy disabled.
    pub fn declared_template(&self, found: &Template) -> Template {
        let indexes = found.indexes().map(|index| self.declared_index(index));
        found.with(self.declared_options(found.options.as_doc()), indexes.collect())
    }

    pub fn declared_options(&self, found: Doc) -> DocBuf {
        let options = self.template.unfenced(found);
        self.disabled_expiry(found).map_or_else(|| options.clone(), |seconds| options.as_doc().set(TTL, seconds))
    }

    /// A disabled TTL is a proxy's doing only if it had to be disabled. Otherwise somebody has stopped expiry.
    pub fn declared_index(&self, found: Doc) -> DocBuf {
        // The server lists a clustered collection's TTL in its index too.
        if let Some(seconds) = self.disabled_expiry(found).filter(|_| found.flag("clustered")) {
            return found.set(TTL, seconds as i32);
        }
        let is_disabled =
            self.rule.ttl_of(found).is_some_and(|ttl| ttl == i64::from(DISABLED_TTL) || ttl == DISABLED_COLLECTION_TTL);
        let known = found.str("name").and_then(|name| self.template.index(name));
        let known = known.filter(|known| is_disabled && self.must_disable(*known));
        known.map_or_else(|| found.to_buf(), |known| found.set(TTL, known.get(TTL)))
    }

    /// The declared TTL of a clustered collection, if `found` shows that a proxy has disabled it.
    fn disabled_expiry(&self, found: Doc) -> Option<i64> {
        let is_disabled = found.int(TTL) == Some(DISABLED_COLLECTION_TTL);
        self.own_expiry().filter(|seconds| is_disabled && !self.ttl_may_run(*seconds, None))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        doc,
        model::{Follows, testing},
        value::{Put, Value},
    };

    const DAY: i64 = 86_400;

    fn index(field: &str, seconds: impl Put) -> DocBuf {
        doc! { "key": doc! { field: 1 }, "name": field, TTL: seconds }
    }

    #[test]
    fn stored_value_that_is_no_count_of_seconds_expires_nothing() {
        let decimal = |text: &str| {
            let bytes = text.parse::<bson::Decimal128>().unwrap().bytes();
            index("ts", Value { tag: Tag::Decimal128, bytes: &bytes })
        };
        for (stored, seconds) in [
            (index("ts", 60.7), 60),
            (index("ts", -0.5), 0),
            (decimal("60.7"), 61),
            (decimal("60.5"), 60),
            (index("ts", f64::NAN), DISABLED_TTL),
            (decimal("NaN"), DISABLED_TTL),
            (index("ts", -1), DISABLED_TTL),
            (index("ts", 1_i64 << 40), DISABLED_TTL),
            (index("ts", "60"), DISABLED_TTL),
        ] {
            assert_eq!(stored_ttl(stored.as_doc()), Some(seconds.into()), "{stored:?}");
        }
        let on_another_field = testing::rule("").period_index(index("seen", f64::NAN).as_doc());
        assert_eq!(on_another_field, index("seen", DISABLED_TTL));
    }

    #[test]
    fn rule_follows_the_ttl_indexes_of_one_field() {
        let before = Rule { follows: Follows { field: true, retention: true, period: true }, ..testing::rule("") };
        let partial = |days, filter| index("ts", days * DAY).with("partialFilterExpression", filter);
        let (short, long) = (|| partial(7, doc! { "n": 1 }), || partial(90, doc! { "n": 2 }));
        let collated = partial(7, doc! { "s": "a" }).with("collation", doc! { "locale": "fr" });
        for (indexes, has_data, format, expected) in [
            (vec![index("ts", 60 * DAY), index("ts", 20 * DAY), short()], true, 1, "20d by ts in periods of 3d"),
            (vec![long(), short()], true, 2, "forever by ts in periods of 2w, 1w for { n: 1 }, 90d for { n: 2 }"),
            (vec![long(), index("ts", 20 * DAY)], true, 2, "20d by ts in periods of 3d, 20d for { n: 2 }"),
            (vec![collated], true, 2, "forever by ts in periods of 1d"),
            (vec![index("seen", DAY)], true, 1, "forever by ts in periods of 1d"),
            (vec![index("seen", DAY)], false, 1, "1d by seen in periods of 2h"),
            (vec![index("seen", DAY)], true, 2, "1d by seen in periods of 2h"),
            (vec![index("seen", DAY), index("ts", 20 * DAY)], true, 2, "20d by ts in periods of 3d"),
            (vec![index("ts", DISABLED_TTL)], true, 2, "2147483647s by ts in periods of 1d"),
            (vec![index("ts", f64::NAN)], true, 2, "2147483647s by ts in periods of 1d"),
        ] {
            let template = Template::new(doc! {}, indexes);
            let rule = before.following(&template, Some(&before), has_data, Format(format)).unwrap();
            assert_eq!(rule.to_string(), format!("{expected}, following its TTL index"));
        }
        assert_eq!(before.following(&Template::default(), None, false, Format::V2), None);
    }

    #[test]
    fn ttl_that_would_delete_from_a_longer_class_is_disabled() {
        let classes = "retention_for = [{ match.n = 1, retention = '7d' }, { match.n = 2, retention = '90d' }]";
        let layout = testing::layout(classes, Vec::new(), 1);
        for (days, class, is_disabled) in
            [(30, None, true), (90, None, false), (7, Some(1), false), (6, Some(1), true), (30, Some(3), true)]
        {
            let filter = class.map(|n: i64| doc! { "n": n });
            let index = index("ts", days * DAY).with("partialFilterExpression", filter);
            assert_eq!(layout.must_disable(index.as_doc()), is_disabled, "{index:?}");
        }
    }

    #[test]
    fn disabled_ttl_is_somebody_elses_unless_the_proxy_had_cause() {
        let untouched: fn(&mut Layout) = |_| {};
        for (days, state, is_ours) in [
            (10, untouched, true),
            (30, untouched, false),
            (30, |layout| layout.paused = true, true),
            (30, Layout::alter, false),
        ] {
            let (declared, disabled) = (index("ts", days * DAY), index("ts", DISABLED_TTL));
            let mut layout = testing::layout("", vec![declared.clone()], 1);
            state(&mut layout);
            assert_eq!(layout.declared_index(disabled.as_doc()), if is_ours { declared } else { disabled });
        }
    }

    #[test]
    fn clustered_index_shows_the_declared_ttl_of_its_collection() {
        let clustered = |seconds: i64| {
            Template::new(doc! { TTL: seconds }, vec![index("_id", seconds as i32).with("clustered", true)])
        };
        let mut layout = testing::layout("time_field = '_id'", Vec::new(), 1);
        layout.template = clustered(60);

        assert_eq!(layout.base_expiry(), Some(DISABLED_COLLECTION_TTL));
        assert_eq!(layout.declared_template(&clustered(DISABLED_COLLECTION_TTL)), clustered(60));
    }
}
