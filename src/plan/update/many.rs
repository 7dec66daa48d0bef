//! How an `updateMany` or `deleteMany` reaches several periods in few round trips, and without keeping documents from
//! moving: it reads the `_id`s of its matches, and then writes to the periods that have some, all at once.

use std::collections::HashSet;

use crate::{
    array, doc,
    model::Period,
    plan::{
        Change, Context, Statement, UnionFor, WriteContext, Writes, pipeline, statement::can_go_by_id, uses_operator,
    },
    value::{Doc, DocBuf, Tag, Value, ValueBuf, filter::among_ids, path},
};

/// A statement with more matches goes to the periods in turn, since a transaction would lock them for too long.
pub const MOST_AT_ONCE: usize = 10_000;
/// The most bytes of `_id`s and keys that are read for one statement. They must fit in a command beside it.
const MOST_FOUND_BYTES: usize = 4 << 20;
/// The most bytes of commands that are held to be sent together.
const MOST_SENT_BYTES: usize = 32 << 20;
/// A longer filter probably lists too many documents, and the server would parse it twice for nothing.
const LONGEST_WORTH_A_SEARCH: usize = 256 << 10;
/// The field in which a row of a union gives the position of its period.
const POSITION: &str = "__mongoroll_period";

/// How a statement is sent to its periods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sending {
    /// To each after the reply of the one before, so that an error stops it as it would on one collection.
    InTurn,
    /// To all at once. Either no one document can make it fail, or a failure ends the client's transaction.
    Pipelined,
    /// To all at once in a transaction of the proxy's own, which an error undoes. It `is_required` where a move could
    /// overtake the statement or a fence could cut it in two.
    InTransaction { is_required: bool },
}

impl Sending {
    /// For a statement that may have matches in `periods`. Any way but in turn starts with an [`IdSearch`], unless the
    /// client has a transaction.
    pub(super) fn before_search(cx: WriteContext, statement: &Statement, writes: Writes, periods: &[&Period]) -> Self {
        let size = statement.filter.bytes().len();
        // A document would have to be drawn twice, by the search and by the write.
        let is_drawn = || uses_operator(statement.narrowed(Doc::EMPTY).as_doc(), &["$rand"]);
        match Sending::to(cx, statement, periods) {
            Sending::InTurn => Sending::InTurn,
            _ if writes.keys || size * periods.len() > MOST_SENT_BYTES => Sending::InTurn,
            sending if cx.in_transaction => sending,
            _ if is_drawn() => Sending::InTurn,
            required @ Sending::InTransaction { is_required: true } => required,
            sending if periods.len() > 2 && size <= LONGEST_WORTH_A_SEARCH => sending,
            _ => Sending::InTurn,
        }
    }

    /// For a statement that is to be sent to just these `periods`.
    pub fn to(cx: WriteContext, statement: &Statement, periods: &[&Period]) -> Self {
        let (can, moves) = (cx.can, cx.routing.moves_among(periods));
        let fits = Sending::fits(statement, periods);
        let may_pipeline = periods.len() > 1 && can.takes_pipelined_commands() && fits;
        // Each of several pipelined commands would get all the time that is left.
        let is_unlimited = !cx.has_time_limit;
        if cx.in_transaction {
            return if may_pipeline && is_unlimited { Sending::Pipelined } else { Sending::InTurn };
        }
        let may_meet_fence = cx.current.is_fencing()
            && !statement.bypasses_validation()
            && periods.iter().any(|period| !period.is_closed());
        match can.has_transactions() {
            true if !statement.is_delete() && (moves || may_meet_fence) => Sending::InTransaction { is_required: true },
            _ if !may_pipeline => Sending::InTurn,
            _ if is_unlimited && !moves && fails_for_all_or_none(cx, statement) => Sending::Pipelined,
            // A commit on several shards waits for a majority several times, whatever the client has asked for.
            true if cx.layout().template.sharding.is_none() => Sending::InTransaction { is_required: false },
            _ => Sending::InTurn,
        }
    }

