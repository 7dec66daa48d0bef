//! Which code serves a command, and which commands go to the database untouched.

use std::sync::Arc;

use super::{
    aggregate, each_period, query_settings,
    read::{cursors, explain, parse, query, stats},
    schema::{define, drop, forwarded, listing, rename},
    stream, write,
};
use crate::{
    catalog::Level,
    exec::{Answer, Call, Result, transaction, unsupported, write::check_retryable},
    model::{Layout, Namespace},
    upstream::Kind,
};

pub async fn dispatch(call: &mut Call<'_>) -> Result<Answer> {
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
            None => return Box::pin(stream::relay_get_more(call)).await,
        },
        Kind::KillCursors => return Box::pin(cursors::kill(call)).await,
        Kind::Sessions => return Box::pin(cursors::end_or_refresh_sessions(call)).await,
        Kind::EndTransaction => {
            return Ok(Box::pin(transaction::end(call)).await?.map_or(Answer::Relay(None), Answer::Body));
        }
        Kind::ListCollections => return Box::pin(listing::collections(call)).await,
        Kind::DropDatabase => return Box::pin(drop::database(call)).await,
        // The proxy cannot read which collections it names, but the server may still accept it.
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
        Kind::Administer => return Box::pin(forwarded::administer(call)).await,
        Kind::DbStats => return Box::pin(stats::database(call)).await,
        Kind::Other if forwarded::is_search_command(request.name) => return Box::pin(forwarded::search(call)).await,
        Kind::Other if query_settings::is_command(request.name) => return Box::pin(query_settings::change(call)).await,
        Kind::Other => match request.name.parse() {
            Ok(command) => return Box::pin(each_period::run(call, command)).await,
            Err(_) => return Box::pin(unknown(call)).await,
        },
        _ => {}
    }
    let Some(collection) = request.target.as_str() else { return Ok(Answer::Relay(None)) };
    let (namespace, level) =
        (Namespace::new(request.db, collection), if kind.is_read() { Level::Read } else { Level::Write });
    if matches!(kind, Kind::Drop | Kind::CreateIndexes | Kind::CollMod) {
        call.proxy.roller.rules.reconsider(|declined| *declined == namespace);
    }
    if !call.pin_collection(namespace.clone(), level, kind.may_insert()).await? {
        return not_rolling(call, kind, &namespace).await;
    }
    call.check_wellformed()?;
    if request.is_retryable_write() && !call.exchange.can().has_statement_ids() {
        Box::pin(check_retryable(call)).await?;
    }
    // Boxed where rare, so that a connection's task stays small.
    let body = match kind {
        Kind::Find | Kind::Count | Kind::Distinct => query::query(call, false).await?,
        Kind::Insert => Box::pin(write::insert(call)).await?,
        Kind::Update | Kind::Delete => Box::pin(write::modify(call, kind)).await?,
        Kind::FindAndModify => Box::pin(write::find_and_modify(call)).await?,
        Kind::CollStats => Box::pin(stats::collection(call)).await?,
        Kind::ListIndexes => return Box::pin(listing::indexes(call)).await,
        Kind::Drop => return Box::pin(drop::collection(call)).await,
        _ => return Box::pin(define::define(call)).await,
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
        Kind::Drop if snapshot.layout(namespace).is_some() => Box::pin(drop::collection(call)).await,
        Kind::Create | Kind::CollMod | Kind::Drop
            if is_view()
                || (call.request().body().has("viewOn") && snapshot.in_db(namespace.db()).next().is_some()) =>
        {
            Box::pin(forwarded::alter_view(call)).await
        }
        _ => Ok(Answer::Relay(call.take_pin().filter(|_| !kind.is_read()))),
    }
}

/// A command that the proxy does not know is relayed only if the base is all that it could mean.
async fn unknown(call: &mut Call<'_>) -> Result<Answer> {
    let request = call.request();
    let Some(target) = request.target.as_str() else { return Ok(Answer::Relay(None)) };
    let pin = call.pin_catalog(None, Level::Read).await?;
    // `mapReduce` names its output too.
    let output =
        request.body().get("out").and_then(|out| out.as_doc().map_or(Some(out), |out| out.values().next())?.as_str());
    let named = [Some(target), output]
        .into_iter()
        .flatten()
        .map(|name| Namespace::new(request.db, name))
        .chain(Namespace::parse(target));
    let is_plain = |layout: &Arc<Layout>| layout.is_base_only() && layout.rule.keeps_forever();
    for namespace in named {
        if pin.snapshot.view(&namespace).is_some()
            || pin.snapshot.rolling(&namespace).is_some_and(|layout| !is_plain(layout))
        {
            let cause = format!("the command {}; run it on each period, on a direct connection", request.name);
            return Err(unsupported(cause).into());
        }
    }
    Ok(Answer::Relay(None))
}
