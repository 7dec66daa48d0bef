//! `$merge` and `$out`: where a pipeline writes, and the statements that do the work of a `$merge`.
//!
//! The server runs a `$merge` as unordered batches of updates or inserts, one for each row. The proxy makes the same
//! statements, and runs them as any client's.

use super::parts;
use crate::{
    array, doc,
    model::{Namespace, Template},
    plan::Form,
    upstream::Capabilities,
    value::{ArrayBuf, Doc, DocBuf, Put, Tag, Value, path},
    wire::{Code, Refusal, WriteReply},
};

/// What the server puts before an error that comes up while a pipeline runs.
const CONTEXT: &str = "PlanExecutor error during aggregation :: caused by :: ";
const KEY_IS_MISSING: i32 = 51132;
const KEY_IS_ARRAY: i32 = 51185;
/// The variable that holds the row in a `whenMatched` pipeline.
const NEW: &str = "new";
/// The fields of a row that has been wrapped: the pipeline's own row, and the values of its `let`.
const ROW: &str = "row";
const VARIABLES: &str = "variables";

/// The last stage of a pipeline that writes.
pub struct Output<'a> {
    pub target: Namespace,
    pub is_merge: bool,
    /// Empty if the stage gives only a name.
    options: Doc<'a>,
}

impl<'a> Output<'a> {
    /// That of `stages`, which run in `db`.
    pub fn of(db: &str, stages: Doc<'a>) -> Option<Self> {
        let (name, argument) = parts(stages.docs().last()?);
        let options = argument.as_doc().unwrap_or(Doc::EMPTY);
        let target = match name {
            b"$out" => argument,
            b"$merge" => options.get("into").unwrap_or(argument),
            _ => return None,
        };
        let target = match target.as_doc() {
            Some(target) => {
                Namespace::new(target.str("db").filter(|db| !db.is_empty()).unwrap_or(db), target.str("coll")?)
            }
            None => Namespace::new(db, target.as_str()?),
        };
        Some(Output { target, is_merge: name == b"$merge", options })
    }

    /// The `$out` stage, aimed at another collection of the target's database.
    pub fn redirected(&self, collection: &str) -> DocBuf {
        let target = doc! { "db": self.target.db(), "coll": collection };
        doc! { "$out": target.and(self.options.without(&["db", "coll"]).as_doc()) }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum WhenMatched<'a> {
    Replace,
    Merge,
    KeepExisting,
    Fail,
    Pipeline(Value<'a>),
}

#[derive(Clone, Copy, PartialEq)]
enum WhenNotMatched {
    Insert,
    Discard,
    Fail,
}

/// A `$merge` that the server has accepted.
pub struct MergeInto<'a> {
    /// The paths by which a row finds its match, sorted.
    on: Vec<&'a str>,
    when_matched: WhenMatched<'a>,
    when_not_matched: WhenNotMatched,
    /// The expressions of `let` other than the row itself.
    variables: DocBuf,
    /// Whether the `whenMatched` pipeline gets the row as `$$new`.
    binds_row: bool,
    /// Whether a row may lack a path of `on`, or have null there.
    allows_null: bool,
    /// Whether the pipeline may read its own target, so that no row may be written before all have been read.
    reads_first: bool,
}

impl<'a> MergeInto<'a> {
    /// `template` is the target's.
    pub fn new(output: &Output<'a>, template: &'a Template, can: &Capabilities, reads_target: bool) -> Self {
        let options = output.options;
        let mut on: Vec<_> = match options.get("on") {
            Some(on) => {
                on.as_array().map_or(Vec::from_iter(on.as_str()), |all| all.values().flat_map(Value::as_str).collect())
            }
            None => {
                let shard_key = template.sharding.iter().flat_map(|sharding| sharding.as_doc().doc("key"));
                shard_key.flat_map(Doc::iter).flat_map(|(field, _)| str::from_utf8(field)).chain(["_id"]).collect()
            }
        };
        on.sort_unstable();
        on.dedup();
        let when_matched = match (options.get("whenMatched"), options.str("whenMatched")) {
            (Some(stages), _) if stages.tag == Tag::Array => WhenMatched::Pipeline(stages),
            (_, Some("replace")) => WhenMatched::Replace,
            (_, Some("keepExisting")) => WhenMatched::KeepExisting,
            (_, Some("fail")) => WhenMatched::Fail,
            _ => WhenMatched::Merge,
        };
        let when_not_matched = match options.str("whenNotMatched") {
            Some("discard") => WhenNotMatched::Discard,
            Some("fail") => WhenNotMatched::Fail,
            _ => WhenNotMatched::Insert,
        };
        let given = options.doc("let");
        let binds_row = given.is_none_or(|given| given.has(NEW)) || when_not_matched == WhenNotMatched::Insert;
        let mut indexes = template.unique().iter().filter(|index| is_on(&on, index.spec().doc("key")));
        let allows_null = can.merges_on_null() && !indexes.all(|index| index.spec().flag("sparse"));
        let variables = given.unwrap_or(Doc::EMPTY).without(&[NEW]);
        MergeInto { on, when_matched, when_not_matched, variables, binds_row, allows_null, reads_first: reads_target }
    }

