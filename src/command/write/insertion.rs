//! A batch of documents on its way in, and what has become of each.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::{
    repair::{Added, repair},
    work::Work,
    writer::{self, Writer},
};
use crate::{
    exec::{Call, Result},
    value::{Doc, DocBuf},
};

/// Positions are the client's throughout.
pub struct Insertion<'d> {
    pub(super) docs: &'d [Doc<'d>],
    pub(super) ids: &'d [i32],
    /// It ends at the first error.
    pub(super) ordered: bool,
    pub(super) pending: VecDeque<usize>,
    /// How often each has been tried again after a duplicate key.
    pub(super) retried: HashMap<usize, usize>,
    /// Those of the last command that went in.
    pub(super) landed: Vec<usize>,
    pub inserted: usize,
    pub errors: BTreeMap<usize, DocBuf>,
}

impl<'d> Insertion<'d> {
    pub fn new(docs: &'d [Doc<'d>], ids: &'d [i32], ordered: bool) -> Self {
        let pending = (0..docs.len()).collect();
        Insertion {
            docs,
            ids,
            ordered,
            pending,
            retried: HashMap::new(),
            landed: Vec::new(),
            inserted: 0,
            errors: BTreeMap::new(),
        }
    }

    /// Takes documents, given in order, off the pending ones.
    pub(super) fn settle(&mut self, done: &[usize]) {
        let Some(last) = done.last() else { return };
        let reached = self.pending.partition_point(|at| at <= last);
        let kept: Vec<_> = self.pending.drain(..reached).filter(|at| done.binary_search(at).is_err()).collect();
        kept.into_iter().rev().for_each(|at| self.pending.push_front(at));
    }

    pub(super) fn fail(&mut self, failures: Vec<(usize, DocBuf)>) {
        self.settle(&failures.iter().map(|(at, _)| *at).collect::<Vec<_>>());
        self.errors.extend(failures);
        if self.ordered && !self.errors.is_empty() {
            self.pending.clear();
        }
    }

    pub async fn run(&mut self, call: &mut Call<'_>, work: &mut Work) -> Result<()> {
        while !self.pending.is_empty() {
            let scope = writer::scope(call, work).await?;
            let attempt = Writer { call, work, scope: &scope }.insert(self).await;
            drop(scope);
            if !work.doubts.is_empty() {
                let landed: Vec<_> = self.landed.iter().map(|at| self.docs[*at]).collect();
                let undone = Box::pin(repair(call, work, Added::Documents(&landed))).await?;
                self.inserted -= undone.len();
                self.fail(undone.into_iter().map(|(place, error)| (self.landed[place], error)).collect());
            }
            match attempt {
                Ok(()) => work.next_statement(),
                Err(stop) => {
                    let error = work.recover(call, stop).await?;
                    self.fail(self.pending.front().copied().zip(error).into_iter().collect());
                }
            }
        }
        if !self.errors.is_empty() {
            call.exchange.abort_transaction().await?;
        }
        Ok(())
    }
}
