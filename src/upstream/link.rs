//! The socket that a client connection has to the database.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use metrics::{Counter, counter};
use mongodb::options::ServerAddress;

use super::{
    Backoff, Member, Received, Socket, Upstream, distance::QuickestAnswer, hits::OpenPeriodHits,
    transactions::OwnSessions,
};
use crate::{
    doc,
    model::{Distance, Layout, Namespace},
    value::{Doc, DocBuf},
    wire::{Attached, Refusal, Reply, encode_request, encode_unanswered, reply_to},
};

static BACKEND_COMMANDS: LazyLock<Counter> = LazyLock::new(|| counter!("mongoroll_backend_commands_total"));

/// A third of the time for which a router, by default, goes on trusting a user who has been dropped.
const USER_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// What one request has asked of the database.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// Time spent waiting for its replies.
    pub waited: Duration,
    /// Periods that were sent a command.
    pub touched: usize,
    /// The other periods of the same collections.
    pub pruned: usize,
}

/// Who the answer to `connectionStatus` says is logged in.
pub(super) fn user_in(status: Doc) -> Option<Bytes> {
    Some(Bytes::copy_from_slice(status.doc("authInfo")?.array("authenticatedUsers").bytes()))
}

/// One client's socket to the database, authenticated as that client.
pub struct Link {
    socket: Socket,
    /// When the first command since the last reply was sent.
    asked: Option<Instant>,
    quickest_answer: Arc<QuickestAnswer>,
    pub member: Member,
    /// The uptime at which the socket was open.
    pub opened: Duration,
    /// The same for all connections of one client application.
    pub client: u64,
    /// On a secondary: the latest layout of each collection that it is known to have at a majority.
    pub replicated: HashMap<Namespace, Arc<Layout>>,
    pub usage: Usage,
    pub open_period_hits: OpenPeriodHits,
    /// Who the database says is logged in; asked when first needed.
    user: Option<Bytes>,
    user_checked: Option<Instant>,
    pub(super) own_sessions: OwnSessions,
}

impl Link {
    pub async fn connect(upstream: &Upstream, member: Member) -> io::Result<Self> {
        let ServerAddress::Tcp { host, port } = &member.address else {
            return Err(io::Error::other("the upstream must be a TCP address"));
        };
        let socket =
            Socket::connect(host, port.unwrap_or(27017), upstream.tls.as_ref(), upstream.budget.clone()).await?;
        Ok(Link {
            socket,
            asked: None,
            quickest_answer: upstream.quickest_answers.entry(member.address.clone()).or_default().clone(),
            member,
            opened: super::uptime(),
            client: 0,
            replicated: HashMap::new(),
            usage: Usage::default(),
            open_period_hits: OpenPeriodHits::default(),
            user: None,
            user_checked: None,
            own_sessions: OwnSessions::default(),
        })
    }

    /// Readies the socket for a request. The reply to one that `only_reads` may be refused for its size.
    pub fn begin_request(&mut self, only_reads: bool) {
        (self.usage, self.socket.must_keep) = (Usage::default(), !only_reads);
    }

