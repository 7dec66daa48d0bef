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

use super::{
    Server,
    clients::Connected,
    hello,
    metering::Route,
    ports::Destination,
    secondary::{self, Secondary},
};
use crate::{
    command,
    exec::Answer,
    upstream::{Kind, LARGE, Link, Received, Request, Socket, Topology},
    value::{Doc, stages::end_in_output},
    wire::{Code, Compressor, Message, Opcode, Refusal, encode_prefix, reply_to},
};

struct Connection<'a> {
    server: &'a Server,
    client: Socket,
    link: Link,
    secondary: Option<Box<Secondary>>,
    /// The member on whose own port the client has connected.
    member: Option<&'a str>,
    peer: SocketAddr,
    connected: Option<Connected<'a>>,
    /// The number of the last reply that the proxy made itself.
    replies: i32,
    /// How the request being served was compressed. Its replies are compressed the same way.
    compressor: Option<Compressor>,
}

/// Lets a stopping server end a connection between requests, at no cost to each request.
#[derive(Default)]
struct Activity {
    is_busy: AtomicBool,
    must_end: AtomicBool,
}

async fn accept(server: &Server, stream: TcpStream) -> io::Result<Socket> {
    Socket::accept(stream, server.tls.load().as_deref().cloned(), server.proxy.catalog.upstream.budget.clone()).await
}

/// Answers a connection's first message by saying that there are too many.
pub async fn refuse(server: Arc<Server>, stream: TcpStream) -> io::Result<()> {
    let mut client = accept(&server, stream).await?;
    let (Received::Frame(start) | Received::Skipped(start)) = client.read().await?;
    let refusal =
        Code::ExceededMemoryLimit.refuse("mongoroll has reached `max_connections`; raise it, or use smaller pools");
    client.write(&reply_to(&start, false, refusal.0.as_doc()).unwrap_or_default()[..]).await
}

