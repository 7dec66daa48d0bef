//! The small inserts that are in flight into one collection, and the groups that form behind them.
//!
//! A group pays only while the database is the bottleneck. It is taken to be once the commands in flight are as much
//! work as it can do in the quickest round trip seen lately. So across a slow network nothing waits.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Roughly what the server spends on a retryable insert, and on each document of it. A group costs two commands.
const COMMAND_COST: Duration = Duration::from_micros(300);
const DOCUMENT_COST: Duration = Duration::from_micros(15);
/// Fewer inserts at a time than this are quicker side by side.
const CROWD: usize = 8;
/// How long it is remembered that there was a crowd, whose clients are between two inserts for part of the time.
const CROWD_MEMORY: Duration = Duration::from_millis(100);
/// How long a group waits for the commands in flight.
pub const PATIENCE: Duration = Duration::from_millis(2);
/// A command that has been in flight for longer than this and four round trips is blocked, and is no load.
const BLOCKED_AFTER: Duration = Duration::from_millis(50);
/// How long the quickest round trip counts.
const ROUND_TRIP_MEMORY: Duration = Duration::from_secs(60);
/// What a write may take beyond the network's round trip, for the journal and replication. Any more is taken for load,
/// since a proxy that is busy from its start never sees a quick round trip.
const LONGEST_COMMIT: Duration = Duration::from_millis(4);
/// One thread of the server inserts a whole group, so a larger one would leave its other cores idle.
const MOST_DOCUMENTS: usize = 256;
const MOST_BYTES: usize = 256 << 10;

/// How much one insert, or a group of them, sends.
#[derive(Clone, Copy)]
pub struct Size {
    pub inserts: usize,
    pub documents: usize,
    pub bytes: usize,
}

struct Command {
    id: u64,
    sent: Instant,
    size: Size,
}

/// A group that has not been sent. Its first member leads it: that one sends it, on its own socket.
struct Forming<K, M> {
    id: u64,
    key: K,
    size: Size,
    members: Vec<M>,
    leader: oneshot::Sender<Vec<M>>,
}

/// Inserts of one key `K` may go together, and each is a member `M`.
pub struct Traffic<K, M> {
    last_id: u64,
    /// Oldest first.
    in_flight: VecDeque<Command>,
    forming: VecDeque<Forming<K, M>>,
    crowded_at: Option<Instant>,
    /// How many inserts are in flight or in a forming group.
    under_way: usize,
    /// The most that were under way lately, and when.
    peak: Option<(usize, Instant)>,
    /// The quickest round trip, and when it was seen.
    quickest: Option<(Duration, Instant)>,
}

/// A command's place in the [`Traffic`], until it is dropped.
pub struct Flight<K, M> {
    traffic: Arc<Mutex<Traffic<K, M>>>,
    id: u64,
    /// Once it has succeeded, the most that its round trip counts as.
    longest: Option<Duration>,
}

/// The lead of a group that is forming.
pub struct Lead<K, M> {
    flight: Flight<K, M>,
    members: oneshot::Receiver<Vec<M>>,
}

impl<K, M> Default for Traffic<K, M> {
    fn default() -> Self {
        Traffic {
            last_id: 0,
            in_flight: VecDeque::new(),
            forming: VecDeque::new(),
            crowded_at: None,
            under_way: 0,
            peak: None,
            quickest: None,
        }
    }
}

impl<K, M> Traffic<K, M> {
    /// Counts an insert that is sent alone now. Unless it `must_go`, this gives none if it had better join a group.
    pub fn depart(shared: &Arc<Mutex<Self>>, size: Size, must_go: bool) -> Option<Flight<K, M>> {
        let (mut traffic, now) = (shared.lock(), Instant::now());
        if traffic.is_busy(now) && !must_go {
            return None;
        }
        traffic.count_in(size, now);
        let flight = traffic.new_flight(shared);
        traffic.in_flight.push_back(Command { id: flight.id, sent: now, size });
        Some(flight)
    }

