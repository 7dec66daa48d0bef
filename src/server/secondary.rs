//! Which requests go to a secondary, and the socket that a connection has to it.

use std::{
    io,
    time::{Duration, Instant},
};

use dashmap::DashMap;

use crate::{
    upstream::{Link, Member, Request, Topology, Upstream},
    value::{Doc, DocBuf, stages},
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
    let needs_primary = |stage: Doc| stages::is_output(stage) || stage.has("$changeStream");
    let is_wanted = matches!(preference.str("mode")?, "secondary" | "secondaryPreferred" | "nearest");
    (is_wanted && !request.body().array("pipeline").docs().any(needs_primary)).then_some(preference)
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
    pub fn concerns(request: &Request, primary: &Link, hosts: &CursorHosts) -> bool {
        // Without cluster times, it cannot be told whether a secondary has caught up with a layout.
        matches!(primary.member.can.topology, Topology::ReplicaSet(_))
            && primary.member.can.has_cluster_times()
            && (preference(request).is_some() || hosts.of(request).is_some_and(|host| !host.is(&primary.member)))
    }

    /// The socket on which to serve the request, unless that is `primary`. It is to be put back in `link`.
    pub async fn take(
        &mut self,
        upstream: &Upstream,
        hosts: &CursorHosts,
        primary: &mut Link,
        request: &Request<'_>,
    ) -> io::Result<Result<Option<Link>, Refusal>> {
        if !upstream.is_own_user(primary).await? {
            return Ok(Ok(None));
        }
        let member = match preference(request) {
            None => hosts.of(request),
            Some(preference) => match self.choose(upstream, &primary.member, preference).await {
                Ok(member) => member,
                Err(refusal) => return Ok(Err(refusal)),
            },
        };
        let Some(member) = member else { return Ok(Ok(None)) };
        metrics::counter!("mongoroll_secondary_reads_total").increment(1);
        let mut link = match self.link.take().filter(|link| link.member.is(&member) && link.is_quiet()) {
            Some(link) => link,
            // As if the client's own connection to it had failed, so that the driver tries again.
            None => upstream.connect_as_own(member).await.map_err(io::Error::other)?,
        };
        link.client = primary.client;
        Ok(Ok(Some(link)))
    }

    async fn choose(
        &mut self,
        upstream: &Upstream,
        primary: &Member,
        preference: Doc<'_>,
    ) -> Result<Option<Member>, Refusal> {
        if let Some((last, member, when)) = &self.choice
            && last.as_doc() == preference
            && when.elapsed() < CHOICE_LIFE
        {
            return Ok(member.clone());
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
