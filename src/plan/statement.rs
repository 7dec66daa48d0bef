//! One update, delete or `findAndModify`, and the backend commands that carry it.

use super::{
    Change, equality,
    pipeline::{Window, mentions},
    read::Query,
};
use crate::{
    array, doc,
    model::{Layout, Period},
    value::filter::{both, by_id},
    value::{ArrayBuf, Date, Doc, DocBuf, Millis, Tag, Value, ValueBuf},
    wire::Code,
};

/// The documents that follow a command, and the field that they stand for.
pub type Sequence<'a> = Option<(&'a str, &'a [Doc<'a>])>;

/// The command that a statement belongs to.
#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "camelCase", const_into_str)]
pub enum Form {
    Update,
    Delete,
    FindAndModify,
}

impl Form {
    /// The field that holds a command's statements.
    pub fn list(self) -> &'static str {
        if self == Form::Delete { "deletes" } else { "updates" }
    }

    /// The field that holds a statement's update.
    pub fn update_field(self) -> &'static str {
        if self == Form::FindAndModify { "update" } else { "u" }
    }

    /// What the server puts before an error that came up while it ran this command.
    pub fn context(self) -> String {
        format!("Plan executor error during {} :: caused by :: ", self.into_str())
    }

    /// An error that came from a probe or a search, as the server words it for this command.
    pub fn word(self, error: Doc) -> DocBuf {
        let message = error.str("errmsg").unwrap_or_default();
        let inner =
            message.split_once(" :: caused by :: ").filter(|(context, _)| context.contains("xecutor error during"));
        let is_duplicate = Code::DuplicateKey.is_in(error);
        let has_context = if is_duplicate { self == Form::FindAndModify } else { inner.is_some() };
        let context = if has_context { self.context() } else { String::new() };
        let error = error.set("errmsg", context + inner.map_or(message, |(_, cause)| cause));
        if is_duplicate { error.as_doc().set("codeName", "DuplicateKey") } else { error }
    }
}

#[derive(Clone, Copy)]
pub struct Statement<'a> {
    pub form: Form,
    /// The statement id, by which the server knows a retry of it.
    pub id: i32,
    /// An entry of `updates` or `deletes`, or the arguments of `findAndModify`.
    pub fields: Doc<'a>,
    /// What the command says for all its statements: `let`, `bypassDocumentValidation` and the like.
    pub options: Doc<'a>,
    pub filter: Doc<'a>,
    pub change: Change<'a>,
    pub multi: bool,
    pub upsert: bool,
    /// It is the part of a client's statement that concerns some of the matches, which the filter names by `_id`.
    pub is_part: bool,
}

impl<'a> Statement<'a> {
    /// None if the server will refuse the whole command for it.
    pub fn parse(form: Form, fields: Doc<'a>, options: Doc<'a>, id: i32) -> Option<Self> {
        let update = || Change::of_update(fields.get(form.update_field())?);
        let limit = || fields.int("limit").filter(|limit| matches!(limit, 0 | 1));
        let upsert = form != Form::Delete && fields.flag("upsert");
        let (filter, change, multi) = match form {
            Form::Update => (fields.doc("q")?, update()?, fields.flag("multi")),
            Form::Delete => (fields.doc("q")?, Change::Delete, limit()? == 0),
            Form::FindAndModify => {
                let query = fields.get("query").filter(|query| query.tag != Tag::Null).unwrap_or(Doc::EMPTY.into());
                let remove = (!fields.has("update") && !upsert).then_some(Change::Delete);
                (query.as_doc()?, if fields.flag("remove") { remove } else { update() }?, false)
            }
        };
        Some(Statement { form, id, fields, options, filter, change, multi, upsert, is_part: false })
    }

    pub fn is_delete(&self) -> bool {
        matches!(self.change, Change::Delete)
    }

    pub fn bypasses_validation(&self) -> bool {
        [self.fields, self.options].iter().any(|fields| fields.flag("bypassDocumentValidation"))
    }

    /// [`Change::upserted_by`] for its own filter. With `upsertSupplied`, the server inserts a document that the statement
    /// supplies, and does not run its pipeline.
    pub fn upserted(&self, paths: &[&str]) -> Option<DocBuf> {
        supplied(self.fields).map_or(self.change, Change::Replace).upserted_by(self.filter, paths)
    }

    /// Whether chance decides what it matches, so that a read says nothing of what it will.
    pub fn matches_by_chance(&self) -> bool {
        [Some(self.filter), self.fields.doc("let"), self.options.doc("let")]
            .into_iter()
            .any(|doc| uses_operator(doc.unwrap_or(Doc::EMPTY), &["$rand", "$sampleRate"]))
    }