    /// Adds `member` to the group of its `key`. Gives the lead if it is the first.
    pub fn join(shared: &Arc<Mutex<Self>>, key: K, member: M, size: Size) -> Option<Lead<K, M>>
    where
        K: PartialEq,
    {
        let (mut traffic, now) = (shared.lock(), Instant::now());
        // The server is idle while a commit waits for the journal and the secondaries. With two groups, it works on one
        // meanwhile. More would only cost more commands.
        let most_inserts = traffic.count_in(size, now).max(CROWD).div_ceil(2);
        if let Some(at) = traffic.forming.iter().position(|group| group.key == key) {
            let Forming { members, size: total, .. } = &mut traffic.forming[at];
            members.push(member);
            total.inserts += size.inserts;
            total.documents += size.documents;
            total.bytes += size.bytes;
            if total.inserts >= most_inserts || total.documents >= MOST_DOCUMENTS || total.bytes >= MOST_BYTES {
                traffic.release(at, now);
            }
            return None;
        }
        let (flight, (leader, members)) = (traffic.new_flight(shared), oneshot::channel());
        traffic.forming.push_back(Forming { id: flight.id, key, size, members: vec![member], leader });
        traffic.release_while_idle(now);
        Some(Lead { flight, members })
    }

    /// Counts inserts as under way, and gives the most that were lately.
    fn count_in(&mut self, size: Size, now: Instant) -> usize {
        self.under_way += size.inserts;
        let higher = self.peak.filter(|(most, at)| *most > self.under_way && now - *at < CROWD_MEMORY);
        self.peak.insert(higher.unwrap_or((self.under_way, now))).0
    }

    fn new_flight(&mut self, shared: &Arc<Mutex<Self>>) -> Flight<K, M> {
        self.last_id += 1;
        Flight { traffic: shared.clone(), id: self.last_id, longest: None }
    }

    fn is_busy(&mut self, now: Instant) -> bool {
        let Some((round_trip, _)) = self.quickest else { return false };
        let is_load = |command: &&Command| now - command.sent < BLOCKED_AFTER + 4 * round_trip;
        let (mut inserts, mut work) = (self.forming.iter().map(|group| group.size.inserts).sum(), Duration::ZERO);
        for Command { size, .. } in self.in_flight.iter().rev().take_while(is_load) {
            inserts += size.inserts;
            work += COMMAND_COST * size.inserts.min(2) as u32 + DOCUMENT_COST * size.documents as u32;
            if work >= round_trip && inserts >= CROWD {
                break;
            }
        }
        if CROWD <= inserts {
            self.crowded_at = Some(now);
        }
        work >= round_trip && self.crowded_at.is_some_and(|at| now - at < CROWD_MEMORY)
    }

    /// Hands a forming group to its leader.
    fn release(&mut self, at: usize, now: Instant) {
        if let Some(Forming { id, size, members, leader, .. }) = self.forming.remove(at) {
            self.in_flight.push_back(Command { id, sent: now, size });
            leader.send(members).ok();
        }
    }

    fn release_while_idle(&mut self, now: Instant) {
        while !self.forming.is_empty() && !self.is_busy(now) {
            self.release(0, now);
        }
    }
}

impl<K, M> Lead<K, M> {
    /// Waits until the group is to be sent, and gives its members, the leader first.
    pub async fn gather(mut self) -> (Flight<K, M>, Vec<M>) {
        let members = match tokio::time::timeout(PATIENCE, &mut self.members).await {
            Ok(members) => members.ok(),
            Err(_) => {
                let mut traffic = self.flight.traffic.lock();
                if let Some(at) = traffic.forming.iter().position(|group| group.id == self.flight.id) {
                    traffic.release(at, Instant::now());
                }
                self.members.try_recv().ok()
            }
        };
        (self.flight, members.unwrap_or_default())
    }
}

impl<K, M> Flight<K, M> {
    /// Makes its round trip count, which that of a refusal must not. `network` is the network's own.
    pub fn note_success(&mut self, network: Duration) {
        self.longest = Some(network + LONGEST_COMMIT);
    }
}

