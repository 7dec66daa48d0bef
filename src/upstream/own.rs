//! Further sockets for a client that has the proxy's own rights: to a secondary, or beside its first.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use mongodb::options::{Credential, ReadPreference, ServerAddress};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Link, Member, Upstream, login::log_in};
use crate::value::Doc;

/// The most sockets that all requests together have beside their own.
const MOST_SPARE: usize = 16;
/// An idle one may have been closed by a firewall meanwhile.
const SPARE_LIFE: Duration = Duration::from_secs(60);
/// How long the proxy does without after it has failed to log in.
const LOGIN_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct Own {
    credential: Option<Credential>,
    /// As [`Link::user`] gives it.
    pub user: std::sync::OnceLock<Bytes>,
    idle: Mutex<Vec<(Link, Instant)>>,
    room: Arc<Semaphore>,
    failed: Mutex<Option<Instant>>,
}

/// A socket that is lent to one request. If it is dropped instead of being given back, it closes.
pub struct Spare {
    pub link: Link,
    _permit: OwnedSemaphorePermit,
}

impl Own {
    pub fn new(credential: Option<Credential>) -> Self {
        let room = Semaphore::new(MOST_SPARE).into();
        Own { credential, user: Default::default(), idle: Default::default(), room, failed: Default::default() }
    }
}

impl Upstream {
    /// Whether the client of `link` is the proxy's own user, or neither has logged in.
    pub async fn is_own_user(&self, link: &mut Link) -> std::io::Result<bool> {
        let has_failed = self.own.failed.lock().is_some_and(|failed| failed.elapsed() < LOGIN_PAUSE);
        Ok(!has_failed && self.own.user.get() == Some(&link.user().await?))
    }

    /// A new socket with the proxy's own rights; none if it cannot be had.
    pub async fn connect_as_own(&self, member: Member) -> Option<Link> {
        let mut link = Link::connect(self, member).await.ok()?;
        if let Err(error) = log_in(&mut link, self.own.credential.as_ref()).await {
            tracing::warn!("cannot open a further socket, so each client keeps to its one: {error:#}");
            *self.own.failed.lock() = Some(Instant::now());
            return None;
        }
        Some(link)
    }

    /// Another socket to the server of `beside`, whose client must be [`Upstream::is_own_user`].
    pub async fn lend(&self, beside: &Member) -> Option<Spare> {
        let permit = self.own.room.clone().try_acquire_owned().ok()?;
        let idle = {
            let mut idle = self.own.idle.lock();
            idle.retain(|(link, since)| since.elapsed() < SPARE_LIFE && link.is_quiet());
            idle.iter().rposition(|(link, _)| link.member == *beside).map(|at| idle.remove(at).0)
        };
        let link = match idle {
            Some(link) => link,
            None => self.connect_as_own(beside.clone()).await?,
        };
        Some(Spare { link, _permit: permit })
    }

    pub fn give_back(&self, spare: Spare) {
        self.own.idle.lock().push((spare.link, Instant::now()));
    }

    /// The secondary that the driver's own rules pick for a `$readPreference`; none if they pick the primary.
    pub async fn secondary_for(&self, preference: Doc<'_>, primary: &Member) -> Result<Option<Member>> {
        let preference: ReadPreference = bson::deserialize_from_slice(preference.bytes())?;
        let admin = self.client.database("admin");
        let hello = admin
            .run_command(bson::doc! { "hello": 1 })
            .selection_criteria(preference.into())
            .await
            .map_err(|error| *error.kind)?;
        if !hello.get_bool("secondary").unwrap_or(false) {
            return Ok(None);
        }
        Ok(Some(Member { address: ServerAddress::parse(hello.get_str("me")?)?, is_secondary: true, ..primary.clone() }))
    }
}
