//! Atlas Search indexes. They belong to one collection, so they see no period, and go if the base is replaced.

use anyhow::Result;

use crate::{
    array, doc,
    model::Namespace,
    roller::{Job, collections::code_of},
    upstream::Upstream,
};

/// How servers without search refuse `$listSearchIndexes`: SearchNotEnabled (8.0), "only allowed on MongoDB Atlas"
/// (7.0), CommandNotSupported (7.0 Enterprise), and an unrecognised stage (earlier). NamespaceNotFound says as much.
const NO_SEARCH: [i64; 5] = [31082, 6_047_401, 115, 40324, 26];

/// The names of a collection's search indexes.
pub async fn search_indexes_of(upstream: &Upstream, namespace: &Namespace) -> Result<Vec<String>> {
    if !upstream.can().await.may_have_search_indexes() {
        return Ok(Vec::new());
    }
    let pipeline = array![doc! { "$listSearchIndexes": doc! {} }];
    let list = doc! { "aggregate": namespace.collection(), "pipeline": pipeline, "cursor": doc! {} };
    match upstream.rows(namespace.db(), list).await {
        Err(error) if code_of(&error).is_some_and(|code| NO_SEARCH.contains(&code)) => Ok(Vec::new()),
        listed => Ok(listed?.iter().map(|index| index.as_doc().str("name").unwrap_or_default().to_owned()).collect()),
    }
}

/// Why search keeps an existing collection from rolling, if it does.
pub async fn search_obstacle(upstream: &Upstream, namespace: &Namespace) -> Option<String> {
    match search_indexes_of(upstream, namespace).await.map(|names| names.join(", ")) {
        Ok(names) => (!names.is_empty()).then(|| {
            format!("it has Atlas Search indexes ({names}), which would see no period; drop them, or take the rule out")
        }),
        Err(error) => Some(format!("it may have Atlas Search indexes, which cannot be listed: {error:#}")),
    }
}

/// Whether the base has search indexes, and so must not be replaced. They are recorded as a conflict.
pub async fn has_search_indexes(job: &Job<'_>) -> Result<bool> {
    let names = search_indexes_of(&job.catalog.upstream, &job.namespace).await?;
    job.catalog.edit_conflicts(&job.namespace, |conflicts| conflicts.search_indexes.clone_from(&names)).await?;
    Ok(!names.is_empty())
}
