//! A retired collection: one that no new request reads, and that waits to be archived or dropped.

use bson::{Uuid, oid::ObjectId};
use serde::{Deserialize, Serialize};

use crate::{
    doc,
    value::{ArrayBuf, Doc, DocBuf, Millis},
    wire::MAX_DOCUMENT,
};

/// How long a cursor or transaction can keep a retired period from being dropped.
pub const READER_GRACE: Millis = 10 * 60_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Retired {
    pub name: String,
    /// None for the base, and for a collection that was still being made.
    pub uuid: Option<Uuid>,
    /// The first version of the layout that does not read it.
    pub since: i64,
    #[serde(rename = "deadline")]
    pub cause: Cause,
    /// Which of its documents have expired, if any have.
    pub contents: Option<Contents>,
    /// The archive must get those before it may be dropped.
    pub unarchived: bool,
}

/// Why a collection is to be dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Millis", into = "Millis")]
pub enum Cause {
    /// A client dropped the rolling collection, or maintenance made this one and did not list it.
    Discarded,
    /// Its documents expired. A cursor or transaction that still reads it holds the drop back until `grace_until`.
    Expired { grace_until: Option<Millis> },
}

/// The catalog stores a cause as one number.
impl From<Millis> for Cause {
    fn from(stored: Millis) -> Self {
        if stored == 0 { Cause::Discarded } else { Cause::Expired { grace_until: (stored > 1).then_some(stored) } }
    }
}

impl From<Cause> for Millis {
    fn from(cause: Cause) -> Self {
        if let Cause::Expired { grace_until } = cause { grace_until.unwrap_or(1) } else { 0 }
    }
}

impl Retired {
    /// The `since` of a collection that no version has read. Versions count from 1.
    const NEVER_LISTED: i64 = 0;

    pub fn discarded(name: &str, uuid: Option<Uuid>, since: i64) -> Self {
        Retired { name: name.to_owned(), uuid, since, cause: Cause::Discarded, contents: None, unarchived: false }
    }

    /// The name of a collection that is about to be made. It is dropped unless its maker lists it.
    pub fn reserved(name: &str) -> Self {
        Self::discarded(name, None, Self::NEVER_LISTED)
    }

    pub fn is_reserved(&self) -> bool {
        self.since == Self::NEVER_LISTED
    }

    pub fn has_expired(&self) -> bool {
        self.cause != Cause::Discarded
    }

    pub fn grace_until(&self) -> Option<Millis> {
        if let Cause::Expired { grace_until } = self.cause { grace_until } else { None }
    }

    /// Whether a reader can still hold its drop back at `now`.
    pub fn awaits_readers(&self, now: Millis) -> bool {
        self.grace_until() > Some(now)
    }
}

/// The documents of a retired collection that have expired.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Contents {
    All,
    /// Those that match this filter. The others were copied to another period.
    Matching(DocBuf),
    /// Each row holds one document in [`Contents::SET_ASIDE`]. Several may have the same `_id`.
    SetAside,
}

impl Contents {
    pub const SET_ASIDE: &str = "document";

    pub fn filter(&self) -> Doc<'_> {
        if let Contents::Matching(filter) = self { filter.as_doc() } else { Doc::EMPTY }
    }

    /// The document in a row that [`Contents::filter`] matches.
    pub fn document<'a>(&self, row: Doc<'a>) -> Doc<'a> {
        row.doc(Self::SET_ASIDE).filter(|_| *self == Contents::SetAside).unwrap_or(row)
    }

    /// The path in such a row to a `field` of its document.
    pub fn path_to(&self, field: &str) -> String {
        if *self == Contents::SetAside { format!("{}.{field}", Self::SET_ASIDE) } else { field.to_owned() }
    }

    /// The rows that set the first of `docs` aside: as many as one command can safely hold.
    pub fn set_aside<'a>(docs: impl Iterator<Item = Doc<'a>>) -> ArrayBuf {
        let mut rows = ArrayBuf::default();
        for doc in docs {
            if !rows.is_empty() && rows.size() + doc.bytes().len() > MAX_DOCUMENT / 2 {
                break;
            }
            rows.push(doc! { "_id": ObjectId::new(), (Self::SET_ASIDE): doc });
        }
        rows
    }
}
