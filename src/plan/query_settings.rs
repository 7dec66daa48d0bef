//! Query settings, which MongoDB 8.0 keeps for the shape of a query.
//!
//! A shape includes its collection's name, so no period's command has the client's. The server is therefore asked to
//! explain the client's own query on the base, and what it makes of the settings there is applied to every period.

use crate::{
    doc,
    model::Namespace,
    value::{Doc, DocBuf, Value, ValueBuf},
};

/// Whether a row of `$querySettings` may be for a query on `namespace`. Settings that were made by the hash of a shape
/// need not name any collection.
pub fn concerns(row: Doc, namespace: &Namespace) -> bool {
    let is_it =
        |db: Option<&str>, name: Option<&str>| db == Some(namespace.db()) && name == Some(namespace.collection());
    if let Some(query) = row.doc("representativeQuery") {
        return is_it(query.str("$db"), query.values().next().and_then(Value::as_str));
    }
    let hints = row.doc("settings").unwrap_or(Doc::EMPTY).array("indexHints");
    hints.is_empty() || hints.docs().filter_map(|hint| hint.doc("ns")).any(|ns| is_it(ns.str("db"), ns.str("coll")))
}

/// What the settings of one query call for.
#[derive(Default)]
pub struct Settings {
    pub rejects: bool,
    /// The index that the server has picked from those allowed.
    hint: Option<ValueBuf>,
}

impl Settings {
    /// `explained` is the reply to the `explain` of the query on the base.
    pub fn of(explained: Doc) -> Self {
        let Some(planner) = planner_in(explained) else { return Settings::default() };
        let settings = planner.doc("querySettings").unwrap_or(Doc::EMPTY);
        let plan = planner.doc("winningPlan").filter(|_| settings.has("indexHints"));
        Settings { rejects: settings.flag("reject"), hint: plan.and_then(hint_for) }
    }

    /// The `arguments` of the query as the periods get them. Settings take the place of a client's hint.
    pub fn apply(&self, arguments: DocBuf) -> DocBuf {
        // These two are bounds on the client's own index.
        let has_bounds = || arguments.as_doc().has("min") || arguments.as_doc().has("max");
        match &self.hint {
            Some(hint) if !has_bounds() => arguments.as_doc().set("hint", hint),
            _ => arguments,
        }
    }
}

/// The part of an explanation that has the settings. A pipeline has it in its first stage, and a router in each shard.
fn planner_in(part: Doc<'_>) -> Option<Doc<'_>> {
    if part.has("querySettings") {
        return Some(part);
    }
    let firsts = ["stages", "shards"].into_iter().filter_map(|list| part.get(list)?.nested()?.docs().next());
    ["queryPlanner", "winningPlan", "$cursor"]
        .into_iter()
        .filter_map(|key| part.doc(key))
        .chain(firsts)
        .find_map(planner_in)
}

/// The hint that gives `plan`; none if it reads several indexes, or one of a kind for which a hint can fail.
fn hint_for(plan: Doc) -> Option<ValueBuf> {
    if let Some(key) = plan.doc("keyPattern") {
        let is_plain =
            key.iter().all(|(path, kind)| !path.contains(&b'$') && kind.as_str().is_none_or(|kind| kind == "hashed"));
        return plan.get("indexName").filter(|_| is_plain).map(ValueBuf::new);
    }
    if plan.str("stage") == Some("COLLSCAN") {
        return Some(ValueBuf::new(
            doc! { "$natural": if plan.str("direction") == Some("backward") { -1 } else { 1 } },
        ));
    }
    hint_for(plan.doc("inputStage").or(plan.doc("queryPlan"))?)
}

#[cfg(test)]
mod tests {
    use bson::{Document, doc};

    use super::*;
    use crate::plan::read::testing::raw;

    #[test]
    fn settings_concern_the_collection_that_they_name_or_else_any() {
        let hinted = |name: &str| doc! { "settings": { "indexHints": [{ "ns": { "db": "app", "coll": name } }] } };
        for (row, expected) in [
            (doc! { "representativeQuery": { "find": "events", "$db": "app" } }, true),
            (doc! { "representativeQuery": { "find": "events", "$db": "other" } }, false),
            (doc! { "settings": { "reject": true } }, true),
            (hinted("events"), true),
            (hinted("users"), false),
        ] {
            assert_eq!(concerns(raw(&row).as_doc(), &Namespace::new("app", "events")), expected, "{row}");
        }
    }

    #[test]
    fn only_a_plan_on_one_plain_index_or_on_none_gives_a_hint() {
        let scan = |key: Document| doc! { "inputStage": { "stage": "IXSCAN", "keyPattern": key, "indexName": "it" } };
        for (plan, expected) in [
            (scan(doc! { "a": 1 }), doc! { "hint": "it" }),
            (doc! { "queryPlan": scan(doc! { "a": "hashed" }) }, doc! { "hint": "it" }),
            (doc! { "stage": "COLLSCAN", "direction": "forward" }, doc! { "hint": { "$natural": 1 } }),
            (scan(doc! { "_fts": "text", "_ftsx": 1 }), doc! {}),
            (scan(doc! { "$_path": 1, "a": 1 }), doc! {}),
            (doc! { "stage": "OR", "inputStages": [scan(doc! { "a": 1 }), scan(doc! { "b": 1 })] }, doc! {}),
        ] {
            let planner = doc! { "querySettings": { "indexHints": [] }, "winningPlan": &plan };
            let explained = raw(&doc! { "stages": [{ "$cursor": { "queryPlanner": planner } }] });
            assert_eq!(Settings::of(explained.as_doc()).apply(DocBuf::new()), raw(&expected), "{plan}");
        }
        let look_alike = doc! { "queryPlanner": { "parsedQuery": { "querySettings": { "reject": true } } } };
        assert!(!Settings::of(raw(&look_alike).as_doc()).rejects);
    }
}
