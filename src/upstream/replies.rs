//! What the replies to a request's backend commands add up to. Pure.

use super::Role;
use crate::{
    value::{ArrayBuf, DocBuf},
    wire::{Reply, was_not_run},
};

#[derive(Default)]
pub struct Replies {
    /// The last reply, which has the highest cluster time since all come from one server.
    pub(super) last: Option<Reply>,
    /// The first write concern error, with its labels.
    concern_error: Option<DocBuf>,
    /// Whether a backend command may have changed data, or has started the client's transaction. From then on the
    /// client must not be told that nothing was done.
    pub has_effect: bool,
    /// Whether the last write that was run has left the wait for the write concern to a later one.
    pub owes_concern: bool,
}

impl Replies {
    /// Whether the last command succeeded.
    pub fn is_ok(&self) -> bool {
        self.last.as_ref().is_some_and(Reply::is_ok)
    }

    pub fn has_concern_error(&self) -> bool {
        self.concern_error.is_some()
    }

    /// Whether the server has run the last command, with whatever result. None before the first.
    pub(super) fn has_run(&self) -> Option<bool> {
        self.last.as_ref().map(|last| !was_not_run(last.body()))
    }

    pub(super) fn add(&mut self, role: Role, reply: &Reply) {
        if role != Role::EarlyWrite && self.concern_error.is_none() && reply.body().has("writeConcernError") {
            self.concern_error = Some(reply.body().only(&["writeConcernError", "errorLabels"]));
        }
        if role.is_write() {
            self.owes_concern = role == Role::EarlyWrite;
        }
        self.last = Some(reply.clone());
    }

    /// Takes in the cluster time of reads that the request made on another socket.
    pub fn merge(&mut self, other: Replies) {
        let time = |reply: &Reply| reply.body().get("operationTime")?.bytes.try_into().ok().map(u64::from_le_bytes);
        self.last = other.last.into_iter().chain(self.last.take()).max_by_key(time);
    }

    /// Completes the client's reply with `ok`, the first write concern error and the latest cluster time.
    pub fn finish(&self, mut body: DocBuf) -> DocBuf {
        let own: smallvec::SmallVec<[&str; 4]> =
            ["ok", "errorLabels", "$clusterTime"].into_iter().filter(|key| body.as_doc().has(key)).collect();
        if let Some(error) = self.concern_error.as_ref().filter(|_| !body.as_doc().has("writeConcernError")) {
            body = body.and(error.as_doc().without(&own).as_doc());
        }
        if self.has_effect && (own.contains(&"errorLabels") || self.concern_error.is_some()) {
            // That label speaks of one backend command, and the driver would take it for the whole request.
            let labels = body.as_doc().array("errorLabels").values();
            let labels: ArrayBuf = labels.filter(|label| label.as_str() != Some("NoWritesPerformed")).collect();
            body = body.as_doc().set("errorLabels", (!labels.is_empty()).then_some(labels));
        }
        body.push("ok", (!own.contains(&"ok")).then_some(1.0));
        if let Some(last) = self.last.as_ref().filter(|_| !own.contains(&"$clusterTime")) {
            let is_time = |name: &[u8]| matches!(name, b"$clusterTime" | b"operationTime" | b"recoveryToken");
            body.extend(last.body().iter().filter(|(name, _)| is_time(name)));
        }
        body
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        array, doc,
        value::{Tag, Value},
        wire::encode_request,
    };

    fn replies(all: &[(Role, DocBuf)]) -> Replies {
        let mut replies = Replies::default();
        for (role, body) in all {
            replies.add(*role, &Reply::parse(&encode_request(body.as_doc(), None).into()).unwrap());
        }
        replies
    }

    #[test]
    fn client_gets_the_first_error_of_its_own_write_concern() {
        let failed = |code| doc! { "writeConcernError": code, "errorLabels": array!["NoWritesPerformed", "Other"] };
        let mut replies = replies(&[(Role::EarlyWrite, failed(1)), (Role::Write, failed(2)), (Role::Write, failed(3))]);
        assert_eq!(replies.finish(doc! {}), failed(2).with("ok", 1.0));
        replies.has_effect = true;
        assert_eq!(replies.finish(doc! {}), doc! { "writeConcernError": 2, "errorLabels": array!["Other"], "ok": 1.0 });
    }

    #[test]
    fn client_gets_the_latest_time_of_any_socket() {
        let at = |time: u64| doc! { "operationTime": Value { tag: Tag::Timestamp, bytes: &time.to_le_bytes() } };
        let mut all = replies(&[(Role::Read, at(255))]);
        [256, 3].into_iter().for_each(|time| all.merge(replies(&[(Role::Read, at(time))])));
        assert_eq!(all.finish(doc! {}), doc! { "ok": 1.0 }.and(at(256).as_doc()));
    }
}
