//! DocumentDB's errors. The guide gives the codes 301 and 303, and its users report most of the others.

use bson::Document;
use mongoroll::doc;
use mongoroll::value::{Doc, DocBuf};

/// A command that the gateway refused, and its answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub code: i32,
    pub message: String,
    /// With its `$db`, and without the documents that an insert sent as a sequence.
    pub command: Document,
}

pub type Verdict = Result<(), Objection>;

pub enum Objection {
    /// Also stands in wherever the real code is not known.
    Feature(String),
    Stage(String),
    Expression(String),
    RetryableWrite,
    StreamsOff,
    Unauthorized,
    IndexBuild,
    /// The code is assumed.
    TooManyCursors,
}

/// Refuses `feature` unless `is_supported`.
pub fn require(is_supported: bool, feature: &str) -> Verdict {
    if is_supported { Ok(()) } else { Err(Objection::Feature(feature.into())) }
}

impl Objection {
    pub fn to(self, command: Doc) -> Refusal {
        let (code, message) = match self {
            Self::Feature(name) => (303, format!("Feature not supported: {name}")),
            Self::Stage(name) => (304, format!("Aggregation stage not supported: '{name}'")),
            Self::Expression(name) => (305, format!("Aggregation project operator not supported: '{name}'")),
            Self::RetryableWrite => (301, "Retryable writes are not supported".into()),
            Self::StreamsOff => (136, "modifyChangeStreams has not been run for this namespace".into()),
            Self::Unauthorized => (13, "Authorization failure".into()),
            Self::IndexBuild => (40333, "Existing index build in progress on the same collection.".into()),
            Self::TooManyCursors => (2, "Cannot open a new cursor since too many cursors are already opened".into()),
        };
        Refusal { code, message, command: Document::from_reader(command.bytes()).unwrap_or_default() }
    }
}

impl Refusal {
    pub(super) fn reply(&self) -> DocBuf {
        doc! { "ok": 0.0, "code": self.code, "errmsg": &self.message }
    }
}
