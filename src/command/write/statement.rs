//! One update, delete or `findAndModify`, and what came of it.

use crate::{
    array, doc,
    plan::{Change, equality},
    upstream::accepted,
    value::{
        ArrayBuf, Doc, DocBuf, Tag, Value, ValueBuf,
        filter::{both, by_id},
    },
    wire::{Code, Refusal, Reply},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Update,
    Delete,
    FindAndModify,
}

impl Form {
    pub fn name(self) -> &'static str {
        match self {
            Form::Update => "update",
            Form::Delete => "delete",
            Form::FindAndModify => "findAndModify",
        }
    }

    /// What the server puts before an error that came up while it ran this command.
    pub fn context(self) -> String {
        format!("Plan executor error during {} :: caused by :: ", self.name())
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

    /// The field that holds a command's statements.
    pub fn list(self) -> &'static str {
        if self == Form::Delete { "deletes" } else { "updates" }
    }
}

#[derive(Clone, Copy)]
pub struct Statement<'a> {
    pub form: Form,
    /// What the server knows it by when it is retried.
    pub id: i32,
    /// An entry of `updates` or `deletes`, or the arguments of `findAndModify`.
    pub fields: Doc<'a>,
    pub filter: Doc<'a>,
    pub change: Change<'a>,
    pub multi: bool,
    pub upsert: bool,
}

impl<'a> Statement<'a> {
    /// None if the server will refuse the whole command for it.
    pub fn parse(form: Form, fields: Doc<'a>, id: i32) -> Option<Self> {
        let update = |key| Change::of_update(fields.get(key)?);
        let (filter, change, multi) = match form {
            Form::Update => (fields.doc("q")?, update("u")?, fields.flag("multi")),
            Form::Delete => {
                (fields.doc("q")?, Change::Delete, fields.int("limit").filter(|limit| matches!(limit, 0 | 1))? == 0)
            }
            Form::FindAndModify => {
                let change = if fields.flag("remove") {
                    (!fields.has("update") && !fields.flag("upsert")).then_some(Change::Delete)
                } else {
                    update("update")
                };
                (crate::command::read::parse::document(fields, "query")?, change?, false)
            }
        };
        Some(Statement {
            form,
            id,
            fields,
            filter,
            change,
            multi,
            upsert: form != Form::Delete && fields.flag("upsert"),
        })
    }

    pub fn is_delete(&self) -> bool {
        matches!(self.change, Change::Delete)
    }

    /// The `let` that gives a read or a `findAndModify` the statement's constants and the variables in `options`.
    pub fn variables(&self, options: Doc) -> DocBuf {
        let constants = self.fields.doc("c").unwrap_or(Doc::EMPTY);
        let given = self.fields.doc("let").or(options.doc("let")).unwrap_or(Doc::EMPTY).to_buf();
        constants.iter().fold(given, |all, (name, value)| all.as_doc().set(name, doc! { "$literal": value }))
    }

    /// The fields of a statement that turns `before` into `after`, whatever this one would compute next time.
    pub fn with_result(&self, before: Doc, after: Doc) -> DocBuf {
        let key = if self.form == Form::Update { "u" } else { "update" };
        self.fields.without(&["arrayFilters"]).as_doc().set(key, self.change.with_result(before, after))
    }

    /// The statement's filter, narrowed to one document.
    pub fn pinned_to(&self, id: Option<Value>) -> DocBuf {
        // Under the statement's collation, another document's `_id` may equal this one.
        let exactly = id.filter(|id| id.tag == Tag::String && self.fields.has("collation")).map(|id| {
            let (own, given) =
                (doc! { "$convert": doc! { "input": "$_id", "to": "string", "onError": "" } }, doc! { "$literal": id });
            let starts =
                |text: &DocBuf, with: &DocBuf| doc! { "$eq": array![doc! { "$indexOfBytes": array![text, with] }, 0] };
            doc! { "$and": array![starts(&own, &given), starts(&given, &own)] }
        });
        // A router finds no shard key in a filter that gives it twice.
        let pin = if names_id(self.filter) && (exactly.is_some() || !self.fields.has("collation")) {
            DocBuf::new()
        } else {
            by_id(id)
        };
        both(self.filter, Some(pin.with("$expr", exactly).as_doc()))
    }

