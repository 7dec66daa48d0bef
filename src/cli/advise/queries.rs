//! Whether a query would get faster or slower on a rolling collection, judged from its fields and operators. Pure.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use crate::{
    model::Template,
    value::{Doc, DocBuf, Tag, Value, path},
};

/// A command, or one statement of an update or a delete. Its values may be placeholders, such as `"?date"`.
pub struct Recorded {
    pub command: String,
    pub arguments: DocBuf,
    pub runs: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Speed {
    Slower,
    Faster,
    Same,
}

/// The queries of one shape.
pub struct Judged {
    /// It names fields, and no value.
    pub shape: String,
    pub runs: i64,
    pub speed: Speed,
    pub reason: &'static str,
}

/// The most frequent first.
pub fn judge(recorded: &[Recorded], time_field: &str, template: &Template) -> Vec<Judged> {
    let mut runs = BTreeMap::new();
    for record in recorded {
        let query = Query::of(record);
        *runs.entry((query.shape(), query.speed(time_field, template))).or_default() += record.runs;
    }
    let judged = runs.into_iter().map(|((shape, (speed, reason)), runs)| Judged { shape, runs, speed, reason });
    let mut judged: Vec<_> = judged.collect();
    judged.sort_by_key(|judged| Reverse(judged.runs));
    judged
}

#[derive(Clone, Copy, PartialEq)]
enum Test {
    Equality,
    Range,
}

struct Query<'a> {
    name: &'a str,
    filter: Doc<'a>,
    sort: Doc<'a>,
    /// It counts or groups, so what a closed period gives can be cached.
    summarises: bool,
    update: Option<Value<'a>>,
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}

fn filtered_fields(filter: Doc, fields: &mut BTreeSet<String>) {
    for (name, condition) in filter.iter() {
        match condition.as_array().filter(|_| name.starts_with(b"$")) {
            Some(clauses) => clauses.docs().for_each(|clause| filtered_fields(clause, fields)),
            None => drop(fields.insert(text(name))),
        }
    }
}

/// Whether every document that `filter` matches has passed a test that `counts`, given the field and the kind of test.
fn always_tests(filter: Doc, counts: &impl Fn(&str, Test) -> bool) -> bool {
    filter.iter().any(|(name, condition)| {
        let mut clauses = condition.as_array().unwrap_or(Doc::EMPTY).docs();
        let operators = condition.as_doc().filter(|doc| doc.first().is_some_and(|(name, _)| name.starts_with(b"$")));
        match (name, operators) {
            (b"$and", _) => clauses.any(|clause| always_tests(clause, counts)),
            (b"$or", _) => clauses.all(|clause| always_tests(clause, counts)),
            (_, None) => condition.tag != Tag::RegularExpression && counts(&text(name), Test::Equality),
            (_, Some(operators)) => operators.iter().any(|(operator, _)| match operator {
                b"$eq" | b"$in" => counts(&text(name), Test::Equality),
                b"$gt" | b"$gte" | b"$lt" | b"$lte" => counts(&text(name), Test::Range),
                _ => false,
            }),
        }
    })
}

impl<'a> Query<'a> {
    fn of(Recorded { command, arguments, .. }: &'a Recorded) -> Self {
        let arguments = arguments.as_doc();
        let stages = || arguments.array("pipeline").docs();
        let filter = ["filter", "query", "q"].into_iter().find_map(|name| arguments.doc(name));
        let sort = arguments.doc("sort").or_else(|| stages().take(2).find_map(|stage| stage.doc("$sort")));
        let groups = |stage: Doc| ["$group", "$count", "$sortByCount", "$bucket"].iter().any(|name| stage.has(name));
        let name = match command.as_str() {
            "update" if arguments.flag("multi") => "updateMany",
            "update" => "updateOne",
            "delete" if arguments.int("limit") == Some(1) => "deleteOne",
            "delete" => "deleteMany",
            "aggregate" if stages().any(groups) => "count or $group",
            other => other,
        };
        Query {
            name,
            filter: filter.or_else(|| stages().next()?.doc("$match")).unwrap_or(Doc::EMPTY),
            sort: sort.unwrap_or(Doc::EMPTY),
            summarises: matches!(command.as_str(), "count" | "distinct") || stages().any(groups),
            update: arguments.get("u").or(arguments.get("update")),
        }
    }

