//! `find`.

use super::cursors::{self, Opening, amount};
use crate::{
    doc,
    exec::{
        Call, Result,
        cursor::{FIRST_BATCH, Merge, Order, Scan, Selection},
        unsupported,
    },
    model::Period,
    plan::{
        Routing, Selector,
        pipeline::{Window, is_plain_sort},
        projection::{IdProjection, widened},
    },
    upstream::Capabilities,
    value::{Doc, DocBuf, Tag},
    wire::Refusal,
};

/// A `find`, or the search for the document that a write is to change.
pub struct Query<'a> {
    pub filter: Doc<'a>,
    pub projection: Doc<'a>,
    pub window: Window,
    /// Sort, hint, collation and whatever else each period gets unchanged.
    pub arguments: DocBuf,
}

/// A document in a command: absent reads as empty. Anything else is `Err`.
pub fn document<'a>(command: Doc<'a>, key: &str) -> Result<Doc<'a>, ()> {
    match command.get(key).filter(|value| !matches!(value.tag, Tag::Null | Tag::Undefined)) {
        None => Ok(Doc::EMPTY),
        Some(value) => value.as_doc().ok_or(()),
    }
}

/// Whether a command's sort or hint asks for the natural order, reversed.
pub fn is_backwards(arguments: Doc) -> bool {
    let natural = |key| arguments.doc(key)?.int("$natural");
    natural("sort").or(natural("hint")).is_some_and(|direction| direction < 0)
}

/// Whether a filter orders its matches by distance.
fn is_near(filter: Doc) -> bool {
    filter.iter().any(|(name, value)| match name {
        b"$and" => value.as_array().is_some_and(|clauses| clauses.docs().any(is_near)),
        _ => {
            value.as_doc().is_some_and(|tests| tests.has("$near") || tests.has("$nearSphere") || tests.has("$geoNear"))
        }
    })
}

impl<'a> Query<'a> {
    /// The query of a `find` command, and how it wants its first batch.
    pub fn of_find(command: Doc<'a>, arguments: impl FnOnce(&[&str]) -> DocBuf) -> Result<(Self, Opening), ()> {
        let batch_size = amount(command, "batchSize")?.map_or(FIRST_BATCH, |size| size as usize);
        let window = Window {
            skip: amount(command, "skip")?.unwrap_or(0),
            limit: amount(command, "limit")?.filter(|limit| *limit > 0),
        };
        let arguments = arguments(&["filter", "projection", "skip", "limit", "batchSize", "singleBatch"]);
        let query = Query {
            filter: document(command, "filter")?,
            projection: document(command, "projection")?,
            window,
            arguments,
        };
        Ok((query, Opening { batch_size, single_batch: command.flag("singleBatch"), exact: true }))
    }

