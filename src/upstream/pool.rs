//! Sockets that are logged in as the proxy's own user. A relayed login cannot be repeated, so only a client that is
//! this same user gets further sockets: to a secondary, or from a pool to read several periods at once.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use mongodb::options::{AuthMechanism, Credential, ReadPreference};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Link, Member, Upstream, login::log_in};
use crate::value::{Doc, Value};

/// The size of the pool.
const MOST_SOCKETS: usize = 16;
/// A firewall may have closed a socket that has been idle for longer.
const IDLE_LIMIT: Duration = Duration::from_secs(60);
/// How long a place in the pool stays empty after a failed login.
const LOGIN_PAUSE: Duration = Duration::from_secs(30);

const LOGIN_LIMIT: Duration = Duration::from_secs(10);

pub(super) struct Pool {
    credential: Option<Credential>,
    /// The proxy's own user, as [`Link::user`] gives it.
    pub user: std::sync::OnceLock<Bytes>,
    idle: Mutex<Vec<(Link, Instant)>>,
    permits: Arc<Semaphore>,
    /// Whether the proxy can log such a socket in, which it does only by SCRAM.
    can_log_in: bool,
}

/// A socket that is lent to one request. If it is dropped instead of being given back, it closes.
pub struct Pooled {
    pub link: Link,
    _permit: OwnedSemaphorePermit,
}

impl Pool {
    pub fn new(credential: Option<Credential>) -> Self {
        let permits = Semaphore::new(MOST_SOCKETS).into();
        let is_scram = |own: &Credential| {
            matches!(own.mechanism, None | Some(AuthMechanism::ScramSha1 | AuthMechanism::ScramSha256))
        };
        let can_log_in = credential.as_ref().is_none_or(is_scram);
        Pool { credential, user: Default::default(), idle: Default::default(), permits, can_log_in }
    }
}

/// The tag sets of a `$readPreference`. The `mongodb` crate has its own name for them, and sends that too.
pub fn tag_sets(preference: Doc<'_>) -> Option<Value<'_>> {
    preference.get("tags").or(preference.get("tagSets"))
}

impl Upstream {
    /// Whether the client of `link` is the proxy's own user, or neither has logged in.
    pub async fn is_own_user(&self, link: &mut Link) -> std::io::Result<bool> {
        Ok(self.pool.can_log_in && self.pool.user.get() == Some(&link.user().await?))
    }

    /// A new socket with the proxy's own rights.
    pub async fn connect_as_own(&self, member: Member) -> Result<Link> {
        let mut link = Link::connect(self, member).await?;
        tokio::time::timeout(LOGIN_LIMIT, log_in(&mut link, self.pool.credential.as_ref(), self.is_load_balanced()))
            .await??;
        Ok(link)
    }

    /// A socket to `member`, for a client that [`Upstream::is_own_user`]. If
    /// none is ready, one is opened for the next request.
    pub fn take_from_pool(self: &Arc<Self>, member: &Member) -> Option<Pooled> {
        let permit = self.pool.permits.clone().try_acquire_owned().ok()?;
        let mut idle = self.pool.idle.lock();
        idle.retain(|(_, since)| since.elapsed() < IDLE_LIMIT);
        while let Some(at) = idle.iter().rposition(|(link, _)| link.member == *member) {
            let link = idle.remove(at).0;
            if link.is_quiet() {
                return Some(Pooled { link, _permit: permit });
            }
        }
        let (upstream, member) = (self.clone(), member.clone());
        tokio::spawn(async move {
            match upstream.connect_as_own(member).await {
                Ok(link) => upstream.return_to_pool(Pooled { link, _permit: permit }),
                // The permit is kept meanwhile, which bounds the attempts.
                Err(error) => {
                    tracing::warn!("cannot open a further socket, so periods are read in turn: {error:#}");
                    tokio::time::sleep(LOGIN_PAUSE).await;
                }
            }
        });
        None
    }

    pub fn return_to_pool(&self, pooled: Pooled) {
        let mut idle = self.pool.idle.lock();
        if idle.len() < MOST_SOCKETS {
            idle.push((pooled.link, Instant::now()));
        }
    }

    /// The secondary that the driver's own rules pick for a `$readPreference`; none if they pick the primary.
    pub async fn secondary_for(&self, preference: Doc<'_>, primary: &Member) -> Result<Option<Member>> {
        let renamed = preference.only(&["mode", "maxStalenessSeconds"]).with("tagSets", tag_sets(preference));
        let preference: ReadPreference = bson::deserialize_from_slice(renamed.as_doc().bytes())?;
        let admin = self.client.database("admin");
        let hello = admin
            .run_command(bson::doc! { "hello": 1 })
            .selection_criteria(preference.into())
            .await
            .map_err(|error| *error.kind)?;
        if !hello.get_bool("secondary").unwrap_or(false) {
            return Ok(None);
        }
        Ok(Some(primary.peer(hello.get_str("me")?)?))
    }
}
