//! Reads that prefer a secondary, but arrive on the primary's port: from a driver that takes the proxy for a router, or
//! that knows of no other port. The proxy can send them on only for a client that is its own user.

use std::{
    io,
    time::{Duration, Instant},
};

use dashmap::DashMap;

use super::Server;
use crate::{
    doc,
    upstream::{Link, Member, Request, Topology, Upstream, tag_sets},
    value::{Doc, DocBuf, Value, stages},
    wire::{Code, Refusal},
};

/// How long a connection keeps to its choice of a member.
const CHOICE_LIFE: Duration = Duration::from_secs(10);
/// The server's limit on an idle session, and so on its cursors.
const CURSOR_LIFE: Duration = Duration::from_secs(30 * 60);

/// The member that each cursor reads from. A `getMore` may come on any connection, and after an election.
#[derive(Default)]
pub struct CursorHosts(DashMap<i64, (Member, Instant)>);

impl CursorHosts {
    /// Notes where the cursor in `reply` lives, or that the request's has ended.
    pub fn note(&self, request: &Request, member: &Member, reply: Doc) {
        match reply.doc("cursor").and_then(|cursor| cursor.int("id")).filter(|id| *id != 0) {
            Some(id) => drop(self.0.insert(id, (member.as_secondary(), Instant::now()))),
            None => drop(cursor_of(request).and_then(|id| self.0.remove(&id))),
        }
    }

    /// The member that has the cursor which `request` continues or kills.
    fn of(&self, request: &Request) -> Option<Member> {
        Some(self.0.get(&cursor_of(request)?)?.0.clone())
    }

    pub fn expire(&self) {
        self.0.retain(|_, (_, used)| used.elapsed() < CURSOR_LIFE);
    }
}

fn cursor_of(request: &Request) -> Option<i64> {
    match request.name {
        "getMore" => request.target.as_int(),
        "killCursors" => request.body().array("cursors").values().next()?.as_int(),
        _ => None,
    }
}

/// The `$readPreference` of a plain read that would rather not go to the primary.
fn preference<'a>(request: &Request<'a>) -> Option<Doc<'a>> {
    let preference =
        request.read_preference.filter(|_| request.kind.dies_with_client() && !request.in_transaction())?;
    let is_wanted = matches!(preference.str("mode")?, "secondary" | "secondaryPreferred" | "nearest");
    (is_wanted && !request.body().array("pipeline").docs().any(stages::is_output)).then_some(preference)
}

/// A secondary's answer to a write.
pub fn not_primary(request: &Request) -> Refusal {
    let refusal = Code::NotWritablePrimary.refuse("not primary");
    match request.txn_number {
        Some(_) if request.in_transaction() => refusal.labelled("TransientTransactionError"),
        Some(_) => refusal.labelled("RetryableWriteError"),
        None => refusal,
    }
}

/// Whether `preference` rules out the primary, which has these tags.
fn excludes_primary(preference: Doc, tags: Doc) -> bool {
    let sets = tag_sets(preference).and_then(Value::as_array).unwrap_or(Doc::EMPTY);
    let fits = |set: Doc| set.iter().all(|(name, value)| tags.get(name) == Some(value));
    match preference.str("mode") {
        Some("nearest") => !sets.is_empty() && !sets.docs().any(fits),
        mode => mode == Some("secondary"),
    }
}

/// One connection's socket to a secondary, and its choice of that member.
#[derive(Default)]
pub struct Secondary {
    pub link: Option<Link>,
    /// The last read preference, what was chosen for it, and when.
    choice: Option<(DocBuf, Option<Member>, Instant)>,
}

impl Secondary {
    /// Whether the request may concern a secondary at all. Most do not, and pay only for this.
    pub fn concerns(request: &Request, link: &Link, server: &Server) -> bool {
        // A driver that sees every member has itself found the primary to be the nearest.
        let is_open =
            |preference: Doc| server.presentation.ports.is_none() || preference.str("mode") != Some("nearest");
        matches!(link.member.can.topology, Topology::ReplicaSet(_))
            && !link.member.is_secondary
            && (preference(request).is_some_and(is_open)
                || server.cursor_hosts.of(request).is_some_and(|host| !host.is(&link.member)))
    }

    /// The socket on which to serve the request, unless that is `primary`. It is to be put back in `link`.
    pub async fn take(
        &mut self,
        server: &Server,
        primary: &mut Link,
        request: &Request<'_>,
    ) -> io::Result<Result<Option<Link>, Refusal>> {
        let (upstream, hosts) = (&server.proxy.catalog.upstream, &server.cursor_hosts);
        if !upstream.is_own_user(primary).await? {
            let preference = preference(request).filter(|_| server.presentation.topology == Topology::Router);
            return Ok(if let Some(preference) = preference {
                self.on_primary(primary, preference).await?
            } else {
                Ok(None)
            });
        }
        let member = match preference(request) {
            None => hosts.of(request),
            Some(preference) => match self.choose(upstream, &primary.member, preference).await {
                Ok(member) => member,
                Err(refusal) => return Ok(Err(refusal)),
            },
        };
        let Some(member) = member else { return Ok(Ok(None)) };
        let mut link = match self.link.take().filter(|link| link.member.is(&member) && link.is_quiet()) {
            Some(link) => link,
            // As if the client's own connection to it had failed, so that the driver tries again.
            None => upstream.connect_as_own(member).await.map_err(io::Error::other)?,
        };
        link.client = primary.client;
        Ok(Ok(Some(link)))
    }

    /// Lets a read that can only go to the primary run there, unless its `preference` forbids that.
    async fn on_primary(
        &mut self,
        primary: &mut Link,
        preference: Doc<'_>,
    ) -> io::Result<Result<Option<Link>, Refusal>> {
        if self.chosen_for(preference).is_none() {
            let hello = primary.run(doc! { "hello": 1, "$db": "admin" }.as_doc(), None).await?;
            if excludes_primary(preference, hello.body().doc("tags").unwrap_or(Doc::EMPTY)) {
                let cause = "mongoroll presents itself as a router, and so cannot log this user in to a secondary; \
                             set `advertise` and `member_ports` in place of `present_as`, or use secondaryPreferred";
                return Ok(Err(Code::FailedToSatisfyReadPreference.refuse(cause)));
            }
            self.choice = Some((preference.to_buf(), None, Instant::now()));
        }
        Ok(Ok(None))
    }

    fn chosen_for(&self, preference: Doc) -> Option<Option<Member>> {
        let (last, member, when) = self.choice.as_ref()?;
        (last.as_doc() == preference && when.elapsed() < CHOICE_LIFE).then(|| member.clone())
    }

    async fn choose(
        &mut self,
        upstream: &Upstream,
        primary: &Member,
        preference: Doc<'_>,
    ) -> Result<Option<Member>, Refusal> {
        if let Some(member) = self.chosen_for(preference) {
            return Ok(member);
        }
        let member = upstream.secondary_for(preference, primary).await.map_err(|error| {
            tracing::debug!("no member for a read preference: {error:#}");
            Code::FailedToSatisfyReadPreference
                .refuse(format!("Could not find host matching read preference {preference}"))
        })?;
        self.choice = Some((preference.to_buf(), member.clone(), Instant::now()));
        Ok(member)
    }
}