    fn collation(&self) -> Option<Doc<'_>> {
        self.arguments.as_doc().doc("collation").filter(|collation| !collation.is_empty())
    }

    pub fn selector(&self, routing: &Routing) -> Selector<'a> {
        Selector::new(&routing.layout, self.filter, self.collation())
    }

    /// The sort, unless it is none or the natural one.
    fn sort(&self) -> Option<Doc<'_>> {
        self.arguments.as_doc().doc("sort").filter(|sort| !sort.is_empty() && !sort.has("$natural"))
    }

    /// Whether some matches come before others, so that any will not do.
    pub fn is_ordered(&self) -> bool {
        self.sort().is_some() || is_backwards(self.arguments.as_doc()) || is_near(self.filter)
    }

    /// Whether the rows will be few, and whole, so that the proxy can tell the expired ones itself. The filter
    /// and the sort must be such that no document can make them fail.
    fn is_worth_sifting(&self, routing: &Routing, selector: &Selector) -> bool {
        let arguments = self.arguments.as_doc();
        let is_few = match self.sort() {
            None => selector.is_point || selector.is_lookup(),
            Some(sort) => {
                let time = &routing.layout.rule.time_field;
                let is_latest = sort.iter().count() == 1 && sort.int(time) == Some(-1) && is_plain_sort(sort);
                is_latest && self.window.end().is_some_and(|end| end <= FIRST_BATCH as i64)
            }
        };
        is_few
            && self.projection.is_empty()
            && !arguments.flag("returnKey")
            && self.filter.iter().all(|(name, _)| !name.starts_with(b"$"))
    }

    /// The matches in `periods`, one period after another.
    pub fn merge_on(&self, routing: &Routing, periods: &[&Period]) -> Merge {
        Merge::new(routing, periods, self.scan(self.projection.to_buf()), None, self.window)
    }

    fn scan(&self, projection: DocBuf) -> Scan {
        let arguments =
            self.arguments.clone().with("projection", (!projection.as_doc().is_empty()).then_some(projection));
        Scan { selection: Selection::Filter(self.filter.to_buf()), arguments }
    }

    /// The merge that answers this. `recent` is for a query that takes any one match, when matches
    /// gather in the open period.
    pub fn merge(&self, routing: &Routing, recent: bool, can: &Capabilities) -> Result<Merge, Refusal> {
        let selector = self.selector(routing);
        let is_single = selector.is_point || (recent && !self.is_ordered());
        let mut periods: Vec<&Period> =
            if is_single { routing.search_order(&selector, recent) } else { routing.candidates(&selector) };
        let mut projection = self.projection.to_buf();
        let (mut order, mut hidden) = (None, Vec::new());
        let is_spread = periods.len() > 1 && !is_single;
        if is_spread {
            let collated = self.collation().is_some() || routing.layout.template.collation().is_some();
            let arguments = self.arguments.as_doc();
            match self.sort() {
                Some(sort) if !can.has_sort_keys() => {
                    let cause = "a sort on Amazon DocumentDB by a field of which the projection leaves a part; project all of it";
                    (projection, hidden) = widened(self.projection, sort).ok_or_else(|| unsupported(cause))?;
                    order = Some(Order::by_own_fields(sort, collated));
                }
                Some(sort) => {
                    order = Some(Order::new(sort, collated, self.projection.is_empty() && !arguments.flag("returnKey")))
                }
                None if is_near(self.filter) => order = Some(Order::by_distance()),
                None if is_backwards(self.arguments.as_doc()) => periods.reverse(),
                None => {}
            }
        }
        let moves = is_spread && routing.moves_among(&periods) && !self.arguments.as_doc().flag("returnKey");
        let id = moves.then(|| IdProjection::of(self.projection));
        if id == Some(IdProjection::Hidden) {
            projection = projection.as_doc().without(&["_id"]);
        }
        if let Some(key) = order.as_ref().and_then(Order::key_projection) {
            projection.push(Order::KEY, doc! { "$meta": key });
        }
        let merge = Merge::new(routing, &periods, self.scan(projection), order, self.window)
            .hiding(hidden)
            .sifting((selector.is_point || !is_single) && self.is_worth_sifting(routing, &selector));
        let merge = if selector.is_lookup() && self.window.limit.is_none() && !(moves && self.sort().is_some()) {
            merge.sparse()
        } else {
            merge
        };
        Ok(match id {
            _ if is_single => merge.single(),
            Some(IdProjection::Altered) | None => merge,
            Some(id) => merge.despite_moves(id == IdProjection::Hidden),
        })
    }
}

pub async fn find(call: &mut Call<'_>) -> Result<DocBuf> {
    let request = call.request();
    let Ok((query, opening)) = Query::of_find(request.body(), |own| request.arguments(own)) else {
        return Err(Box::pin(call.malformed()).await);
    };
    let mut attempt = 0;
    loop {
        let scope = call.scope(cursors::level_of(attempt)).await?;
        let rows = query.merge(&scope.routing, false, call.exchange.can())?.into();
        if let Some(reply) = cursors::open(call, vec![scope], rows, &opening).await? {
            return Ok(reply);
        }
        attempt += 1;
    }
}
