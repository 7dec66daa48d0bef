//! Uniqueness across periods: who holds a key, and clearing expired holders out of its way.
//!
//! Closed periods gain no keys, so one that is free there stays free, and the open period's own
//! index settles every race.

use std::collections::{BTreeMap, HashMap};

use super::{
    Attempt,
    scout::SCOUTED,
    writer::{Writer, for_statement},
};
use crate::{
    array, doc,
    exec::cursor::{drain, on_rows},
    model::{Key, Period, Placement, UniqueIndex, collation_or_simple, compare_keys},
    plan::{Claim, Wanted},
    sabotage,
    value::{Doc, DocBuf, Value, compare, filter::both, path},
};

/// Keys asked for in one command.
const CHUNK: usize = 1000;
const SORT_KEY: &str = crate::plan::read::Order::KEY;

/// A live document holds a key that another wants.
pub struct Conflict<'d> {
    /// The index's place among the unique ones. The server reports the first that is violated.
    pub rank: usize,
    key: Key<'d>,
    /// Where the holder is.
    pub period: String,
}

/// A period, and the keys to look for in it.
type Asked<'p, 'k, 'd> = (&'p Period, Vec<&'k Claim<'d>>);

/// By the place of the document that wants the key.
pub type Conflicts<'d> = BTreeMap<usize, Conflict<'d>>;

