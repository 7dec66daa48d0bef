//! The simulated database: collections of documents that have an id and perhaps a time.

use std::collections::BTreeMap;

use bson::Uuid;

use crate::{
    model::{Cutoff, Fence},
    value::{DocBuf, Millis},
};

/// [`Millis::MAX`] stands for no time.
pub type Documents = BTreeMap<i64, Millis>;

pub struct Collection {
    pub uuid: Uuid,
    pub options: DocBuf,
    pub documents: Documents,
    /// An open transaction has touched it, so that it cannot be altered or dropped.
    pub locked_until: Millis,
}

pub fn is_live(time: Millis, cutoff: Cutoff) -> bool {
    Some(time) > cutoff.edge
}

impl Collection {
    pub fn new(options: DocBuf) -> Self {
        Collection { uuid: Uuid::new(), options, documents: Documents::new(), locked_until: 0 }
    }

    pub fn fence(&self) -> Option<Fence> {
        Fence::of(self.options.as_doc())
    }

    pub fn live(&self, cutoff: Cutoff) -> impl Iterator<Item = (i64, Millis)> {
        self.documents.iter().map(|(id, time)| (*id, *time)).filter(move |(_, time)| is_live(*time, cutoff))
    }
}
