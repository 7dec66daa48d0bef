//! The handshake: what the proxy says it is, so that no driver dials the database behind its back.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Result, ensure};
use tokio::{net::TcpListener, sync::mpsc};

use super::ports::{Accepted, MemberPorts, Supply};
use crate::{
    config::{Config, PresentAs},
    doc,
    upstream::{Topology, VIA},
    value::{ArrayBuf, Doc, DocBuf, Value},
    wire::Compressor,
};

/// Fields that name the database's own members.
const MEMBERS: [&str; 5] = ["hosts", "passives", "arbiters", "primary", "me"];
/// Further fields by which a driver knows a member of a replica set.
const SET: [&str; 7] = ["setName", "setVersion", "electionId", "secondary", "tags", "lastWrite", "isreplicaset"];

/// The most bytes that the server takes of a client's metadata.
const MAX_METADATA: usize = 512;

/// Whether a login would go by the certificate on the backend socket, which is the proxy's and not
/// the client's. Every mechanism that it names counts, whichever of them the server would read.
pub(super) fn uses_certificate(login: Doc) -> bool {
    let names_x509 = |value: Value| value.text().to_ascii_uppercase().ends_with(b"X509");
    login.has("authenticate") || login.iter().any(|(name, value)| name == b"mechanism" && names_x509(value))
}

/// What drivers are told of the proxy.
pub struct Presentation {
    address: String,
    tls: bool,
    pub(super) topology: Topology,
    /// None if drivers are told of the primary alone.
    pub(super) ports: Option<MemberPorts>,
}

impl Presentation {
    pub fn new(config: &Config, listener: SocketAddr, upstream: &Topology) -> Result<Self> {
        let is_reachable = listener.ip().is_loopback() || config.advertise.is_some();
        let topology = match (upstream, config.present_as) {
            (Topology::Standalone, asked) => {
                ensure!(
                    asked.is_none(),
                    "the upstream is a standalone server, which has no transactions or retryable writes to offer; \
                     remove `present_as`"
                );
                Topology::Standalone
            }
            (Topology::ReplicaSet(name), Some(PresentAs::ReplicaSet)) => {
                ensure!(
                    is_reachable || !listener.ip().is_unspecified(),
                    "a replica set must tell drivers its address; set `advertise`"
                );
                Topology::ReplicaSet(name.clone())
            }
            (Topology::ReplicaSet(name), None) if is_reachable => Topology::ReplicaSet(name.clone()),
            _ => Topology::Router,
        };
        ensure!(
            config.member_ports.is_empty() || matches!(topology, Topology::ReplicaSet(_)),
            "`member_ports` needs a replica set as the upstream, and a proxy that presents itself as one; set \
             `advertise`, or remove `member_ports`"
        );
        Ok(Presentation {
            address: config.own_address(listener),
            tls: config.tls_cert.is_some(),
            topology,
            ports: None,
        })
    }

    /// Lets drivers reach every member: by the `published` ports, or else by any that are free if only this host can
    /// reach the `listener` anyway.
    pub(super) fn open_ports(
        &mut self,
        listener: SocketAddr,
        published: Vec<TcpListener>,
        accepted: mpsc::Sender<Accepted>,
    ) {
        let supply = match published.is_empty() {
            false => Some(Supply::Published(published.into_iter().map(Arc::new).collect())),
            true => (listener.ip().is_loopback() && self.address == listener.to_string())
                .then(|| Supply::Free(listener.ip())),
        };
        let host = self.address.rsplit_once(':').unwrap_or_default().0;
        let supply = supply.filter(|_| matches!(self.topology, Topology::ReplicaSet(_)));
        self.ports = supply.map(|supply| MemberPorts::new(host, supply, accepted));
    }

    pub fn connection_string(&self, is_load_balanced: bool) -> String {
        let set =
            if let Topology::ReplicaSet(name) = &self.topology { Some(format!("replicaSet={name}")) } else { None };
        let flags =
            [(self.tls, "tls=true"), (is_load_balanced, "loadBalanced=true")].into_iter().filter(|(is_set, _)| *is_set);
        let options: Vec<_> = set.into_iter().chain(flags.map(|(_, flag)| flag.to_owned())).collect();
        format!("mongodb://{}/{}{}", self.address, if options.is_empty() { "" } else { "?" }, options.join("&"))
    }

    /// The client's `hello` as the database gets it. Compression ends at the proxy, which reads every message.
    pub(super) fn request(&self, hello: Doc) -> DocBuf {
        let login = hello.doc("speculativeAuthenticate").filter(|login| !uses_certificate(*login));
        let marked =
            hello.doc("client").map(|client| client.set(VIA, true)).filter(|client| client.size() <= MAX_METADATA);
        let hello = marked.map_or_else(|| hello.to_buf(), |client| hello.set("client", client));
        hello.as_doc().without(&["compression", "speculativeAuthenticate"]).with("speculativeAuthenticate", login)
    }

    /// The database's answer as the client gets it, on the port of a `member` or else on the primary's. None if that
    /// should be the primary's, but the server no longer takes writes.
    pub(super) fn reply(&self, request: Doc, hello: Doc, member: Option<&str>) -> Option<DocBuf> {
        if !hello.flag("ok") {
            return Some(hello.to_buf());
        }
        let offered = request.array("compression").values().filter_map(Value::as_str);
        let agreed: ArrayBuf = offered.filter(|name| Compressor::NAMES.contains(name)).collect();
        let own = || hello.without(&MEMBERS).with("compression", (!agreed.is_empty()).then_some(&agreed));
        let is_primary = hello.flag("isWritablePrimary") || hello.flag("ismaster");
        (is_primary || member.is_some()).then(|| match self.topology {
            Topology::Standalone => own(),
            Topology::Router => own().as_doc().without(&SET).as_doc().set("msg", "isdbgrid"),
            Topology::ReplicaSet(_) => {
                let named = own().and(self.members(hello, is_primary, member).as_doc());
                if is_primary && member.is_some() { demoted(named.as_doc()) } else { named }
            }
        })
    }

    /// The fields of [`MEMBERS`], with the proxy's addresses.
    fn members(&self, hello: Doc, is_primary: bool, member: Option<&str>) -> DocBuf {
        let listed = |field| hello.array(field).values().filter_map(Value::as_str);
        if let Some(ports) = self.ports.as_ref().filter(|_| is_primary) {
            let all: Vec<_> = listed("hosts").chain(listed("passives")).collect();
            ports.assign(if all.len() > 1 { &all } else { &[] });
        }
        let address = |member| self.ports.as_ref()?.address_of(member);
        let passives: ArrayBuf = listed("passives").filter_map(address).collect();
        doc! {
            "hosts": [self.address.clone()].into_iter().chain(listed("hosts").filter_map(address)).collect::<ArrayBuf>(),
            "passives": (!passives.is_empty()).then_some(passives),
            "primary": (is_primary || hello.has("primary")).then_some(&self.address),
            "me": member.map_or_else(|| Some(self.address.clone()), address),
        }
    }
}

/// What the primary answers on its own port. Drivers must know one primary only, so here it is neither that nor a
/// secondary. The port stays listed, for the cursors that were opened on it before the election.
fn demoted(hello: Doc) -> DocBuf {
    let role = if hello.has("ismaster") { "ismaster" } else { "isWritablePrimary" };
    hello.without(&["electionId"]).as_doc().set(role, false)
}