    /// The statement's own fields, with another filter and perhaps no upsert.
    pub fn entry(&self, filter: Doc, upsert: bool) -> DocBuf {
        let entry = self.fields.set(if self.form == Form::FindAndModify { "query" } else { "q" }, filter);
        let mut entry = if self.upsert && !upsert { entry.as_doc().without(&["upsert"]) } else { entry };
        if !self.multi && self.fields.flag("multi") {
            entry = entry.as_doc().without(&["multi"]);
        }
        entry
    }

    /// The command that runs `entry` on `collection`.
    pub fn command(&self, collection: &str, entry: DocBuf, options: Doc, retryable: bool) -> DocBuf {
        let command = doc! { (self.form.name()): collection };
        match self.form {
            Form::FindAndModify => command.and(entry.as_doc()),
            form => command
                .with(form.list(), array![entry])
                .with("stmtIds", numbering(retryable, [self.id].into_iter()))
                .and(options),
        }
    }
}

/// Whether `filter` demands one `_id`, so that a statement without a collation of its own has one match at most.
fn names_id(filter: Doc) -> bool {
    filter.get("_id").and_then(equality).is_some() || filter.array("$and").docs().any(names_id)
}

/// The `stmtIds` of a retryable command, unless they are what the server would assume.
pub fn numbering(retryable: bool, ids: impl Iterator<Item = i32> + Clone) -> Option<ArrayBuf> {
    (retryable && !ids.clone().zip(0..).all(|(id, assumed)| id == assumed)).then(|| ids.collect())
}

/// The id of each statement of a command: the client's own, or its position.
pub fn statement_ids(command: Doc, count: usize) -> Option<Vec<i32>> {
    let ids: Vec<_> = match command.get("stmtIds") {
        Some(ids) => ids.as_array()?.values().map(|id| i32::try_from(id.as_int()?).ok()).collect::<Option<_>>()?,
        None => (i32::try_from(command.int("stmtId").unwrap_or(0)).ok()?..i32::MAX).take(count).collect(),
    };
    (ids.len() == count && (1..=super::MAX_BATCH).contains(&count)).then_some(ids)
}

#[derive(Default)]
pub struct Outcome {
    /// Documents matched, deleted or upserted.
    pub n: i64,
    pub modified: i64,
    pub upserted: Option<ValueBuf>,
    /// The `_id` of the document that a delete was aimed at, if it was read first.
    pub located: Option<ValueBuf>,
    pub error: Option<DocBuf>,
    /// That of a `findAndModify`, which goes to the client as it is.
    pub reply: Option<Reply>,
}

impl Outcome {
    pub fn failed(error: DocBuf) -> Self {
        Outcome { error: Some(error), ..Outcome::default() }
    }

    /// `Err` if the whole command failed.
    pub fn read(form: Form, reply: Reply) -> Result<Self, Refusal> {
        if form == Form::FindAndModify {
            let last = reply.body().doc("lastErrorObject").unwrap_or(Doc::EMPTY);
            let error = (!reply.is_ok()).then(|| reply.body().to_buf());
            let (n, upserted) = (last.int("n").unwrap_or(0), last.get("upserted").map(ValueBuf::new));
            return Ok(Outcome { n, modified: 0, upserted, located: None, error, reply: Some(reply) });
        }
        let reply = accepted(reply)?;
        let (body, first) = (reply.body(), |key| reply.body().array(key).docs().next());
        Ok(Outcome {
            n: body.int("n").unwrap_or(0),
            modified: body.int("nModified").unwrap_or(0),
            upserted: first("upserted").and_then(|upserted| upserted.get("_id")).map(ValueBuf::new),
            error: first("writeErrors").map(|error| error.without(&["index"])),
            located: None,
            reply: None,
        })
    }

    /// Whether there is no need to look further.
    pub fn is_final(&self) -> bool {
        self.n > 0 || self.error.is_some()
    }

    pub fn failed_with(&self, code: Code) -> Option<Doc<'_>> {
        self.error.as_ref().map(DocBuf::as_doc).filter(|error| code.is_in(*error))
    }

    pub fn add(&mut self, other: Outcome) {
        (self.n, self.modified) = (self.n + other.n, self.modified + other.modified);
        (self.upserted, self.error) = (other.upserted, other.error);
    }
}
