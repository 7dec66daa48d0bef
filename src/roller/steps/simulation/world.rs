//! The simulated proxies with their clients and faults, and the invariants that must hold among them.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    database::{Collection, Documents, is_live},
    io::SimulatedJob,
};
use crate::{
    doc,
    model::{Fence, Layout, Period, ProxyId, testing},
    plan::{
        Routing, TargetPeriod,
        maintenance::{Now, Schedule},
    },
    roller::steps::run_due,
    value::{DAY, Millis},
};

const LEASE: Millis = 1000;
/// No write takes this long to arrive.
pub const LATE_WRITE: Millis = 6000;
const KEYS: i64 = 60;

#[derive(Clone, Copy)]
pub struct Settings {
    pub rule: &'static str,
    pub has_validator: bool,
    pub records_late_writes: bool,
}

pub struct Proxy {
    pub id: ProxyId,
    /// The layout as it last read it.
    pub layout: Arc<Layout>,
    lease_until: Millis,
    term: u32,
    paused_until: Millis,
    is_dead: bool,
    schedule: Rc<Mutex<Schedule>>,
}

/// An insert, or an update of the time, on its way to the database.
struct Write {
    proxy: ProxyId,
    version: i64,
    period: String,
    is_insert: bool,
    id: i64,
    time: Millis,
    arrives: Millis,
}

pub struct State {
    pub now: Millis,
    origin: Instant,
    random: StdRng,
    has_faults: bool,
    settings: Settings,
    pub layout: Arc<Layout>,
    pub collections: BTreeMap<String, Collection>,
    pub proxies: Vec<Proxy>,
    pub late_writes_until: Millis,
    pub drops: usize,
    writes: Vec<Write>,
    /// What clients have been told is stored.
    oracle: Documents,
}

pub struct World {
    state: Rc<RefCell<State>>,
    /// What each proxy's maintenance is doing. A proxy's death drops it wherever it stands.
    jobs: [Option<Pin<Box<dyn Future<Output = ()>>>>; 3],
}

impl Proxy {
    fn new(layout: &Arc<Layout>) -> Self {
        let (id, layout, schedule) = (ProxyId::new(), layout.clone(), Rc::default());
        Proxy { id, layout, lease_until: 0, term: 0, paused_until: 0, is_dead: false, schedule }
    }
}

impl State {
    pub fn instant(&self) -> Instant {
        self.origin + Duration::from_millis((self.now - DAY) as u64)
    }

    fn one_in(&mut self, times: u32) -> bool {
        self.random.random_ratio(1, times)
    }

    pub fn fault(&mut self, one_in: u32) -> bool {
        self.has_faults && self.one_in(one_in)
    }

    pub fn term_of(&self, at: usize) -> Option<u32> {
        (self.proxies[at].lease_until > self.now).then_some(self.proxies[at].term)
    }

    pub fn store(&mut self, at: usize, mut edit: impl FnMut(&mut Layout)) -> Arc<Layout> {
        let mut layout = Layout { version: self.layout.version + 1, ..Layout::clone(&self.layout) };
        edit(&mut layout);
        self.layout = layout.into();
        self.proxies[at].layout = self.layout.clone();
        self.layout.clone()
    }

    pub fn is_settled(&self, version: i64) -> bool {
        self.proxies.iter().filter(|proxy| proxy.lease_until > self.now).all(|proxy| {
            proxy.layout.version >= version
                && self.writes.iter().all(|write| write.proxy != proxy.id || write.version >= version)
        })
    }

    /// Lets a proxy die, be paused, or be replaced. Says whether it runs.
    fn suffer(&mut self, at: usize) -> bool {
        let (dies, pause) = (self.fault(1200), self.fault(600).then(|| self.random.random_range(0..3 * LEASE)));
        let (now, proxy) = (self.now, &mut self.proxies[at]);
        proxy.is_dead |= dies;
        proxy.paused_until =
            proxy.paused_until.max(pause.filter(|_| proxy.paused_until < now).map_or(0, |pause| now + pause));
        if (1..=now).contains(&proxy.lease_until) && self.settings.records_late_writes {
            self.late_writes_until = now + LATE_WRITE;
        }
        if proxy.is_dead && proxy.lease_until <= now {
            *proxy = Proxy::new(&self.layout);
        }
        !proxy.is_dead && proxy.paused_until < now
    }

