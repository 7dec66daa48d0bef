//! Which documents have expired: as a filter for the server, and as a test on one document.

use super::{END_OF_TIME, FormerRule, Period, Retention, Rule, Span};
use crate::{
    array, doc,
    value::{
        ArrayBuf, DAY, Doc, DocBuf, Millis, Tag, TimeFormat, Value,
        filter::{both, is_number_from},
        iso8601,
    },
};

/// The field that marks an old version under `lineage`.
pub const OLD_VERSION: &str = "isArchived";
/// The value of a `ttl_field` that keeps its document forever.
const KEEP: f64 = -1.0;

/// The moment at which expiry is judged in one period.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cutoff<'p> {
    pub now: Millis,
    /// Times at or before this have expired, unless the document is in a class or has a retention of its own.
    pub edge: Option<Millis>,
    pub former: &'p [FormerRule],
}

/// Where a document's retention comes from.
enum Lifetime {
    /// Its `ttl_field`, which gives so many milliseconds.
    Own(f64),
    Class(Retention),
    Default,
}

fn choose(condition: DocBuf, then: impl crate::value::Put, otherwise: impl crate::value::Put) -> DocBuf {
    doc! { "$cond": array![condition, then, otherwise] }
}

/// [`TimeFormat::read`] as an expression on `$$this`: milliseconds, or null.
fn reading(format: TimeFormat) -> DocBuf {
    const THIS: &str = "$$this";
    let has_type = |name: &str| doc! { "$eq": array![doc! { "$type": THIS }, name] };
    let matches = |regex: &str| doc! { "$regexMatch": doc! { "input": THIS, "regex": regex } };
    let (is_readable, millis) = match format {
        TimeFormat::Date => (has_type("date"), doc! { "$toLong": THIS }),
        TimeFormat::ObjectId => (has_type("objectId"), doc! { "$toLong": doc! { "$toDate": THIS } }),
        TimeFormat::EpochS => (is_number_from(THIS, f64::NEG_INFINITY), doc! { "$multiply": array![THIS, 1000.0] }),
        TimeFormat::EpochMs => (is_number_from(THIS, TimeFormat::LEAST_EPOCH_MS), doc! { "$add": array![THIS] }),
        TimeFormat::Iso8601 => {
            let is_date = doc! { "$eq": array![doc! { "$strLenBytes": THIS }, iso8601::DATE_LENGTH] };
            let local = choose(is_date, iso8601::DATE_SLACK, iso8601::LOCAL_SLACK);
            let parsed = doc! { "$dateFromString": doc! { "dateString": THIS, "onError": Value::NULL } };
            let sum = array![doc! { "$toLong": parsed }, choose(matches(iso8601::HAS_OFFSET), 0, local)];
            (choose(has_type("string"), matches(iso8601::GRAMMAR), false), doc! { "$add": sum })
        }
    };
    choose(is_readable, millis, Value::NULL)
}

/// A filter that any one of `clauses` meets; none if there are none.
fn any(clauses: impl IntoIterator<Item = DocBuf>) -> Option<DocBuf> {
    let mut clauses = clauses.into_iter().peekable();
    let first = clauses.next()?;
    if clauses.peek().is_none() {
        return Some(first);
    }
    Some(doc! { "$or": [first].into_iter().chain(clauses).collect::<ArrayBuf>() })
}

/// An expression for the server's time in milliseconds.
fn server_time() -> DocBuf {
    doc! { "$toLong": "$$NOW" }
}

/// [`Span::before`] the server's time, as an expression.
fn before_server_time(span: Span) -> DocBuf {
    let Span::Months(months) = span else { return doc! { "$subtract": array![server_time(), span.longest()] } };
    let then = doc! { "$dateSubtract": doc! { "startDate": "$$NOW", "unit": "month", "amount": months } };
    let is_shorter_month = doc! { "$lt": array![doc! { "$dayOfMonth": &then }, doc! { "$dayOfMonth": "$$NOW" }] };
    let end_of_day = doc! { "$add": array![doc! { "$dateTrunc": doc! { "date": &then, "unit": "day" } }, DAY - 1] };
    doc! { "$toLong": choose(is_shorter_month, end_of_day, then) }
}

fn no_array() -> DocBuf {
    doc! { "$not": doc! { "$type": "array" } }
}

