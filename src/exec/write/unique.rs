//! Probes: asking periods who holds a unique key.

use super::{
    attempt::Attempt,
    eviction::Eviction,
    find,
    search::{SEARCHED, matching_periods, search_width},
    stop::Attempted,
};
use crate::{
    array, doc,
    model::{Key, Period, UniqueIndex, collation_or_simple, compare_keys},
    plan::{
        read::Order,
        unique::{Claim, Conflict, Conflicts, IndexProbe, probes_in},
    },
    value::{Doc, DocBuf, Value, compare, filter::both, path},
};

/// Keys asked for in one command.
const CHUNK: usize = 1000;

/// A period, and the keys to look for in it.
type Ask<'w, 'k, 'd> = (&'w Period, Vec<&'k Claim<'d>>);

/// The search for live documents that hold a key of `docs`. Expired holders are removed on the way.
pub struct KeyProbe<'p, 'd> {
    docs: &'p [Doc<'d>],
    /// The `_id` of the document being updated, which is in nobody's way by holding its own keys.
    own: Option<Value<'p>>,
}

impl<'p, 'd> KeyProbe<'p, 'd> {
    pub fn new(docs: &'p [Doc<'d>], own: Option<Value<'p>>) -> Self {
        KeyProbe { docs, own }
    }

    /// The conflict that the server would report on a plain collection, for each document that has one in `probes`.
    pub async fn before_writing<'w>(
        &self,
        attempt: &mut Attempt<'w, '_>,
        probes: &[IndexProbe<'w, 'd>],
        target: &'w Period,
    ) -> Attempted<Conflicts<'w, 'd>> {
        let mut conflicts = self.run(attempt, probes).await?;
        if !attempt.cx.in_transaction() && conflicts.values().any(|conflict| conflict.rank > 0) {
            // The target may hold a key that the server would have tried first.
            for (at, nearer) in self.run(attempt, &probes_in(attempt.cx.routing, self.docs, &[target])).await? {
                if conflicts.get(&at).is_some_and(|other| nearer.precedes(other, attempt.cx.layout().template.unique()))
                {
                    conflicts.insert(at, nearer);
                }
            }
        }
        Ok(conflicts)
    }

    pub async fn run<'w>(
        &self,
        attempt: &mut Attempt<'w, '_>,
        probes: &[IndexProbe<'w, 'd>],
    ) -> Attempted<Conflicts<'w, 'd>> {
        let (indexes, mut conflicts) = (attempt.cx.layout().template.unique(), Conflicts::new());
        // An update cannot change `_id`.
        for probe in probes.iter().skip_while(|probe| probe.rank == 0 && self.own.is_some()) {
            let index = &indexes[probe.rank];
            for (period, claims) in with_holders(attempt, index, probe.asks()).await? {
                for chunk in claims.chunks(CHUNK) {
                    for (key, at) in (Holders { period, index, own: self.own }).among(attempt, chunk).await? {
                        let conflict = Conflict { rank: probe.rank, key: key.clone(), period };
                        if find::satisfies(attempt, self.docs[*at], index.partial(), index.collation()).await?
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

    /// Removes the expired holders in `period`, and says whether there were any.
    pub async fn evict(&self, attempt: &mut Attempt<'_, '_>, period: &Period) -> Attempted<bool> {
        let mut evicted = false;
        for probe in probes_in(attempt.cx.routing, self.docs, &[period]) {
            let index = &attempt.cx.layout().template.unique()[probe.rank];
            for chunk in probe.asks()[0].1.chunks(CHUNK) {
                let (holders, collation) = (index.holders_of(&keys_of(chunk)), index.collation());
                evicted |=
                    Eviction { period, holders: holders.as_doc(), collation, within: false }.run(attempt).await?;
            }
        }
        Ok(evicted)
    }
}

/// `asks` without the periods that one read shows to hold none of their keys. Most hold none.
async fn with_holders<'w, 'k, 'd>(
    attempt: &mut Attempt<'w, '_>,
    index: &UniqueIndex,
    asks: Vec<Ask<'w, 'k, 'd>>,
) -> Attempted<Vec<Ask<'w, 'k, 'd>>> {
    let mut kept = Vec::new();
    for some in asks.chunks(*SEARCHED.end()) {
        // A holder can move to a period that is not closed, after the read and before the probe.
        let are_closed = some.iter().all(|(period, _)| period.is_closed());
        let (keys, mut matching) = (some.iter().map(|(_, claims)| claims.len()).sum::<usize>(), None);
        if are_closed && SEARCHED.contains(&some.len()) && keys <= CHUNK {
            let (periods, filters): (Vec<_>, Vec<_>) =
                some.iter().map(|(period, claims)| (*period, index.holders_of(&keys_of(claims)))).unzip();
            let options = doc! { "collation": collation_or_simple(index.collation()) };
            if search_width(attempt, options.as_doc(), filters.iter().map(DocBuf::size).max().unwrap_or(0))
                >= some.len()
            {
                metrics::counter!("mongoroll_probes_total").increment(1);
                matching = matching_periods(attempt, &periods, &filters, options.as_doc(), false).await?;
            }
        }
        kept.extend(matching.unwrap_or_else(|| (0..some.len()).collect()).into_iter().map(|at| some[at].clone()));
    }
    Ok(kept)
}

fn keys_of<'k, 'd>(claims: &[&'k Claim<'d>]) -> Vec<&'k Key<'d>> {
    claims.iter().map(|(key, _)| key).collect()
}

/// The live documents of one period, as one unique index sees them, other than the one whose `_id` is `own`.
#[derive(Clone, Copy)]
pub struct Holders<'h> {
    pub period: &'h Period,
    pub index: &'h UniqueIndex,
    pub own: Option<Value<'h>>,
}

impl Holders<'_> {
    /// The `_id` and keys of the document that holds `key`.
    pub async fn of(&self, attempt: &mut Attempt<'_, '_>, key: &Key<'_>) -> Attempted<Option<DocBuf>> {
        let holds =
            |holder: &DocBuf| self.index.keys(holder.as_doc()).iter().any(|other| self.index.may_equal(key, other));
        Ok(self.read(attempt, &[key]).await?.into_iter().find(holds))
    }

    /// Those of `claims` whose keys are held.
    async fn among<'k, 'd>(
        &self,
        attempt: &mut Attempt<'_, '_>,
        claims: &[&'k Claim<'d>],
    ) -> Attempted<Vec<&'k Claim<'d>>> {
        let holders = self.read(attempt, &keys_of(claims)).await?;
        let mut taken: Vec<_> = holders.iter().flat_map(|holder| self.index.keys(holder.as_doc())).collect();
        taken.sort_by(compare_keys);
        let mut held = Vec::new();
        for claim @ (key, _) in if taken.is_empty() { &[] } else { claims } {
            // Only the server knows which strings a collation makes equal.
            if taken.binary_search_by(|other| compare_keys(other, key)).is_ok()
                || (self.index.collation().is_some() && self.of(attempt, key).await?.is_some())
            {
                held.push(*claim);
            }
        }
        Ok(held)
    }

    /// Every holder of one of `keys`, and for odd keys a few other documents.
    async fn read(&self, attempt: &mut Attempt<'_, '_>, keys: &[&Key<'_>]) -> Attempted<Vec<DocBuf>> {
        metrics::counter!("mongoroll_probes_total").increment(1);
        let (Holders { period, index, own }, routing, rule) = (*self, attempt.cx.routing, &attempt.cx.layout().rule);
        // An old version in a closed period is in no key's way, and stays.
        let is_current = rule.old_versions().filter(|_| period.is_closed()).map(|old| doc! { "$nor": array![old] });
        let filter = both(index.holders_of(keys).as_doc(), is_current.as_ref().map(DocBuf::as_doc));
        let find = doc! {
            "find": &period.name,
            "filter": &filter,
            "projection": path::projection(index.fields.iter().map(String::as_str).chain(rule.expiry_paths())),
            "collation": collation_or_simple(index.collation()),
            "batchSize": CHUNK + 1,
        };
        let mut holders = find::rows(attempt, find.clone()).await?;
        if holders.iter().any(|holder| !routing.is_live(period, holder.as_doc())) {
            let within = attempt.cx.in_transaction();
            Box::pin(Eviction { period, holders: filter.as_doc(), collation: index.collation(), within }.run(attempt))
                .await?;
            // One may have had its time extended in between.
            holders = find::rows(attempt, find).await?;
        }
        let is_own = |holder: Doc| holder.get("_id").zip(own).is_some_and(|(id, own)| compare(id, own).is_eq());
        holders.retain(|holder| routing.is_live(period, holder.as_doc()) && !is_own(holder.as_doc()));
        Ok(holders)
    }
}

/// The write error that the server gives for such a conflict.
pub async fn duplicate_error(attempt: &mut Attempt<'_, '_>, conflict: &Conflict<'_, '_>) -> Attempted<DocBuf> {
    let (layout, can) = (attempt.cx.layout(), attempt.cx.can);
    let (index, mut holders) = (&layout.template.unique()[conflict.rank], Vec::new());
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
        holders = find::rows(attempt, find).await?;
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
