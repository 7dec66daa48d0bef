//! The socket that a client connection has to the database.

use std::{io, sync::LazyLock};

use bson::Uuid;
use bytes::Bytes;
use metrics::{Counter, counter};
use mongodb::options::ServerAddress;

use super::{Primary, Socket, Upstream};
use crate::{
    doc,
    value::{Doc, DocBuf},
    wire::{Reply, encode_request},
};

static BACKEND_COMMANDS: LazyLock<Counter> = LazyLock::new(|| counter!("mongoroll_backend_commands_total"));

/// Transactions in which a proxy moves or removes documents for its own ends are numbered from
/// here, far beyond any driver's count. Change events carry the number, so streams can leave them out.
pub const OWN_TRANSACTIONS: i64 = 0x6d72_6f6c << 32;

/// What one request has asked of the database.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// Time spent waiting for its replies.
    pub waited: std::time::Duration,
    /// Periods that were sent a command, and periods of the same collections that were not.
    pub touched: usize,
    pub pruned: usize,
}

/// One client's socket to the database, authenticated as that client.
pub struct Link {
    socket: Socket,
    pub primary: Primary,
    pub usage: Usage,
    /// Who the database says is logged in; asked when first needed.
    user: Option<Bytes>,
    own_session: Uuid,
    own_transactions: i64,
}

impl Link {
    pub async fn connect(upstream: &Upstream, primary: Primary) -> io::Result<Self> {
        let ServerAddress::Tcp { host, port } = &primary.address else {
            return Err(io::Error::other("the upstream must be a TCP address"));
        };
        let socket = Socket::connect(host, port.unwrap_or(27017), upstream.tls.as_ref()).await?;
        Ok(Link {
            socket,
            primary,
            usage: Usage::default(),
            user: None,
            own_session: Uuid::new(),
            own_transactions: OWN_TRANSACTIONS,
        })
    }

    pub async fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        BACKEND_COMMANDS.increment(1);
        self.socket.write(frame).await
    }

    pub async fn receive(&mut self) -> io::Result<Bytes> {
        let started = std::time::Instant::now();
        let frame = self.socket.read().await;
        self.usage.waited += started.elapsed();
        frame
    }

    /// Runs a complete command.
    pub async fn run(&mut self, body: Doc<'_>, sequence: Option<(&str, &[Doc<'_>])>) -> io::Result<Reply> {
        self.send(&encode_request(body, sequence)).await?;
        Ok(Reply::parse(&self.receive().await?)?)
    }

    /// Opaque bytes that are equal for connections logged in as the same user.
    pub async fn user(&mut self) -> io::Result<Bytes> {
        if let Some(user) = &self.user {
            return Ok(user.clone());
        }
        let status = self.run(doc! { "connectionStatus": 1, "$db": "admin" }.as_doc(), None).await?;
        let info = status
            .body()
            .doc("authInfo")
            .ok_or_else(|| io::Error::other("the upstream does not say who is logged in"))?;
        Ok(self.user.insert(Bytes::copy_from_slice(info.array("authenticatedUsers").bytes())).clone())
    }

    /// To be called for every command that can log in or out.
    pub fn forget_user(&mut self) {
        self.user = None;
    }

    /// The fields that put a command in a new transaction of the proxy's own.
    pub(super) fn next_own_transaction(&mut self) -> DocBuf {
        self.own_transactions += 1;
        doc! { "lsid": doc! { "id": self.own_session }, "txnNumber": self.own_transactions, "autocommit": false }
    }
}
