//! Probes: asking periods who holds a unique key.

use super::{Attempt, Attempted, Stop, find, removal::Eviction};
use crate::{
    array, doc,
    model::{Key, Period, UniqueIndex, collation_or_simple, compare_keys},
    plan::{Claim, Conflict, Conflicts, MOST_KEYS, MOST_SEARCHED, Probes, SearchPlan, probes_in, read::Order},
    value::{Doc, DocBuf, Value, compare, filter::both, path},
};

/// Periods, and the keys to look for in each.
type Asks<'w, 'k, 'd> = Vec<(&'w Period, Vec<&'k Claim<'d>>)>;

/// The search for live documents that hold a key of `docs`. Expired holders are removed on the way.
pub struct KeyProbe<'p, 'w, 'a, 'd> {
    pub attempt: &'p mut Attempt<'w, 'a>,
    pub docs: &'p [Doc<'d>],
    /// The `_id` of the document being updated, which is in nobody's way by holding its own keys.
    pub own: Option<Value<'p>>,
}

impl<'w, 'd> KeyProbe<'_, 'w, '_, 'd> {
    /// Fails the statement if its document has a conflict.
    pub async fn require_free(&mut self, probes: &Probes<'w, 'd>, target: &'w Period) -> Attempted<()> {
        let Some(conflict) = self.reported(probes, target).await?.remove(&0) else { return Ok(()) };
        Err(Stop::Failed(self.error(&conflict).await?))
    }

    /// For each document that has a conflict in `probes`, the one that a plain collection would report.
    pub async fn reported(&mut self, probes: &Probes<'w, 'd>, target: &'w Period) -> Attempted<Conflicts<'w, 'd>> {
        let (cx, mut conflicts) = (self.attempt.cx, self.run(probes).await?);
        if !cx.in_transaction && conflicts.values().any(|conflict| conflict.index_at > 0) {
            // The target may hold a key that the server would have tried first.
            for (at, nearer) in self.run_in(&[target]).await? {
                if conflicts.get(&at).is_some_and(|other| nearer.precedes(other, cx.layout().template.unique())) {
                    conflicts.insert(at, nearer);
                }
            }
        }
        Ok(conflicts)
    }

