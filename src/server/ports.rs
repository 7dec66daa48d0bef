//! A port for each member of the replica set. A relayed login cannot be repeated, but a driver logs in to every member
//! that it sees, and then picks one for each read as it does without a proxy.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
};
use tokio_util::sync::{CancellationToken, DropGuard};

/// Where the connections to one of these ports lead.
#[derive(Clone)]
pub struct Destination {
    /// The member's `host:port`, as the set names it.
    pub member: Arc<str>,
    /// Cancelled when the port no longer leads there.
    pub closed: CancellationToken,
}

/// A new connection. Without a destination it is for the primary.
pub type Accepted = (io::Result<(TcpStream, SocketAddr)>, Option<Destination>);

/// Where ports come from.
pub enum Supply {
    /// Any that are free on this address.
    Free(IpAddr),
    /// Those of `member_ports`.
    Published(Vec<Arc<TcpListener>>),
}

struct Port {
    number: u16,
    _closes: DropGuard,
}

pub struct MemberPorts {
    /// The host under which clients reach them.
    host: String,
    supply: Supply,
    /// By member. One that has found no port is listed too, so that it is reported once.
    assigned: Mutex<BTreeMap<String, Option<Port>>>,
    accepted: mpsc::Sender<Accepted>,
}

/// Passes on what `listener` accepts, until nobody takes it.
pub async fn accept(listener: &TcpListener, destination: Option<Destination>, accepted: mpsc::Sender<Accepted>) {
    while accepted.send((listener.accept().await, destination.clone())).await.is_ok() {}
}

impl MemberPorts {
    pub fn new(host: &str, supply: Supply, accepted: mpsc::Sender<Accepted>) -> Self {
        MemberPorts { host: host.to_owned(), supply, assigned: Mutex::default(), accepted }
    }

    /// The address under which clients reach `member`, if it has a port.
    pub fn address_of(&self, member: &str) -> Option<String> {
        Some(format!("{}:{}", self.host, self.assigned.lock().get(member)?.as_ref()?.number))
    }

    /// Gives each of `members` a port, which it keeps for as long as it is among them.
    pub fn assign(&self, members: &[&str]) {
        let mut assigned = self.assigned.lock();
        assigned.retain(|member, _| members.contains(&member.as_str()));
        for member in members {
            if assigned.get(*member).is_none_or(Option::is_none) {
                let port = self.open(member, |number| assigned.values().flatten().any(|port| port.number == number));
                if let Some(error) = port.as_ref().err().filter(|_| !assigned.contains_key(*member)) {
                    tracing::warn!(member, "clients cannot read from this member while it is a secondary: {error}");
                }
                assigned.insert((*member).to_owned(), port.ok());
            }
        }
    }

    fn open(&self, member: &str, is_taken: impl Fn(u16) -> bool) -> io::Result<Port> {
        let listener = match &self.supply {
            Supply::Free(ip) => {
                let listener = std::net::TcpListener::bind((*ip, 0))?;
                listener.set_nonblocking(true)?;
                Arc::new(TcpListener::from_std(listener)?)
            }
            Supply::Published(listeners) => {
                let free = listeners.iter().find(|one| one.local_addr().is_ok_and(|bound| !is_taken(bound.port())));
                free.cloned().ok_or_else(|| io::Error::other("give `member_ports` a port for each member"))?
            }
        };
        let (number, closed, accepted) =
            (listener.local_addr()?.port(), CancellationToken::new(), self.accepted.clone());
        let destination = Destination { member: member.into(), closed: closed.clone() };
        tokio::spawn(
            closed
                .clone()
                .run_until_cancelled_owned(async move { accept(&listener, Some(destination), accepted).await }),
        );
        Ok(Port { number, _closes: closed.drop_guard() })
    }
}
