//! Serving one command: decide whether it concerns a rolling collection, and answer it if so.

mod aggregate;
mod alter;
mod call;
mod count;
mod cursors;
mod find;
mod kind;
mod listing;
mod transaction;
mod write;

use std::{io, sync::Arc};

pub use self::kind::Kind;
use self::{call::Call, transaction::Transactions};
use crate::{
    catalog::{Catalog, Level, Pin},
    cursor::Cursors,
    roller::Roller,
    route::Namespace,
    upstream::{Exchange, Fault, Link, Request},
    value::DocBuf,
    wire::{Code, Refusal},
};

/// What all connections share.
pub struct Proxy {
    pub catalog: Arc<Catalog>,
    roller: Arc<Roller>,
    pub cursors: Cursors,
    transactions: Transactions,
}

pub enum Answer {
    /// The database must get the request as it is. The pin is to be held until it has replied.
    Relay(Option<Pin>),
    Body(DocBuf),
}

type Result<T, E = Fault> = std::result::Result<T, E>;

/// The refusal for what cannot be answered rightly.
fn unsupported(what: impl std::fmt::Display) -> Refusal {
    metrics::counter!("mongoroll_refusals_total").increment(1);
    Code::CommandNotSupported.refuse(format!("mongoroll cannot run this on a rolling collection: {what}"))
}

/// The refusal for a failure of the proxy's own connection to the database, which a retry may outlast.
fn unavailable(error: anyhow::Error) -> Refusal {
    tracing::debug!("a request needed the catalog: {error:#}");
    Code::HostUnreachable.refuse("mongoroll cannot reach its catalog in the database; its log has the cause")
}

impl Proxy {
    pub fn new(roller: Arc<Roller>) -> Self {
        Proxy {
            catalog: roller.catalog.clone(),
            roller,
            cursors: Cursors::default(),
            transactions: Transactions::default(),
        }
    }

    /// Forgets cursors and transactions that clients have abandoned.
    pub fn expire(&self) {
        self.cursors.expire();
        self.transactions.expire();
    }

    pub async fn answer(&self, link: &mut Link, request: &Request<'_>, kind: Kind) -> io::Result<Answer> {
        let mut call = Call::new(self, Exchange::new(link, request));
        match dispatch(&mut call, kind).await {
            Ok(Answer::Body(body)) => Ok(Answer::Body(call.exchange.finish(body))),
            Ok(relay) => Ok(relay),
            Err(Fault::Refused(refusal)) => Ok(Answer::Body(call.fail(refusal).await?)),
            Err(Fault::Io(error)) => Err(error),
        }
    }
}

async fn dispatch(call: &mut Call<'_>, kind: Kind) -> Result<Answer> {
    let request = call.request();
    if request.start_transaction.is_some() {
        Box::pin(transaction::begin(call)).await?;
    }
    match kind {
        Kind::Unrelated | Kind::Hello | Kind::Authenticate => return Ok(Answer::Relay(None)),
        Kind::GetMore => return Box::pin(cursors::get_more(call)).await,
        Kind::KillCursors => return Box::pin(cursors::kill(call)).await,
        Kind::EndSessions => return Box::pin(cursors::end_sessions(call)).await,
        Kind::EndTransaction => return Box::pin(transaction::end(call)).await,
        Kind::ListCollections => return Box::pin(listing::collections(call)).await,
        Kind::DropDatabase => return Box::pin(alter::drop_database(call)).await,
        Kind::BulkWrite => return Box::pin(write::bulk(call)).await,
        _ => {}
    }
    let Some(collection) = request.target.as_str() else { return Ok(Answer::Relay(None)) };
    let level = if kind.is_read() { Level::Read } else { Level::Write };
    let namespace = Namespace::new(request.db, collection);
    let is_rolling = call.turn_to(namespace.clone(), level, kind.may_insert()).await?;
    if kind == Kind::Drop {
        call.proxy.roller.reconsider(|declined| *declined == namespace);
        // What has taken a rolling collection's name, but cannot roll, gives it back when dropped.
        return Box::pin(alter::alter(call, kind)).await;
    }
    if !is_rolling {
        return Ok(Answer::Relay(call.take_pin().filter(|_| level == Level::Write)));
    }
    call.check_wellformed()?;
    // Boxed where rare, so that a connection's task stays small.
    let body = match kind {
        Kind::Find => find::find(call).await?,
        Kind::Insert => Box::pin(write::insert(call)).await?,
        Kind::Update | Kind::Delete => Box::pin(write::modify(call, kind)).await?,
        Kind::FindAndModify => Box::pin(write::find_and_modify(call)).await?,
        Kind::Aggregate => Box::pin(aggregate::aggregate(call)).await?,
        Kind::Count => Box::pin(count::count(call)).await?,
        Kind::Distinct => Box::pin(count::distinct(call)).await?,
        Kind::ListIndexes => return Box::pin(listing::indexes(call)).await,
        Kind::Create | Kind::CreateIndexes | Kind::DropIndexes | Kind::CollMod => {
            return Box::pin(alter::alter(call, kind)).await;
        }
        _ => {
            return Err(unsupported(format_args!(
                "the command {}; run it on each period, on a direct connection",
                request.name
            ))
            .into());
        }
    };
    Ok(Answer::Body(body))
}
