//! `find`, `count` and `distinct` on a view, as the pipelines that the server makes of them.

use super::{Aggregation, Read};
use crate::{
    array, doc,
    value::{ArrayBuf, Doc, Value, ValueBuf},
};

impl Read<'_> {
    /// This read, made on the view named `target`.
    pub fn on_view(self, target: Value) -> Aggregation {
        let query = match self {
            Read::Aggregate(aggregation) => return aggregation,
            Read::Find(ref query) | Read::Count(ref query) | Read::Distinct(ref query) => query,
        };
        let stage = |name: &str, argument: Doc| (!argument.is_empty()).then(|| doc! { name: argument });
        let (options, window) = (query.arguments.as_doc(), query.window);
        let mut stages = array![
            stage("$match", query.filter),
            query.sort().and_then(|sort| stage("$sort", sort)),
            (window.skip > 0).then(|| doc! { "$skip": window.skip }),
            window.limit.map(|limit| doc! { "$limit": limit }),
        ];
        match self {
            Read::Count(_) => stages.push(doc! { "$count": "n" }),
            Read::Distinct(_) => push_distinct(&mut stages, options.str("key").unwrap_or_default()),
            _ => stages.push(stage("$project", query.projection)),
        }
        let natural = options.doc("sort").filter(|sort| sort.has("$natural"));
        let hint = options.get("hint").or(natural.map(Value::from));
        let arguments = options.only(&["collation", "let", "allowDiskUse"]).with("hint", hint);
        Aggregation { target: ValueBuf::new(target), stages, arguments }
    }
}

fn push_distinct(stages: &mut ArrayBuf, key: &str) {
    let unwind =
        |path: &str| doc! { "$unwind": doc! { "path": format!("${path}"), "preserveNullAndEmptyArrays": true } };
    for parent in key.match_indices('.').map(|(dot, _)| &key[..dot]) {
        // `distinct` does not look into an array that lies directly in another.
        let is_object = doc! { "$eq": array![doc! { "$type": format!("${parent}") }, "object"] };
        stages.extend([unwind(parent), doc! { "$match": doc! { "$expr": is_object } }]);
    }
    let values = doc! { "$addToSet": format!("${key}") };
    stages.extend([unwind(key), doc! { "$group": doc! { "_id": Value::NULL, "values": values } }]);
}