    fn wraps_rows(&self) -> bool {
        self.reads_first || !self.variables.as_doc().is_empty()
    }

    /// The stages that take the place of the `$merge`, and give the rows for [`MergeInto::statement`].
    ///
    /// A document that is written may move to the open period, where a cursor would meet it again. A count over all rows
    /// makes the server read them first and keep them in their order, on disk if need be.
    pub fn last_stages(&self) -> ArrayBuf {
        let wrapped = doc! { ROW: "$$ROOT", VARIABLES: &self.variables };
        let count = doc! { "output": doc! { "rows": doc! { "$count": doc! {} } } };
        array![
            self.wraps_rows().then(|| doc! { "$replaceRoot": doc! { "newRoot": wrapped } }),
            self.reads_first.then(|| doc! { "$setWindowFields": count }),
        ]
    }

    /// Whether its statements are documents to insert. Otherwise they are updates.
    pub fn only_inserts(&self) -> bool {
        self.when_matched == WhenMatched::Fail
    }

    /// The statement for one row. `new_id` is asked if the row needs an `_id`.
    pub fn statement<Id: Put>(&self, row: Doc, new_id: impl FnOnce() -> Id) -> Result<DocBuf, Refusal> {
        let part = |field| row.doc(field).unwrap_or(Doc::EMPTY);
        let (row, variables) = if self.wraps_rows() { (part(ROW), part(VARIABLES)) } else { (row, Doc::EMPTY) };
        let with_id = (self.on.contains(&"_id") && !row.has("_id")).then(|| doc! { "_id": new_id() }.and(row));
        let row = with_id.as_ref().map_or(row, DocBuf::as_doc);
        let (entry, upsert) = (doc! { "q": self.key_of(row)? }, self.when_not_matched == WhenNotMatched::Insert);
        let entry = match self.when_matched {
            WhenMatched::Fail => return Ok(row.to_buf()),
            WhenMatched::Replace => entry.with("u", row),
            WhenMatched::Merge => entry.with_inner("u", |update| update.with("$set", row)),
            WhenMatched::KeepExisting => entry.with_inner("u", |update| update.with("$setOnInsert", row)),
            WhenMatched::Pipeline(stages) => entry
                .with("u", stages)
                .with_inner("c", |constants| constants.and(variables).with(NEW, self.binds_row.then_some(row)))
                .with("upsertSupplied", upsert.then_some(true)),
        };
        Ok(entry.with("upsert", upsert))
    }

    fn key_of(&self, row: Doc) -> Result<DocBuf, Refusal> {
        let value_at = |field: &str| {
            let refuse = |code, cause| {
                Err(Refusal::at_location(code, format!("{CONTEXT}$merge write error: 'on' field '{field}' {cause}")))
            };
            match path::sole(row, field.as_bytes()).unwrap_or(Value::NULL) {
                value if value.tag == Tag::Array => refuse(KEY_IS_ARRAY, "is an array"),
                value if value.is_nullish() && !self.allows_null => {
                    refuse(KEY_IS_MISSING, "cannot be missing, null, undefined or an array")
                }
                value => Ok(value),
            }
        };
        self.on.iter().map(|field| Ok((field, value_at(field)?))).collect()
    }