    fn renew(&mut self, at: usize) {
        let proxy = &mut self.proxies[at];
        proxy.term += u32::from(proxy.lease_until <= self.now);
        (proxy.lease_until, proxy.layout) = (self.now + LEASE, self.layout.clone());
    }

    /// Sends a write as the write path does: it updates the holder of the key if there is a live one, and else inserts.
    fn send_write(&mut self, at: usize) {
        let (id, routing) =
            (self.random.random_range(0..KEYS), Routing::new(self.proxies[at].layout.clone(), self.now));
        let time = if id < 2 { Millis::MAX } else { self.now + self.random.random_range(-500..3000) };
        let layout = &routing.layout;
        if let TargetPeriod::New(slot) = routing.target_at(Some(time)) {
            self.proxies[at].schedule.lock().requested(layout).rolls.insert(slot);
        }
        let holds =
            |period: &&Period| self.collections.get(&period.name).is_some_and(|own| own.documents.contains_key(&id));
        let holder = layout.periods.iter().find(holds);
        if holder.is_some_and(|period| period.is_blocked() || period.is_next()) {
            return;
        }
        let mut is_insert = true;
        if let Some((period, own)) = holder.and_then(|period| Some((period, self.collections.get_mut(&period.name)?))) {
            is_insert = !is_live(own.documents[&id], routing.cutoff(period));
            own.documents.retain(|other, _| *other != id || !is_insert);
        }
        let delay = if self.fault(25) {
            self.random.random_range(0..LATE_WRITE - LEASE)
        } else {
            self.random.random_range(0..30)
        };
        let period = holder.filter(|_| !is_insert).unwrap_or(layout.open()).name.clone();
        let (proxy, version) = (self.proxies[at].id, layout.version);
        self.writes.push(Write { proxy, version, period, is_insert, id, time, arrives: self.now + delay });
    }

    fn deliver_writes(&mut self) {
        for write in self.writes.extract_if(.., |write| write.arrives <= self.now) {
            let Some(collection) = self.collections.get_mut(&write.period) else { continue };
            let is_fenced = collection.fence().is_some_and(|fence| write.is_insert || fence == Fence::Full);
            if !is_fenced && collection.documents.contains_key(&write.id) != write.is_insert {
                collection.documents.insert(write.id, write.time);
                // A proxy without a lease acknowledges nothing, so its document may then be there or not.
                match self.proxies.iter().any(|proxy| proxy.id == write.proxy && proxy.lease_until > self.now) {
                    true => self.oracle.insert(write.id, write.time),
                    false => self.oracle.remove(&write.id),
                };
            }
        }
    }

    fn begin_transaction(&mut self, at: usize) {
        let (layout, end) = (self.proxies[at].layout.clone(), self.now + self.random.random_range(0..2000));
        if !layout.delay.is_some_and(|delay| delay.drains_transactions(self.now)) {
            for period in layout.periods.iter() {
                self.collections
                    .entry(period.name.clone())
                    .and_modify(|own| own.locked_until = own.locked_until.max(end));
            }
        }
    }

    /// As a write that meets a fence does, and the proxy that clears up after dead ones.
    fn report_fences(&mut self, at: usize) {
        let Proxy { layout, schedule, .. } = &self.proxies[at];
        for period in layout.periods.iter().filter(|period| !period.is_blocked() && !layout.is_fencing()) {
            if self.collections.get(&period.name).is_some_and(|own| own.fence().is_some()) {
                schedule.lock().requested(layout).fenced.insert(period.name.clone());
            }
        }
    }

    fn check(&self) -> Result<(), String> {
        let (layout, cutoff) = (&self.layout, self.layout.rule.cutoff(self.now));
        let count = |wanted: fn(&Period) -> bool| layout.periods.iter().filter(|period| wanted(period)).count();
        if count(Period::is_open) != 1 || count(Period::is_next) > 1 || !layout.open().is_open() {
            return Err(format!("the periods are {:?}", &layout.periods[..]));
        }
        let mut stored = BTreeSet::new();
        for period in layout.periods.iter() {
            let collection = self.collections.get(&period.name).ok_or(format!("{} is listed but gone", period.name))?;
            if let Some((id, _)) = collection.live(cutoff).find(|(id, _)| !stored.insert(*id)) {
                return Err(format!("key {id} is stored twice"));
            }
        }
        let lost = self.oracle.iter().find(|(id, time)| is_live(**time, cutoff) && !stored.contains(id));
        lost.map_or(Ok(()), |(id, _)| Err(format!("live document {id} is lost")))
    }
}