impl Rule {
    pub fn cutoff(&self, now: Millis) -> Cutoff<'static> {
        Cutoff { now, edge: self.retention.edge(now), former: &[] }
    }

    /// [`Rule::time_of`] as an expression. An undated document's time is infinity.
    fn time_expression(&self) -> DocBuf {
        let listed = |value: &str| choose(doc! { "$isArray": array![value] }, value, array![value]);
        // A path gives a list within a list for each array on its way.
        let values = self.time_field.matches('.').fold(listed(&format!("${}", self.time_field)), |lists, _| {
            let flat = doc! { "$concatArrays": array!["$$value", listed("$$this")] };
            doc! { "$reduce": doc! { "input": lists, "initialValue": array![], "in": flat } }
        });
        let earliest = doc! { "$min": doc! { "$map": doc! { "input": values, "in": reading(self.time_format) } } };
        doc! { "$ifNull": array![earliest, f64::INFINITY] }
    }

    /// Whether it takes an expression to tell a time, or a range is enough.
    fn computes_time(&self) -> bool {
        self.time_format == TimeFormat::Iso8601
            || (self.time_format == TimeFormat::EpochMs && self.time_field.contains('.'))
    }

    /// Whether [`Rule::expired`] may hold `$expr`, which the server refuses in an upsert.
    pub fn computes_expiry(&self) -> bool {
        self.computes_time() || self.ttl_field.is_some()
    }

    /// A filter for the documents with a time at or before `edge`; none if there can be none.
    pub fn dated_until(&self, edge: Millis) -> Option<DocBuf> {
        let field = &self.time_field;
        let range = doc! { "$lte": self.time_format.last_value_at(edge)? };
        if self.computes_time() {
            return Some(doc! { field: range, "$expr": doc! { "$lte": array![self.time_expression(), edge] } });
        }
        if self.time_format != TimeFormat::EpochMs {
            return Some(doc! { field: range });
        }
        // In an array, one element could meet one end of the range and another the other.
        let range = range.with("$gte", TimeFormat::LEAST_EPOCH_MS);
        let by_one = array![doc! { field: no_array() }, doc! { field: doc! { "$elemMatch": &range } }];
        Some(doc! { field: range, "$or": by_one })
    }

    /// A filter for the documents that have a retention of their own.
    pub fn with_own_retention(&self) -> Option<DocBuf> {
        let field = self.ttl_field.as_ref()?;
        Some(doc! { field: no_array(), "$or": array![doc! { field: doc! { "$gte": 0 } }, doc! { field: KEEP }] })
    }

    /// A filter for the documents that no client may see, under any collation; none if there can be none.
    pub fn expired(&self, cutoff: Cutoff) -> Option<DocBuf> {
        self.expired_from(Millis::MIN, cutoff)
    }

    /// [`Rule::expired`] for a period that has no time before `earliest`.
    pub fn expired_from(&self, earliest: Millis, cutoff: Cutoff) -> Option<DocBuf> {
        let edges = self.retention_for.iter().map(|class| class.retention.edge(cutoff.now)).chain([cutoff.edge]);
        let by_class = edges
            .enumerate()
            .filter_map(|(at, edge)| self.expired_in_class(at, edge.filter(|edge| earliest <= *edge)?, cutoff.now));
        let by_former = cutoff.former.iter().filter_map(|FormerRule { rule, until }| {
            rule.expired_from(
                if rule.time_field == self.time_field { earliest } else { Millis::MIN },
                rule.cutoff(*until),
            )
        });
        any(by_class.chain(self.expired_by_own_retention(cutoff.now)).chain(by_former).chain(self.old_versions()))
    }

    /// The documents up to `edge` whose class is the one at that place in `retention_for`, or none if that is its end.
    fn expired_in_class(&self, at: usize, edge: Millis, now: Millis) -> Option<DocBuf> {
        // A document that an earlier class with a shorter retention takes has expired too.
        Some(self.in_class(at, self.dated_until(edge)?, |earlier| earlier.edge(now) < Some(edge)))
    }

    /// The documents that match `dated` and are in that class. Of the earlier classes, those are ruled out whose retention
    /// `may_keep` them.
    fn in_class(&self, at: usize, dated: DocBuf, may_keep: impl Fn(Retention) -> bool) -> DocBuf {
        let keep_longer = self.retention_for[..at].iter().filter(|class| may_keep(class.retention));
        let spared = array![self.with_own_retention()].and(keep_longer.map(|class| class.members.uncollated()));
        let dated = dated.with("$nor", (!spared.is_empty()).then_some(spared));
        match self.retention_for.get(at) {
            Some(class) => both(dated.as_doc(), Some(class.members.uncollated())),
            None => dated,
        }
    }

    /// [`Rule::expired`] at whatever time the server runs it, for a view. It leaves out [`Rule::expired_earlier`].
    pub fn expired_by_server_clock(&self) -> Option<DocBuf> {
        let reaches = |time, edge| doc! { "$expr": doc! { "$lte": array![time, edge] } };
        let by_class = self.retentions().enumerate().filter_map(|(at, retention)| {
            let Retention::For(span) = retention else { return None };
            let dated = reaches(self.time_expression(), before_server_time(span));
            Some(self.in_class(at, dated, |earlier| !retention.covers(earlier)))
        });
        let by_own = self.ttl_field.as_ref().map(|field| reaches(self.own_end(field), server_time()));
        any(by_class.chain(by_own).chain(self.old_versions()))
    }

    /// A view's filter for the documents of `period` that have expired under earlier rules, or early; none if it can have none.
    pub fn expired_earlier(&self, period: &Period) -> Option<DocBuf> {
        let by_floor = period.hidden_until.and_then(|edge| self.dated_until(edge));
        let by_floor = by_floor.map(|dated| self.in_class(self.retention_for.len(), dated, |_| true));
        let by_former =
            period.former_rules.iter().filter_map(|FormerRule { rule, until }| rule.expired(rule.cutoff(*until)));
        let early = period.expires_early_at.and_then(|at| {
            let has_come = doc! { "$expr": doc! { "$lte": array![at, server_time()] } };
            Some(both(self.expired(self.cutoff(END_OF_TIME))?.as_doc(), Some(has_come.as_doc())))
        });
        any(by_floor.into_iter().chain(by_former).chain(early))
    }

    /// An expression for when a document expires by its own retention in `field`; infinity if it has none.
    fn own_end(&self, field: &str) -> DocBuf {
        let seconds = format!("${field}");
        let millis = doc! { "$multiply": array![&seconds, 1000.0] };
        let life = choose(is_number_from(&seconds, 0.0), millis, f64::INFINITY);
        doc! { "$add": array![self.time_expression(), life] }
    }

    fn expired_by_own_retention(&self, now: Millis) -> Option<DocBuf> {
        let field = self.ttl_field.as_ref()?;
        let filter = doc! {
            field: doc! { "$gte": 0 },
            (&self.time_field): doc! { "$lte": self.time_format.last_value_at(now)? },
        };
        Some(filter.with("$expr", doc! { "$lte": array![self.own_end(field), now] }))
    }

    pub fn old_versions(&self) -> Option<DocBuf> {
        self.lineage.then(|| doc! { OLD_VERSION: no_array().with("$eq", true) })
    }

    fn is_old_version(&self, doc: Doc) -> bool {
        self.lineage && doc.get(OLD_VERSION).is_some_and(|flag| flag.tag == Tag::Boolean && flag.is_truthy())
    }

    fn lifetime(&self, doc: Doc) -> Lifetime {
        match self.ttl_field.as_ref().and_then(|field| doc.get(field)?.as_f64()) {
            Some(KEEP) => Lifetime::Own(f64::INFINITY),
            Some(seconds @ 0.0..) => Lifetime::Own(seconds * 1000.0),
            _ => {
                let class = self.retention_for.iter().find(|class| class.members.matches(doc));
                class.map_or(Lifetime::Default, |class| Lifetime::Class(class.retention))
            }
        }
    }

    /// When `doc` expires by this rule, if it ever does.
    pub fn end_of(&self, doc: Doc) -> Option<Millis> {
        let time = self.time_of(doc)?;
        match self.lifetime(doc) {
            Lifetime::Own(millis) => millis.is_finite().then(|| time.saturating_add(millis.ceil() as Millis)),
            Lifetime::Class(retention) => retention.end(time),
            Lifetime::Default => self.retention.end(time),
        }
    }

    /// Whether [`Rule::expired`] does not match `doc`, which must have all of [`Rule::paths_at`].
    pub fn is_live(&self, doc: Doc, cutoff: Cutoff) -> bool {
        let is_in_time = |time: Millis| match self.lifetime(doc) {
            Lifetime::Own(millis) => time as f64 + millis > cutoff.now as f64,
            Lifetime::Class(retention) => Some(time) > retention.edge(cutoff.now),
            Lifetime::Default => Some(time) > cutoff.edge,
        };
        !self.is_old_version(doc)
            && self.time_of(doc).is_none_or(is_in_time)
            && cutoff.former.iter().all(|FormerRule { rule, until }| rule.is_live(doc, rule.cutoff(*until)))
    }

    /// The paths that decide when a document expires.
    pub fn expiry_paths(&self) -> impl Iterator<Item = &str> {
        [self.time_field.as_str()]
            .into_iter()
            .chain(self.ttl_field.as_deref())
            .chain(self.retention_for.iter().flat_map(|class| class.members.paths()))
            .chain(self.lineage.then_some(OLD_VERSION))
    }

    /// Those, and the paths by which the former rules of `cutoff` hide documents.
    pub fn paths_at<'a>(&'a self, cutoff: Cutoff<'a>) -> impl Iterator<Item = &'a str> {
        self.expiry_paths().chain(cutoff.former.iter().flat_map(|former| former.rule.expiry_paths()))
    }
}