    /// Whether a document can make its filter fail.
    pub fn filter_may_fail(&self) -> bool {
        uses_operator(self.filter, &["$expr", "$where"])
    }

    /// The search for its first match.
    pub fn query(&self) -> Query<'a> {
        let arguments = self.fields.only(&["sort", "collation", "hint", "let"]).with("let", self.options.get("let"));
        Query { filter: self.filter, projection: Doc::EMPTY, window: Window { skip: 0, limit: Some(1) }, arguments }
    }

    /// The `let` that gives a read or a `findAndModify` the statement's variables and constants.
    pub fn variables(&self) -> Option<DocBuf> {
        let given = self.fields.doc("let").or(self.options.doc("let")).map(Doc::to_buf);
        let add = |all: Option<DocBuf>, (name, value)| {
            Some(all.unwrap_or_default().as_doc().set(name, doc! { "$literal": value }))
        };
        self.fields.doc("c").unwrap_or(Doc::EMPTY).iter().fold(given, add)
    }

    /// Whether two runs on the same document may give different values at `paths`.
    pub(super) fn is_volatile(&self, paths: &[&str]) -> bool {
        self.change.is_volatile(self.variables().unwrap_or_default().as_doc(), paths)
    }

    /// The fields of a statement that turns `before` into `after`, whatever this one would compute next time.
    pub fn with_result(&self, before: Doc, after: Doc) -> DocBuf {
        let fields = self.fields.without(&["arrayFilters"]);
        fields.as_doc().set(self.form.update_field(), self.change.with_result(before, after))
    }

    /// The statement's filter, narrowed by `ids` to documents that have matched it once.
    pub fn narrowed(&self, ids: Doc) -> DocBuf {
        both(without_chance(self.filter).as_doc(), Some(ids))
    }

    /// The statement's filter, narrowed to one document.
    pub fn pinned_to(&self, id: Option<Value>) -> DocBuf {
        // Under the statement's collation, another document's `_id` may equal this one.
        let exactly = id.filter(|id| id.tag == Tag::String && self.fields.has("collation")).map(|id| {
            let own = doc! { "$convert": doc! { "input": "$_id", "to": "string", "onError": "" } };
            let given = doc! { "$literal": id };
            let starts = |text, with| doc! { "$eq": array![doc! { "$indexOfBytes": array![text, with] }, 0] };
            doc! { "$and": array![starts(&own, &given), starts(&given, &own)] }
        });
        // A router finds no shard key in a filter that gives it twice.
        let is_named = named_id(self.filter).is_some() && (exactly.is_some() || !self.fields.has("collation"));
        let pin = if is_named { DocBuf::new() } else { by_id(id) };
        self.narrowed(pin.with("$expr", exactly).as_doc())
    }

    /// The statement's own fields, with another filter and perhaps no upsert.
    pub fn entry(&self, filter: Doc, upsert: bool) -> DocBuf {
        let entry = self.fields.set(if self.form == Form::FindAndModify { "query" } else { "q" }, filter);
        let entry = if (self.upsert || self.is_part) && !upsert {
            entry.as_doc().without(&["upsert", "upsertSupplied"])
        } else {
            entry
        };
        if self.is_part && !self.multi { entry.as_doc().without(&["multi"]) } else { entry }
    }

    /// [`Statement::entry`] for a `period` that may do without the hinted index.
    pub fn entry_in(&self, layout: &Layout, period: &Period, filter: Doc, upsert: bool) -> DocBuf {
        layout.with_usable_hint(period, self.entry(filter, upsert))
    }

    /// The command that runs `entries` on `collection`, and the sequence that goes with it. `ids` is their [`numbering`].
    pub fn command<'e>(&self, collection: &str, entries: &'e [Doc], ids: Option<ArrayBuf>) -> (DocBuf, Sequence<'e>) {
        let command = doc! { (self.form.into_str()): collection };
        match self.form {
            Form::FindAndModify => (command.and(entries[0]), None),
            form => (command.with("stmtIds", ids).and(self.options), Some((form.list(), entries))),
        }
    }
}

