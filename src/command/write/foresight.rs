//! Learning the keys that an update will write, and what to answer when they are taken.

use super::{
    Attempt, Stall, Stop,
    probe::Conflicts,
    statement::{Outcome, Statement},
    writer::{Writer, for_statement},
};
use crate::{
    doc,
    exec::unsupported,
    model::{Period, Placement},
    value::{Doc, DocBuf, Value, filter::by_id},
};

impl<'w> Writer<'w, '_> {
    /// The paths that decide where a document may be: its keys', and its time's if that places it.
    pub fn guarded_paths(&self) -> Vec<&'w str> {
        let layout = &self.routing().layout;
        match layout.rule.placement {
            Placement::Current => self.key_paths(),
            Placement::Time => layout.rule.placing_paths().collect(),
        }
    }

    pub fn key_paths(&self) -> Vec<&'w str> {
        ["_id"].into_iter().chain(self.routing().layout.template.key_paths()).collect()
    }

    pub fn is_volatile(&self, statement: &Statement) -> bool {
        statement.change.is_volatile(statement.variables(self.work.options.as_doc()).as_doc(), &self.guarded_paths())
    }

    /// What a statement that computes its values makes of `before`, or upserts.
    pub async fn foresee(
        &mut self,
        statement: &Statement<'_>,
        period: &Period,
        filter: Doc<'_>,
        before: Option<Doc<'_>>,
    ) -> Attempt<DocBuf> {
        if let (Some(stages), Some(before)) = (statement.change.reshaping_stages(), before) {
            let variables =
                Some(statement.variables(self.work.options.as_doc())).filter(|all| !all.as_doc().is_empty());
            let arguments = doc! { "collation": statement.fields.get("collation"), "let": variables };
            return self.evaluate(before, stages, arguments).await?.ok_or(Stall::Again.into());
        }
        if !self.has_transactions() || self.in_transaction() {
            let cause = "an update that computes a unique key, or the time under `placement = \"time\"`, where it \
                         cannot be rehearsed in a transaction; give the value with $set, or use a replica set";
            return Err(Stop::Failed(unsupported(cause).0));
        }
        self.rehearse(statement, period, filter, before.is_none()).await
    }

    pub async fn duplicate_of(
        &mut self,
        doc: Doc<'_>,
        home: &'w Period,
        own: Option<Value<'_>>,
    ) -> Attempt<Option<DocBuf>> {
        let conflicts: Conflicts = self.conflicts(&[doc], home, own).await?;
        let Some(conflict) = conflicts.get(&0) else { return Ok(None) };
        self.duplicate(conflict).await.map(Some)
    }

    /// Gives `error`, unless the statement is a retry of one that succeeded, or `filter` now matches
    /// in the open period. Either way the database has authorised it.
    pub async fn fail_unless_retry(
        &mut self,
        statement: &Statement<'_>,
        filter: Doc<'_>,
        error: DocBuf,
    ) -> Attempt<Outcome> {
        let outcome = self.apply_judged(statement, self.routing().layout.open(), filter, false).await?;
        if outcome.is_final() { Ok(outcome) } else { Err(Stop::Failed(error)) }
    }

    /// In a transaction a computed key can be checked afterwards, since a conflict undoes it.
    pub async fn apply_then_probe(
        &mut self,
        statement: &Statement<'_>,
        period: &'w Period,
        filter: Doc<'_>,
        id: Option<Value<'_>>,
    ) -> Attempt<Outcome> {
        let outcome = self.apply_judged(statement, period, filter, id.is_none()).await?;
        let Some(own) = id.or(outcome.upserted.as_ref().map(|id| id.as_value())).filter(|_| outcome.error.is_none())
        else {
            return Ok(outcome);
        };
        if let Some(after) = self.read_back(period, own).await? {
            let mut conflicts = Conflicts::new();
            let closed: Vec<_> = self.rivals(period).into_iter().filter(|rival| rival.is_closed()).collect();
            self.probe(&[after.as_doc()], &closed, id, &mut conflicts).await?;
            if let Some(conflict) = conflicts.get(&0) {
                return Err(Stop::Failed(self.duplicate(conflict).await?));
            }
        }
        Ok(outcome)
    }

    pub async fn read_back(&mut self, period: &Period, id: Value<'_>) -> Attempt<Option<DocBuf>> {
        let find = doc! { "find": &period.name, "filter": by_id(Some(id)), "limit": 1 };
        Ok(crate::exec::cursor::drain(&mut self.call.exchange, find).await.map_err(for_statement)?.pop())
    }
}
