//! One attempt at a write: the checks before and after each backend command.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Attempt, Stall, Stop,
    moves::error_of,
    statement::{Outcome, Statement},
    upsert::seeding,
    work::Work,
};
use crate::{
    catalog::Level,
    exec::{Call, Result, Scope, transaction},
    model::{Layout, Period, Placement, is_fence_error},
    plan::{Home, Routing, missed_deadline, with_deadline},
    upstream::{Fault, Role},
    value::{Doc, DocBuf},
    wire::{Code, Refusal, Reply},
};

/// A retried upsert must say that it is one.
const RETRY_WITHOUT_UPSERT: i64 = 40608;

/// As long as drivers wait for a primary.
const CATALOG_PATIENCE: Duration = Duration::from_secs(30);

pub struct Writer<'w, 'a> {
    pub call: &'w mut Call<'a>,
    pub work: &'w mut Work,
    pub scope: &'w Scope,
}

/// The error for a write that a pause of the proxy has left in doubt. No driver retries it.
pub fn in_doubt() -> Refusal {
    Code::InternalError.refuse(
        "mongoroll was paused for longer than its lease during this write, which may or may \
         not have taken effect; read the documents to see",
    )
}

/// Tries a step that a write already made depends on, until it succeeds or an election would have ended.
pub async fn persist<T, E, F: Future<Output = Result<T, E>>>(step: impl Fn() -> F) -> Result<T, Refusal> {
    let started = Instant::now();
    loop {
        match step().await.ok() {
            None if started.elapsed() < CATALOG_PATIENCE => tokio::time::sleep(Duration::from_millis(100)).await,
            outcome => return outcome.ok_or_else(in_doubt),
        }
    }
}

/// The scope for one attempt.
pub async fn scope(call: &mut Call<'_>, work: &Work) -> Result<Scope> {
    let mut scope = call.scope(Level::Write).await?;
    scope.routing.prepare_for_writing();
    let is_ahead = |layout: &&Arc<Layout>| {
        (layout.version, &layout.namespace) == (scope.current.version, &scope.current.namespace)
    };
    if let Some(switched) = work.switched.as_ref().filter(is_ahead) {
        (scope.routing, scope.current) = (Routing::at(switched.clone(), scope.routing.moment()), switched.clone());
    }
    let (pinned, current) = (&scope.routing.layout, &scope.current);
    if pinned.version != current.version
        && (pinned.open().name != current.open().name || pinned.template != current.template)
    {
        return Err(transaction::conflict("it rolled since the transaction began").into());
    }
    Ok(scope)
}

