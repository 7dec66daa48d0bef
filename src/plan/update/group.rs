//! The next statements of a bulk that can be run together, and the period that each goes to.
//!
//! Each statement of a group names the values of the same fields, its key, and none changes them. So statements with
//! different keys concern different documents, and one read of each period tells where all their matches are, however
//! many of the statements have run by then.

use std::collections::{BTreeMap, HashMap};

use super::{DocumentPlan, Prediction, Relocation, UpdatePlan, UpsertPlan};
use crate::{
    doc,
    model::{Key, Period, compare_keys, hash_key},
    plan::{Roll, Statement, WriteContext, equality, seeding, statement::supplied},
    value::{ArrayBuf, Doc, DocBuf, Sought, Tag, Value, filter::both, path},
    wire::MAX_DOCUMENT,
};

/// The most rows that one period gives for a group: of keys, and of whole documents.
const MOST_KEYS: usize = 2000;
const MOST_DOCUMENTS: usize = 256;
/// The most bytes of filters, which each period is sent.
const FILTER_BYTES: usize = 256 << 10;
/// The most bytes that one transaction moves.
const MOVED_BYTES: usize = 4 << 20;

/// What is known beforehand of a statement's match.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expects {
    /// One was read. If the statement misses, it must be run again, since the document may have moved.
    Match,
    /// There is none, and the filter is made to match nothing. Any period will do.
    Nothing,
    /// No other period has one, so whatever comes of the statement stands.
    Anything,
}

/// Where one statement goes, and what must be done first.
#[derive(Debug)]
pub struct Route<'a, 'd> {
    pub period: &'a Period,
    /// The statement as that period gets it.
    pub entry: DocBuf,
    pub expects: Expects,
    pub roll: Option<Roll>,
    /// This document must move out of this period.
    pub moves: Option<(&'a Period, Doc<'d>)>,
    /// The period's times must be unbounded.
    pub unbounds_times: bool,
    /// The keys of this document must be probed.
    pub claims: Option<DocBuf>,
}

impl<'a> Route<'a, '_> {
    fn new(period: &'a Period, entry: DocBuf, expects: Expects) -> Self {
        Route { period, entry, expects, roll: None, moves: None, unbounds_times: false, claims: None }
    }

    /// For as many of the first `statements` as need only the open period. These need no key, and no read.
    pub fn all_to_open(cx: WriteContext<'a>, statements: &[&Statement]) -> Vec<Self> {
        let (open, mut bytes) = (cx.layout().open(), 0);
        let route = |statement: &&Statement| {
            let plan = UpdatePlan::new(cx, statement);
            plan.sole_period(cx, statement).filter(|period| period.name == open.name)?;
            let entry = statement.entry(cx.routing.live(open, statement.filter).as_doc(), statement.upsert);
            bytes += entry.size();
            (bytes <= MAX_DOCUMENT).then(|| Route { roll: plan.roll, ..Route::new(open, entry, Expects::Anything) })
        };
        statements.iter().map_while(route).collect()
    }
}

struct Member<'a, 's> {
    statement: &'s Statement<'s>,
    key: Key<'s>,
    /// The position of the first member with the same key, which may be its own.
    first: usize,
    /// Its filter has nothing but the key.
    is_bare: bool,
    is_point: bool,
    writes_time: bool,
    /// It may change only a document that was read, since the server would not get it right for another.
    is_strict: bool,
    /// Whether the open period is read for it. If not, it is simply sent there unless a closed one has a match.
    reads_open: bool,
    periods: Vec<&'a Period>,
    roll: Option<Roll>,
}

pub struct Group<'a, 's> {
    cx: WriteContext<'a>,
    fields: Vec<&'s str>,
    members: Vec<Member<'a, 's>>,
    /// The first member of each key, by its hash.
    by_key: HashMap<u64, usize>,
    reads_documents: bool,
}

/// What one period has given.
pub struct Rows<'a, 'd> {
    pub period: &'a Period,
    pub rows: Doc<'d>,
    pub has_more: bool,
}

