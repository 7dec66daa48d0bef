//! The fence: a validator that no document passes, so that a period refuses inserts and updates.

use crate::{
    array, doc,
    value::{Doc, DocBuf},
    wire::Code,
};

/// The text by which the fence is told from the application's validator, in options and in errors.
pub const SIGN: &str = "fenced by mongoroll";

/// A schema, since Amazon DocumentDB takes no other validator.
fn validator() -> DocBuf {
    doc! { "$jsonSchema": doc! { "required": array![SIGN], "maxProperties": 0 } }
}

/// The same for an engine without those keywords. `{_id: {$exists: false}}` would not do: the open-source DocumentDB
/// validates a document before it adds the `_id`.
pub fn fence_as_filter() -> DocBuf {
    doc! { SIGN: doc! { "$in": array![] } }
}

/// What stands for no validator where it is not known that an empty one lifts a fence.
pub fn open_validator() -> DocBuf {
    doc! { "$jsonSchema": doc! { "bsonType": "object" } }
}

/// What stands for no validation where a validator cannot be removed, and even an empty one changes how writes run.
pub fn idle_validation() -> DocBuf {
    let always = doc! { SIGN: doc! { "$exists": false } };
    doc! { "validator": always, "validationLevel": "strict", "validationAction": "warn" }
}

/// Whether a collection with these options has [`idle_validation`].
pub fn is_idle(options: Doc) -> bool {
    options.get("validator") == idle_validation().as_doc().get("validator")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fence {
    /// It refuses inserts and updates.
    Full,
    /// It refuses only inserts and upserts. At the level `moderate` the server validates no update of a document that
    /// is invalid already, as all are.
    Inserts,
}

impl Fence {
    /// The fence of a collection with these options, if it has one.
    pub fn of(options: Doc) -> Option<Self> {
        let is_moderate = options.str("validationLevel") == Some("moderate");
        is_fence(options).then_some(if is_moderate { Fence::Inserts } else { Fence::Full })
    }

    /// The `collMod` options that raise it.
    pub fn options(self) -> DocBuf {
        let level = if self == Fence::Full { "strict" } else { "moderate" };
        doc! { "validator": validator(), "validationLevel": level, "validationAction": "error" }
    }
}

/// Whether a collection with these options is fenced.
pub fn is_fence(options: Doc) -> bool {
    options.doc("validator").is_some_and(|own| own == validator().as_doc() || own == fence_as_filter().as_doc())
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