pub async fn serve(server: Arc<Server>, stream: TcpStream, peer: SocketAddr, destination: Option<Destination>) {
    let (catalog, activity) = (&server.proxy.catalog, Activity::default());
    let primary = catalog.upstream.primary().await;
    let talk = async {
        let client = Box::pin(accept(&server, stream)).await?;
        let member = destination.as_ref().map(|destination| &*destination.member);
        let target = member.map_or_else(|| Ok(primary.clone()), |member| primary.peer(member))?;
        let link = Box::pin(Link::connect(&catalog.upstream, target)).await?;
        let (server, secondary, connected) = (&*server, None, None);
        Connection { server, client, link, secondary, member, peer, connected, replies: 0, compressor: None }
            .run(&activity)
            .await
    };
    let interrupt = async {
        let stopped = async {
            destination.as_ref().map_or(&server.stopping, |destination| &destination.closed).cancelled().await;
            activity.must_end.store(true, Relaxed);
            if activity.is_busy.load(Relaxed) {
                std::future::pending::<()>().await;
            }
        };
        // A login cannot be carried over to a new primary, so the driver is made to connect again.
        tokio::select! { _ = catalog.upstream.successor(&primary), if destination.is_none() => {}, () = stopped => {} }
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
            let frame = match self.client.read().await? {
                Received::Frame(frame) => frame,
                Received::Skipped(start) => {
                    self.refuse_for_size(&start).await?;
                    continue;
                }
            };
            // `frame` is kept, since it holds the request's charge on the budget.
            let (unpacked, compressor) = Compressor::unpack(frame.clone())?;
            self.compressor = compressor;
            let message = Message::parse(&unpacked)?;
            let request = Request::new(&message);
            if self.connected.is_none() {
                let metadata = message.body.doc("client").unwrap_or(Doc::EMPTY);
                self.link.client = self.connected.insert(self.server.clients.connect(self.peer.ip(), metadata)).client;
            }
            match request.kind {
                // A monitor's `hello` waits by design, so it does not count as work that a stopping server waits for.
                Kind::Hello => Box::pin(self.hello(&message)).await?,
                _ if message.opcode == Opcode::Legacy => {
                    let cause = "OP_QUERY serves only the handshake; upgrade the driver";
                    self.refuse(&message, Code::UnsupportedOpQueryCommand.refuse(cause)).await?;
                }
                Kind::Authenticate if hello::uses_certificate(message.body) => {
                    let cause = "an X.509 login cannot pass through mongoroll; use SCRAM";
                    self.refuse(&message, Code::MechanismUnavailable.refuse(cause)).await?;
                }
                // The member may have become the primary, but work for the primary does not expect this socket.
                kind if self.member.is_some() && kind.is_write() && !message.more_to_come() => {
                    self.refuse(&message, secondary::not_primary(&request)).await?
                }
                _ => {
                    activity.is_busy.store(true, Relaxed);
                    match Secondary::concerns(&request, &self.link, self.server) {
                        true => Box::pin(self.command_on_any_member(&request)).await?,
                        false => self.command(&request).await?,
                    }
                    activity.is_busy.store(false, Relaxed);
                }
            }
        }
        Ok(())
    }

    /// Answers a request that the budget had no room for, and of which only the `start` was kept.
    async fn refuse_for_size(&mut self, start: &[u8]) -> io::Result<()> {
        // A write that wants no reply must not vanish without a sign.
        let refusal = Refusal::out_of_memory("this request");
        let reply = reply_to(start, false, refusal.0.as_doc())
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, refusal))?;
        self.client.write(&reply[..]).await
    }

    /// Serves a request that may go to a secondary.
    async fn command_on_any_member(&mut self, request: &Request<'_>) -> io::Result<()> {
        match self.secondary.get_or_insert_default().take(self.server, &mut self.link, request).await? {
            Err(refusal) => self.refuse(request.message, refusal).await,
            Ok(None) => self.command(request).await,
            Ok(Some(link)) => {
                let primary = std::mem::replace(&mut self.link, link);
                self.command(request).await?;
                self.secondary.get_or_insert_default().link = Some(std::mem::replace(&mut self.link, primary));
                Ok(())
            }
        }
    }

    async fn command(&mut self, request: &Request<'_>) -> io::Result<()> {
        let (message, kind, mut answers) = (request.message, request.kind, request.message.id);
        if kind == Kind::Authenticate {
            self.link.forget_user();
        }
        if self.link.member.is_secondary && (kind.dies_with_client() || kind == Kind::GetMore) {
            metrics::counter!("mongoroll_secondary_reads_total").increment(1);
        }
        // The server lets a pipeline that writes run to its end, and a write must not lose its pin half way.
        let writes = kind == Kind::Aggregate && end_in_output(request.body().array("pipeline"));
        let stoppable = kind.dies_with_client() && !writes && !message.more_to_come();
        loop {
            let started = Instant::now();
            self.link.begin_request(kind.dies_with_client() || kind == Kind::GetMore);
            let body = match self
                .client
                .while_connected(stoppable, command::answer(&self.server.proxy, &mut self.link, request))
                .await?
            {
                Answer::Body(body) => body,
                Answer::Relay(pin) => {
                    let succeeded = self.relay(request, pin, stoppable).await?;
                    self.server.metrics.record(request, Route::Relayed, started, self.link.usage, succeeded);
                    return Ok(());
                }
            };
            let _charge = (body.size() > LARGE).then(|| self.server.proxy.catalog.upstream.budget.charge(body.size()));
            let body = body.as_doc();
            self.note_cursor_host(request, body);
            let streams = kind == Kind::GetMore
                && message.exhaust_allowed()
                && body.doc("cursor").is_some_and(|cursor| cursor.int("id") != Some(0));
            if !message.more_to_come() {
                answers = self.reply(message, answers, streams, body).await?;
            }
            self.server.metrics.record(request, Route::Rolling, started, self.link.usage, body.flag("ok"));
            if !streams || message.more_to_come() {
                return Ok(());
            }
        }
    }

    /// Passes a request and its replies on as they are, and says whether it succeeded. `held` is
    /// dropped when the database has answered, so that a slow client holds nothing back.
    async fn relay<T>(&mut self, request: &Request<'_>, mut held: Option<T>, stoppable: bool) -> io::Result<bool> {
        let message = request.message;
        self.link.send(message.frame).await?;
        let (mut more, mut succeeded) = (!message.more_to_come(), true);
        while more {
            let frame = self.client.while_connected(stoppable, self.link.receive()).await?;
            held.take();
            let reply = Message::parse(&frame)?;
            (more, succeeded) = (reply.more_to_come(), reply.body.flag("ok"));
            self.note_cursor_host(request, reply.body);
            self.write(&frame[..]).await?;
        }
        Ok(succeeded)
    }

    fn note_cursor_host(&self, request: &Request, reply: Doc) {
        if matches!(self.link.member.can.topology, Topology::ReplicaSet(_)) {
            self.server.cursor_hosts.note(request, &self.link.member, reply);
        }
    }

    async fn hello(&mut self, message: &Message<'_>) -> io::Result<()> {
        let presentation = &self.server.presentation;
        // A `hello` can log a user in, by speculative authentication.
        self.link.forget_user();
        self.link.send(&message.with_body(presentation.request(message.body).as_doc())).await?;
        let (mut more, mut answers) = (!message.more_to_come(), message.id);
        while more {
            let frame = self.link.receive().await?;
            let reply = Message::parse(&frame)?;
            self.server.proxy.catalog.upstream.elections.note_hello(reply.body);
            let body = presentation
                .reply(message.body, reply.body, self.member)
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

    async fn refuse(&mut self, request: &Message<'_>, refusal: Refusal) -> io::Result<()> {
        self.reply(request, request.id, false, refusal.0.as_doc()).await.map(drop)
    }

    /// Sends a reply to the message numbered `answers`, and gives its own number.
    async fn reply(&mut self, request: &Message<'_>, answers: i32, more: bool, body: Doc<'_>) -> io::Result<i32> {
        self.replies = self.replies.wrapping_add(1);
        let prefix = encode_prefix(request.opcode, self.replies, answers, more, body);
        self.write(Buf::chain(&prefix[..], body.bytes())).await?;
        Ok(self.replies)
    }
}
