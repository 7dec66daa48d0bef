//! One attempt at a step of a write, and the checks before and after each of its backend commands.

use std::{collections::BTreeMap, sync::Arc};

use super::wait::{Waits, through_election};
use super::{Attempted, Retry, Stop, marks::Marks};
use crate::{
    exec::{Call, Scope, transaction},
    model::{Announcement, Layout, Period, is_fence_error},
    plan::{Roll, Sequence, WriteContext, missed_deadline},
    upstream::Role,
    value::{Doc, DocBuf, ValueBuf},
    wire::{Refusal, Reply, WriteReply},
};

/// A part of a write that is planned and run under one layout, and can be attempted again.
pub trait WriteStep: Send {
    type Output: Send;

    fn attempt(&mut self, attempt: &mut Attempt) -> impl Future<Output = Attempted<Self::Output>> + Send;

    /// Takes in that a repair has removed documents which the attempt had added, given by their positions in the backend
    /// command with their duplicate-key errors. Gives an error if the step as a whole has been undone.
    fn take_back(&mut self, errors: BTreeMap<usize, DocBuf>) -> Option<DocBuf> {
        errors.into_values().next()
    }
}

/// What outlasts the attempts of one command.
#[derive(Default)]
pub struct Progress {
    pub waits: Waits,
    /// Only the first write and a last one wait for the write concern, and not each in between.
    pub defers_concern: bool,
    pub writes: usize,
    /// How often the present statement has been run again after a duplicate key.
    pub duplicates: usize,
    pub late: Vec<LateWrite>,
    pub marks: Marks,
}

impl Progress {
    /// Whether the next write waits for the write concern.
    pub fn next_role(&self) -> Role {
        if self.defers_concern && self.writes > 0 { Role::EarlyWrite } else { Role::Write }
    }
}

/// A write that reached a period which had closed while this proxy had no lease.
pub struct LateWrite {
    pub period: Period,
    /// By position in the backend command.
    pub inserted: Vec<(usize, DocBuf)>,
    pub upserted: Vec<(usize, ValueBuf)>,
    pub taken_back: BTreeMap<usize, DocBuf>,
}

pub struct Attempt<'w, 'a> {
    pub call: &'w mut Call<'a>,
    pub progress: &'w mut Progress,
    pub scope: &'w Scope,
    pub cx: WriteContext<'w>,
}

impl Attempt<'_, '_> {
    /// Whether the lease has held since the attempt began, so that no roll can have gone ahead without it.
    pub fn has_lease(&self) -> bool {
        self.call.proxy.catalog.covers(&self.scope.pin)
    }

    /// Ends the attempt if it began under a lease that has ended since.
    pub fn check_lease(&self) -> Attempted<()> {
        if self.call.proxy.catalog.has_lapsed(&self.scope.pin) { Err(Stop::AGAIN) } else { Ok(()) }
    }

    pub fn request_rolls(&self, rolls: impl IntoIterator<Item = Roll>) -> Attempted<()> {
        for roll in rolls {
            match roll {
                Roll::First(slot) => return Err(Stop::Retry(Retry::Roll(slot))),
                Roll::AfterCommit(slot) => transaction::defer_roll(self.call, slot),
            }
        }
        Ok(())
    }

    /// Ends the attempt unless every proxy knows of `announcement`. The next attempt follows once they do.
    pub fn require(&self, announcement: Announcement) -> Attempted<()> {
        let is_known = self.call.proxy.catalog.is_known(self.cx.current, &announcement);
        if is_known { Ok(()) } else { Err(Stop::Retry(Retry::Announce(announcement))) }
    }

    /// Ends the attempt until the layout changes, or the fence on a `fenced` period is lifted.
    pub fn blocked(&self, fenced: Option<&Period>) -> Stop {
        let fenced = fenced.map(|period| period.name.clone());
        Stop::Retry(Retry::Blocked { version: self.cx.current.version, fenced })
    }

    /// Whether a write to `period` failed on the fence. A fence rises only once every write knows that it may.
    pub fn met_fence(&self, period: &Period, error: Doc) -> bool {
        let layout = self.cx.current;
        let may_be_fenced = |now: &Period| now.is_blocked() || (layout.is_fencing() && !now.is_closed());
        is_fence_error(error, || {
            layout.template.strict_validator().is_none()
                || !self.has_lease()
                || layout.period(&period.name).is_none_or(may_be_fenced)
        })
    }