impl<'w> Writer<'w, '_> {
    pub fn routing(&self) -> &'w Routing {
        &self.scope.routing
    }

    pub fn in_transaction(&self) -> bool {
        self.call.request().in_transaction()
    }

    pub fn blocked(&self, fenced: Option<&Period>) -> Stop {
        Stall::Blocked { version: self.scope.current.version, fenced: fenced.map(|period| period.name.clone()) }.into()
    }

    /// Whether a write to `period` failed on the fence. It rises only once every write knows that it may.
    pub fn met_fence(&self, period: &Period, error: Doc) -> bool {
        is_fence_error(error, || {
            let layout = &self.scope.current;
            layout.template.strict_validator().is_none()
                || !self.call.proxy.catalog.covers(&self.scope.pin)
                || layout
                    .period(&period.name)
                    .is_none_or(|now| now.is_blocked() || (layout.is_fencing() && !now.is_closed()))
        })
    }

    /// The period that takes a document, once any roll that it calls for has been made or given up.
    pub fn settle_on(&self, home: Home<'w>) -> Attempt<&'w Period> {
        match home {
            Home::In(period) => return Ok(period),
            Home::New(slot) if self.in_transaction() => transaction::wish(self.call, slot),
            // Under live traffic, a roll goes on beside the writes.
            Home::New(slot)
                if self.routing().has_just_begun(slot)
                    && self.call.proxy.roller.is_reaching(&self.scope.current, slot) => {}
            Home::New(slot) if self.work.awaits_roll(slot, self.routing()) => {
                return Err(Stall::Roll(slot).into());
            }
            Home::New(_) => {}
        }
        Ok(self.routing().layout.open())
    }

    /// Stalls unless `period` may be written to now. A write that would pass the fence, or be cut
    /// in two by it, says so in `must_not_meet_fence`.
    pub fn admit(&self, period: &Period, must_not_meet_fence: bool) -> Attempt<()> {
        let layout = &self.scope.current;
        let now =
            if layout.version == self.routing().layout.version { Some(period) } else { layout.period(&period.name) };
        let meets_fence = |now: &Period| now.fenced || (layout.is_fencing() && !now.is_closed());
        match now {
            Some(now) if !(now.retiring || (must_not_meet_fence && meets_fence(now))) => Ok(()),
            _ => Err(self.blocked(None)),
        }
    }

    /// Sends a write to `period`. One that `gains` can give it a new key or time.
    pub async fn write(
        &mut self,
        period: &Period,
        gains: bool,
        command: DocBuf,
        sequence: Option<(&str, &[Doc<'_>])>,
    ) -> Attempt<Reply> {
        self.admit(period, gains && command.as_doc().flag("bypassDocumentValidation") && !period.is_closed())?;
        if self.call.proxy.catalog.has_lapsed(&self.scope.pin) {
            return Err(Stall::Again.into());
        }
        let role = if self.work.defers_concern && self.work.writes > 0 { Role::EarlyWrite } else { Role::Write };
        self.work.writes += 1;
        let reply = self.call.exchange.send(role, command, sequence).await?;
        if error_of(&reply).is_some_and(|error| missed_deadline(error) && error.int("index").unwrap_or(0) == 0) {
            return Err(Stall::Contended.into());
        }
        if gains && !is_miss(reply.body()) {
            self.note_gain(period).await?;
        }
        Ok(reply)
    }

    /// `command`, which runs `statements`, with the end of the lease as its deadline if one may change a unique key.
    /// A transaction needs none: it is checked after each write, and no fence can rise before it ends.
    pub fn bounded(&self, command: DocBuf, statements: &[Statement]) -> DocBuf {
        let needs_deadline = statements.iter().any(|statement| self.reach(statement).keys)
            && self.routing().layout.rule.placement == Placement::Current
            && self.call.exchange.can().takes_variables()
            && !self.in_transaction();
        if needs_deadline {
            with_deadline(command.as_doc(), self.call.proxy.catalog.lease_end(&self.scope.pin))
        } else {
            command
        }
    }

    /// The latest layout, on which it depends whether a write stands.
    async fn latest_after_writing(&self) -> Result<Arc<Layout>, Refusal> {
        persist(|| self.call.latest(self.scope)).await
    }

    /// Remembers a period that has gained, if the proxy was away while it closed.
    pub async fn note_gain(&mut self, period: &Period) -> Attempt<()> {
        if !period.is_closed() && !self.call.proxy.catalog.covers(&self.scope.pin) {
            let latest = self.latest_after_writing().await?;
            if latest.period(&period.name).is_none_or(Period::is_closed) {
                if self.in_transaction() {
                    return Err(transaction::conflict("it rolled since the transaction began").into());
                }
                self.work.doubts.push(period.clone());
            }
        }
        Ok(())
    }

    /// Runs `statement` on the live documents of `period` that match `filter`.
    pub async fn apply(
        &mut self,
        statement: &Statement<'_>,
        period: &Period,
        filter: Doc<'_>,
        upsert: bool,
    ) -> Attempt<Outcome> {
        let (routing, live) = (self.routing(), self.routing().live(period, filter));
        // The server takes no `$expr` in an upsert, so then the search and the insert are two commands.
        let is_apart = statement.upsert && routing.layout.rule.computes_expiry();
        let mut outcome = self.send(statement, period, statement.entry(live.as_doc(), upsert && !is_apart)).await?;
        // For a retry the server has the first result on record, and writes nothing.
        let is_retry =
            outcome.error.as_ref().is_some_and(|error| error.as_doc().int("code") == Some(RETRY_WITHOUT_UPSERT));
        if (is_retry && statement.upsert) || (upsert && is_apart && !outcome.is_final()) {
            outcome = self.send(statement, period, statement.entry(seeding(filter).as_doc(), true)).await?;
        }
        if outcome.error.as_ref().is_some_and(|error| self.met_fence(period, error.as_doc())) {
            return Err(if statement.multi { in_doubt().into() } else { self.blocked(Some(period)) });
        }
        // A delete passes the fence, so a period's survivors may have been copied before it came.
        if statement.is_delete() && outcome.n > 0 && !self.call.proxy.catalog.covers(&self.scope.pin) {
            let latest = self.latest_after_writing().await?;
            if latest.period(&period.name).is_none_or(|now| now.retiring) {
                return Err(in_doubt().into());
            }
        }
        Ok(outcome)
    }

    async fn send(&mut self, statement: &Statement<'_>, period: &Period, entry: DocBuf) -> Attempt<Outcome> {
        let command = statement.command(
            &period.name,
            entry,
            self.work.options.as_doc(),
            self.call.request().is_retryable_write(),
        );
        let command = self.bounded(command, std::slice::from_ref(statement));
        let reply = self.write(period, !statement.is_delete(), command, None).await?;
        Ok(Outcome::read(statement.form, reply)?)
    }
}

/// Whether the reply to a write says that it matched nothing.
fn is_miss(reply: Doc) -> bool {
    reply.doc("lastErrorObject").unwrap_or(reply).int("n") == Some(0) && !reply.has("writeErrors")
}

/// The failure of a read made for a statement is that statement's, as it would be without the read,
/// unless it concerns the whole command.
pub fn for_statement(fault: Fault) -> Stop {
    let is_general = |refusal: &Refusal| {
        let error = refusal.0.as_doc();
        refusal.is_retryable()
            || error.has("errorLabels")
            || Code::Unauthorized.is_in(error)
            || Code::MaxTimeMSExpired.is_in(error)
    };
    match fault {
        Fault::Refused(refusal) if !is_general(&refusal) => Stop::Failed(refusal.0),
        fault => fault.into(),
    }
}
