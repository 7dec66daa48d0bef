//! The handshake: what the proxy says it is, so that no driver dials the database behind its back.

use std::net::SocketAddr;

use anyhow::{Result, ensure};

use crate::{
    array,
    config::{Config, PresentAs},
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
    topology: Topology,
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
        Ok(Presentation { address: config.own_address(listener), tls: config.tls_cert.is_some(), topology })
    }

    pub fn connection_string(&self) -> String {
        let set =
            if let Topology::ReplicaSet(name) = &self.topology { Some(format!("replicaSet={name}")) } else { None };
        let options: Vec<_> = set.into_iter().chain(self.tls.then(|| "tls=true".to_owned())).collect();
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

    /// The database's answer as the client gets it. None if that server no longer takes writes.
    pub(super) fn reply(&self, request: Doc, hello: Doc) -> Option<DocBuf> {
        if !hello.flag("ok") {
            return Some(hello.to_buf());
        }
        let offered = request.array("compression").values().filter_map(Value::as_str);
        let agreed: ArrayBuf = offered.filter(|name| Compressor::NAMES.contains(name)).collect();
        let own = || hello.without(&MEMBERS).with("compression", (!agreed.is_empty()).then_some(&agreed));
        (hello.flag("isWritablePrimary") || hello.flag("ismaster")).then(|| match self.topology {
            Topology::Standalone => own(),
            Topology::ReplicaSet(_) => {
                own().with("hosts", array![&self.address]).with("primary", &self.address).with("me", &self.address)
            }
            Topology::Router => own().as_doc().without(&SET).as_doc().set("msg", "isdbgrid"),
        })
    }
}