    fn shape(&self) -> String {
        let mut fields = BTreeSet::new();
        filtered_fields(self.filter, &mut fields);
        let sorted_by: Vec<_> = self.sort.iter().map(|(name, _)| text(name)).collect();
        let list = |word, names: Vec<String>| (!names.is_empty()).then(|| format!("{word} {}", names.join(", ")));
        let parts = [Some(self.name.into()), list("by", Vec::from_iter(fields)), list("sorted by", sorted_by)];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    /// Whether it sets `field` by an operator, a stage or a replacement.
    fn writes(&self, field: &str) -> bool {
        let sets = |update: Doc| {
            update.iter().any(|(name, value)| match value.as_doc().filter(|_| name.starts_with(b"$")) {
                Some(_) if name == b"$setOnInsert" => false,
                Some(fields) => fields.iter().any(|(name, _)| path::overlap(name, field.as_bytes())),
                None => path::overlap(name, field.as_bytes()),
            })
        };
        self.update.is_some_and(|update| {
            update.as_doc().is_some_and(sets) || update.as_array().is_some_and(|stages| stages.docs().any(sets))
        })
    }

    fn speed(&self, time_field: &str, template: &Template) -> (Speed, &'static str) {
        let tests = |wanted: &str, kind: Option<Test>| {
            always_tests(self.filter, &|field, test| field == wanted && kind.is_none_or(|kind| kind == test))
        };
        let is_key = |fields: &[String]| fields.iter().all(|field| tests(field, Some(Test::Equality)));
        let by_key = template.unique().iter().any(|index| is_key(&index.fields));
        let uses_index = always_tests(self.filter, &|field, _| template.has_index_on(field));
        let uses_other_index = always_tests(self.filter, &|field, _| {
            field != time_field && field != "_id" && template.has_index_on(field)
        });
        let is_lookup =
            always_tests(self.filter, &|field, test| test == Test::Equality && template.has_index_on(field));
        let leading_sort = self.sort.first().map(|(name, _)| text(name));
        let is_in_time_order = leading_sort.as_deref().is_some_and(|field| field == time_field || field == "_id");
        match () {
            _ if self.writes(time_field) => (Speed::Slower, "a new time moves the document, once in each period"),
            _ if by_key => (Speed::Same, "its unique key leads to one period"),
            _ if self.summarises && !uses_other_index => (Speed::Faster, "when repeated, closed periods are cached"),
            _ if tests(time_field, None) || tests("_id", None) => (Speed::Same, "it reads only the periods in range"),
            _ if is_in_time_order => (Speed::Same, "it reads periods in order until it has enough"),
            _ if is_lookup => (Speed::Slower, "it asks every period, unless few hold the value"),
            _ if uses_index || leading_sort.is_some_and(|field| template.has_index_on(&field)) => {
                (Speed::Slower, "it asks every period")
            }
            _ => (Speed::Same, "it scans the documents either way"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Speed::*, *};
    use crate::{array, doc};

    #[test]
    fn speed_follows_from_what_narrows_the_query() {
        let index = |field: &str| doc! { "name": field, "key": doc! { field: 1 } };
        let template = Template::new(doc! {}, vec![index("ts"), index("user"), index("token").with("unique", true)]);
        let (user, recent) = (|| doc! { "user": 1 }, || doc! { "ts": doc! { "$gte": "?date" } });
        let group = |filter| doc! { "pipeline": array![doc! { "$match": filter }, doc! { "$group": doc! {} }] };
        let update = |operator: &str| doc! { "q": doc! { "_id": 1 }, "u": doc! { operator: doc! { "ts": 1 } } };
        for (command, arguments, shape, speed) in [
            ("find", doc! { "filter": doc! { "token": doc! { "$eq": "?string" } } }, "find by token", Same),
            ("find", doc! { "filter": user() }, "find by user", Slower),
            ("find", doc! { "filter": doc! { "unindexed": 1 } }, "find by unindexed", Same),
            ("find", doc! { "filter": user(), "sort": doc! { "ts": -1 } }, "find by user sorted by ts", Same),
            ("find", doc! { "filter": doc! { "$and": array![user(), recent()] } }, "find by ts, user", Same),
            ("find", doc! { "filter": doc! { "$or": array![user(), recent()] } }, "find by ts, user", Slower),
            ("aggregate", group(recent()), "count or $group by ts", Faster),
            ("aggregate", group(user()), "count or $group by user", Slower),
            ("update", update("$set"), "updateOne by _id", Slower),
            ("update", update("$setOnInsert"), "updateOne by _id", Same),
            ("delete", doc! { "q": user(), "limit": 0 }, "deleteMany by user", Slower),
        ] {
            let judged = judge(&[Recorded { command: command.into(), arguments, runs: 1 }], "ts", &template);
            assert_eq!((judged[0].shape.as_str(), judged[0].speed), (shape, speed));
        }
    }
}
