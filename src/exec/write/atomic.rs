//! An `updateMany` or `deleteMany` on a server where one statement is atomic, as on Amazon DocumentDB.
//!
//! One that needs several commands runs as a client's transaction would, in a session of the proxy's own. So keys,
//! times, marks and rolls are dealt with by the code that serves such transactions.

use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;

use super::search::{read_all, whole_result};
use super::{Attempt, Attempted, Executor, Failure, Outcome, Stop, run_statement};
use crate::{
    doc,
    exec::{Call, Result, transaction},
    model::{Events, Period},
    plan::{Statement, many::find_ids},
    upstream::{Exchange, Fault, Request, accepted},
    value::{Doc, DocBuf},
    wire::{Code, Message, Refusal, Reply, encode_request},
};

/// As long as Amazon DocumentDB lets a write wait for a document's lock.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

const LIMITS: &str = "Nothing was written. On Amazon DocumentDB a statement that spans periods runs in one \
                      transaction, of at most 32 MB and one minute; if it is larger, narrow its filter by time";

/// Which periods have matches.
pub enum Matches<'w> {
    None,
    OnlyIn(&'w Period),
    /// Several, or else the server would not say.
    Spread,
}

/// Looks at `periods` in turn, oldest first, so that a document which moves meanwhile is met.
pub async fn matches_in<'w>(
    attempt: &mut Attempt<'w, '_>,
    statement: &Statement<'_>,
    periods: &[&'w Period],
) -> Attempted<Matches<'w>> {
    if statement.matches_by_chance() {
        return Ok(Matches::Spread);
    }
    let mut found = Matches::None;
    for period in periods {
        let replies = read_all(attempt, &[find_ids(attempt.cx, statement, period, 1)]).await?;
        match (replies.first().and_then(whole_result).map(Doc::is_empty), &found) {
            (Some(true), _) => {}
            (Some(false), Matches::None) => found = Matches::OnlyIn(period),
            _ => return Ok(Matches::Spread),
        }
    }
    attempt.check_layout().await.map(|()| found)
}

/// Runs `statement` in a transaction, and again while other writers hold its documents.
pub fn in_transaction<'f>(
    executor: &'f mut Executor<'_, '_>,
    statement: &'f Statement<'_>,
) -> BoxFuture<'f, Result<Outcome, Failure>> {
    Box::pin(async move {
        let started = Instant::now();
        loop {
            let error = match try_once(executor, statement).await? {
                Ok(outcome) if !outcome.error.as_ref().is_some_and(is_conflict) => return Ok(outcome),
                Ok(outcome) => outcome.error.unwrap_or_default(),
                Err(Refusal(error)) => error,
            };
            if !is_conflict(&error) || started.elapsed() > LONGEST_WAIT {
                return Err(failure(error.as_doc()));
            }
            executor.call.in_time(tokio::time::sleep((started.elapsed() / 2).min(LONGEST_PAUSE))).await?;
        }
    })
}

fn is_conflict(error: &DocBuf) -> bool {
    Code::WriteConflict.is_in(error.as_doc())
}

/// What the client, which knows of no transaction, is told of the `error` that ended one.
fn failure(error: Doc) -> Failure {
    match Stop::of_read(Refusal::of_write_error(error.without(&["errorLabels"]).as_doc()).into()) {
        Stop::Fault(fault) => Stop::Fault(fault),
        _ => {
            let message = format!("{}. {LIMITS}", error.str("errmsg").unwrap_or_default().trim_end_matches('.'));
            Stop::Failed(error.only(&["code"]).with("errmsg", message))
        }
    }
}

/// A refusal is that of a transaction which has written nothing. After a fault it may have committed.
async fn try_once(executor: &mut Executor<'_, '_>, statement: &Statement<'_>) -> Result<Result<Outcome, Refusal>> {
    let (role, call) = (executor.progress.next_role(), &mut *executor.call);
    let (session, namespace) = (call.exchange.new_own_transaction(Events::Shown), call.namespace());
    let first = doc! { (statement.form.into_str()): namespace.collection(), "startTransaction": true };
    let frame = encode_request(first.and(session.as_doc()).with("$db", namespace.db()).as_doc(), None);
    let message = Message::parse(&frame).map_err(std::io::Error::from)?;
    let request = Request::new(&message);
    let ran = {
        let mut inner = within(call, &request).await?;
        run_statement(&mut Executor::new(&mut inner, std::slice::from_ref(statement)), statement).await
    };
    let ran = match ran {
        Ok(outcome) => call.exchange.commit_for_client(session.as_doc(), role).map(|commit| (outcome, commit)),
        Err(Fault::Refused(refusal)) => Err(refusal),
        Err(fault) => return Err(fault),
    };
    let (outcome, commit) = match ran {
        Ok((outcome, commit)) if outcome.error.is_none() => (outcome, commit),
        failed => {
            end(call, doc! { "abortTransaction": 1, "$db": "admin" }.and(session.as_doc())).await?;
            return Ok(failed.map(|(outcome, _)| outcome));
        }
    };
    let reply = end(call, commit).await?;
    if Code::WriteConflict.is_in(reply.body()) {
        return Ok(Err(Refusal(reply.body().to_buf())));
    }
    executor.progress.writes += 1;
    accepted(executor.call.exchange.conclude_for_client(role, &reply))?;
    Ok(Ok(outcome))
}

/// A call for `request`, which belongs to the transaction, on the socket of `call` and under its time limit.
async fn within<'i>(call: &'i mut Call<'_>, request: &'i Request<'i>) -> Result<Call<'i>> {
    let (namespace, deadline) = (call.namespace(), call.exchange.deadline);
    let mut inner = Call::new(call.proxy, Exchange::new(call.exchange.link, request));
    (inner.exchange.namespace, inner.exchange.deadline) = (Some(namespace), deadline);
    inner.transaction = transaction::key_of(&mut inner).await?;
    Ok(inner)
}

/// Sends the commit or the abort, and lets go of what the transaction has held.
async fn end(call: &mut Call<'_>, command: DocBuf) -> Result<Reply> {
    let frame = encode_request(command.as_doc(), None);
    let message = Message::parse(&frame).map_err(std::io::Error::from)?;
    let request = Request::new(&message);
    let mut inner = within(call, &request).await?;
    match transaction::end(&mut inner).await? {
        Some(reply) => Ok(reply.as_doc().into()),
        None => Ok(inner.exchange.forward().await?),
    }
}