    /// Whether the commands for `periods` may all be held at once.
    pub fn fits(statement: &Statement, periods: &[&Period]) -> bool {
        statement.fields.bytes().len() * periods.len() <= MOST_SENT_BYTES
    }
}

/// Whether what `statement` evaluates and writes is valid for any document that has room for it.
fn fails_for_all_or_none(cx: WriteContext, statement: &Statement) -> bool {
    let template = &cx.layout().template;
    // An index can refuse a value, and so can the `_id` and a shard key.
    let is_free = |field: &[u8]| {
        let keys = template.indexes().filter_map(|index| index.doc("key"));
        let mut keys = keys.chain(template.sharding.as_ref().and_then(|sharding| sharding.as_doc().doc("key")));
        let names_it = |key: Doc| key.iter().any(|(path, _)| path::overlap(path, field));
        !field.contains(&b'.') && field != b"_id" && !keys.any(names_it)
    };
    let only_assigns = |(operator, fields): (&[u8], Value)| {
        matches!(operator, b"$set" | b"$unset" | b"$currentDate")
            && fields.as_doc().is_some_and(|fields| fields.iter().all(|(field, _)| is_free(field)))
    };
    let is_sure = match statement.change {
        Change::Delete => true,
        Change::Operators(operators) => {
            !template.options.as_doc().has("validator") && operators.iter().all(only_assigns)
        }
        Change::Replace(_) | Change::Pipeline(_) => false,
    };
    is_sure && !uses_operator(statement.filter, &["$expr", "$where"])
}

/// The reads that give the live matches of a statement, and the period of each.
#[derive(Debug, PartialEq)]
pub struct IdSearch<'a> {
    periods: Vec<&'a Period>,
    /// These may run in any order.
    pub first: Vec<DocBuf>,
    /// These read periods that documents can move to, and must follow one by one.
    pub then: Vec<DocBuf>,
}

/// A document that a search has found, with the fields that it asked for.
pub type Row<'a> = (&'a Period, DocBuf);

impl<'a> IdSearch<'a> {
    /// `periods` are oldest first. `projection` keeps `_id`, and only whole top-level fields.
    pub fn new(cx: WriteContext<'a>, statement: &Statement, periods: &[&'a Period], projection: Doc) -> Self {
        let (routing, limit) = (cx.routing, MOST_AT_ONCE + 1);
        let (options, moves) = (statement.query().arguments, routing.moves_among(periods));
        let live = |period: &Period| routing.live_under(period, statement.filter, options.as_doc().doc("collation"));
        // A move between two shards commits on one before the other. Only a read that names a time waits for both.
        let any_time = Value { tag: Tag::Timestamp, bytes: &[1, 0, 0, 0, 1, 0, 0, 0] };
        let concern = (moves && cx.can.is_router()).then(|| doc! { "afterClusterTime": any_time });

        let context = Context { can: cx.can, in_transaction: cx.in_transaction };
        let width = context.union_width(UnionFor::Rows, cx.layout(), options.as_doc(), statement.filter.bytes().len());
        if width >= periods.len().max(2)
            && !uses_operator(statement.filter, &["$where", "$near", "$nearSphere", "$geoNear"])
        {
            let branch = |period: &Period| {
                let fields = projection.to_buf().with(POSITION, doc! { "$literal": cx.layout().position(period) });
                array![doc! { "$match": live(period) }, doc! { "$limit": limit }, doc! { "$project": fields }]
            };
            let stages = pipeline::union_of(periods, &branch).with(doc! { "$limit": limit });
            let union = pipeline::command(&periods[0].name, &stages, limit + 1)
                .and(options.as_doc())
                .with("readConcern", &concern);
            return IdSearch { periods: periods.to_vec(), first: vec![union], then: Vec::new() };
        }
        let find = |period: &&Period| {
            find_ids(cx, statement, period, limit).as_doc().set("projection", projection).with("readConcern", &concern)
        };
        let gaining = if moves { periods.iter().filter(|period| !period.is_closed()).count() } else { 0 };
        let (first, then) = periods.split_at(periods.len() - gaining);
        IdSearch {
            periods: periods.to_vec(),
            first: first.iter().map(find).collect(),
            then: then.iter().map(find).collect(),
        }
    }

    /// The matches in the whole results of the commands, in their order. None if they are too many.
    pub fn rows(&self, cx: WriteContext<'a>, batches: &[Doc]) -> Option<Vec<Row<'a>>> {
        let count: usize = batches.iter().map(|batch| batch.docs().count()).sum();
        if count > MOST_AT_ONCE || batches.iter().map(|batch| batch.bytes().len()).sum::<usize>() > MOST_FOUND_BYTES {
            return None;
        }
        let (mut rows, mut seen, moves) =
            (Vec::with_capacity(count), HashSet::new(), cx.routing.moves_among(&self.periods));
        for (batch, own) in batches.iter().zip(&self.periods) {
            for row in batch.docs() {
                let (period, id) =
                    (row.int(POSITION).map_or(*own, |at| &cx.layout().periods[at as usize]), row.get("_id")?);
                // A document that moves meanwhile can be met twice.
                if !moves || seen.insert((id.tag as u8, id.bytes)) {
                    rows.push((period, row.without(&[POSITION])));
                }
            }
        }
        Some(rows)
    }
}

