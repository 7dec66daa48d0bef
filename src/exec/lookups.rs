//! Telling the builder of automatic key filters what requests look up.

use super::Call;
use crate::{
    plan::{Routing, pipeline::leading_filter},
    upstream::Kind,
    value::Doc,
};

/// With filters, a lookup goes to the period that has the key and to the open one. Such a request costs nothing here.
const FEWEST_PERIODS: usize = 3;
/// Of a command's statements, this many are counted.
const MOST_STATEMENTS: usize = 32;

impl Call<'_> {
    /// Counts the request's lookups if its `reply` says that it has succeeded, and so was authorised.
    pub fn note_lookups(&self, reply: Doc) {
        let (request, catalog) = (self.request(), &self.proxy.catalog);
        let counts = self.exchange.link.usage.touched >= FEWEST_PERIODS && reply.flag("ok");
        let namespace = self.exchange.namespace.as_ref().filter(|_| counts);
        let Some(layout) = namespace.and_then(|namespace| catalog.layout(namespace)) else { return };
        if request.in_transaction() || request.reads_snapshot() || layout.filter_fields().eligible.is_empty() {
            return;
        }
        let (routing, body) = (Routing::new(layout, catalog.upstream.now()), request.body());
        let note = |filter: Option<Doc>, options: Doc| {
            let (filter, collation) = (filter.unwrap_or(Doc::EMPTY), options.doc("collation"));
            self.proxy.roller.automatic_filters.note_lookup(&routing, filter, collation.filter(|own| !own.is_empty()));
        };
        let note_each = |list, key| {
            let statements = request.message.documents(list).unwrap_or_default();
            statements.into_iter().take(MOST_STATEMENTS).for_each(|statement| note(statement.doc(key), statement));
        };
        match request.kind {
            Kind::Find => note(body.doc("filter"), body),
            Kind::Count | Kind::Distinct | Kind::FindAndModify => note(body.doc("query"), body),
            Kind::Aggregate => {
                note(Some(leading_filter(&body.array("pipeline").docs().collect::<Vec<_>>()).as_doc()), body);
            }
            Kind::Update => note_each("updates", "q"),
            Kind::Delete => note_each("deletes", "q"),
            Kind::BulkWrite if request.message.documents("nsInfo").is_some_and(|all| all.len() == 1) => {
                note_each("ops", "filter");
            }
            _ => {}
        }
    }
}
