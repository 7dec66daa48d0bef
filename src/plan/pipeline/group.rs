//! `$group` and `$count` in two steps: in each period, and then over the periods' rows.

use super::{parts, removing};
use crate::{
    array, doc,
    value::{Doc, DocBuf, Tag, Value, filter::is_number_from},
};

/// Whether the server takes `name` for the result of an accumulator. A stage with another name is left to it whole.
fn is_field_name(name: &[u8]) -> bool {
    !name.is_empty() && name != b"_id" && !name.starts_with(b"$") && !name.contains(&b'.') && !name.contains(&0)
}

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

/// A `$group` for each period, and the stages that combine their rows, if every accumulator allows it.
pub fn partial_group(group: Doc) -> Option<(DocBuf, Vec<DocBuf>)> {
    let (mut partial, mut total) = (doc! { "_id": group.get("_id")? }, doc! { "_id": "$_id" });
    let (mut averages, mut counts) = (DocBuf::new(), Vec::new());
    for (at, (field, accumulator)) in group.iter().filter(|(field, _)| *field != b"_id").enumerate() {
        let field = str::from_utf8(field).ok().filter(|field| is_field_name(field.as_bytes()))?;
        let (own, accumulator) = (format!("${field}"), accumulator.as_doc()?);
        match parts(accumulator) {
            (operator @ (b"$sum" | b"$min" | b"$max" | b"$first" | b"$last" | b"$count"), _) => {
                partial.push(field, accumulator);
                total.push(field, doc! { (if operator == b"$count" { b"$sum" } else { operator }): &own });
            }
            (b"$avg", input) if input.tag != Tag::Array => {
                let name = format!("__mongoroll_count{at}");
                let count = format!("${name}");
                partial.push(field, doc! { "$sum": input });
                partial.push(&name, doc! { "$sum": doc! { "$cond": array![is_number_from(input, f64::NAN), 1, 0] } });
                total.extend([(field, doc! { "$sum": &own }), (&name, doc! { "$sum": &count })]);
                let mean = doc! { "$divide": array![&own, &count] };
                averages.push(field, doc! { "$cond": array![&count, mean, Value::NULL] });
                counts.push(name);
            }
            _ => return None,
        }
    }
    let mut stages = vec![doc! { "$group": total }];
    if !counts.is_empty() {
        stages.extend([doc! { "$addFields": averages }, removing(counts)]);
    }
    Some((doc! { "$group": partial }, stages))
}
