//! `$group`, `$bucket` and `$count` in two steps: in each period, and then over the periods' rows.

use super::{
    InputOrder,
    accumulator::{Accumulator, Kind, Take},
    is_field_name, parts, removing,
};
use crate::{
    array, doc,
    upstream::Capabilities,
    value::{ArrayBuf, Doc, DocBuf, Tag, Value},
};

/// If `stage` counts its input: the other fields of its one row, and the name of the count.
pub fn counter(stage: Doc) -> Option<(DocBuf, Vec<u8>)> {
    match parts(stage) {
        (b"$count", name) if name.tag == Tag::String && is_field_name(name.text()) => {
            Some((DocBuf::new(), name.text().to_vec()))
        }
        (b"$group", group) => match group.as_doc()?.iter().collect::<Vec<_>>()[..] {
            [(b"_id", id), (field, sum)] if matches!(id.tag, Tag::Null | Tag::Int32) && is_field_name(field) => {
                (sum.as_doc()? == doc! { "$sum": 1 }.as_doc()).then(|| (doc! { "_id": id }, field.to_vec()))
            }
            _ => None,
        },
        _ => None,
    }
}

/// How the rows that the periods give for one `_id` become that group's row.
#[derive(Clone, Debug, PartialEq)]
pub struct Grouping {
    pub accumulators: Vec<Accumulator>,
}

impl Grouping {
    /// For a stage that groups: the stage for each period, the grouping of their rows, and the stage that must follow
    /// that, if any. None if `stage` is another, or has an accumulator that cannot be combined.
    pub fn split(stage: Doc, order: InputOrder, can: &Capabilities) -> Option<(DocBuf, Self, Option<DocBuf>)> {
        let (name, spec) = parts(stage);
        let one = doc! { "$sum": 1 };
        let count = doc! { "count": &one };
        let group = |id: Value, outputs: Doc| {
            let (partial, grouping) = Self::of(outputs, order, can)?;
            Some((doc! { "$group": doc! { "_id": id }.and(partial.as_doc()) }, grouping))
        };
        let ((partial, grouping), after) = match name {
            b"$group" => {
                let spec = spec.as_doc().filter(|spec| spec.iter().filter(|(name, _)| *name == b"_id").count() == 1)?;
                (group(spec.get("_id")?, spec.without(&["_id"]).as_doc())?, None)
            }
            b"$count" if !can.gives_zero_counts() => {
                let (_, name) = counter(stage)?;
                (group(Value::NULL, doc! { name: one }.as_doc())?, Some(removing(["_id"])))
            }
            b"$sortByCount" if can.has_known_accumulators() => {
                // The server takes a path or an operator here, and no literal.
                let start = spec.as_str().map(str::as_bytes).or_else(|| Some(spec.as_doc()?.first()?.0));
                start.filter(|start| start.starts_with(b"$"))?;
                (group(spec, count.as_doc())?, Some(doc! { "$sort": doc! { "count": -1 } }))
            }
            b"$bucket" if can.has_known_accumulators() => {
                let spec = spec.as_doc()?;
                let outputs = spec.get("output").map_or(Some(count.as_doc()), Value::as_doc)?;
                let (partial, grouping) = Self::of(outputs, order, can)?;
                let bucket = doc! { "$bucket": spec.set("output", partial) };
                ((bucket, grouping), Some(doc! { "$sort": doc! { "_id": 1 } }))
            }
            _ => return None,
        };
        Some((partial, grouping, after))
    }

    /// The accumulators that each period runs for `outputs`, and their grouping.
    fn of(outputs: Doc, order: InputOrder, can: &Capabilities) -> Option<(DocBuf, Self)> {
        let mut partial = DocBuf::new();
        let split = |(name, spec): (_, Value)| Accumulator::split(name, spec.as_doc()?, order, can, &mut partial);
        let accumulators = outputs.iter().map(split).collect::<Option<_>>()?;
        Some((partial, Grouping { accumulators }))
    }

    pub fn holds_lists(&self) -> bool {
        self.accumulators.iter().any(Accumulator::holds_lists)
    }

    /// Whether a period's rows have a value for each of its documents.
    pub fn keeps_every_value(&self) -> bool {
        self.accumulators
            .iter()
            .any(|accumulator| matches!(accumulator.kind, Kind::Pick { take: Take::All | Take::AllMerged, .. }))
    }

    /// The stages by which the server combines the periods' rows.
    pub fn stages(&self) -> ArrayBuf {
        let all = &self.accumulators;
        let totals = all.iter().fold(doc! { "_id": "$_id" }, |totals, one| totals.and(one.totals().as_doc()));
        let results: DocBuf = all.iter().map(|accumulator| (&accumulator.name, accumulator.result())).collect();
        let counts = all.iter().filter_map(|accumulator| match &accumulator.kind {
            Kind::Average { count } => Some(count),
            _ => None,
        });
        let stages = array![
            doc! { "$group": totals },
            (!results.as_doc().is_empty()).then(|| doc! { "$addFields": &results }),
            counts.clone().next().map(|_| removing(counts)),
        ];
        let rankings = all.iter().filter_map(|accumulator| accumulator.ranking(all));
        rankings.fold(stages, |stages, ranking| stages.and(ranking.as_doc().values()))
    }
}
