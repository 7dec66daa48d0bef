//! The handshake: what the proxy says it is, so that no driver dials the database behind its back.

use std::net::SocketAddr;

use anyhow::{Result, ensure};

use crate::{
    array,
    config::{Config, PresentAs},
    upstream::Kind,
    value::{Doc, DocBuf},
};

/// Fields that name the database's own members.
const MEMBERS: [&str; 5] = ["hosts", "passives", "arbiters", "primary", "me"];
/// Further fields by which a driver knows a member of a replica set.
const SET: [&str; 7] = ["setName", "setVersion", "electionId", "secondary", "tags", "lastWrite", "isreplicaset"];

pub struct Presentation {
    address: String,
    role: Role,
}

enum Role {
    Standalone,
    ReplicaSet(String),
    Router,
}

impl Presentation {
    pub fn new(config: &Config, listener: SocketAddr, upstream: &Kind) -> Result<Self> {
        let is_reachable = listener.ip().is_loopback() || config.advertise.is_some();
        let role = match (upstream, config.present_as) {
            (Kind::Standalone, wish) => {
                ensure!(
                    wish.is_none(),
                    "the upstream is a standalone server, which has no transactions or retryable writes to offer; \
                     remove `present_as`"
                );
                Role::Standalone
            }
            (Kind::ReplicaSet(name), Some(PresentAs::ReplicaSet)) => {
                ensure!(
                    is_reachable || !listener.ip().is_unspecified(),
                    "a replica set must tell drivers its address; set `advertise`"
                );
                Role::ReplicaSet(name.clone())
            }
            (Kind::ReplicaSet(name), None) if is_reachable => Role::ReplicaSet(name.clone()),
            _ => Role::Router,
        };
        Ok(Presentation { address: config.own_address(listener), role })
    }

    pub fn connection_string(&self) -> String {
        match &self.role {
            Role::ReplicaSet(name) => format!("mongodb://{}/?replicaSet={name}", self.address),
            _ => format!("mongodb://{}/", self.address),
        }
    }

    /// The client's `hello` as the database gets it. The proxy reads every message, so none is compressed.
    pub(super) fn request(&self, hello: Doc) -> DocBuf {
        hello.without(&["compression"])
    }

    /// The database's answer as the client gets it. None if that server no longer takes writes.
    pub(super) fn reply(&self, hello: Doc) -> Option<DocBuf> {
        if !hello.flag("ok") {
            return Some(hello.to_buf());
        }
        let own = || hello.without(&MEMBERS);
        (hello.flag("isWritablePrimary") || hello.flag("ismaster")).then(|| match self.role {
            Role::Standalone => own(),
            Role::ReplicaSet(_) => {
                own().with("hosts", array![&self.address]).with("primary", &self.address).with("me", &self.address)
            }
            Role::Router => own().as_doc().without(&SET).as_doc().set("msg", "isdbgrid"),
        })
    }
}