impl World {
    pub fn new(settings: Settings, seed: u64) -> Self {
        let mut layout = testing::layout(&format!("period = '2s'\n{}", settings.rule), Vec::new(), 0);
        layout.template.options = doc! { "validator": settings.has_validator.then(|| doc! { "n": 1 }) };
        let (layout, base) = (Arc::new(layout), Collection::new(doc! {}));
        let state = State {
            now: DAY,
            origin: Instant::now(),
            random: StdRng::seed_from_u64(seed),
            has_faults: false,
            settings,
            collections: [(layout.namespace.collection().to_owned(), base)].into(),
            proxies: (0..3).map(|_| Proxy::new(&layout)).collect(),
            layout,
            late_writes_until: 0,
            drops: 0,
            writes: Vec::new(),
            oracle: Documents::new(),
        };
        World { state: Rc::new(RefCell::new(state)), jobs: Default::default() }
    }

    pub fn run(&mut self, length: Millis, has_faults: bool) -> Result<(), String> {
        self.state.borrow_mut().has_faults = has_faults;
        for _ in 0..length / 10 {
            self.state.borrow_mut().now += 10;
            (0..self.jobs.len()).for_each(|at| self.advance(at));
            let mut state = self.state.borrow_mut();
            state.deliver_writes();
            state.check().map_err(|broken| format!("{broken} after {} ms", state.now - DAY))?;
        }
        Ok(())
    }

    fn advance(&mut self, at: usize) {
        let mut state = self.state.borrow_mut();
        if !state.suffer(at) {
            self.jobs[at].take_if(|_| state.proxies[at].is_dead);
            return;
        }
        if state.term_of(at).is_none() || state.one_in(3) {
            state.renew(at);
        }
        if state.one_in(12) {
            state.send_write(at);
        }
        if state.fault(500) {
            state.begin_transaction(at);
        }
        if state.one_in(500) {
            state.report_fences(at);
        }
        let (Proxy { layout, schedule, term, .. }, clock) = (&state.proxies[at], Now { now: state.now, doubt: None });
        if self.jobs[at].is_none() && schedule.lock().next_step(layout, &clock, state.instant()).is_some() {
            let (job, schedule) =
                (SimulatedJob { state: self.state.clone(), proxy: at, term: *term }, schedule.clone());
            self.jobs[at] = Some(Box::pin(async move {
                if job.take().await.is_ok() {
                    run_due(&job, &schedule).await.ok();
                }
            }));
        }
        let operations = state.random.random_range(0..6);
        drop(state);
        for _ in 0..operations {
            self.jobs[at].take_if(|job| job.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready());
        }
    }

    /// Once the faults have ended, the collection must roll with the clock and shed what has expired.
    pub fn check_progress(&self) -> Result<(), String> {
        let state = self.state.borrow();
        let (layout, long_ago) = (&state.layout, state.layout.rule.cutoff(state.now - 15_000));
        let is_known =
            |name: &String| name == layout.namespace.collection() || layout.hidden_names().any(|own| own == name);
        let failures = [
            (layout.open().slot.is_none_or(|slot| slot.end < state.now - 8000), "it does not roll"),
            (state.drops < 3, "it does not drop"),
            (
                state.collections.values().any(|own| own.live(long_ago).count() < own.documents.len()),
                "expired documents stay",
            ),
            (state.collections.values().any(|own| own.fence() == Some(Fence::Inserts)), "a fence stays"),
            // A proxy that was paused as it made a collection can leave that one, empty.
            (
                state.collections.iter().any(|(name, own)| !is_known(name) && !own.documents.is_empty()),
                "a collection is unlisted",
            ),
        ];
        let failure = failures.into_iter().find(|(fails, _)| *fails);
        failure.map_or(Ok(()), |(_, failure)| Err(format!("{failure}: {:?} {:?}", &layout.periods[..], layout.retired)))
    }
}
