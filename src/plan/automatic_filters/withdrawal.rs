//! Which automatic key filters the statements of a command could make wrong.

use std::collections::BTreeSet;

use crate::{
    model::{Layout, Period, Withdrawal, hash_key},
    plan::{Change, Routing, Statement, prune::is_plain},
    value::{Doc, Tag, Value, path},
};

/// What must be withdrawn from the `latest` layout, or already be so, when `statements` run under `routing`.
pub fn withdrawal_for(
    routing: &Routing,
    latest: &Layout,
    statements: &[Statement],
    in_transaction: bool,
) -> Option<Withdrawal> {
    let fields = latest.filter_fields();
    let fields = fields.listed.iter().chain(fields.eligible.iter().filter(|_| in_transaction));
    let mut filters = BTreeSet::new();
    for statement in statements {
        let mut reached = None;
        for field in fields.clone().filter(|field| statement.change.writes(field)) {
            let keys = if in_transaction { None } else { assigned_keys(statement.change, field) };
            for period in reached.get_or_insert_with(|| periods_reached(routing, latest, statement)).iter() {
                let is_at_risk = period.automatic_filter(field).map_or(in_transaction, |filter| {
                    let bits = filter.built().and_then(|filter| filter.bits.get()).zip(keys.as_ref());
                    !bits.is_some_and(|(bits, keys)| keys.iter().all(|key| bits.contains_hash(*key)))
                });
                filters.extend(is_at_risk.then_some((&period.name, field)));
            }
        }
    }
    let filters: Vec<_> = filters.into_iter().map(|(period, field)| (period.clone(), field.clone())).collect();
    (!filters.is_empty()).then_some(Withdrawal { filters, is_final: in_transaction })
}

/// The periods in which `statement` may change a document, as the `latest` layout lists them. Expired ones count too,
/// so that the answer does not depend on the clock.
fn periods_reached<'l>(routing: &Routing, latest: &'l Layout, statement: &Statement) -> Vec<&'l Period> {
    let listed = |period: &Period| {
        let in_place = latest.periods.get(routing.layout.position(period)).filter(|own| own.name == period.name);
        in_place.or_else(|| latest.period(&period.name))
    };
    let reached = routing.reached_by(&statement.query().selector(routing)).into_iter().filter_map(listed);
    reached.filter(|period| latest.takes_automatic_filters(period)).collect()
}

/// The hashes of all keys that `change` can give `field`, if it spells them out. A filter that passes them stays right,
/// as when a document is replaced by one with the same key.
fn assigned_keys(change: Change, field: &str) -> Option<Vec<u64>> {
    let mut values = Vec::new();
    match change {
        Change::Replace(doc) => path::visit(doc, field.as_bytes(), &mut |value| values.push(value)),
        Change::Operators(operators) => {
            for (operator, operands) in operators.iter().filter(|(operator, _)| *operator != b"$setOnInsert") {
                for (written, value) in operands.as_doc()?.iter() {
                    let renames = operator == b"$rename" && path::overlap(value.text(), field.as_bytes());
                    if !renames && !path::overlap(written, field.as_bytes()) {
                        continue;
                    }
                    // A write to a part of the field, or to one position of an array, leaves a value that is not known.
                    let below = match field.as_bytes().strip_prefix(written)? {
                        [] => None,
                        rest => Some(rest.strip_prefix(b".")?),
                    };
                    match operator {
                        b"$set" => visit_below(value, below, &mut |value| values.push(value)),
                        b"$unset" => {}
                        _ => return None,
                    }
                }
            }
        }
        Change::Pipeline(_) | Change::Delete => return None,
    }
    // The server puts the present in the place of an empty timestamp.
    let hash = |value: Value| (value.tag != Tag::Timestamp).then(|| hash_key(&[value]));
    values.into_iter().filter(|value| is_plain(*value)).map(hash).collect()
}

/// As [`path::visit`], for what is left of a path once it has reached `value`.
fn visit_below<'a>(value: Value<'a>, rest: Option<&[u8]>, each: &mut impl FnMut(Value<'a>)) {
    let elements = value.as_array().unwrap_or(Doc::EMPTY).values().chain([value]);
    match rest {
        None => elements.for_each(each),
        Some(rest) => elements.filter_map(Value::as_doc).for_each(|doc| path::visit(doc, rest, each)),
    }
}