/// The document that an update statement with these `fields` supplies for its upsert, as those of `$merge` do.
pub(super) fn supplied(fields: Doc<'_>) -> Option<Doc<'_>> {
    fields.doc("c")?.doc("new").filter(|_| fields.flag("upsertSupplied"))
}

/// `filter` without its purely random conditions, which a document must not have to pass twice. Any condition on the
/// document stays, since that may have changed.
fn without_chance(filter: Doc) -> DocBuf {
    let has = |value: Value, operator| value.as_doc().is_some_and(|doc| doc.has(operator));
    let is_random = |value: Value| has(value, "$rand");
    let is_path = |value: Value| value.as_str().is_some_and(|text| text.starts_with('$')) || has(value, "$getField");
    let kept = |(name, value): (&[u8], Value)| match (name, value.as_array()) {
        (b"$sampleRate", _) => None,
        (b"$expr", _) if mentions(value, &is_random) && !mentions(value, &is_path) => None,
        (b"$and", Some(clauses)) => Some(ValueBuf::new(clauses.docs().map(without_chance).collect::<ArrayBuf>())),
        _ => Some(ValueBuf::new(value)),
    };
    filter.iter().map(|condition| (condition.0, kept(condition))).collect()
}

/// Whether `filter` has any of these operators, at any depth.
pub fn uses_operator(filter: Doc, names: &[&str]) -> bool {
    mentions(filter.into(), &|value| value.as_doc().is_some_and(|doc| names.iter().any(|name| doc.has(name))))
}

/// Whether a statement with `filter` and these `options` can be told to use the `_id` index.
pub(super) fn can_go_by_id(filter: Doc, options: Doc) -> bool {
    !options.has("collation") && !uses_operator(filter, &["$text", "$near", "$nearSphere", "$geoNear"])
}

/// The one `_id` that `filter` demands, if it does. Without a collation it then has one match at most.
pub fn named_id(filter: Doc<'_>) -> Option<Value<'_>> {
    filter.get("_id").and_then(equality).or_else(|| filter.array("$and").docs().find_map(named_id))
}

/// A filter that seeds an upsert as `filter` does, and matches nothing.
pub fn seeding(filter: Doc) -> DocBuf {
    both(filter, Some(doc! { "$nor": array![doc! { "_id": doc! { "$exists": true } }] }.as_doc()))
}

/// The `stmtIds` of a retryable command, unless they are what the server would assume.
pub fn numbering(retryable: bool, ids: impl Iterator<Item = i32> + Clone) -> Option<ArrayBuf> {
    (retryable && !ids.clone().zip(0..).all(|(id, assumed)| id == assumed)).then(|| ids.collect())
}

/// The server quotes this in its error, as the text that it could not convert.
const TOO_LATE: &str = "this write arrived after the lease of its mongoroll proxy";
const CONVERSION_FAILURE: i64 = 241;

/// `command`, made to fail before it writes anything if it starts at or after `deadline`.
///
/// Once a proxy's lease has ended, the others may close the open period without it. An update that arrived after that
/// could give a document there a unique key that the new open period holds too. The deadline is a `let` variable that
/// fails to evaluate, since an upsert's filter takes no `$expr`.
pub fn with_deadline(command: Doc, deadline: Millis) -> DocBuf {
    let is_in_time = doc! { "$lt": array!["$$NOW", Date(deadline)] };
    let check = doc! { "$toInt": doc! { "$cond": array![is_in_time, 0, TOO_LATE] } };
    command.set("let", command.doc("let").unwrap_or(Doc::EMPTY).set("mongorollDeadline", check))
}

pub fn missed_deadline(error: Doc) -> bool {
    error.int("code") == Some(CONVERSION_FAILURE) && error.str("errmsg").is_some_and(|text| text.contains(TOO_LATE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deadline_joins_the_clients_variables_and_is_told_from_the_clients_errors() {
        let command = with_deadline(doc! { "update": "p0", "let": doc! { "own": 1 } }.as_doc(), 5);
        let variables = command.as_doc().doc("let").unwrap();
        assert!(variables.int("own") == Some(1) && variables.has("mongorollDeadline"));
        let failed = |text| doc! { "code": 241, "errmsg": format!("Failed to parse number '{text}' in $convert") };
        assert!(missed_deadline(failed(TOO_LATE).as_doc()) && !missed_deadline(failed("abc").as_doc()));
    }

    #[test]
    fn document_that_chance_has_picked_is_not_drawn_again() {
        let coin = doc! { "$expr": doc! { "$lt": array![doc! { "$rand": doc! {} }, 0.5] } };
        let weighted = doc! { "$expr": doc! { "$lt": array![doc! { "$rand": doc! {} }, "$weight"] } };
        for (filter, rest) in [
            (doc! { "$sampleRate": 0.5, "n": 1 }, doc! { "n": 1 }),
            (doc! { "$and": array![&coin, doc! { "n": 1 }] }, doc! { "$and": array![doc! {}, doc! { "n": 1 }] }),
            (weighted.clone(), weighted),
        ] {
            let entry = doc! { "q": filter, "limit": 0 };
            let statement = Statement::parse(Form::Delete, entry.as_doc(), Doc::EMPTY, 0).unwrap();
            assert_eq!(statement.narrowed(doc! { "_id": 1 }.as_doc()), rest.with("_id", 1));
        }
    }
}