/// The value that `filter` demands of `field`, if the proxy can compare it as the server does.
fn demanded<'s>(cx: WriteContext, filter: Doc<'s>, field: &str) -> Option<Value<'s>> {
    let value = filter.get(field).and_then(equality)?;
    let is_odd = matches!(
        value.tag,
        Tag::Array | Tag::Null | Tag::Undefined | Tag::RegularExpression | Tag::MinKey | Tag::MaxKey
    );
    (!(is_odd || (cx.layout().template.collation().is_some() && value.is_collatable()))).then_some(value)
}

/// Whether each document that `statement` changes or inserts is left with this `value` in `field`.
fn keeps(statement: &Statement, field: &str, value: Value) -> bool {
    let after = || statement.change.upserted_by(doc! { field: doc! { "$eq": value } }.as_doc(), &[field]);
    let has_value = |doc: Doc| path::sole(doc, field.as_bytes()) == Some(value);
    field == "_id"
        || (after().is_some_and(|after| has_value(after.as_doc())) && supplied(statement.fields).is_none_or(has_value))
}

impl<'a, 's> Group<'a, 's> {
    /// Of as many of the first `statements` as can be one. With `foresees_misses`, it is learnt of each whether it has a
    /// match at all.
    pub fn new(cx: WriteContext<'a>, statements: &[&'s Statement<'s>], foresees_misses: bool) -> Self {
        let (first, mut filter_bytes, mut bytes) = (statements[0], 0, 0);
        let is_kept = |field: &&str| demanded(cx, first.filter, field).is_some_and(|value| keeps(first, field, value));
        let names = first.filter.iter().filter_map(|(name, _)| str::from_utf8(name).ok());
        let mut fields: Vec<_> =
            names.filter(|name| !name.is_empty() && !name.starts_with(['$', '.'])).filter(is_kept).collect();
        if fields.contains(&"_id") {
            fields = vec!["_id"];
        }
        // During a roll, it is not known which period takes new documents.
        let statements = if fields.is_empty() || cx.layout().next().is_some() { &[] } else { statements };
        let mut group = Group { cx, fields, members: Vec::new(), by_key: HashMap::new(), reads_documents: false };
        for statement in statements {
            (filter_bytes, bytes) =
                (filter_bytes + statement.filter.bytes().len(), bytes + statement.fields.bytes().len());
            let Some(member) = group.member(statement, foresees_misses) else { break };
            let reads_documents = group.reads_documents || member.writes_time || member.is_strict;
            let is_full = reads_documents && group.members.len() + 1 >= MOST_DOCUMENTS;
            if is_full || filter_bytes > FILTER_BYTES || bytes > MAX_DOCUMENT {
                break;
            }
            group.reads_documents = reads_documents;
            group.by_key.insert(hash_key(&member.key), member.first);
            group.members.push(member);
        }
        group
    }

