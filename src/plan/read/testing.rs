//! What the tests of the read planners share.

use std::sync::LazyLock;

use bson::{DateTime, Document};

use super::{MergePlan, Query};
use crate::{
    model::{
        Layout,
        testing::{layout, noon},
    },
    plan::{Context, Routing, pipeline::Window},
    upstream::Capabilities,
    value::{ArrayBuf, Doc, DocBuf},
};

static CAPABILITIES: LazyLock<[Capabilities; 3]> = LazyLock::new(|| {
    [Capabilities::replica_set(), Capabilities::documentdb("5.0.0"), Capabilities::documentdb("8.0.3")]
});

pub fn mongodb() -> Context<'static> {
    Context { can: &CAPABILITIES[0], in_transaction: false }
}

pub fn transaction() -> Context<'static> {
    Context { in_transaction: true, ..mongodb() }
}

pub fn documentdb_5() -> Context<'static> {
    Context { can: &CAPABILITIES[1], in_transaction: false }
}

pub fn documentdb_8() -> Context<'static> {
    Context { can: &CAPABILITIES[2], in_transaction: false }
}

pub fn raw(document: &Document) -> DocBuf {
    Doc::at(&document.to_vec().unwrap()).unwrap().to_buf()
}

/// Plans the query that has the fields of a `find` command.
pub fn planned<T>(command: &Document, plan: impl FnOnce(Query) -> T) -> T {
    let command = raw(command);
    let (command, own) = (command.as_doc(), ["filter", "projection", "skip", "limit"]);
    let [filter, projection] = ["filter", "projection"].map(|key| command.doc(key).unwrap_or(Doc::EMPTY));
    let window = Window { skip: command.int("skip").unwrap_or(0), limit: command.int("limit") };
    plan(Query { filter, projection, window, arguments: command.without(&own) })
}

pub fn find(routing: &Routing, context: Context, command: &Document) -> MergePlan {
    planned(command, |query| query.find(routing, context, false)).unwrap()
}

pub fn stages(stages: &[Document]) -> ArrayBuf {
    stages.iter().map(raw).collect()
}

/// The names of the stages of a pipeline, such as `"$match $sort"`.
pub fn names(stages: Doc) -> String {
    let name = |stage: Doc| String::from_utf8_lossy(stage.first().unwrap().0).into_owned();
    stages.docs().map(name).collect::<Vec<_>>().join(" ")
}

pub fn date(day: i64) -> DateTime {
    DateTime::from_millis(noon(day))
}

/// Periods `p0` to `p3` of [`layout`] after `change`, at noon of the last day. `p3` is open.
pub fn four_days(change: impl FnOnce(&mut Layout)) -> Routing {
    let mut layout = layout("", Vec::new(), 4);
    change(&mut layout);
    Routing::new(layout.into(), noon(3))
}

pub fn still() -> Routing {
    four_days(|_| {})
}

/// [`still`], once a document has moved.
pub fn moving() -> Routing {
    four_days(|layout| layout.moves_since = Some(1))
}