/// The command that gives the `_id`s of up to `limit` live matches in `period`, in one batch.
pub fn find_ids(cx: WriteContext, statement: &Statement, period: &Period, limit: usize) -> DocBuf {
    let filter = cx.routing.live_under(period, statement.filter, statement.fields.doc("collation"));
    let find = doc! { "find": &period.name, "filter": filter, "projection": doc! { "_id": 1 }, "limit": limit };
    cx.layout().with_usable_hint(period, find.with("batchSize", limit + 1).and(statement.query().arguments.as_doc()))
}

/// The `_id`s of `rows`.
pub fn ids_of(rows: &[Row]) -> Vec<ValueBuf> {
    rows.iter().map(|(_, row)| ValueBuf::new(row.as_doc().get("_id"))).collect()
}

/// A period, and the filter that names the documents which a statement is to write there.
pub type Part<'a> = (&'a Period, DocBuf);

/// The parts for the `rows` that were found in `periods`. With `follows_moves`, a period that documents can move to
/// gets the `_id`s of those before it too. There is always one part, so that the database judges the statement.
pub fn parts_of<'a>(
    cx: WriteContext<'a>,
    periods: &[&'a Period],
    rows: &[Row<'a>],
    follows_moves: bool,
) -> Vec<Part<'a>> {
    let (mut parts, mut start) = (Vec::new(), 0);
    for &period in periods {
        let end = start + rows[start..].iter().take_while(|(own, _)| own.name == period.name).count();
        let named = &rows[if follows_moves && !period.is_closed() { 0 } else { start }..end];
        if !named.is_empty() {
            parts.push((period, among_ids(named.iter().filter_map(|(_, row)| row.as_doc().get("_id")))));
        }
        start = end;
    }
    if parts.is_empty() {
        parts.push((cx.layout().open(), among_ids(std::iter::empty())));
    }
    parts
}

/// The entry of `updates` or `deletes` that runs `statement` on the live documents of `period`: all that match, or
/// only those that `ids` names. Those are fetched by `_id`, which also saves the server the choice of an index.
pub fn entry_for(cx: WriteContext, statement: &Statement, period: &Period, ids: Option<Doc>) -> DocBuf {
    let live = |filter: Doc| cx.routing.live_under(period, filter, statement.fields.doc("collation"));
    let entry = |filter: Doc| statement.entry_in(cx.layout(), period, live(filter).as_doc(), false);
    let Some(ids) = ids else { return entry(statement.filter) };
    let entry = entry(statement.narrowed(ids).as_doc());
    let can_hint = cx.can.takes_delete_hints() && can_go_by_id(statement.filter, statement.fields);
    if can_hint { entry.as_doc().set("hint", doc! { "_id": 1 }) } else { entry }
}