    pub async fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        BACKEND_COMMANDS.increment(1);
        self.asked.get_or_insert_with(Instant::now);
        self.socket.write(frame).await
    }

    pub async fn receive(&mut self) -> io::Result<Bytes> {
        let started = Instant::now();
        let frame = self.socket.read().await;
        let answered = Instant::now();
        self.usage.waited += answered - started;
        if let Some(asked) = self.asked.take().filter(|_| frame.is_ok()) {
            self.quickest_answer.note(answered - asked);
        }
        match frame? {
            Received::Frame(frame) => Ok(frame),
            Received::Skipped(start) => {
                let refusal = Refusal::out_of_memory("the reply");
                reply_to(&start, true, refusal.0.as_doc()).map(Bytes::from).ok_or_else(|| io::Error::other(refusal))
            }
        }
    }

    pub fn distance(&self) -> Distance {
        self.quickest_answer.distance()
    }

    pub fn has_ample_memory(&self) -> bool {
        self.socket.budget.is_ample()
    }

    /// Whether an idle socket can still be used.
    pub fn is_quiet(&self) -> bool {
        self.socket.is_quiet()
    }

    /// Runs a complete command.
    pub async fn run(&mut self, body: Doc<'_>, docs: Attached<'_>) -> io::Result<Reply> {
        self.run_frame(&encode_request(body, docs)).await
    }

    pub(super) async fn run_frame(&mut self, frame: &[u8]) -> io::Result<Reply> {
        self.send(frame).await?;
        self.reply().await
    }

    /// Repeats the command that got `reply` for as long as the server is overloaded and `deadline` allows.
    pub(super) async fn repeat_if_overloaded(
        &mut self,
        mut reply: Reply,
        body: Doc<'_>,
        docs: Attached<'_>,
        deadline: Option<Instant>,
    ) -> io::Result<Reply> {
        let mut backoff = Backoff::until(deadline);
        while backoff.wait(reply.body()).await {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).as_millis() as i64);
            let shortened = left.filter(|_| body.has("maxTimeMS")).map(|left| body.set("maxTimeMS", left + 1));
            reply = self.run(shortened.as_ref().map_or(body, DocBuf::as_doc), docs).await?;
        }
        Ok(reply)
    }

    pub(super) async fn reply(&mut self) -> io::Result<Reply> {
        Ok(Reply::parse(&self.receive().await?)?)
    }

    /// Runs complete commands in their order, each whatever became of the one before. They are sent in one write where
    /// the upstream takes that.
    pub(super) async fn run_all(&mut self, commands: &[(DocBuf, Attached<'_>)]) -> io::Result<Vec<Reply>> {
        self.run_each(commands, |reply| reply).await
    }

    /// As [`Link::run_all`], with what `keep` makes of each reply as it arrives.
    pub(super) async fn run_each(
        &mut self,
        commands: &[(DocBuf, Attached<'_>)],
        mut keep: impl FnMut(Reply) -> Reply,
    ) -> io::Result<Vec<Reply>> {
        let mut replies = Vec::with_capacity(commands.len());
        let at_once = if self.member.can.takes_pipelined_commands() { commands.len().max(1) } else { 1 };
        for commands in commands.chunks(at_once) {
            BACKEND_COMMANDS.increment(commands.len() as u64);
            let mut frames = Vec::new();
            for (body, docs) in commands {
                frames.append(&mut encode_request(body.as_doc(), *docs));
            }
            self.socket.write_pipelined(&frames).await?;
            for _ in commands {
                replies.push(keep(self.reply().await?));
            }
        }
        Ok(replies)
    }

    /// Sends complete commands in one write, and asks for no replies.
    pub(super) async fn post(&mut self, commands: &[(DocBuf, Attached<'_>)]) -> io::Result<()> {
        BACKEND_COMMANDS.increment(commands.len() as u64);
        let frames: Vec<_> = commands.iter().map(|(body, docs)| encode_unanswered(body.as_doc(), *docs)).collect();
        self.socket.write(&frames.concat()[..]).await
    }

    /// Runs a command that gets no reply, and then `rest`, all sent in one write.
    pub async fn run_all_after(&mut self, first: (Doc<'_>, Attached<'_>), rest: &[DocBuf]) -> io::Result<Vec<Reply>> {
        BACKEND_COMMANDS.increment(1 + rest.len() as u64);
        let (mut frames, mut replies) = (encode_unanswered(first.0, first.1), Vec::new());
        rest.iter().for_each(|body| frames.append(&mut encode_request(body.as_doc(), None)));
        self.socket.write(&frames[..]).await?;
        for _ in rest {
            replies.push(self.reply().await?);
        }
        Ok(replies)
    }

    /// [`Link::user`], for a request that another connection's login will serve. The database ends this one's login if
    /// its user is dropped, even if another of that name is made, so it is asked again now and then.
    pub async fn recent_user(&mut self) -> io::Result<Bytes> {
        if self.user_checked.is_none_or(|checked| checked.elapsed() > USER_CHECK_INTERVAL) {
            (self.user, self.user_checked) = (None, Some(Instant::now()));
        }
        self.user().await
    }

    /// Opaque bytes that are equal for connections logged in as the same user.
    pub async fn user(&mut self) -> io::Result<Bytes> {
        if let Some(user) = &self.user {
            return Ok(user.clone());
        }
        let ask = doc! { "connectionStatus": 1, "$db": "admin" };
        let status = self.run(ask.as_doc(), None).await?;
        let status = Box::pin(self.repeat_if_overloaded(status, ask.as_doc(), None, None)).await?;
        let user =
            user_in(status.body()).ok_or_else(|| io::Error::other("the upstream does not say who is logged in"))?;
        Ok(self.user.insert(user).clone())
    }

    /// To be called for every command that can log in or out.
    pub fn forget_user(&mut self) {
        self.user = None;
    }
}
