//! What every layer needs to know of a pipeline: whether it writes.

use super::Doc;

pub fn is_output(stage: Doc) -> bool {
    stage.has("$out") || stage.has("$merge")
}

pub fn end_in_output(stages: Doc) -> bool {
    stages.docs().last().is_some_and(is_output)
}