    /// None if `statement` cannot be the next member.
    fn member(&self, statement: &'s Statement<'s>, foresees_misses: bool) -> Option<Member<'a, 's>> {
        let (cx, filter, query) = (self.cx, statement.filter, statement.query());
        let value = |field: &&str| demanded(cx, filter, field).filter(|value| keeps(statement, field, *value));
        let key: Key = self.fields.iter().map(value).collect::<Option<_>>()?;
        let (plan, selector) = (UpdatePlan::new(cx, statement), query.selector(cx.routing));
        let has_only_values = || filter.values().all(|value| value.as_doc().is_none_or(|doc| doc.iter().count() < 2));
        let (is_bare, is_point) = (filter.iter().count() == key.len() && has_only_values(), selector.is_point);
        let goes_alone = statement.multi
            || statement.fields.has("collation")
            || statement.matches_by_chance()
            || (query.is_ordered() && !is_point)
            || plan.erases_versions
            || !plan.record_holders.is_empty()
            // A transaction reads by the key alone, and a statement that then misses must need nothing more.
            || (cx.in_transaction && !is_bare && (!is_point || statement.upsert));
        let is_strict = plan.writes.needs_prediction(cx)
            || (statement.upsert && (cx.places_by_time() || cx.layout().rule.computes_expiry()));
        let first = self.by_key.get(&hash_key(&key)).copied().unwrap_or(self.members.len());
        // A statement with the key of an earlier one is sure to find the same document only if they are this alike.
        let follows = |other: &Member| {
            compare_keys(&other.key, &key).is_eq()
                && (other.is_bare && is_bare && !other.is_strict && !is_strict && !statement.is_delete())
                && (other.statement.upsert, other.writes_time) == (statement.upsert, plan.writes.time)
        };
        if goes_alone || !self.members.get(first).is_none_or(follows) {
            return None;
        }
        // A transaction probes the open period too, where an upsert's own match must not be taken for a duplicate.
        let reads_open =
            is_strict || cx.places_by_time() || if statement.upsert { cx.in_transaction } else { foresees_misses };
        let mut periods = cx.routing.candidates(&selector);
        periods.retain(|period| period.is_closed() || reads_open);
        let (writes_time, roll) = (plan.writes.time, plan.roll);
        Some(Member { statement, key, first, is_bare, is_point, writes_time, is_strict, reads_open, periods, roll })
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The rolls that its statements call for, wherever they go.
    pub fn rolls(&self) -> impl Iterator<Item = Roll> {
        self.members.iter().filter_map(|member| member.roll)
    }

    /// Whether a document may have to move, unless its period is one in which it `stays`.
    pub fn may_move(&self, stays: impl Fn(&Period) -> bool) -> bool {
        let may_leave = |member: &Member, period: &Period| member.is_strict || (member.writes_time && !stays(period));
        self.members.iter().any(|member| member.periods.iter().any(|p| p.is_closed() && may_leave(member, p)))
    }

    fn most_rows(&self) -> usize {
        if self.reads_documents { MOST_DOCUMENTS } else { MOST_KEYS }
    }

    /// A `find` for each period that must be read, the oldest first, so that no document can move past them all.
    pub fn finds(&self) -> Vec<(&'a Period, DocBuf)> {
        let (cx, mut asking) = (self.cx, BTreeMap::<_, Vec<_>>::new());
        for (_, member) in self.members.iter().enumerate().filter(|(at, member)| member.first == *at) {
            member
                .periods
                .iter()
                .for_each(|period| asking.entry(cx.layout().position(period)).or_default().push(member));
        }
        let find = |(position, members): (usize, Vec<&Member>)| {
            let among = |at: usize| doc! { "$in": members.iter().map(|one| Sought(one.key[at])).collect::<ArrayBuf>() };
            let keys: DocBuf = self.fields.iter().enumerate().map(|(at, field)| (field, among(at))).collect();
            // An invalid filter would abort a transaction, and nothing would tell whose it was.
            let clause = |member: &&Member| match cx.in_transaction {
                true => self.fields.iter().zip(&member.key).map(|(field, v)| (field, doc! { "$eq": v })).collect(),
                false => member.statement.filter.to_buf(),
            };
            let is_wider = self.fields.len() > 1 || members.iter().any(|member| !member.is_bare);
            let any = is_wider.then(|| doc! { "$or": members.iter().map(clause).collect::<ArrayBuf>() });
            let period = &cx.layout().periods[position];
            let find = doc! {
                "find": &period.name,
                "filter": cx.routing.live(period, both(keys.as_doc(), any.as_ref().map(DocBuf::as_doc)).as_doc()),
                "projection": (!self.reads_documents).then(|| path::projection(self.fields.iter().copied())),
                "limit": self.most_rows(),
                "batchSize": self.most_rows() + 1,
                "let": members[0].statement.options.get("let").filter(|_| !cx.in_transaction),
            };
            (period, find)
        };
        asking.into_iter().map(find).collect()
    }

    /// The routes of as many of the first members as `read` tells enough of. A document whose time changes `stays` in
    /// some periods.
    pub fn routes<'d>(&self, read: &[Rows<'a, 'd>], stays: impl Fn(&Period) -> bool) -> Vec<Route<'a, 'd>> {
        let (mut found, mut unsure) = (vec![None; self.members.len()], Vec::new());
        for Rows { period, rows, has_more } in read {
            let mut is_sure = !has_more && rows.values().count() < self.most_rows();
            for row in rows.docs() {
                // A row with an array can match several keys.
                let value = |field: &&str| path::sole(row, field.as_bytes()).filter(|value| value.tag != Tag::Array);
                let key: Option<Key> = self.fields.iter().map(value).collect();
                is_sure &= key.is_some();
                let owner = key.and_then(|key| {
                    self.by_key.get(&hash_key(&key)).filter(|at| compare_keys(&self.members[**at].key, &key).is_eq())
                });
                if let Some(at) = owner {
                    found[*at].get_or_insert((*period, row));
                }
            }
            unsure.extend((!is_sure).then_some(&period.name));
        }
        let (mut routes, mut moved) = (Vec::<Route>::new(), 0);
        for member in &self.members {
            // The first statement with this key may take the document to the open period.
            let earlier = routes.get(member.first);
            let route = match found[member.first] {
                Some((period, row)) => self.to_match(member, earlier.map_or(period, |first| first.period), row, &stays),
                None if member.periods.iter().any(|period| unsure.contains(&&period.name)) => None,
                None => self.without_match(member),
            };
            let Some(route) = route.filter(|route| earlier.is_none() || route.moves.is_none()) else { break };
            moved += route.moves.map_or(0, |(_, doc)| doc.bytes().len());
            if moved > MOVED_BYTES {
                break;
            }
            routes.push(route);
        }
        routes
    }

