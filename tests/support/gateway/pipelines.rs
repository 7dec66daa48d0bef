//! The search for unsupported stages and operators, which passes over whatever is only data.

use mongoroll::value::{Doc, Value};

use super::refusal::{Objection, Verdict, require};
use super::tables::{self, Version, limit, lists};

pub fn fields(doc: Doc<'_>) -> impl Iterator<Item = (&str, Value<'_>)> {
    doc.iter().map(|(name, value)| (str::from_utf8(name).unwrap_or_default(), value))
}

/// The fields of a document or the elements of an array; nothing of any other value.
fn inside(value: Value<'_>) -> impl Iterator<Item = (&str, Value<'_>)> {
    fields(value.nested().unwrap_or(Doc::EMPTY))
}

pub fn check_pipeline(version: Version, pipeline: Value) -> Verdict {
    let stages: Vec<_> = inside(pipeline).flat_map(|(_, stage)| inside(stage)).collect();
    require(stages.len() <= limit::STAGES, "a pipeline of this length")?;
    if let [("$changeStream", _), rest @ ..] = &stages[..] {
        rest.iter().try_for_each(|(name, _)| require_stage(lists(tables::STREAM_STAGES, name), name))?;
    }
    stages.into_iter().try_for_each(|(name, argument)| check_stage(version, name, argument))
}

fn require_stage(is_supported: bool, name: &str) -> Verdict {
    if is_supported { Ok(()) } else { Err(Objection::Stage(name.into())) }
}

fn check_stage(version: Version, stage: &str, argument: Value) -> Verdict {
    require_stage(version.finds(tables::STAGES, stage) == Some(true), stage)?;
    let options = argument.as_doc().unwrap_or(Doc::EMPTY);
    match stage {
        "$match" => check_filter(version, argument),
        "$geoNear" => options.get("query").map_or(Ok(()), |query| check_filter(version, query)),
        "$facet" => options.values().try_for_each(|pipeline| check_pipeline(version, pipeline)),
        "$lookup" | "$unionWith" => {
            let has_variables = options.doc("let").is_some_and(|variables| !variables.is_empty());
            let is_correlated = has_variables || (options.has("localField") && options.has("pipeline"));
            let is_supported = !is_correlated || version.has(tables::CORRELATED_LOOKUP);
            require_stage(is_supported, "$lookup on multiple join conditions")?;
            options.get("let").map_or(Ok(()), |variables| check_expression(version, variables))?;
            options.get("pipeline").map_or(Ok(()), |pipeline| check_pipeline(version, pipeline))
        }
        "$changeStream" => {
            fields(options).try_for_each(|(name, _)| require(lists(tables::STREAM_OPTIONS, name), name))?;
            options.str("fullDocument").map_or(Ok(()), |how| require(matches!(how, "default" | "updateLookup"), how))
        }
        _ => check_expression(version, argument),
    }
}

/// Whether `filter` has only conditions for which the first query planner uses no index.
pub fn only_negates(filter: Doc) -> bool {
    let negates = |(name, condition): (&str, Value)| {
        let mut operators = inside(condition).map(|(operator, _)| operator).peekable();
        name == "$nor" || (operators.peek().is_some() && operators.all(|name| lists(tables::NEGATIONS, name)))
    };
    !filter.is_empty() && fields(filter).all(negates)
}

pub fn check_filter(version: Version, filter: Value) -> Verdict {
    inside(filter).try_for_each(|(name, operand)| match name {
        "$eq" | "$ne" | "$gt" | "$gte" | "$lt" | "$lte" | "$in" | "$nin" | "$jsonSchema" | "$comment" => Ok(()),
        "$expr" => check_expression(version, operand),
        "$all" => {
            let mut wanted = inside(operand).filter_map(|(_, element)| element.as_doc());
            require(!wanted.any(|element| element.has("$elemMatch")), "$elemMatch within $all")
        }
        _ => {
            require(!name.starts_with('$') || version.finds(tables::QUERY_OPERATORS, name) != Some(false), name)?;
            check_filter(version, operand)
        }
    })
}

pub fn check_expression(version: Version, expression: Value) -> Verdict {
    if let Some(path) = expression.as_str() {
        let variable = path.split('.').next().unwrap_or_default();
        return require(!lists(tables::MISSING_VARIABLES, variable), variable);
    }
    inside(expression).try_for_each(|(name, operand)| match name {
        "$literal" => Ok(()),
        "$meta" => require(operand.as_str() == Some(tables::METADATA), &format!("$meta {operand}")),
        _ if name.starts_with('$') && version.finds(tables::EXPRESSIONS, name) == Some(false) => {
            Err(Objection::Expression(name.into()))
        }
        _ => check_expression(version, operand),
    })
}
