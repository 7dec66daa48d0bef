//! One client connection, and the one backend socket that goes with it.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use bytes::Buf;
use tokio::net::TcpStream;

use super::{Server, hello, tally::Route};
use crate::{
    command::{Answer, Kind},
    upstream::{Link, Request, Socket},
    value::Doc,
    wire::{Code, Compressor, Message, Opcode, encode_prefix},
};

struct Connection<'a> {
    server: &'a Server,
    client: Socket,
    link: Link,
    /// The number of the last reply that the proxy made itself.
    replies: i32,
    /// That of the request being served, which its replies get too.
    compressor: Option<Compressor>,
}

/// Lets a stopping server end a connection between requests, at no cost to each request.
#[derive(Default)]
struct Activity {
    is_busy: AtomicBool,
    must_end: AtomicBool,
}

pub async fn serve(server: Arc<Server>, stream: TcpStream, peer: SocketAddr) {
    let (catalog, activity) = (&server.proxy.catalog, Activity::default());
    let primary = catalog.upstream.primary().await;
    let talk = async {
        let client = Box::pin(Socket::accept(stream, server.tls.load().as_deref().cloned())).await?;
        let link = Box::pin(Link::connect(&catalog.upstream, primary.clone())).await?;
        Connection { server: &server, client, link, replies: 0, compressor: None }.run(&activity).await
    };
    let interrupt = async {
        let stopped = async {
            server.stopping.cancelled().await;
            activity.must_end.store(true, Relaxed);
            if activity.is_busy.load(Relaxed) {
                std::future::pending::<()>().await;
            }
        };
        // A login cannot be carried over to a new primary, so the driver is made to connect again.
        tokio::select! { _ = catalog.upstream.successor(&primary) => {}, () = stopped => {} }
    };
    // In a set of its own, the interruption is polled only when it is woken.
    let mut interrupt = futures_util::stream::FuturesUnordered::from_iter([interrupt]);
    let outcome = tokio::select! {
        biased;
        outcome = talk => outcome,
        _ = futures_util::StreamExt::next(&mut interrupt) => Ok(()),
    };
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            tracing::warn!(%peer, "closed a connection: {error}")
        }
        Err(error) => tracing::debug!(%peer, "connection ended: {error}"),
        Ok(()) => {}
    }
}

impl Connection<'_> {
    async fn run(&mut self, activity: &Activity) -> io::Result<()> {
        while !activity.must_end.load(Relaxed) {
            let frame;
            (frame, self.compressor) = Compressor::unpack(self.client.read().await?)?;
            let message = Message::parse(&frame)?;
            let request = Request::new(&message);
            match Kind::of(request.name) {
                // A monitor's `hello` waits by design, and is not worth waiting for.
                Kind::Hello => Box::pin(self.hello(&message)).await?,
                _ if message.opcode == Opcode::Legacy => {
                    let refusal = Code::UnsupportedOpQueryCommand
                        .refuse("OP_QUERY serves only the handshake; upgrade the driver");
                    self.reply(&message, message.id, false, refusal.0.as_doc()).await?;
                }
                Kind::Authenticate if hello::uses_certificate(message.body) => {
                    let refusal =
                        Code::MechanismUnavailable.refuse("an X.509 login cannot pass through mongoroll; use SCRAM");
                    self.reply(&message, message.id, false, refusal.0.as_doc()).await?;
                }
                kind => {
                    activity.is_busy.store(true, Relaxed);
                    self.command(&request, kind).await?;
                    activity.is_busy.store(false, Relaxed);
                }
            }
        }
        Ok(())
    }

    async fn command(&mut self, request: &Request<'_>, kind: Kind) -> io::Result<()> {
        let (message, mut answers) = (request.message, request.message.id);
        if kind == Kind::Authenticate {
            self.link.forget_user();
        }
        let stoppable = kind.dies_with_client() && !message.more_to_come();
        loop {
            let started = Instant::now();
            self.link.usage = Default::default();
            let body = match self
                .client
                .while_connected(stoppable, self.server.proxy.answer(&mut self.link, request, kind))
                .await?
            {
                Answer::Body(body) => body,
                Answer::Relay(pin) => {
                    let succeeded = self.relay(message, pin, stoppable).await?;
                    self.server.tally.record(request, kind, Route::Relayed, started, self.link.usage, succeeded);
                    return Ok(());
                }
            };
            let body = body.as_doc();
            let streams = kind == Kind::GetMore
                && message.exhaust_allowed()
                && body.doc("cursor").is_some_and(|cursor| cursor.int("id") != Some(0));
            if !message.more_to_come() {
                answers = self.reply(message, answers, streams, body).await?;
            }
            self.server.tally.record(request, kind, Route::Rolling, started, self.link.usage, body.flag("ok"));
            if !streams || message.more_to_come() {
                return Ok(());
            }
        }
    }

    /// Passes a request and its replies on as they are, and says whether it succeeded. `held` is
    /// dropped when the database has answered, so that a slow client holds nothing back.
    async fn relay<T>(&mut self, message: &Message<'_>, mut held: Option<T>, stoppable: bool) -> io::Result<bool> {
        self.link.send(message.frame).await?;
        let (mut more, mut succeeded) = (!message.more_to_come(), true);
        while more {
            let frame = self.client.while_connected(stoppable, self.link.receive()).await?;
            held.take();
            let reply = Message::parse(&frame)?;
            (more, succeeded) = (reply.more_to_come(), reply.body.flag("ok"));
            self.write(&frame[..]).await?;
        }
        Ok(succeeded)
    }

    async fn hello(&mut self, message: &Message<'_>) -> io::Result<()> {
        let presentation = &self.server.presentation;
        // Speculative authentication rides on it.
        self.link.forget_user();
        self.link.send(&message.with_body(presentation.request(message.body).as_doc())).await?;
        let (mut more, mut answers) = (!message.more_to_come(), message.id);
        while more {
            let frame = self.link.receive().await?;
            let reply = Message::parse(&frame)?;
            let body = presentation
                .reply(message.body, reply.body)
                .ok_or_else(|| io::Error::other("the upstream is no longer the primary"))?;
            more = reply.more_to_come();
            answers = self.reply(message, answers, more, body.as_doc()).await?;
        }
        Ok(())
    }

    async fn write(&mut self, mut frame: impl Buf) -> io::Result<()> {
        match self.compressor {
            Some(compressor) => self.client.write(&compressor.pack(&frame.copy_to_bytes(frame.remaining()))?[..]).await,
            None => self.client.write(frame).await,
        }
    }

    /// Sends a reply to the message numbered `answers`, and gives its own number.
    async fn reply(
        &mut self,
        request: &Message<'_>,
        answers: i32,
        more_to_come: bool,
        body: Doc<'_>,
    ) -> io::Result<i32> {
        self.replies = self.replies.wrapping_add(1);
        let prefix = encode_prefix(request.opcode, self.replies, answers, more_to_come, body);
        self.write(Buf::chain(&prefix[..], body.bytes())).await?;
        Ok(self.replies)
    }
}
