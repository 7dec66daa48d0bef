//! Several reads of one request, sent without waiting for each other's replies.

use std::time::{Duration, Instant};

use super::{Exchange, Fault, Role, accepted};
use crate::{
    array, doc,
    value::{Doc, DocBuf},
    wire::{Reply, was_not_run},
};

/// Under a time limit, how many times as many reads may be sent at once as have been answered, and how many times
/// slower than those they may be without overrunning the limit.
const CAUTION: u32 = 4;

/// The command that kills the cursor that `reply` has left open, if it has.
fn kill_command(reply: &Reply) -> Option<DocBuf> {
    let cursor = reply.body().doc("cursor")?;
    let (id, (_, collection)) = (cursor.int("id").filter(|id| *id != 0)?, cursor.str("ns")?.split_once('.')?);
    Some(doc! { "killCursors": collection, "cursors": array![id] })
}

/// How many more reads to send at once with `left` of `maxTimeMS`, after `answered` of them took the server `spent`.
/// The server starts each one's clock anew, and none can be called back, so together they could overrun the limit.
fn within_limit(left: Duration, answered: usize, spent: Duration) -> usize {
    let fitting = left.div_duration_f64(spent * CAUTION) * answered as f64;
    (fitting as usize).min(answered * CAUTION as usize).max(1)
}

impl Exchange<'_> {
    /// Runs reads that must all succeed, in their order. If one fails, no cursor stays open.
    pub async fn run_all(&mut self, commands: Vec<DocBuf>) -> Result<Vec<Reply>, Fault> {
        self.run_within(commands, usize::MAX).await
    }

    /// As [`Exchange::run_all`], but gives only as many replies as it takes to fill `room` bytes. The rows of the others
    /// are dropped as they arrive, and their cursors are killed.
    pub async fn run_within(&mut self, commands: Vec<DocBuf>, room: usize) -> Result<Vec<Reply>, Fault> {
        let (mut replies, mut unwanted) = (Vec::with_capacity(commands.len()), Vec::new());
        let (mut bytes, mut spent) = (0, Duration::ZERO);
        let outcome = async {
            while replies.len() < commands.len() && bytes < room {
                let count = match self.time_left()? {
                    // The first reply fixes the time at which the others read.
                    _ if self.request.reads_snapshot() && !self.knows_snapshot() => 1,
                    // Only a read that goes alone is sure to keep the limit, and near the server that costs little.
                    Some(_) if !self.link.distance().is_far() => 1,
                    Some(left) => within_limit(left, replies.len(), spent),
                    None => commands.len(),
                };
                // A read that was refused for overload runs after the others, so those that should follow it run again.
                let (mut kept, mut is_in_order) = (0, true);
                let keep = |reply: Reply| {
                    if bytes >= room || !is_in_order {
                        return without_rows(reply.body());
                    }
                    (kept, bytes) = (kept + 1, bytes + reply.body().bytes().len());
                    is_in_order = reply.is_ok() || !was_not_run(reply.body());
                    reply
                };
                let some = commands[replies.len()..].iter().take(count).map(|one| (Role::Read, one.clone(), None));
                let started = Instant::now();
                let mut new = self.send_each(some.collect(), keep).await?;
                spent += started.elapsed().saturating_sub(self.link.distance().0);
                unwanted.extend(new.drain(kept..));
                let failure = new.iter().find_map(|reply| accepted(reply.clone()).err());
                replies.append(&mut new);
                failure.map_or(Ok(()), Err)?;
            }
            Ok(())
        };
        let outcome: Result<(), Fault> = outcome.await;
        if !matches!(outcome, Err(Fault::Io(_))) {
            let unwanted = unwanted.iter().chain(replies.iter().filter(|_| outcome.is_err()));
            self.kill_cursors(unwanted.filter_map(kill_command).collect()).await?;
        }
        outcome.map(|()| replies)
    }

    fn knows_snapshot(&self) -> bool {
        self.request.in_transaction() || self.snapshot_time().is_some()
    }

    /// Sends `killCursors` commands. A refusal is no matter, since the server also ends idle cursors.
    pub async fn kill_cursors(&mut self, kills: Vec<DocBuf>) -> Result<(), Fault> {
        if !kills.is_empty() {
            Box::pin(self.send_all(kills.into_iter().map(|kill| (Role::Cursor, kill, None)).collect())).await?;
        }
        Ok(())
    }
}

fn without_rows(reply: Doc) -> Reply {
    reply.set("cursor", reply.doc("cursor").map(|cursor| cursor.without(&["firstBatch"]))).as_doc().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_under_a_time_limit_are_pipelined_only_as_far_as_they_have_proved_quick() {
        for (left, answered, spent, expected) in
            [(1000, 0, 0, 1), (1000, 1, 0, 4), (1000, 5, 5, 20), (1000, 5, 500, 2), (100, 1, 900, 1)]
        {
            let [left, spent] = [left, spent].map(Duration::from_millis);
            assert_eq!(within_limit(left, answered, spent), expected, "{left:?} after {answered} in {spent:?}");
        }
    }
}
