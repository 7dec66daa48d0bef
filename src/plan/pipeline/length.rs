//! Keeping a pipeline within the server's limit on stages, which the proxy's own stages must not use up.

use super::{from_rows, parts, read_metadata};
use crate::{
    array, doc,
    value::{ArrayBuf, Doc, DocBuf},
};

/// The most stages in one pipeline. Each pipeline within it may have as many again.
const MOST_STAGES: usize = 1000;
/// No stage is smaller than `{$skip: 1}`.
const LEAST_STAGE_BYTES: usize = 16;

/// `command`, with the first stages of any pipeline that is too long nested in a stage of their own. It stays as it is
/// if it has a hint, which would not reach them there.
pub fn within_stage_limit(command: DocBuf) -> DocBuf {
    let fields = command.as_doc();
    if command.size() <= MOST_STAGES * LEAST_STAGE_BYTES || fields.has("hint") {
        return command;
    }
    match fields.str("aggregate").and_then(|collection| shortened(collection, fields.array("pipeline"))) {
        Some(stages) => fields.set("pipeline", stages),
        None => command,
    }
}

/// `pipeline`, which runs on `collection`; none if it needs no change.
fn shortened(collection: &str, pipeline: Doc) -> Option<ArrayBuf> {
    if pipeline.bytes().len() <= MOST_STAGES * LEAST_STAGE_BYTES {
        return None;
    }
    let inner: Vec<_> = pipeline.docs().map(with_shortened_pipeline).collect();
    let stages = pipeline.docs().zip(&inner).map(|(stage, changed)| changed.as_ref().map_or(stage, DocBuf::as_doc));
    let stages: Vec<_> = stages.collect();
    // A row loses its metadata on the way out of a nested pipeline.
    if stages.len() <= MOST_STAGES || read_metadata(&stages[MOST_STAGES..]) {
        return inner.iter().any(Option::is_some).then(|| stages.iter().collect());
    }
    let mut fitted = ArrayBuf::default();
    for stage in stages {
        if fitted.len() == MOST_STAGES {
            fitted = nested(collection, fitted);
        }
        fitted.push(stage);
    }
    Some(fitted)
}

/// A `$unionWith` or `$lookup` whose pipeline has been shortened. A `localField` filters what the first stage reads.
fn with_shortened_pipeline(stage: Doc) -> Option<DocBuf> {
    let (name, options) = parts(stage);
    let options = options.as_doc().filter(|options| !options.has("localField"))?;
    let collection = match name {
        b"$unionWith" => options.str("coll")?,
        b"$lookup" => options.str("from")?,
        _ => return None,
    };
    Some(doc! { name: options.set("pipeline", shortened(collection, options.array("pipeline"))?) })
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
    use crate::plan::pipeline::command;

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
        for (stages, expected) in [
            (skips(1001), (1000, 1001)),
            (skips(2500), (1000, 2500)),
            (inside(skips(1001)), (1000, 1001)),
            (skips(1000).with(score), (1001, 1000)),
        ] {
            assert_eq!(measure(within_stage_limit(command("p0", &stages, 1)).as_doc().array("pipeline")), expected);
        }
        for same in [command("p0", &skips(1000), 1), command("p0", &skips(1001), 1).with("hint", "a")] {
            assert_eq!(within_stage_limit(same.clone()), same);
        }
    }
}