impl<K, M> Drop for Flight<K, M> {
    fn drop(&mut self) {
        let (mut traffic, now) = (self.traffic.lock(), Instant::now());
        // A group that is still forming ends with its leader.
        if let Some(at) = traffic.forming.iter().position(|group| group.id == self.id) {
            traffic.under_way -= traffic.forming.remove(at).map_or(0, |group| group.size.inserts);
        }
        let at = traffic.in_flight.iter().position(|command| command.id == self.id);
        let ended = at.and_then(|at| traffic.in_flight.remove(at));
        traffic.under_way -= ended.as_ref().map_or(0, |command| command.size.inserts);
        if let Some(Command { sent, .. }) = ended
            && let Some(took) = self.longest.map(|longest| longest.min(now - sent))
            && traffic.quickest.is_none_or(|(quickest, seen)| took <= quickest || now - seen > ROUND_TRIP_MEMORY)
        {
            traffic.quickest = Some((took, now));
        }
        traffic.release_while_idle(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Shared = Arc<Mutex<Traffic<char, usize>>>;
    const ONE: Size = Size { inserts: 1, documents: 1, bytes: 100 };

    /// Traffic with this quickest round trip, and as many of 64 inserts as go alone in it.
    fn filled(round_trip_micros: u64) -> (Shared, Vec<Flight<char, usize>>) {
        let traffic = Shared::default();
        traffic.lock().quickest = Some((Duration::from_micros(round_trip_micros), Instant::now()));
        let flights = (0..64).map_while(|_| Traffic::depart(&traffic, ONE, false)).collect();
        // However slowly the test runs, none counts as blocked.
        traffic.lock().in_flight.iter_mut().for_each(|command| command.sent += Duration::from_secs(60));
        (traffic, flights)
    }

    #[test]
    fn inserts_go_alone_until_they_are_a_crowd_and_a_round_trip_of_work() {
        assert_eq!([100, 5000, 20_000].map(|micros| filled(micros).1.len()), [CROWD, 16, 64]);
    }

    #[test]
    fn blocked_inserts_are_no_load() {
        let (traffic, _flights) = filled(100);
        assert!(!traffic.lock().is_busy(Instant::now() + Duration::from_secs(61)));
    }

    #[tokio::test]
    async fn group_has_one_key_and_goes_when_it_is_full_or_has_waited() {
        let (traffic, _flights) = filled(100);
        traffic.lock().peak = Some((4 * MOST_DOCUMENTS, Instant::now() + Duration::from_secs(60)));
        let join = |(member, key)| Traffic::join(&traffic, key, member, ONE);
        let keys = "ab".chars().chain(std::iter::repeat_n('a', MOST_DOCUMENTS)).chain(['b']);
        let mut sizes = Vec::new();
        for lead in keys.enumerate().filter_map(join).collect::<Vec<_>>() {
            let members = lead.gather().await.1;
            sizes.push((members[0], members.len()));
        }
        assert_eq!(sizes, [(0, MOST_DOCUMENTS), (1, 2), (MOST_DOCUMENTS + 1, 1)]);
    }

    #[test]
    fn group_goes_once_it_has_half_of_the_inserts_under_way() {
        let (traffic, flights) = filled(100);
        let mut leads: Vec<_> = (0..=CROWD).filter_map(|member| Traffic::join(&traffic, 'a', member, ONE)).collect();
        assert_eq!(leads[0].members.try_recv().map(|members| members.len()), Ok(CROWD));
        assert!(leads[1].members.try_recv().is_err());
        drop((leads, flights));
        assert_eq!(traffic.lock().under_way, 0);
    }

    #[test]
    fn group_goes_as_soon_as_the_database_has_room() {
        let (traffic, flights) = filled(100);
        let mut lead = Traffic::join(&traffic, 'a', 7, ONE).unwrap();
        assert!(lead.members.try_recv().is_err());
        drop(flights);
        assert_eq!(lead.members.try_recv(), Ok(vec![7]));
    }
}