    /// For a member whose match `row` is in `period`.
    fn to_match<'d>(
        &self,
        Member { statement, is_point, writes_time, is_strict, .. }: &Member,
        period: &'a Period,
        row: Doc<'d>,
        stays: &impl Fn(&Period) -> bool,
    ) -> Option<Route<'a, 'd>> {
        let cx = self.cx;
        // In a transaction's snapshot, no other document can have a unique key.
        let expects =
            if cx.in_transaction && *is_point && !statement.upsert { Expects::Anything } else { Expects::Match };
        let route = |period, filter: Doc| {
            Route::new(
                period,
                statement.entry_in(cx.layout(), period, cx.routing.live(period, filter).as_doc(), false),
                expects,
            )
        };
        if !(*writes_time || *is_strict) {
            return Some(route(period, statement.filter));
        }
        let prediction = Prediction::of_update(cx, statement, period, row);
        let (after, guard) = match &prediction {
            Prediction::Unneeded => (None, None),
            Prediction::Literal { after, guard } => (Some(after.as_doc()), Some(guard.as_doc())),
            _ => return None,
        };
        let filter = both(statement.pinned_to(row.get("_id")).as_doc(), guard);
        let plan = DocumentPlan::new(cx, statement, period, row, &prediction, after);
        let route = match plan.relocation {
            Relocation::None => route(period, filter.as_doc()),
            Relocation::MoveIfPossible if stays(period) => route(period, filter.as_doc()),
            Relocation::UnboundTimes => Route { unbounds_times: true, ..route(period, filter.as_doc()) },
            Relocation::Move | Relocation::MoveIfPossible if !cx.in_transaction => {
                Route { moves: Some((period, row)), ..route(cx.layout().open(), filter.as_doc()) }
            }
            _ => return None,
        };
        Some(Route { claims: after.filter(|_| plan.probes_keys).map(|after| after.without(&["_id"])), ..route })
    }

    fn without_match<'d>(&self, Member { statement, is_strict, reads_open, .. }: &Member) -> Option<Route<'a, 'd>> {
        let (cx, open) = (self.cx, self.cx.layout().open());
        let entry = |is_missed: bool| {
            let filter = if is_missed { seeding(statement.filter) } else { cx.routing.live(open, statement.filter) };
            statement.entry(filter.as_doc(), statement.upsert)
        };
        if !statement.upsert {
            // Beside another statement, a retry of this one must be told from a match of that one.
            let is_told = *reads_open && cx.can.lists_retried_statements();
            return Some(Route::new(
                open,
                entry(*reads_open),
                if is_told { Expects::Nothing } else { Expects::Anything },
            ));
        }
        let UpsertPlan { target, prediction } = UpsertPlan::new(cx, statement);
        let claims = match prediction {
            Prediction::Unneeded => None,
            Prediction::Literal { after, .. } if !cx.places_by_time() => Some(after),
            _ => return None,
        };
        Some(Route { roll: target.roll, claims, ..Route::new(target.period, entry(*is_strict), Expects::Anything) })
    }
}
