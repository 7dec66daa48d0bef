//! Which of a read's results may be cached, and under which keys.
//!
//! A key stands for "this command, run by this reader, on this period". It covers all that the result depends on but the
//! period's documents, for which the period's generation stands.

mod bounds;
mod horizon;
mod repeatable;
#[cfg(test)]
mod tests;

use sha2::{Digest, Sha256};

pub use self::horizon::Horizon;
use self::{bounds::Bounds, repeatable::is_repeatable};
use super::{
    Context, Routing,
    pipeline::parts,
    read::{CountPlan, Counting, FanOut, Gather, ReadPlan, Scan, Selection},
};
use crate::{
    doc,
    model::{Layout, Period},
    value::{ArrayBuf, Doc},
};

/// A cryptographic hash, so that no client can make up a command that has the key of another's.
pub type Key = [u8; 32];

/// Why a result is not cached, in the words of `explain`.
pub type Uncached = &'static str;

/// Who reads, and what that reader can see.
pub struct Reader<'a> {
    pub user: &'a [u8],
    pub member: &'a str,
    pub concern: Doc<'a>,
    /// The term of the proxy's lease. A rollback can undo changes of the layout, but it also ends the term.
    pub term: u64,
}

/// The part of `plan` that asks the cache, if it has one.
pub fn cached_part(plan: &ReadPlan) -> Option<&FanOut> {
    match plan {
        ReadPlan::Count(CountPlan { parts, method: Counting::Sum | Counting::AllLessExpired, .. })
        | ReadPlan::Top { parts, .. }
        | ReadPlan::Distinct { parts, .. }
        | ReadPlan::Gathered(Gather::Rows(parts), _) => Some(parts),
        ReadPlan::Gathered(Gather::Groups { parts, combine, .. }, _) if combine.reduces() => Some(parts),
        _ => None,
    }
}

/// One command of a read that asks the cache. Mostly a period gets one.
#[derive(Clone)]
pub struct Piece {
    /// The period's position in the layout.
    pub period: usize,
    /// What the period gets, if that is only a part of the plan's scan.
    pub scan: Option<Scan>,
    pub keys: Result<Keys, Uncached>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Keys {
    pub result: Key,
    /// The result is worth keeping once this one has come twice. All periods within a query's window share it.
    pub sighting: Key,
}

/// The pieces of `plan`, in the order of its rows.
pub fn pieces(routing: &Routing, context: Context, plan: &FanOut, reader: &Reader) -> Result<Vec<Piece>, Uncached> {
    let (layout, level) = (&routing.layout, reader.concern.str("level"));
    check_collection(layout, context)?;
    if context.in_transaction || !matches!(level, None | Some("local" | "available" | "majority")) {
        return Err("the read is in a transaction, or at a read concern that needs the documents themselves");
    }
    let setting = doc! {
        "member": reader.member,
        "level": level,
        "term": reader.term as i64,
        "namespace": layout.namespace.as_str(),
        "dropped": layout.last_dropped,
        "marks": layout.marks_since,
        "options": &layout.template.options,
        "indexes": layout.template.indexes().collect::<ArrayBuf>(),
        "rule": format!("{:?}", layout.rule),
    };
    // Each part is BSON, and so states its own length.
    let setting = Sha256::new().chain_update(reader.user).chain_update(setting.as_doc().bytes());
    let (whole, mut pieces) = (Query::new(layout, &plan.scan, &setting)?, Vec::new());
    for (&at, period) in plan.periods.iter().zip(routing.periods(&plan.periods)) {
        let keys = whole.keys(routing, period);
        let Some(parts) = keys.ok().and_then(|_| whole.bounds.split(routing, period)) else {
            pieces.push(Piece { period: at, scan: None, keys });
            continue;
        };
        for scan in parts {
            let keys = Query::new(layout, &scan, &setting)?.keys(routing, period);
            pieces.push(Piece { period: at, scan: Some(scan), keys });
        }
    }
    Ok(pieces)
}

/// A scan that may be cached.
struct Query<'a> {
    bounds: Bounds<'a>,
    /// The hash of all but its bounds.
    shape: Key,
}

impl<'a> Query<'a> {
    fn new(layout: &'a Layout, scan: &'a Scan, setting: &Sha256) -> Result<Self, Uncached> {
        let bounds = Bounds::of(layout, scan);
        let leaves_few = |stage| matches!(parts(stage).0, b"$group" | b"$count" | b"$facet" | b"$bucket" | b"$limit");
        let command = match &bounds.shape {
            Selection::Count(filter) => doc! { "count": filter },
            Selection::Size => doc! { "size": true },
            Selection::Distinct(filter) => doc! { "distinct": filter },
            Selection::Pipeline(stages) if stages.as_doc().docs().any(leaves_few) => doc! { "pipeline": stages },
            _ => return Err("each period gives all its matches"),
        };
        // Only an explained command still has these among its arguments.
        let command = command.with("arguments", scan.arguments.as_doc().without(&["comment", "maxTimeMS"]));
        if !is_repeatable(command.as_doc().into()) {
            return Err("the result may depend on the time, the user, chance or another collection");
        }
        Ok(Query { shape: setting.clone().chain_update(command.as_doc().bytes()).finalize().into(), bounds })
    }

    fn keys(&self, routing: &Routing, period: &Period) -> Result<Keys, Uncached> {
        check_period(routing, period)?;
        let expires = Horizon::of(routing, period).is_some();
        if expires && self.bounds.shape == Selection::Size && routing.layout.is_base(period) {
            return Err("the base's own TTL index may delete its expired documents");
        }
        let own = doc! {
            "name": &period.name,
            "uuid": period.uuid,
            "closed": period.closed_at,
            "zone": period.zone_reset,
            "unrolled": period.last_unrolled,
            "unbounded": period.unbounded_since,
            "hidden": period.hidden_until,
            "former": (!period.former_rules.is_empty()).then(|| format!("{:?}", period.former_rules)),
            "expires": expires,
            "bounds": self.bounds.that_cut(routing, period),
        };
        let result = Sha256::new().chain_update(self.shape).chain_update(own.as_doc().bytes()).finalize().into();
        Ok(Keys { result, sighting: if self.bounds.any_cuts(routing, period) { result } else { self.shape } })
    }
}

fn check_collection(layout: &Layout, context: Context) -> Result<(), Uncached> {
    Err(match () {
        _ if !context.can.shows_writes_in_order() => "on this kind of deployment a mark and its write can fail apart",
        _ if !layout.rule.closes_periods() => "no period of this collection closes",
        _ if !layout.may_be_cached() => "the catalog has format 1",
        _ if layout.altering.is_some() || layout.is_unrolling() || layout.mismatch.is_some() => {
            "the collection is being altered or unrolled, or needs a repair"
        }
        _ if layout.has_other_ttl() => "a TTL index deletes from the periods",
        _ => return Ok(()),
    })
}

fn check_period(routing: &Routing, period: &Period) -> Result<(), Uncached> {
    Err(match () {
        _ if !period.is_closed() => "it is open",
        // A period is measured only once the writes that took it for open have ended.
        _ if period.zone.is_none() || period.is_blocked() || !routing.trusts_zones => "it has not been measured yet",
        _ if period.late_writes_until > Some(routing.trusted_now()) => "a dead proxy's write may still reach it",
        _ => return Ok(()),
    })
}