impl<'w> Writer<'w, '_> {
    /// The periods whose keys the index of `home` does not guard. A transaction does not survive a
    /// duplicate key, so it must also find the expired holders in `home` beforehand.
    pub fn rivals(&self, home: &'w Period) -> Vec<&'w Period> {
        self.rivals_among(self.routing().layout.periods.iter(), home).collect()
    }

    pub fn has_rivals(&self, home: &'w Period) -> bool {
        self.rivals_among(self.routing().layout.periods.iter().rev(), home).next().is_some()
    }

    fn rivals_among(
        &self,
        periods: impl Iterator<Item = &'w Period>,
        home: &'w Period,
    ) -> impl Iterator<Item = &'w Period> {
        let routing = self.routing();
        let is_guarded = routing.layout.rule.placement == Placement::Current && !sabotage::removes("probe");
        let closed = periods.filter(move |period| is_guarded && period.is_closed() && routing.may_hold_live(period));
        closed.chain((self.in_transaction() && routing.expired(home).is_some()).then_some(home))
    }

    /// The rivals of `home` that may hold a key of `docs`. Where `_id` is the only key and it rises, there are none.
    fn rivals_for(&self, docs: &[Doc], home: &'w Period) -> Vec<&'w Period> {
        let (routing, template) = (self.routing(), &self.routing().layout.template);
        let ids = || docs.iter().filter_map(|doc| doc.get("_id"));
        let near = (template.unique().len() == 1 && template.collation().is_none()).then(|| {
            let by_value = |a: &Value, b: &Value| compare(*a, *b);
            routing.between(b"_id", ids().min_by(by_value), ids().max_by(by_value))
        });
        near.flatten().map_or_else(|| self.rivals(home), |near| self.rivals_among(near, home).collect())
    }

    /// Whether the zones alone show that no rival of `home` holds a key of `doc`.
    pub fn is_free(&self, doc: Doc, home: &'w Period) -> bool {
        let (routing, rivals) = (self.routing(), self.rivals_for(&[doc], home));
        routing.layout.template.unique().iter().all(|index| {
            let wanted = Wanted::new(routing, index, &[doc]);
            rivals.iter().all(|period| wanted.within(period).next().is_none())
        })
    }

    /// The conflict that the server would report for each of `docs` that has one with a rival of
    /// `home`. `own` is the `_id` of the document being updated, which is no rival to itself.
    pub async fn conflicts<'d>(
        &mut self,
        docs: &[Doc<'d>],
        home: &'w Period,
        own: Option<Value<'_>>,
    ) -> Attempt<Conflicts<'d>> {
        let mut conflicts = Conflicts::new();
        self.probe(docs, &self.rivals_for(docs, home), own, &mut conflicts).await?;
        if !self.in_transaction() && conflicts.values().any(|conflict| conflict.rank > 0) {
            // The open period may hold a key that the server would have tried first.
            let mut nearer = Conflicts::new();
            self.probe(docs, &[home], own, &mut nearer).await?;
            for (at, conflict) in nearer {
                if conflicts.contains_key(&at) {
                    self.keep_first(&mut conflicts, at, conflict);
                }
            }
        }
        Ok(conflicts)
    }

    fn keep_first<'d>(&self, conflicts: &mut Conflicts<'d>, at: usize, new: Conflict<'d>) {
        let index = &self.routing().layout.template.unique()[new.rank];
        if conflicts
            .get(&at)
            .is_none_or(|old| new.rank.cmp(&old.rank).then_with(|| index.order(&new.key, &old.key)).is_lt())
        {
            conflicts.insert(at, new);
        }
    }

    /// Looks for the keys of `docs` in `periods`. Expired holders are deleted.
    pub async fn probe<'d>(
        &mut self,
        docs: &[Doc<'d>],
        periods: &[&Period],
        own: Option<Value<'_>>,
        conflicts: &mut Conflicts<'d>,
    ) -> Attempt<()> {
        let routing = self.routing();
        for (rank, index) in routing
            .layout
            .template
            .unique()
            .iter()
            .enumerate()
            .skip(usize::from(own.is_some()))
            .filter(|_| !periods.is_empty())
        {
            let wanted = Wanted::new(routing, index, docs);
            let asked = periods.iter().map(|period| (*period, wanted.within(period).collect::<Vec<_>>()));
            let mut asked: Vec<_> = asked.filter(|(_, here)| !here.is_empty()).collect();
            if asked.len() >= *SCOUTED.start() {
                asked = Box::pin(self.with_holders(index, asked)).await?;
            }
            for (period, here) in asked {
                for chunk in here.chunks(CHUNK) {
                    for (key, at) in Box::pin(self.held(period, index, chunk, own)).await? {
                        if Box::pin(self.satisfies(docs[*at], index.partial(), index.collation())).await? {
                            self.keep_first(
                                conflicts,
                                *at,
                                Conflict { rank, key: key.clone(), period: period.name.clone() },
                            );
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// `asked` without the periods that are known to hold none of their keys. Most hold none.
    async fn with_holders<'p, 'k, 'd>(
        &mut self,
        index: &UniqueIndex,
        asked: Vec<Asked<'p, 'k, 'd>>,
    ) -> Attempt<Vec<Asked<'p, 'k, 'd>>> {
        let mut kept = Vec::new();
        for some in asked.chunks(*SCOUTED.end()) {
            match self.scout_holders(index, some).await? {
                Some(places) => kept.extend(places.into_iter().map(|place| some[place].clone())),
                None => kept.extend_from_slice(some),
            }
        }
        Ok(kept)
    }

    /// The places of those `asked` that hold one of their keys, if one read can tell.
    async fn scout_holders(&mut self, index: &UniqueIndex, asked: &[Asked<'_, '_, '_>]) -> Attempt<Option<Vec<usize>>> {
        let periods: Vec<_> = asked.iter().map(|(period, _)| *period).collect();
        // A holder can move to a period that is not closed, after the read and before the probe.
        let are_closed = periods.iter().all(|period| period.is_closed());
        if !are_closed || asked.iter().map(|(_, here)| here.len()).sum::<usize>() > CHUNK {
            return Ok(None);
        }
        let filters: HashMap<_, _> =
            asked.iter().map(|(period, here)| (&period.name, index.holders_of(&keys_of(here)))).collect();
        if !self.can_scout(periods.len(), filters.values().map(DocBuf::size).sum()) {
            return Ok(None);
        }
        metrics::counter!("mongoroll_probes_total").increment(1);
        let options = doc! { "collation": collation_of(index) };
        self.scout(&periods, |period| filters[&period.name].clone(), options.as_doc(), false).await
    }

    /// Those of `wanted` that a live document of `period` holds.
    async fn held<'k, 'd>(
        &mut self,
        period: &Period,
        index: &UniqueIndex,
        wanted: &[&'k Claim<'d>],
        own: Option<Value<'_>>,
    ) -> Attempt<Vec<&'k Claim<'d>>> {
        let holders = self.holders(period, index, &keys_of(wanted), own).await?;
        let mut taken: Vec<_> = holders.iter().flat_map(|holder| index.keys(holder.as_doc())).collect();
        taken.sort_by(compare_keys);
        let mut held = Vec::new();
        for entry @ (key, _) in wanted.iter().copied().filter(|_| !taken.is_empty()) {
            let mut is_held = taken.binary_search_by(|other| compare_keys(other, key)).is_ok();
            if !is_held && index.collation().is_some() {
                // Only the server knows which strings a collation makes equal.
                let holders = self.holders(period, index, &[key], own).await?;
                is_held = holders
                    .iter()
                    .flat_map(|holder| index.keys(holder.as_doc()))
                    .any(|other| index.may_equal(key, &other));
            }
            held.extend(is_held.then_some(entry));
        }
        Ok(held)
    }

    /// The live document of `period` that has the key of `conflict`.
    pub async fn holder_in(&mut self, period: &Period, conflict: &Conflict<'_>) -> Attempt<Option<DocBuf>> {
        let index = &self.routing().layout.template.unique()[conflict.rank];
        let holds = |holder: &DocBuf| index.keys(holder.as_doc()).iter().any(|key| index.may_equal(key, &conflict.key));
        Ok(self.holders(period, index, &[&conflict.key], None).await?.into_iter().find(holds))
    }

    async fn holders(
        &mut self,
        period: &Period,
        index: &UniqueIndex,
        keys: &[&Key<'_>],
        own: Option<Value<'_>>,
    ) -> Attempt<Vec<DocBuf>> {
        metrics::counter!("mongoroll_probes_total").increment(1);
        let (routing, rule) = (self.routing(), &self.routing().layout.rule);
        // An old version in a closed period is in no key's way, and stays.
        let is_current = (rule.lineage && period.is_closed()).then(|| doc! { "$nor": array![rule.old_versions()] });
        let filter = both(index.holders_of(keys).as_doc(), is_current.as_ref().map(DocBuf::as_doc));
        let paths = index.fields.iter().map(String::as_str).chain(rule.expiry_paths());
        let find = doc! {
            "find": &period.name,
            "filter": &filter,
            "projection": path::projection(paths),
            "collation": collation_of(index),
            "batchSize": CHUNK + 1,
        };
        let mut holders = drain(&mut self.call.exchange, find.clone()).await.map_err(for_statement)?;
        if holders.iter().any(|holder| !routing.is_live(period, holder.as_doc())) {
            self.remove_expired(period, filter.as_doc(), collation_of(index), self.in_transaction()).await?;
            // One may have had its time extended in between.
            holders = drain(&mut self.call.exchange, find).await.map_err(for_statement)?;
            holders.retain(|holder| routing.is_live(period, holder.as_doc()));
        }
        holders.retain(|holder| !holder.as_doc().get("_id").zip(own).is_some_and(|(id, own)| compare(id, own).is_eq()));
        Ok(holders)
    }

    /// What the server makes of `doc` with `stages`.
    pub async fn evaluate(&mut self, doc: Doc<'_>, stages: Doc<'_>, arguments: DocBuf) -> Attempt<Option<DocBuf>> {
        let layout = &self.routing().layout;
        let (collection, stages) =
            on_rows(&mut self.call.exchange, layout, &array![doc], stages).await.map_err(for_statement)?;
        let command = doc! { "aggregate": collection, "pipeline": stages, "cursor": doc! {} };
        Ok(drain(&mut self.call.exchange, command.and(arguments.as_doc())).await.map_err(for_statement)?.pop())
    }

    /// Whether `doc` matches `filter`, if there is one.
    pub async fn satisfies(
        &mut self,
        doc: Doc<'_>,
        filter: Option<Doc<'_>>,
        collation: Option<Doc<'_>>,
    ) -> Attempt<bool> {
        let Some(filter) = filter else { return Ok(true) };
        let stages = array![doc! { "$match": filter }, doc! { "$count": "n" }];
        Ok(self.evaluate(doc, stages.as_doc(), doc! { "collation": collation_or_simple(collation) }).await?.is_some())
    }

    /// The write error for a conflict.
    pub async fn duplicate(&mut self, conflict: &Conflict<'_>) -> Attempt<DocBuf> {
        let layout = &self.routing().layout;
        let index = &layout.template.unique()[conflict.rank];
        let mut holders = Vec::new();
        if index.collation().is_some() && self.call.exchange.can().has_sort_keys() {
            // The server reports strings by their collation keys, which are also the holder's sort keys.
            let find = doc! {
                "find": &conflict.period,
                "filter": index.holders_of(&[&conflict.key]),
                "sort": index.spec().get("key"),
                "projection": doc! { SORT_KEY: doc! { "$meta": "sortKey" } },
                "collation": index.collation(),
                "limit": 1,
            };
            holders = drain(&mut self.call.exchange, find).await.map_err(for_statement)?;
        }
        let holder = holders.first().map(DocBuf::as_doc).filter(|holder| index.keys(*holder).len() == 1);
        let collated = holder.map(|holder| holder.array(SORT_KEY).values().collect::<Key>());
        let error = index.duplicate(
            layout.namespace.as_str(),
            collated.as_ref().unwrap_or(&conflict.key),
            collated.is_some(),
            self.call.exchange.can().names_collation_keys(),
        );
        if self.call.exchange.can().encodes_collation_keys() {
            return Ok(error);
        }
        let keys: DocBuf = index.fields.iter().zip(collated.as_ref().unwrap_or(&conflict.key)).collect();
        Ok(error.as_doc().without(&["hexEncoded", "collation"]).as_doc().set("keyValue", keys))
    }

    /// Deletes the expired holders in `period` of the keys of `docs`. Says whether there were any.
    pub async fn evict_for(&mut self, period: &Period, docs: &[Doc<'_>]) -> Attempt<bool> {
        let (routing, mut evicted) = (self.routing(), false);
        for index in routing.layout.template.unique() {
            let wanted = Wanted::new(routing, index, docs);
            let keys: Vec<_> = wanted.within(period).map(|(key, _)| key).collect();
            for chunk in keys.chunks(CHUNK) {
                evicted |= self.evict(period, index.holders_of(chunk).as_doc(), collation_of(index)).await?;
            }
        }
        Ok(evicted)
    }

    /// Deletes the expired holder in `period` of the key in a duplicate-key `error`, if there is one.
    pub async fn evict_named(&mut self, period: &Period, error: Doc<'_>) -> Attempt<bool> {
        // Where the key cannot be searched for, all that has expired goes.
        self.evict(period, holders_named(error).unwrap_or_default().as_doc(), collation_or_simple(None)).await
    }

    /// Whether the key in a duplicate-key `error` is known to have no live holder in `period`.
    pub async fn has_lost_holder(&mut self, period: &Period, error: Doc<'_>) -> Attempt<bool> {
        let Some(holders) = holders_named(error) else { return Ok(false) };
        let find = doc! { "find": &period.name, "filter": self.routing().live(period, holders.as_doc()), "projection": doc! { "_id": 1 }, "limit": 1 };
        Ok(drain(&mut self.call.exchange, find).await.map_err(for_statement)?.is_empty())
    }

    /// Runs outside the client's transaction, which the duplicate key has ended.
    async fn evict(&mut self, period: &Period, filter: Doc<'_>, collation: DocBuf) -> Attempt<bool> {
        Ok(self.routing().expired(period).is_some() && self.remove_expired(period, filter, collation, false).await?)
    }
}

/// A filter for the holders of the key in a duplicate-key error, unless that is a collation key or is not told.
fn holders_named(error: Doc) -> Option<DocBuf> {
    let index = UniqueIndex::new(doc! { "key": error.get("keyPattern") }.as_doc());
    let key: Key = error.doc("keyValue")?.values().collect();
    let is_collated = error.str("errmsg").is_some_and(|message| message.contains(" collation: "));
    (!key.is_empty() && key.len() == index.fields.len() && !is_collated).then(|| index.holders_of(&[&key]))
}

fn keys_of<'k, 'd>(claims: &[&'k Claim<'d>]) -> Vec<&'k Key<'d>> {
    claims.iter().map(|(key, _)| key).collect()
}

fn collation_of(index: &UniqueIndex) -> DocBuf {
    collation_or_simple(index.collation())
}
