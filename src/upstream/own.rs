//! Further sockets for a client that has the proxy's own rights: to a secondary, or beside its first.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use mongodb::options::{AuthMechanism, Credential, ReadPreference, ServerAddress};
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

const LOGIN_LIMIT: Duration = Duration::from_secs(10);

pub(super) struct Own {
    credential: Option<Credential>,
    /// As [`Link::user`] gives it.
    pub user: std::sync::OnceLock<Bytes>,
    idle: Mutex<Vec<(Link, Instant)>>,
    room: Arc<Semaphore>,
    /// The proxy can log a socket of its own making in.
    logs_in: bool,
}

/// A socket that is lent to one request. If it is dropped instead of being given back, it closes.
pub struct Spare {
    pub link: Link,
    _permit: OwnedSemaphorePermit,
}

impl Own {
    pub fn new(credential: Option<Credential>) -> Self {
        let room = Semaphore::new(MOST_SPARE).into();
        let is_scram = |own: &Credential| {
            matches!(own.mechanism, None | Some(AuthMechanism::ScramSha1 | AuthMechanism::ScramSha256))
        };
        Own {
            logs_in: credential.as_ref().is_none_or(is_scram),
            credential,
            user: Default::default(),
            idle: Default::default(),
            room,
        }
    }
}

impl Upstream {
    /// Whether the client of `link` is the proxy's own user, or neither has logged in.
    pub async fn is_own_user(&self, link: &mut Link) -> std::io::Result<bool> {
        Ok(self.own.logs_in && self.own.user.get() == Some(&link.user().await?))
    }

    /// A new socket with the proxy's own rights.
    pub async fn connect_as_own(&self, member: Member) -> Result<Link> {
        let mut link = Link::connect(self, member).await?;
        tokio::time::timeout(LOGIN_LIMIT, log_in(&mut link, self.own.credential.as_ref())).await??;
        Ok(link)
    }

    /// Another socket to the server of `beside`, whose client must be [`Upstream::is_own_user`]. If
    /// none is ready, one is opened for the next request.
    pub fn lend(self: &Arc<Self>, beside: &Member) -> Option<Spare> {
        let permit = self.own.room.clone().try_acquire_owned().ok()?;
        let mut idle = self.own.idle.lock();
        idle.retain(|(_, since)| since.elapsed() < SPARE_LIFE);
        while let Some(at) = idle.iter().rposition(|(link, _)| link.member == *beside) {
            let link = idle.remove(at).0;
            if link.is_quiet() {
                return Some(Spare { link, _permit: permit });
            }
        }
        let (upstream, member) = (self.clone(), beside.clone());
        tokio::spawn(async move {
            match upstream.connect_as_own(member).await {
                Ok(link) => upstream.give_back(Spare { link, _permit: permit }),
                // The permit is kept meanwhile, which bounds the attempts.
                Err(error) => {
                    tracing::warn!("cannot open a further socket, so periods are read in turn: {error:#}");
                    tokio::time::sleep(LOGIN_PAUSE).await;
                }
            }
        });
        None
    }

    pub fn give_back(&self, spare: Spare) {
        let mut idle = self.own.idle.lock();
        if idle.len() < MOST_SPARE {
            idle.push((spare.link, Instant::now()));
        }
    }

    /// The secondary that the driver's own rules pick for a `$readPreference`; none if they pick the primary.
    pub async fn secondary_for(&self, preference: Doc<'_>, primary: &Member) -> Result<Option<Member>> {
        // The crate has its own name for `tags`, and sends that too.
        let renamed = preference
            .only(&["mode", "maxStalenessSeconds"])
            .with("tagSets", preference.get("tags").or(preference.get("tagSets")));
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
        Ok(Some(Member { address: ServerAddress::parse(hello.get_str("me")?)?, ..primary.as_secondary() }))
    }
}