    pub async fn run_in(&mut self, periods: &[&'w Period]) -> Attempted<Conflicts<'w, 'd>> {
        self.run(&probes_in(self.attempt.cx.routing, self.docs, periods)).await
    }

    pub async fn run(&mut self, probes: &Probes<'w, 'd>) -> Attempted<Conflicts<'w, 'd>> {
        let (indexes, mut conflicts) = (self.attempt.cx.layout().template.unique(), Conflicts::new());
        // An update cannot change `_id`.
        let first_index = usize::from(self.own.is_some());
        for probe in probes.iter().filter(|probe| probe.index_at >= first_index) {
            let index = &indexes[probe.index_at];
            let asks = self.with_holders(index, probe.asks()).await?;
            let chunks =
                asks.iter().flat_map(|(period, claims)| claims.chunks(MOST_KEYS).map(|chunk| (*period, chunk)));
            for chunks in chunks.collect::<Vec<_>>().chunks(MOST_SEARCHED) {
                let keys: Vec<_> = chunks.iter().map(|(period, chunk)| (*period, keys_of(chunk))).collect();
                for (&(period, chunk), holders) in chunks.iter().zip(self.holders(index, &keys).await?) {
                    let mut taken: Vec<_> = holders.iter().flat_map(|holder| index.keys(holder.as_doc())).collect();
                    taken.sort_by(compare_keys);
                    for (key, at) in if taken.is_empty() { &[] } else { chunk } {
                        let conflict = Conflict { index_at: probe.index_at, key: key.clone(), period };
                        // Only the server knows which strings a collation makes equal.
                        let is_held = taken.binary_search_by(|other| compare_keys(other, key)).is_ok()
                            || (index.collation().is_some() && self.holder(&conflict).await?.is_some());
                        if is_held
                            && find::satisfies(self.attempt, self.docs[*at], index.partial(), index.collation()).await?
                            && conflicts.get(at).is_none_or(|other| conflict.precedes(other, indexes))
                        {
                            conflicts.insert(*at, conflict);
                        }
                    }
                }
            }
        }
        Ok(conflicts)
    }

    /// `asks` without the periods that one read shows to hold none of their keys. Most hold none.
    async fn with_holders<'k>(&mut self, index: &UniqueIndex, asks: Asks<'w, 'k, 'd>) -> Attempted<Asks<'w, 'k, 'd>> {
        let mut kept = Vec::new();
        for some in asks.chunks(MOST_SEARCHED) {
            let mut matching = None;
            if let Some(plan) = SearchPlan::for_keys(self.attempt.cx, index, some) {
                metrics::counter!("mongoroll_probes_total").increment(1);
                matching = find::matching_periods(self.attempt, plan).await?;
            }
            kept.extend(matching.unwrap_or_else(|| (0..some.len()).collect()).into_iter().map(|at| some[at].clone()));
        }
        Ok(kept)
    }

    /// The `_id` and keys of the document that holds the key of `conflict` in its period, if one does.
    pub async fn holder(&mut self, Conflict { index_at, key, period }: &Conflict<'_, '_>) -> Attempted<Option<DocBuf>> {
        let index = &self.attempt.cx.layout().template.unique()[*index_at];
        let holds = |holder: &DocBuf| index.keys(holder.as_doc()).iter().any(|other| index.may_equal(key, other));
        Ok(self.holders(index, &[(period, vec![key])]).await?.into_iter().flatten().find(holds))
    }

    /// For each period, every live holder of one of its keys, and for odd keys a few other documents. The periods are asked
    /// together.
    async fn holders(&mut self, index: &UniqueIndex, asks: &[(&Period, Vec<&Key<'_>>)]) -> Attempted<Vec<Vec<DocBuf>>> {
        metrics::counter!("mongoroll_probes_total").increment(asks.len() as u64);
        let (cx, rule, collation) = (self.attempt.cx, &self.attempt.cx.layout().rule, index.collation());
        let filter = |(period, keys): &(&Period, Vec<&Key>)| {
            // An old version in a closed period is in no key's way, and stays.
            let is_current = rule.old_versions().filter(|_| period.is_closed()).map(|old| doc! { "$nor": array![old] });
            both(index.holders_of(keys).as_doc(), is_current.as_ref().map(DocBuf::as_doc))
        };
        let find = |ask: &(&Period, Vec<&Key>)| {
            doc! {
                "find": &ask.0.name,
                "filter": filter(ask),
                "projection": path::projection(index.fields.iter().map(String::as_str).chain(cx.routing.expiry_paths(ask.0))),
                "collation": collation_or_simple(collation),
                "batchSize": MOST_KEYS + 1,
            }
        };
        let mut all = find::rows_of_each(self.attempt, asks.iter().map(find).collect()).await?;
        for (ask @ (period, _), holders) in asks.iter().zip(&mut all) {
            if holders.iter().any(|holder| !cx.routing.is_live(period, holder.as_doc())) {
                let eviction = Eviction { period, holders: filter(ask), collation, within: cx.in_transaction };
                Box::pin(eviction.run(self.attempt)).await?;
                // One may have had its time extended in between.
                *holders = find::rows(self.attempt, find(ask)).await?;
            }
            let is_own =
                |holder: Doc| holder.get("_id").zip(self.own).is_some_and(|(id, own)| compare(id, own).is_eq());
            holders.retain(|holder| cx.routing.is_live(period, holder.as_doc()) && !is_own(holder.as_doc()));
        }
        Ok(all)
    }

    /// Removes the expired holders in `period`, and says whether there were any.
    pub async fn evict(&mut self, period: &Period) -> Attempted<bool> {
        let (routing, mut evicted) = (self.attempt.cx.routing, false);
        for probe in probes_in(routing, self.docs, &[period]) {
            let index = &routing.layout.template.unique()[probe.index_at];
            for chunk in probe.asks()[0].1.chunks(MOST_KEYS) {
                let (holders, collation) = (index.holders_of(&keys_of(chunk)), index.collation());
                evicted |= Eviction { period, holders, collation, within: false }.run(self.attempt).await?;
            }
        }
        Ok(evicted)
    }

    /// The write error that the server gives for such a conflict.
    pub async fn error(&mut self, conflict: &Conflict<'_, '_>) -> Attempted<DocBuf> {
        let (layout, can) = (self.attempt.cx.layout(), self.attempt.cx.can);
        let (index, mut holders) = (&layout.template.unique()[conflict.index_at], Vec::new());
        if index.collation().is_some() && can.has_sort_keys() {
            // The server reports strings by their collation keys, which are also the holder's sort keys.
            let find = doc! {
                "find": &conflict.period.name,
                "filter": index.holders_of(&[&conflict.key]),
                "sort": index.spec().get("key"),
                "projection": doc! { (Order::KEY): doc! { "$meta": "sortKey" } },
                "collation": index.collation(),
                "limit": 1,
            };
            holders = find::rows(self.attempt, find).await?;
        }
        let holder = holders.first().map(DocBuf::as_doc).filter(|holder| index.keys(*holder).len() == 1);
        let collated = holder.map(|holder| holder.array(Order::KEY).values().collect::<Key>());
        let key = collated.as_ref().unwrap_or(&conflict.key);
        let error = index.duplicate(layout.namespace.as_str(), key, collated.is_some(), can.names_collation_keys());
        if can.encodes_collation_keys() {
            return Ok(error);
        }
        let values: DocBuf = index.fields.iter().zip(key).collect();
        Ok(error.as_doc().without(&["hexEncoded", "collation"]).as_doc().set("keyValue", values))
    }
}

fn keys_of<'k, 'd>(claims: &[&'k Claim<'d>]) -> Vec<&'k Key<'d>> {
    claims.iter().map(|(key, _)| key).collect()
}