    /// Ends the attempt unless `period` may be written to now. A write that would pass a fence, or be cut in two by
    /// one, says so in `must_not_meet_fence`.
    pub async fn admit(&mut self, period: &Period, must_not_meet_fence: bool) -> Attempted<()> {
        self.admit_all(&[period], must_not_meet_fence).await
    }

    /// [`Attempt::admit`] for several periods. Every command that may change a period comes after this.
    pub async fn admit_all(&mut self, periods: &[&Period], must_not_meet_fence: bool) -> Attempted<()> {
        periods.iter().try_for_each(|period| self.check_writable(period, must_not_meet_fence))?;
        let layout = self.cx.current;
        self.progress.marks.has_written = true;
        // In a transaction, `periods` are of an earlier layout, and may have closed since.
        if layout.marks_since.is_some() && (self.cx.in_transaction || periods.iter().any(|period| period.is_closed())) {
            Box::pin(self.progress.marks.set(self.call, layout, periods)).await?;
        }
        Ok(())
    }

    fn check_writable(&self, period: &Period, must_not_meet_fence: bool) -> Attempted<()> {
        let (layout, must_not_meet_fence) =
            (self.cx.current, must_not_meet_fence || !self.cx.can.fences_waiting_writes());
        let now = if layout.version == self.cx.layout().version { Some(period) } else { layout.period(&period.name) };
        let meets_fence = |now: &Period| now.fenced || (layout.is_fencing() && !now.is_closed());
        match now {
            Some(now) if !(now.retiring || (must_not_meet_fence && meets_fence(now))) => Ok(()),
            _ => Err(self.blocked(None)),
        }
    }

    /// Sends a write of the client's `to` a period. One that `gains` can give the period a new key or time.
    pub async fn write(&mut self, to: &Period, gains: bool, command: DocBuf, docs: Sequence<'_>) -> Attempted<Reply> {
        self.admit(to, gains && command.as_doc().flag("bypassDocumentValidation") && !to.is_closed()).await?;
        self.check_lease()?;
        let role = self.progress.next_role();
        self.progress.writes += 1;
        let reply = self.call.exchange.send(role, command, docs).await?;
        let written = WriteReply(reply.body());
        if written.count() == 0 && written.first_error().is_some_and(|error| missed_deadline(error.as_doc())) {
            return Err(Stop::Retry(Retry::Backoff));
        }
        if gains && !self.has_lease() && !written.matched_nothing() {
            let documents = docs.filter(|(name, _)| *name == "documents").map_or(&[][..], |(_, docs)| docs);
            Box::pin(self.note_gain(to, written, documents)).await?;
        }
        Ok(reply)
    }

    /// Notes for the repair what a write of `documents` has added to `period`, if that closed while the proxy had no lease.
    pub async fn note_gain(&mut self, period: &Period, reply: WriteReply<'_>, documents: &[Doc<'_>]) -> Attempted<()> {
        let is_open = |layout: Arc<Layout>| layout.period(&period.name).is_some_and(|now| !now.is_closed());
        if period.is_closed() || self.has_lease() || is_open(self.latest().await?) {
            return Ok(());
        }
        if self.cx.in_transaction {
            return Err(transaction::conflict("it rolled since the transaction began").into());
        }
        let errors: BTreeMap<_, _> = reply.errors().collect();
        let inserted = documents.iter().enumerate().filter(|(at, _)| !errors.contains_key(at)).take(reply.count());
        self.progress.late.push(LateWrite {
            period: period.clone(),
            inserted: inserted.map(|(at, doc)| (at, doc.to_buf())).collect(),
            upserted: reply.upserted().map(|(at, id)| (at, ValueBuf::new(id))).collect(),
            taken_back: BTreeMap::new(),
        });
        Ok(())
    }

    /// The latest layout, to check a write that was made without a lease.
    pub async fn latest(&self) -> Result<Arc<Layout>, Refusal> {
        through_election(|| self.call.latest(self.scope)).await
    }

    /// Ends the attempt if the layout has changed without its lease, so that a document may have escaped it.
    pub async fn check_layout(&self) -> Attempted<()> {
        if self.has_lease() || Box::pin(self.call.stands(self.scope, true)).await? { Ok(()) } else { Err(Stop::AGAIN) }
    }
}
