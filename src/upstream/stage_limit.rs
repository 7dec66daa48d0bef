//! Keeping a pipeline within the server's limit on stages, which the proxy's own stages must not use up.

use crate::{
    array, doc,
    value::{
        ArrayBuf, Doc, DocBuf,
        stages::{from_rows, parts, read_metadata},
    },
};

/// No stage is smaller than `{$skip: 1}`.
const LEAST_STAGE_BYTES: usize = 16;

/// `command`, with the first stages of any pipeline that has more than `most` nested in a stage of their own, where as
/// many are allowed again. It stays as it is if it has a hint, which would not reach them there.
pub(super) fn within_stage_limit(command: DocBuf, most: usize) -> DocBuf {
    let fields = command.as_doc();
    if command.size() <= most * LEAST_STAGE_BYTES || fields.has("hint") {
        return command;
    }
    if let Some(explained) = fields.doc("explain") {
        return fields.set("explain", within_stage_limit(explained.to_buf(), most));
    }
    match fields.str("aggregate").and_then(|collection| shortened(collection, fields.array("pipeline"), most)) {
        Some(stages) => fields.set("pipeline", stages),
        None => command,
    }
}

/// `pipeline`, which runs on `collection`; none if it needs no change.
fn shortened(collection: &str, pipeline: Doc, most: usize) -> Option<ArrayBuf> {
    if pipeline.bytes().len() <= most * LEAST_STAGE_BYTES {
        return None;
    }
    let inner: Vec<_> = pipeline.docs().map(|stage| with_shortened_pipeline(stage, most)).collect();
    let stages = pipeline.docs().zip(&inner).map(|(stage, changed)| changed.as_ref().map_or(stage, DocBuf::as_doc));
    let stages: Vec<_> = stages.collect();
    // A row loses its metadata on the way out of a nested pipeline.
    if stages.len() <= most || read_metadata(&stages[most..]) {
        return inner.iter().any(Option::is_some).then(|| stages.iter().collect());
    }
    let mut fitted = ArrayBuf::default();
    for stage in stages {
        if fitted.len() == most {
            fitted = nested(collection, fitted);
        }
        fitted.push(stage);
    }
    Some(fitted)
}

/// A `$unionWith` or `$lookup` whose pipeline has been shortened. A `localField` filters what the first stage reads.
fn with_shortened_pipeline(stage: Doc, most: usize) -> Option<DocBuf> {
    let (name, options) = parts(stage);
    let options = options.as_doc().filter(|options| !options.has("localField"))?;
    let collection = match name {
        b"$unionWith" => options.str("coll")?,
        b"$lookup" => options.str("from")?,
        _ => return None,
    };
    Some(doc! { name: options.set("pipeline", shortened(collection, options.array("pipeline"), most)?) })
}

/// A few stages that give the rows of `stages`. Unlike `$unionWith` they run in a transaction, and the server never holds
/// the array of a `$lookup` that it unwinds at once.
fn nested(collection: &str, stages: ArrayBuf) -> ArrayBuf {
    from_rows(array![doc! { "$literal": doc! {} }]).and([
        doc! { "$lookup": doc! { "from": collection, "pipeline": stages, "as": "row" } },
        doc! { "$unwind": "$row" },
        doc! { "$replaceRoot": doc! { "newRoot": "$row" } },
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(stages: &ArrayBuf) -> DocBuf {
        doc! { "aggregate": "p0", "pipeline": stages }
    }

    /// The most stages in any one pipeline, and the number of `$skip`s in all.
    fn measure(pipeline: Doc) -> (usize, usize) {
        let inner = pipeline.docs().filter_map(|stage| parts(stage).1.as_doc()).map(|it| measure(it.array("pipeline")));
        let own = (pipeline.docs().count(), pipeline.docs().filter(|stage| stage.has("$skip")).count());
        inner.fold(own, |(most, skips), other| (most.max(other.0), skips + other.1))
    }

    #[test]
    fn only_a_pipeline_that_is_too_long_is_nested() {
        let skips = |count| (0..count).map(|_| doc! { "$skip": 1 }).collect::<ArrayBuf>();
        let inside = |stages| array![doc! { "$unionWith": doc! { "coll": "p1", "pipeline": stages } }];
        let score = doc! { "$sort": doc! { "score": doc! { "$meta": "textScore" } } };
        for (stages, most, expected) in [
            (skips(1001), 1000, (1000, 1001)),
            (skips(2500), 1000, (1000, 2500)),
            (inside(skips(1001)), 1000, (1000, 1001)),
            (skips(1000).with(score), 1000, (1001, 1000)),
            (skips(51), 50, (50, 51)),
            (inside(skips(500)), 50, (50, 500)),
        ] {
            let (fitted, explain) = (within_stage_limit(command(&stages), most), |command| doc! { "explain": command });
            assert_eq!(measure(fitted.as_doc().array("pipeline")), expected);
            assert_eq!(within_stage_limit(explain(command(&stages)), most), explain(fitted));
        }
        for same in [command(&skips(1000)), command(&skips(1001)).with("hint", "a")] {
            assert_eq!(within_stage_limit(same.clone(), 1000), same);
        }
    }
}
