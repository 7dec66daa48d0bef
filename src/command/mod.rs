//! Serving one command: decide whether it concerns a rolling collection, and answer it if so.

mod read;
mod schema;
mod stream;
mod write;

use std::{io, sync::Arc};

use self::{
    read::{aggregate, cursors, explain, parse, query, stats},
    schema::{administer, alter, listing, rename, search},
};
pub use crate::upstream::request::Kind;
use crate::{
    catalog::{Level, Pin},
    doc,
    exec::{Call, Proxy, Result, transaction, unavailable, unsupported},
    model::{Layout, Namespace, Retention},
    upstream::{Exchange, Fault, Link, Request, request::Ambiguous},
    value::DocBuf,
    wire::{Code, Message, Refusal, was_not_run},
};

pub enum Answer {
    /// The database must get the request as it is. The pin is to be held until it has replied.
    Relay(Option<Pin>),
    Body(DocBuf),
}

/// Serves one request of a client.
pub async fn answer(proxy: &Proxy, link: &mut Link, request: &Request<'_>) -> io::Result<Answer> {
    let mut call = Call::new(proxy, Exchange::new(link, request));
    match dispatch(&mut call).await {
        Err(Fault::Unusual) => Box::pin(answer_unusual(call)).await,
        outcome => conclude(&mut call, outcome).await,
    }
}

/// Has the server judge a request, and then serves it in the form that the proxy reads.
async fn answer_unusual(mut call: Call<'_>) -> io::Result<Answer> {
    call.take_pin();
    let normalise = |request: &Request| {
        let refuse = |Ambiguous(field)| unsupported(format_args!("two values for `{field}`; give it once"));
        Ok(request.normalised().map_err(refuse)?)
    };
    let frame = match call.exchange.dry_run().await.and_then(|()| normalise(call.request())) {
        Ok(frame) => frame,
        Err(fault) => return conclude(&mut call, Err(fault)).await,
    };
    let message = Message::parse(&frame)?;
    let (request, deadline) = (Request::new(&message), call.exchange.deadline);
    let mut call = Call::new(call.proxy, Exchange::new(call.exchange.link, &request));
    (call.is_judged, call.exchange.deadline) = (true, call.exchange.deadline.and(deadline));
    let outcome = dispatch(&mut call).await;
    conclude(&mut call, outcome).await
}

/// Makes the client's answer of a command's outcome.
async fn conclude(call: &mut Call<'_>, outcome: Result<Answer>) -> io::Result<Answer> {
    let request = call.request();
    let body = match outcome {
        Ok(Answer::Body(body)) if call.exchange.has_effect && was_not_run(body.as_doc()) => {
            Box::pin(call.fail(Refusal(body))).await?
        }
        // The server tells such a write nothing, even if it waits for the reply.
        Ok(Answer::Body(_))
            if matches!(request.kind, Kind::Insert | Kind::Update | Kind::Delete) && request.is_unacknowledged() =>
        {
            call.exchange.finish(doc! { "n": 0, "nModified": (request.kind == Kind::Update).then_some(0) })
        }
        Ok(Answer::Body(body)) => call.exchange.finish(body),
        Ok(Answer::Relay(_pin)) if request.start_transaction.is_some() => {
            Box::pin(call.exchange.forward()).await?.body().to_buf()
        }
        Ok(relay) => return Ok(relay),
        Err(Fault::Refused(refusal)) => Box::pin(call.fail(refusal)).await?,
        Err(Fault::Io(error)) => return Err(error),
        Err(Fault::Unusual) => return Err(io::Error::other("a request was to be judged twice")),
    };
    if call.exchange.abort_was_refused {
        transaction::doom(call);
    } else if request.in_transaction()
        && !body.as_doc().flag("ok")
        && (request.start_transaction.is_some() || Code::Unauthorized.is_in(body.as_doc()))
    {
        transaction::refused(call);
    }
    Ok(Answer::Body(body))
}

