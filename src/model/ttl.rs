//! The collection's own TTL index: following it, and keeping it from the rule's work.

use super::{Layout, Placement, Retention, Rule, Span, Template};
use crate::value::{Doc, DocBuf, TimeFormat, path};

/// The `expireAfterSeconds` that switches a TTL index off, for which the server has no option.
pub const PARKED: i32 = i32::MAX;

/// The same for a clustered collection, which takes no more seconds than have passed since 1970.
pub const PARKED_COLLECTION: i64 = 1_700_000_000;

/// The field and the `expireAfterSeconds` of a TTL index that covers every document.
fn full_ttl(index: Doc<'_>) -> Option<(&str, i64)> {
    let mut fields = index.doc("key")?.iter().map(|(name, _)| name);
    let field = fields.next().filter(|_| fields.next().is_none() && !index.has("partialFilterExpression"))?;
    Some((str::from_utf8(field).ok()?, index.int("expireAfterSeconds")?))
}

fn lasting(seconds: i64) -> Retention {
    Retention::For(Span::Seconds(seconds.min(PARKED.into())))
}

impl Rule {
    /// The `expireAfterSeconds` of a full TTL index on the time field, whose work the rule takes over.
    pub fn ttl_of(&self, index: Doc) -> Option<i64> {
        full_ttl(index).filter(|(field, _)| *field == self.time_field).map(|(_, seconds)| seconds)
    }

    /// An index as a period carries it.
    pub fn period_index(&self, index: Doc) -> DocBuf {
        index.without(if self.ttl_of(index).is_some() { &["expireAfterSeconds"] } else { &[] })
    }

    /// The rule with what it leaves out taken from the TTL index in `template`; none if there is no
    /// such index, unless `before` is the rule under which the collection rolls already. While it
    /// `has_data`, the time field stays what it was.
    pub fn following(&self, template: &Template, before: Option<&Rule>, has_data: bool) -> Option<Rule> {
        let (mut rule, follows) = (self.clone(), self.follows);
        if !follows.field && !follows.retention {
            return Some(rule);
        }
        if let Some(before) = before.filter(|_| follows.field) {
            rule.time_field = before.time_field.clone();
        }
        let is_free = follows.field && (before.is_none() || !has_data);
        let usable = |(field, seconds): &(&str, i64)| {
            *seconds >= 0 && if is_free { !path::has_position(field) } else { *field == rule.time_field }
        };
        let found = template.indexes().filter_map(full_ttl).filter(usable).min_by_key(|(_, seconds)| *seconds);
        found.map(drop).or(before.map(drop))?;
        if let Some((field, _)) = found {
            rule.time_field = field.to_owned();
        }
        if follows.retention {
            rule.retention = found.map_or(Retention::Forever, |(_, seconds)| lasting(seconds));
        }
        if follows.period {
            let kept = before.filter(|_| found.is_none() || (has_data && rule.placement == Placement::Time));
            rule.period = kept.map_or(rule.retention.default_period(), |before| before.period);
        }
        Some(rule)
    }

    /// Whether a TTL index can do what the rule does, given the right `expireAfterSeconds`.
    pub fn is_like_a_ttl_index(&self) -> bool {
        self.time_format == TimeFormat::Date && self.ttl_field.is_none()
    }
}

impl Layout {
    /// Whether this index would delete what the rule keeps, archives, or has been told to spare.
    pub fn must_park(&self, index: Doc) -> bool {
        self.rule.ttl_of(index).is_some_and(|seconds| {
            !(self.rule.is_like_a_ttl_index() && self.may_run(seconds)) && (0..PARKED.into()).contains(&seconds)
        })
    }

    fn may_run(&self, seconds: i64) -> bool {
        lasting(seconds).covers(self.rule.retention) && self.rule.ttl_field.is_none() && !self.sets_aside()
    }

    /// The `expireAfterSeconds` of a clustered collection, if the rule takes over its work.
    pub fn own_expiry(&self) -> Option<i64> {
        self.template.options.as_doc().int("expireAfterSeconds").filter(|_| self.rule.time_field == "_id")
    }

    /// That, as the base carries it.
    pub fn base_expiry(&self) -> Option<i64> {
        self.own_expiry().map(|seconds| if self.may_run(seconds) { seconds } else { PARKED_COLLECTION })
    }

    /// `template` as the base carries it.
    pub fn base_template(&self, template: &Template) -> Template {
        let options = template.options.as_doc();
        template.with(
            self.base_expiry().map_or_else(|| options.to_buf(), |seconds| options.set("expireAfterSeconds", seconds)),
            template.indexes().map(|index| self.base_index(index)).collect(),
        )
    }

    pub fn period_template(&self) -> Template {
        self.template
            .with(self.period_options(), self.template.indexes().map(|index| self.rule.period_index(index)).collect())
    }

    /// An index as the base carries it.
    pub fn base_index(&self, index: Doc) -> DocBuf {
        if self.must_park(index) { index.set("expireAfterSeconds", PARKED) } else { index.to_buf() }
    }
}
