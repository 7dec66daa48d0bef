//! What other writes must do because retryable inserts are grouped: a retry asks the receipts, and a delete ends grouping.

use super::{Attempt, Attempted, Stop, find};
use crate::{
    doc,
    model::{Format, GroupingPhase},
    plan::{
        Statement,
        receipt::{Verdict, WriteId},
    },
    sabotage,
    upstream::refused_document,
    upstream::{Fault, Request, Role, accepted},
    value::DocBuf,
    wire::Code,
};

/// None unless `request`, of `user`, is a retryable write.
pub fn write_id(request: &Request, user: &[u8]) -> Option<WriteId> {
    let session = request.session?.as_doc()?.get("id")?;
    Some(WriteId::new(user, session.bytes, request.txn_number?.as_int()?))
}

/// Whether `receipts` show that a group has made the request's insert. If so, this waits for its write concern.
pub async fn was_grouped(attempt: &mut Attempt<'_, '_>, receipts: &str) -> Attempted<bool> {
    let (user, request) = (attempt.call.exchange.link.user().await?, attempt.call.request());
    let Some(write) = write_id(request, &user).filter(|_| !sabotage::removes("receipts")) else { return Ok(false) };
    let rows = match find::rows(attempt, write.lookup(receipts)).await {
        // A user who may not read receipts has had no groups.
        Err(Stop::Fault(Fault::Refused(refusal))) if Code::Unauthorized.is_in(refusal.0.as_doc()) => return Ok(false),
        rows => rows?,
    };
    match write.verdict(rows.iter().map(DocBuf::as_doc)) {
        Verdict::Unknown => Ok(false),
        Verdict::Superseded(number) => {
            let cause = format!("the session has gone on to a newer retryable write, with txnNumber {number}");
            Err(Code::TransactionTooOld.refuse(cause).into())
        }
        Verdict::Applied => {
            // The server authorises a document that it then refuses, and waits for the write concern of all before it.
            let (insert, stand_in) = (doc! { "insert": &attempt.cx.layout().open().name }, refused_document());
            accepted(
                attempt.call.exchange.send(Role::Write, insert, Some(("documents", &[stand_in.as_doc()]))).await?,
            )?;
            attempt.call.exchange.replies.has_effect = true;
            Ok(true)
        }
    }
}

/// Keeps a command from removing a document while a retry of its insert relies on finding it.
pub struct RemovalGuard<'s> {
    statements: &'s [Statement<'s>],
    /// The version of the layout under which the statements may run as they are.
    cleared: Option<i64>,
}

impl<'s> RemovalGuard<'s> {
    pub fn new(statements: &'s [Statement<'s>]) -> Self {
        RemovalGuard { statements, cleared: None }
    }

    /// Ends the attempt unless all proxies know what they must.
    pub fn before(&mut self, attempt: &Attempt) -> Attempted<()> {
        let (cx, layout) = (attempt.cx, attempt.cx.current);
        if self.statements.is_empty() || self.cleared == Some(layout.version) {
            return Ok(());
        }
        let removes = match layout.grouping.phase == GroupingPhase::default() {
            // Groups must not begin just after a delete either, since an insert that went alone could be retried in one.
            true => {
                let can_have_groups = cx.can.has_transactions() && cx.can.takes_grouped_inserts();
                layout.format >= Format::V2 && can_have_groups && self.statements.iter().any(Statement::is_delete)
            }
            // An update of the time can make a document expire.
            false => self.statements.iter().any(|statement| {
                statement.is_delete() || layout.rule.expiry_paths().any(|path| statement.change.writes(path))
            }),
        };
        if removes {
            layout.before_deletes(cx.routing.now).into_iter().try_for_each(|one| attempt.require(one))?;
        }
        self.cleared = Some(layout.version);
        Ok(())
    }
}