async fn dispatch(call: &mut Call<'_>) -> Result<Answer> {
    let (request, kind) = (call.request(), call.request().kind);
    if request.in_transaction() {
        call.transaction = Box::pin(transaction::key_of(call)).await?;
        transaction::check_not_doomed(call)?;
    }
    if request.start_transaction.is_some() {
        Box::pin(transaction::begin(call)).await?;
    }
    match kind {
        Kind::Unrelated | Kind::Hello | Kind::Authenticate => return Ok(Answer::Relay(None)),
        Kind::GetMore => match cursors::held(call) {
            Some(id) => return Box::pin(cursors::get_more(call, id)).await,
            None => return Box::pin(stream::relayed::get_more(call)).await,
        },
        Kind::KillCursors => return Box::pin(cursors::kill(call)).await,
        Kind::Sessions => return Box::pin(cursors::tend_sessions(call)).await,
        Kind::EndTransaction => {
            return Ok(Box::pin(transaction::end(call)).await?.map_or(Answer::Relay(None), Answer::Body));
        }
        Kind::ListCollections => return Box::pin(listing::collections(call)).await,
        Kind::DropDatabase => return Box::pin(alter::drop_database(call)).await,
        // It cannot be told which collections it names, and the server may still accept it.
        Kind::BulkWrite if request.message.documents("nsInfo").is_none() && !call.is_judged => {
            return Err(call.malformed().await);
        }
        Kind::BulkWrite => return Box::pin(write::bulk(call)).await,
        Kind::Aggregate => match parse::change_stream(request.body()) {
            Some(options) => return Box::pin(stream::open(call, options)).await,
            None => return Box::pin(aggregate::aggregate(call)).await,
        },
        Kind::Explain => return Box::pin(explain::explain(call)).await,
        Kind::RenameCollection => return Box::pin(rename::rename(call)).await,
        Kind::Administer => return Box::pin(administer::administer(call)).await,
        Kind::DbStats => return Box::pin(stats::database(call)).await,
        Kind::Other if search::is_search_command(request.name) => return Box::pin(search::manage(call)).await,
        Kind::Other => return Box::pin(unknown(call)).await,
        _ => {}
    }
    let Some(collection) = request.target.as_str() else { return Ok(Answer::Relay(None)) };
    let (namespace, level) =
        (Namespace::new(request.db, collection), if kind.is_read() { Level::Read } else { Level::Write });
    if matches!(kind, Kind::Drop | Kind::CreateIndexes | Kind::CollMod) {
        call.proxy.roller.reconsider(|declined| *declined == namespace);
    }
    if !call.turn_to(namespace.clone(), level, kind.may_insert()).await? {
        return not_rolling(call, kind, &namespace).await;
    }
    call.check_wellformed()?;
    if request.is_retryable_write() && !call.exchange.can().has_statement_ids() {
        let cause = "a retryable write on Amazon DocumentDB, where one write cannot be spread over periods; add \
                     retryWrites=false to the connection string";
        return Err(unsupported(cause).into());
    }
    // Boxed where rare, so that a connection's task stays small.
    let body = match kind {
        Kind::Find | Kind::Count | Kind::Distinct => query::query(call, false).await?,
        Kind::Insert => Box::pin(write::insert(call)).await?,
        Kind::Update | Kind::Delete => Box::pin(write::modify(call, kind)).await?,
        Kind::FindAndModify => Box::pin(write::find_and_modify(call)).await?,
        Kind::CollStats => Box::pin(stats::collection(call)).await?,
        Kind::ListIndexes => return Box::pin(listing::indexes(call)).await,
        _ => return Box::pin(alter::alter(call, kind)).await,
    };
    Ok(Answer::Body(body))
}

/// A command on a collection that does not roll, but may be a view of one that does.
async fn not_rolling(call: &mut Call<'_>, kind: Kind, namespace: &Namespace) -> Result<Answer> {
    let Some(snapshot) = call.snapshot() else { return Ok(Answer::Relay(None)) };
    let is_view = || snapshot.view(namespace).is_some();
    match kind {
        Kind::Find | Kind::Count | Kind::Distinct if is_view() => {
            call.check_wellformed()?;
            Box::pin(query::query(call, true)).await.map(Answer::Body)
        }
        // What has taken a rolling collection's name, but cannot roll, gives it back when dropped.
        Kind::Drop if snapshot.layout(namespace).is_some() => Box::pin(alter::alter(call, kind)).await,
        Kind::Create | Kind::CollMod | Kind::Drop
            if is_view()
                || (call.request().body().has("viewOn") && snapshot.in_db(namespace.db()).next().is_some()) =>
        {
            Box::pin(alter::alter_view(call)).await
        }
        _ => Ok(Answer::Relay(call.take_pin().filter(|_| !kind.is_read()))),
    }
}

/// A command that the proxy does not know is relayed only if the base is all that it could mean.
async fn unknown(call: &mut Call<'_>) -> Result<Answer> {
    let request = call.request();
    let Some(target) = request.target.as_str() else { return Ok(Answer::Relay(None)) };
    let pin = call.proxy.catalog.pin(None, Level::Read).await.map_err(unavailable)?;
    // `mapReduce` names its output too.
    let output =
        request.body().get("out").and_then(|out| out.as_doc().map_or(Some(out), |out| out.values().next())?.as_str());
    let named = [Some(target), output]
        .into_iter()
        .flatten()
        .map(|name| Namespace::new(request.db, name))
        .chain(Namespace::parse(target));
    let is_plain = |layout: &Arc<Layout>| layout.is_base_only() && layout.rule.retention == Retention::Forever;
    for namespace in named {
        if pin.snapshot.view(&namespace).is_some()
            || pin.snapshot.rolling(&namespace).is_some_and(|layout| !is_plain(layout))
        {
            return Err(unsupported(format_args!(
                "the command {}; run it on each period, on a direct connection",
                request.name
            ))
            .into());
        }
    }
    Ok(Answer::Relay(None))
}
