//! The insert that ends an upsert which found nothing.

use super::{
    Attempt, Stop,
    statement::{Outcome, Statement},
    writer::Writer,
};
use crate::{
    array, doc,
    model::Placement,
    plan::Home,
    value::{Doc, DocBuf, filter::both},
};

/// A filter that seeds an upsert as `filter` does, and matches nothing.
pub fn seeding(filter: Doc) -> DocBuf {
    both(filter, Some(doc! { "$nor": array![doc! { "_id": doc! { "$exists": true } }] }.as_doc()))
}

impl<'w> Writer<'w, '_> {
    /// Where the document of an upsert belongs, as far as can be told without running it.
    fn upsert_home(&self, statement: &Statement) -> Home<'w> {
        let (routing, rule) = (self.routing(), &self.routing().layout.rule);
        match statement.change.upserted_by(statement.filter, &rule.placing_paths().collect::<Vec<_>>()) {
            Some(doc) => routing.home_of(doc.as_doc()),
            None => routing.home_at((rule.placement == Placement::Current).then_some(routing.now)),
        }
    }

    /// Whether an upsert can go to the open period with no roll and no probe.
    pub fn upserts_freely(&self, statement: &Statement) -> bool {
        let open = self.routing().layout.open();
        self.settle_on(self.upsert_home(statement)).is_ok_and(|home| home.name == open.name)
            && (!self.has_rivals(open)
                || statement
                    .change
                    .upserted_by(statement.filter, &self.key_paths())
                    .is_some_and(|doc| self.is_free(doc.as_doc(), open)))
    }

    /// The end of an upsert that has found no match in the other periods.
    pub async fn upsert(&mut self, statement: &Statement<'_>, filter: Doc<'_>) -> Attempt<Outcome> {
        let home = self.settle_on(self.upsert_home(statement))?;
        if self.has_rivals(home) {
            let literal = statement.change.upserted_by(statement.filter, &self.key_paths());
            let is_volatile = literal.is_none() && self.is_volatile(statement);
            let doc = match literal {
                Some(doc) => doc,
                None if self.in_transaction() => return self.apply_then_probe(statement, home, filter, None).await,
                None => match self.foresee(statement, home, seeding(filter).as_doc(), None).await {
                    Err(Stop::Failed(error)) => return self.fail_unless_retry(statement, filter, error).await,
                    doc => doc?,
                },
            };
            if let Some(error) = self.duplicate_of(doc.as_doc(), home, None).await? {
                return self.fail_unless_retry(statement, filter, error).await;
            }
            if is_volatile {
                // The result is that of an insert, so it must not be applied to a match.
                let outcome = self.apply_judged(statement, home, filter, false).await?;
                if outcome.is_final() {
                    return Ok(outcome);
                }
                let fields = statement.with_result(Doc::EMPTY, doc.as_doc());
                let fixed = Statement { fields: fields.as_doc(), ..*statement };
                return self.apply_judged(&fixed, home, seeding(filter).as_doc(), true).await;
            }
        }
        self.apply_judged(statement, home, filter, true).await
    }
}
