//! A period, as the catalog lists it.

use bson::{Uuid, oid::ObjectId};
use serde::{Deserialize, Serialize};

use super::{Namespace, Zone};
use crate::{
    doc,
    value::{ArrayBuf, Doc, DocBuf, Millis},
    wire::MAX_DOCUMENT,
};

/// The stretch of time that a period is named for, `start` included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Slot {
    pub start: Millis,
    pub end: Millis,
    /// Which value of `split_by` it is for, counted from one; zero for all others.
    pub part: u16,
}

impl Slot {
    pub fn holds(self, time: Millis) -> bool {
        (self.start..self.end).contains(&time)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Announced: readers include it, writers do not use it yet.
    Next,
    Open,
    Closed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Period {
    /// The collection's name.
    pub name: String,
    pub uuid: Option<Uuid>,
    /// None for the base, and for a period of survivors.
    pub slot: Option<Slot>,
    pub state: State,
    pub closed_at: Option<Millis>,
    /// Its fence may be up.
    pub fenced: bool,
    /// It is being retired, and writes to it must wait.
    pub held: bool,
    /// Times at or before this expired under an earlier, shorter retention.
    pub floor: Option<Millis>,
    pub zone: Option<Zone>,
    /// The last version that made a measurement in progress worthless.
    pub disturbed: i64,
    /// The version since which times may be changed in place, so that the zone says nothing of them.
    pub loose_since: Option<i64>,
    /// When to look again at a period that was due but could not be dropped.
    pub review_at: Option<Millis>,
    /// The last version at which an unroll took documents out of it.
    pub drained: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leftover {
    pub name: String,
    /// None for a collection that was being made, and has never been read.
    pub uuid: Option<Uuid>,
    /// The first version that does not read it.
    pub since: i64,
    /// When it is dropped even if a cursor or transaction still reads it.
    pub deadline: Millis,
    /// What has expired in it, if that is why it goes.
    pub contents: Option<Contents>,
    /// The archive must get those before it may be dropped.
    pub unarchived: bool,
}

/// The documents of a leftover that have expired.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Contents {
    All,
    /// Those that match this filter. The others were carried to another period.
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

impl Leftover {
    /// A collection that `since` no longer reads, and that may be dropped at once.
    pub fn new(name: &str, uuid: Option<Uuid>, since: i64) -> Self {
        Leftover { name: name.to_owned(), uuid, since, deadline: 0, contents: None, unarchived: false }
    }

    /// Whether it goes because of expiry, and not because a client dropped the collection.
    pub fn has_expired(&self) -> bool {
        self.deadline > 0
    }
}

impl Period {
    pub fn new(name: String, uuid: Option<Uuid>, slot: Option<Slot>, state: State) -> Self {
        Period {
            name,
            uuid,
            slot,
            state,
            closed_at: None,
            fenced: false,
            held: false,
            floor: None,
            zone: None,
            disturbed: 0,
            loose_since: None,
            review_at: None,
            drained: 0,
        }
    }

    /// The base of `namespace`, as its only period.
    pub fn base(namespace: &Namespace) -> Self {
        Period::new(namespace.collection().to_owned(), None, None, State::Open)
    }

    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    /// Whether a write to it must wait.
    pub fn is_blocked(&self) -> bool {
        self.fenced || self.held
    }
}
