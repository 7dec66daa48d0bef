//! The fence: a validator that no document passes, so that a period refuses inserts and updates.

use crate::{
    array, doc,
    value::{Doc, DocBuf},
    wire::Code,
};

fn validator() -> DocBuf {
    doc! { "$expr": doc! { "$eq": array!["fenced by mongoroll", ""] } }
}

/// The `collMod` options that raise the fence.
pub fn fence() -> DocBuf {
    doc! { "validator": validator(), "validationLevel": "strict", "validationAction": "error" }
}

/// Whether a collection with these options is fenced.
pub fn is_fence(options: Doc) -> bool {
    options.doc("validator") == Some(validator().as_doc())
}

/// Whether a write failed on the fence, as opposed to the collection's own validator.
pub fn is_fence_error(error: Doc) -> bool {
    let rule = || error.doc("errInfo")?.doc("details")?.doc("specifiedAs");
    Code::DocumentValidationFailure.is_in(error) && rule() == Some(validator().as_doc())
}