    /// How the pipeline fails, if it does, after this `reply` to so many `statements`.
    pub fn failure(&self, reply: WriteReply, statements: usize) -> Option<Refusal> {
        let Some((_, error)) = reply.errors().next() else {
            let cause = "$merge could not find a matching document in the target collection for at least one document \
                         in the source collection";
            let has_missed = self.when_not_matched == WhenNotMatched::Fail && reply.count() < statements;
            return has_missed.then(|| Code::MergeStageNoMatchingDocument.refuse(format!("{CONTEXT}{cause}")));
        };
        let error = error.as_doc();
        let advice = match Code::DuplicateKey.is_in(error) {
            false if Code::ImmutableField.is_in(error) => {
                "$merge failed to update the matching document, did you attempt to modify the _id or the shard key? \
                 :: caused by :: "
            }
            false => "",
            true if self.only_inserts() && is_on(&self.on, error.doc("keyPattern")) => {
                "$merge with whenMatched: fail found an existing document with the same values for the 'on' fields \
                 :: caused by :: "
            }
            true => "$merge failed due to a DuplicateKey error :: caused by :: ",
        };
        let message = error.str("errmsg").unwrap_or_default();
        let cause = message.strip_prefix(&Form::Update.context()).unwrap_or(message);
        Some(Refusal::of_write_error(error.set("errmsg", [CONTEXT, advice, cause].concat()).as_doc()).named())
    }
}

/// Whether an index's `key` has just the fields of `on`, in any order.
fn is_on(on: &[&str], key: Option<Doc>) -> bool {
    key.is_some_and(|key| key.iter().count() == on.len() && on.iter().all(|field| key.has(field)))
}

#[cfg(test)]
mod tests {
    use bson::{Document, doc};

    use super::*;
    use crate::plan::read::testing::{names, raw, stages};

    fn with_merge<T>(options: Document, reads_target: bool, test: impl FnOnce(MergeInto) -> T) -> T {
        let mut merge = doc! { "into": "events" };
        merge.extend(options);
        let (pipeline, template) = (stages(&[doc! { "$merge": merge }]), Template::default());
        let output = Output::of("app", pipeline.as_doc()).unwrap();
        test(MergeInto::new(&output, &template, &Capabilities::replica_set(), reads_target))
    }

    #[test]
    fn target_is_read_in_each_of_its_forms() {
        for (stage, expected) in [
            (doc! { "$out": "a" }, Some("app.a")),
            (doc! { "$out": { "db": "other", "coll": "a" } }, Some("other.a")),
            (doc! { "$merge": "a" }, Some("app.a")),
            (doc! { "$merge": { "into": { "coll": "a" } } }, Some("app.a")),
            (doc! { "$merge": { "into": { "db": "", "coll": "a" } } }, Some("app.a")),
            (doc! { "$merge": { "into": 1 } }, None),
            (doc! { "$count": "a" }, None),
        ] {
            let target = Output::of("app", stages(std::slice::from_ref(&stage)).as_doc()).map(|output| output.target);
            assert_eq!(target.as_ref().map(Namespace::as_str), expected, "{stage}");
        }
    }

    #[test]
    fn row_becomes_the_statement_that_the_server_would_make() {
        let (row, id, update) = (doc! { "_id": 1, "k": { "a": 2 } }, doc! { "_id": 1 }, [doc! { "$set": { "n": 1 } }]);
        let wrapped = doc! { "row": &row, "variables": { "v": 5 } };
        let update = update.to_vec();
        for (options, row, expected) in [
            (doc! {}, &row, Ok(doc! { "q": &id, "u": { "$set": &row }, "upsert": true })),
            (doc! { "whenMatched": "fail" }, &doc! { "n": 1 }, Ok(doc! { "_id": 7, "n": 1 })),
            (
                doc! { "on": "k.a", "whenMatched": "replace", "whenNotMatched": "discard" },
                &row,
                Ok(doc! { "q": { "k.a": 2 }, "u": &row, "upsert": false }),
            ),
            (
                doc! { "whenMatched": &update },
                &row,
                Ok(doc! { "q": &id, "u": &update, "c": { "new": &row }, "upsertSupplied": true, "upsert": true }),
            ),
            (
                doc! { "whenMatched": &update, "let": { "v": "$n" }, "whenNotMatched": "fail" },
                &wrapped,
                Ok(doc! { "q": &id, "u": &update, "c": { "v": 5 }, "upsert": false }),
            ),
            (doc! { "on": "k" }, &doc! { "k": [1] }, Err(51185)),
            (doc! { "on": "k.a" }, &doc! { "k": [{ "a": 1 }] }, Err(51132)),
            (doc! {}, &doc! { "_id": null }, Err(51132)),
        ] {
            let made = with_merge(options.clone(), false, |merge| merge.statement(raw(row).as_doc(), || 7));
            let made = made.map_err(|refusal| refusal.0.as_doc().int("code").unwrap());
            assert_eq!(made, expected.map(|statement| raw(&statement)), "{options}");
        }
    }

    #[test]
    fn pipeline_that_reads_its_target_gives_no_row_before_it_has_read_all() {
        let last = |reads_target| with_merge(doc! {}, reads_target, |merge| names(merge.last_stages().as_doc()));
        assert_eq!([last(false), last(true)], ["", "$replaceRoot $setWindowFields"]);
    }
}
