//! This proxy's marks on closed periods: setting them, keeping them while writes go on, and removing them.
//! [`super::generations`] says what a mark means.
//!
//! A mark stays for a while after the last write, so that only the first write of a series waits for the catalog. One
//! whose write may still be on its way is left in the catalog, and a reader removes it when no write can arrive any more.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;
use bson::oid::ObjectId;
use parking_lot::Mutex;

use super::{
    Catalog, Pin,
    generations::{MarkId, PeriodId},
};
use crate::{
    model::{Announcement, Layout, Namespace, Period},
    upstream::{Link, Member, uptime},
    value::ArrayBuf,
};

/// A mark is renewed once a lease, and trusted for this many.
const TRUSTED_LEASES: u32 = 2;
/// The most marks that one command removes.
const REMOVED_AT_ONCE: usize = 10_000;

/// All times here are uptimes.
struct Mark {
    id: MarkId,
    member: Member,
    /// When the command that stored it was sent; unset until that has succeeded.
    stored: OnceLock<Duration>,
    state: Mutex<State>,
}

struct State {
    /// The writes under it that are not known to have ended.
    writes: usize,
    used: Duration,
    renewed: Duration,
}

/// One write's share in a mark. Unless it is [ended](Marked::end), the write is taken to be still on its way.
pub struct Marked(Arc<Mark>);

impl Marked {
    fn new(mark: &Arc<Mark>) -> Self {
        mark.state.lock().writes += 1;
        Marked(mark.clone())
    }

    pub fn is_on(&self, period: &PeriodId) -> bool {
        self.0.id.period == *period
    }

    pub fn is(&self, other: &Marked) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// To be called once the database has answered the write, and has ended any transaction that it is part of.
    pub fn end(self) {
        let mut state = self.0.state.lock();
        (state.writes, state.used) = (state.writes - 1, uptime());
    }
}

#[derive(Default)]
pub(super) struct Marks {
    /// This proxy's, the newest last.
    own: Mutex<HashMap<PeriodId, Vec<Arc<Mark>>>>,
    /// The marks to remove, and when. Those that a reader has seen go only if they have not been renewed since.
    removals: Mutex<HashMap<MarkId, (Option<ObjectId>, Duration)>>,
}

impl Marks {
    /// Has a mark that a reader has seen removed, if it goes unrenewed for `life`.
    pub fn watch(&self, id: MarkId, renewal: ObjectId, life: Duration) {
        let (mut removals, new) = (self.removals.lock(), (Some(renewal), uptime().saturating_add(life)));
        let planned = removals.entry(id).or_insert(new);
        if planned.0.is_some_and(|seen| seen != renewal) {
            *planned = new;
        }
    }

    /// Gives up the marks that no write has used for `linger`, and gives the others.
    fn release_unused(&self, linger: Duration) -> Vec<Arc<Mark>> {
        let (mut own, now) = (self.own.lock(), uptime());
        let is_used = |mark: &Arc<Mark>| {
            let (is_shared, state) = (Arc::strong_count(mark) > 1, mark.state.lock());
            let is_used = is_shared || state.used + linger > now;
            if !is_used && state.writes == 0 {
                self.removals.lock().insert(mark.id.clone(), (None, now));
            }
            is_used
        };
        own.retain(|_, marks| {
            marks.retain(is_used);
            !marks.is_empty()
        });
        own.values().flatten().cloned().collect()
    }
}

impl Catalog {
    /// How long a mark stays after the last write under it.
    pub fn mark_linger(&self) -> Duration {
        self.lease_length() / 4
    }

    fn mark_life(&self) -> Duration {
        self.lease_length() * TRUSTED_LEASES + Duration::from_millis(self.longest_late_write().unsigned_abs())
    }

    fn trusts(&self, mark: &Mark) -> bool {
        uptime() < mark.state.lock().renewed + self.lease_length() * TRUSTED_LEASES
    }

    /// A mark that this proxy has on `period` already, and that covers a write on `link`.
    ///
    /// A member that restarts or rolls back can lose a mark, but then it closes every socket. So a mark is still there
    /// for a socket that is older than it.
    pub fn held_mark(&self, period: &PeriodId, link: &Link) -> Option<Marked> {
        let covers = |mark: &&Arc<Mark>| {
            mark.member.is(&link.member) && mark.stored.get().is_some_and(|at| link.opened < *at) && self.trusts(mark)
        };
        self.marks.own.lock().get(period)?.iter().rfind(covers).map(Marked::new)
    }

    /// Marks `periods` for a write that will go to `member`. It waits for no other proxy or member.
    pub async fn mark(&self, periods: Vec<PeriodId>, member: &Member) -> Result<Vec<Marked>> {
        let now = uptime();
        let list = |period: PeriodId| {
            let (id, state) = (MarkId::new(period.clone()), State { writes: 0, used: now, renewed: now }.into());
            let mark = Arc::new(Mark { id, member: member.clone(), stored: OnceLock::new(), state });
            self.marks.own.lock().entry(period).or_default().push(mark.clone());
            mark
        };
        // They are listed first, so that they are removed even if the answer never comes.
        let marks: Vec<_> = periods.into_iter().map(list).collect();
        self.update_marks(member, marks.iter().map(|mark| mark.id.setting(self.mark_life())).collect()).await?;
        marks.iter().for_each(|mark| _ = mark.stored.set(now));
        Ok(marks.iter().map(Marked::new).collect())
    }

