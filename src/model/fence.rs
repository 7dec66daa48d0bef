//! The fence: a validator that no document passes, so that a period refuses inserts and updates.

use crate::{
    array, doc,
    value::{Doc, DocBuf},
    wire::Code,
};

const SIGN: &str = "fenced by mongoroll";

/// A schema, since Amazon DocumentDB takes no other validator.
fn validator() -> DocBuf {
    doc! { "$jsonSchema": doc! { "required": array![SIGN], "maxProperties": 0 } }
}

/// What stands for no validator where it is not known that an empty one lifts a fence.
pub fn open_validator() -> DocBuf {
    doc! { "$jsonSchema": doc! { "bsonType": "object" } }
}

/// The `collMod` options that raise the fence.
pub fn fence() -> DocBuf {
    doc! { "validator": validator(), "validationLevel": "strict", "validationAction": "error" }
}

/// Whether a collection with these options is fenced.
pub fn is_fence(options: Doc) -> bool {
    options.doc("validator") == Some(validator().as_doc())
}

/// Whether a write failed on the fence, as opposed to the collection's own validator. If the error
/// does not say, the answer is whether the fence `may_be_up`.
pub fn is_fence_error(error: Doc, may_be_up: impl FnOnce() -> bool) -> bool {
    let is_signed =
        |rule: Doc| rule.doc("specifiedAs").is_some_and(|given| given.array("required") == array![SIGN].as_doc());
    let says_so = |details: Doc| details.array("schemaRulesNotSatisfied").docs().any(is_signed);
    Code::DocumentValidationFailure.is_in(error)
        && error.doc("errInfo").and_then(|info| info.doc("details")).map_or_else(may_be_up, says_so)
}
