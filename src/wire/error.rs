//! The server's error codes, and error documents that the proxy makes itself.

use crate::{
    array, doc,
    value::{Doc, DocBuf},
};

/// The codes that the proxy gives or acts on. A variant's name is the server's `codeName`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub enum Code {
    InternalError = 1,
    BadValue = 2,
    HostUnreachable = 6,
    Unauthorized = 13,
    TypeMismatch = 14,
    Overflow = 15,
    InvalidBSON = 22,
    NamespaceNotFound = 26,
    IndexNotFound = 27,
    CursorNotFound = 43,
    NoMatchingDocument = 47,
    NamespaceExists = 48,
    MaxTimeMSExpired = 50,
    CommandNotFound = 59,
    ImmutableField = 66,
    CannotCreateIndex = 67,
    InvalidOptions = 72,
    InvalidNamespace = 73,
    WriteConflict = 112,
    CommandNotSupported = 115,
    DocumentValidationFailure = 121,
    FailedToSatisfyReadPreference = 133,
    CursorInUse = 143,
    ExceededMemoryLimit = 146,
    OptionNotSupportedOnView = 167,
    QueryPlanKilled = 175,
    KeyNotFound = 211,
    TransactionTooOld = 225,
    SnapshotTooOld = 239,
    NoSuchTransaction = 251,
    InvalidResumeToken = 260,
    ExceededTimeLimit = 262,
    OperationNotSupportedInTransaction = 263,
    ChangeStreamFatalError = 280,
    MechanismUnavailable = 334,
    UnsupportedOpQueryCommand = 352,
    CannotConvertIndexToUnique = 359,
    NonConformantBSON = 378,
    ReauthenticationRequired = 391,
    QueryRejectedBySettings = 411,
    IngressRequestRateLimitExceeded = 462,
    AtlasError = 8000,
    NotWritablePrimary = 10107,
    DuplicateKey = 11000,
    Interrupted = 11601,
    MergeStageNoMatchingDocument = 13113,
}

impl Code {
    /// Whether an error document, or a failed reply, has this code.
    pub fn is_in(self, error: Doc) -> bool {
        error.int("code") == Some(self as i64)
    }

    pub fn refuse(self, message: impl Into<String>) -> Refusal {
        Refusal(doc! { "ok": 0.0, "errmsg": message.into(), "code": self as i32, "codeName": format!("{self:?}") })
    }
}

/// The body of a failed reply: the server's, or one made by [`Code::refuse`].
#[derive(Clone, Debug)]
pub struct Refusal(pub DocBuf);

/// The codes after which drivers may retry a write.
const RETRYABLE: [i64; 12] = [6, 7, 89, 91, 189, 262, 9001, 10107, 11600, 11602, 13435, 13436];

/// Whether `reply` refuses a command for the server's load, before any of it ran.
pub fn is_overload(reply: Doc) -> bool {
    !reply.flag("ok") && (Code::IngressRequestRateLimitExceeded.is_in(reply) || has_label(reply, "RetryableError"))
}

/// Whether a `writeConcernError` says only that `wtimeout` has passed.
pub fn is_concern_timeout(error: Doc) -> bool {
    error.doc("errInfo").is_some_and(|info| info.flag("wtimeout"))
}

/// Whether `error` refuses to build a unique index, or to make one unique, because documents share a key.
pub fn is_duplicate(error: Doc) -> bool {
    Code::DuplicateKey.is_in(error) || Code::CannotConvertIndexToUnique.is_in(error)
}

fn has_label(reply: Doc, label: &str) -> bool {
    reply.array("errorLabels").values().any(|other| other.as_str() == Some(label))
}

/// Whether `reply` promises that nothing was done, so that a driver repeats the command whatever it is: after a
/// pause if the server is overloaded, or after a new OIDC login.
pub fn was_not_run(reply: Doc) -> bool {
    !reply.flag("ok") && (Code::ReauthenticationRequired.is_in(reply) || is_overload(reply))
}

/// Whether `reply` promises that its command has changed nothing, even if it ran.
pub fn wrote_nothing(reply: Doc) -> bool {
    was_not_run(reply) || has_label(reply, "NoWritesPerformed")
}

impl Refusal {
    /// An error that the server knows only by its number.
    pub fn at_location(code: i32, message: String) -> Self {
        Refusal(doc! { "ok": 0.0, "errmsg": message, "code": code, "codeName": format!("Location{code}") })
    }

    /// The server's error for a `maxTimeMS` that has run out.
    pub fn out_of_time() -> Self {
        Code::MaxTimeMSExpired.refuse("operation exceeded time limit")
    }

    pub fn out_of_memory(what: &str) -> Self {
        Code::ExceededMemoryLimit
            .refuse(format!("mongoroll has no room for {what}; close idle cursors, or raise `max_buffered_mb`"))
    }

    /// Adds the `codeName`, if it is one of [`Code`]. The error of a single statement has none.
    pub fn named(self) -> Self {
        let code = self.0.as_doc().int("code").and_then(|code| Code::from_repr(code.try_into().ok()?));
        Refusal(self.0.as_doc().set("codeName", code.map(|code| format!("{code:?}"))))
    }

    /// Tells the driver to run the whole transaction again.
    pub fn transient(self) -> Self {
        self.labelled("TransientTransactionError")
    }

    /// Whether the cause is the server's state and not the request.
    pub fn is_retryable(&self) -> bool {
        self.has_retryable_code() || was_not_run(self.0.as_doc())
    }

    fn has_retryable_code(&self) -> bool {
        self.0.as_doc().int("code").is_some_and(|code| RETRYABLE.contains(&code))
    }

    /// Adds the label that the server gives a retryable write, if the code is one that earns it.
    pub fn of_retryable_write(self) -> Self {
        if self.has_retryable_code() { self.labelled("RetryableWriteError") } else { self }
    }

    pub fn labelled(self, label: &str) -> Self {
        if self.0.as_doc().has("errorLabels") { self } else { Refusal(self.0.with("errorLabels", array![label])) }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        // A message can quote a key, a document or a whole command, none of which may reach a log.
        let message = self.0.as_doc().str("errmsg").unwrap_or("the command failed");
        f.write_str(message.split('{').next().unwrap_or(message).trim_end())
    }
}

impl std::error::Error for Refusal {}