    /// Marks the period of that name, if it needs that, for a write under the proxy's own rights.
    pub async fn mark_for_maintenance(&self, layout: &Layout, name: &str) -> Result<Vec<Marked>> {
        let Some(period) = layout.period(name).filter(|period| layout.needs_mark(period)) else {
            return Ok(Vec::new());
        };
        self.mark(vec![PeriodId::of(layout, period)], &self.upstream.primary().await).await
    }

    /// Makes up for the marks that a write lacked, which was planned from `planned` and made under `held` without a
    /// lease. Nobody waited for it, so a period may have closed meanwhile, or caching may have begun.
    pub async fn mark_afterwards(&self, planned: &Layout, pin: &Pin, held: &[Marked]) -> Result<()> {
        self.refresh().await?;
        let Some(latest) = self.layout(&planned.namespace) else { return Ok(()) };
        let marks_have_held = !self.has_lapsed(pin) && held.iter().all(|marked| self.trusts(&marked.0));
        let was_marked = |period: &Period| {
            marks_have_held && planned.period(&period.name).is_some_and(|old| planned.needs_mark(old))
        };
        let doubtful = latest.periods.iter().filter(|period| latest.needs_mark(period) && !was_marked(period));
        let doubtful: Vec<_> = doubtful.map(|period| PeriodId::of(&latest, period)).collect();
        if !doubtful.is_empty() {
            self.mark(doubtful, &self.upstream.primary().await).await?.into_iter().for_each(Marked::end);
        }
        Ok(())
    }

    /// Has every proxy mark the closed periods of `namespace` from now on, and then lets readers cache them. Says
    /// whether that came about within a lease. The caller must hold no pin.
    pub async fn start_caching(&self, namespace: &Namespace) -> Result<bool> {
        let announcement = Announcement::Marks;
        // A write that a dead proxy sent before the announcement has no mark.
        if !self.make_known(namespace, &announcement, self.lease_length()).await? || self.expects_late_writes().await? {
            return Ok(false);
        }
        if self.layout(namespace).is_some_and(|layout| !layout.is_cached) {
            self.change(namespace, |layout| layout.is_cached |= self.is_known(layout, &announcement)).await?;
            self.announce().await?;
        }
        Ok(true)
    }

    /// Renews and removes marks, for as long as it is polled.
    pub async fn keep_marks(&self) -> anyhow::Error {
        loop {
            tokio::time::sleep(self.mark_linger() / 2).await;
            if let Err(error) = self.tend_marks(self.mark_linger()).await {
                tracing::debug!("cannot renew or remove marks: {error:#}");
            }
        }
    }

    /// Removes the marks that no write has used for `linger`, and renews the others if that is due.
    pub async fn tend_marks(&self, linger: Duration) -> Result<()> {
        let mut renewed = self.marks.release_unused(linger);
        let now = uptime();
        renewed.retain(|mark| mark.state.lock().renewed + self.lease_length() < now);
        let removed: Vec<_> = {
            let removals = self.marks.removals.lock();
            let due = removals.iter().filter(|(_, (_, at))| *at <= now).take(REMOVED_AT_ONCE);
            due.map(|(id, (renewal, _))| (id.clone(), *renewal)).collect()
        };
        let statements: ArrayBuf = renewed.iter().map(|mark| mark.id.setting(self.mark_life())).collect();
        let statements = statements.and(removed.iter().map(|(id, renewal)| id.removal(*renewal)));
        if statements.is_empty() {
            return Ok(());
        }
        self.update_marks(&self.upstream.primary().await, statements).await?;
        renewed.iter().for_each(|mark| mark.state.lock().renewed = now);
        removed.iter().for_each(|(id, _)| _ = self.marks.removals.lock().remove(id));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::layout;

    #[test]
    fn mark_is_removed_only_when_every_write_under_it_is_known_to_have_ended() {
        let layout = layout("", Vec::new(), 2);
        let period = PeriodId::of(&layout, &layout.periods[0]);
        for (fate, linger, is_kept, is_removed) in [
            ("ended", 0, false, true),
            ("ended", 60, true, false),
            ("running", 0, true, false),
            ("lost", 0, false, false),
        ] {
            let state = State { writes: 0, used: uptime(), renewed: uptime() }.into();
            let mark = Mark { id: MarkId::new(period.clone()), member: Member::any(), stored: OnceLock::new(), state };
            let (marks, mark) = (Marks::default(), Arc::new(mark));
            Marked::new(&mark).end();
            let mut second = Some(Marked::new(&mark));
            marks.own.lock().insert(period.clone(), vec![mark]);
            match fate {
                "ended" => second.take().unwrap().end(),
                "lost" => drop(second.take()),
                _ => {}
            }
            let kept = marks.release_unused(Duration::from_secs(linger));
            assert_eq!((kept.len() == 1, marks.removals.lock().len() == 1), (is_kept, is_removed), "{fate}, {linger}");
        }
    }
}
