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
    read::{CountPlan, Counting, FanOut, Gather, ReadPlan, Selection},
};
use crate::{
    doc,
    model::{Layout, Period},
    value::{Doc, DocBuf, Value},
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

/// The key of each of the plan's periods.
pub fn keys(
    routing: &Routing,
    context: Context,
    plan: &FanOut,
    reader: &Reader,
) -> Result<Vec<Result<Key, Uncached>>, Uncached> {
    let (layout, level) = (&routing.layout, reader.concern.str("level"));
    check_collection(layout, context)?;
    if context.in_transaction || !matches!(level, None | Some("local" | "available" | "majority")) {
        return Err("the read is in a transaction, or at a read concern that needs the documents themselves");
    }
    let mut bounds = Bounds::new(layout, plan.scan.arguments.as_doc());
    // Only an explained command still has these among its arguments.
    let arguments = plan.scan.arguments.as_doc().without(&["comment", "maxTimeMS"]);
    let command = command_without(&mut bounds, &plan.scan.selection)?.with("arguments", arguments);
    if !is_repeatable(command.as_doc().into()) {
        return Err("the result may depend on the time, the user, chance or another collection");
    }
    let shared = doc! {
        "command": command,
        "member": reader.member,
        "level": level,
        "term": reader.term as i64,
        "namespace": layout.namespace.as_str(),
        "dropped": layout.last_dropped,
        "marks": layout.marks_since,
        "options": &layout.template.options,
        "rule": format!("{:?}", layout.rule),
    };
    // Each part is BSON, and so states its own length.
    let hash = Sha256::new().chain_update(reader.user).chain_update(shared.as_doc().bytes());
    let shared = layout.template.indexes().fold(hash, |hash, index| hash.chain_update(index.bytes())).finalize();
    let key = |period: &Period| {
        check_period(routing, period)?;
        let own = doc! {
            "name": &period.name,
            "uuid": period.uuid,
            "closed": period.closed_at,
            "zone": period.zone_reset,
            "unrolled": period.last_unrolled,
            "unbounded": period.unbounded_since,
            "hidden": period.hidden_until,
            "expires": Horizon::of(routing, period).is_some(),
            "bounds": bounds.that_cut(routing, period),
        };
        Ok(Sha256::new().chain_update(shared).chain_update(own.as_doc().bytes()).finalize().into())
    };
    Ok(routing.periods(&plan.periods).into_iter().map(key).collect())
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

/// What each period is asked, with the bounds of its filter moved to `bounds`.
fn command_without<'a>(bounds: &mut Bounds<'a>, selection: &'a Selection) -> Result<DocBuf, Uncached> {
    let leaves_few = |stage: Doc| matches!(parts(stage).0, b"$group" | b"$count" | b"$facet" | b"$bucket" | b"$limit");
    match selection {
        Selection::Count(filter) => Ok(doc! { "count": bounds.take_from(filter.as_doc()) }),
        Selection::Size => Ok(doc! { "size": true }),
        Selection::Distinct(filter) => Ok(doc! { "distinct": bounds.take_from(filter.as_doc()) }),
        Selection::Pipeline(stages) if stages.as_doc().docs().any(leaves_few) => {
            let (mut command, mut leads) = (DocBuf::new(), true);
            for stage in stages.as_doc().values() {
                let filter = filter_in(stage).filter(|_| leads);
                leads = filter.is_some();
                match filter {
                    Some(filter) => command.push("filter", bounds.take_from(filter)),
                    None => command.push("stage", stage),
                }
            }
            Ok(command)
        }
        _ => Err("each period gives all its matches"),
    }
}

fn filter_in(stage: Value<'_>) -> Option<Doc<'_>> {
    super::pipeline::argument(stage.as_doc().as_ref(), "$match")
}
