//! Atlas Search indexes. They belong to one collection, so they see no period, and go if the base is replaced.

use anyhow::Result;

use crate::{
    array, doc,
    model::Namespace,
    roller::{Job, collections::code_of},
    upstream::{Upstream, refusal_of},
    value::Doc,
    wire::Code,
};

/// How servers without search refuse `$listSearchIndexes`: SearchNotEnabled (8.0), "only allowed on MongoDB Atlas"
/// (7.0), CommandNotSupported (7.0 Enterprise), and an unrecognised stage (earlier). NamespaceNotFound says as much.
const NO_SEARCH: [i64; 5] = [31082, 6_047_401, 115, 40324, 26];

/// Whether a free or Flex cluster of Atlas has refused a command as such, and not to this user.
fn is_not_in_tier(refusal: Doc) -> bool {
    let message = refusal.str("errmsg").unwrap_or_default();
    Code::AtlasError.is_in(refusal) && message.contains("is not allowed") && !message.starts_with("user ")
}

/// The names of a collection's search indexes. None if it may have some, and the deployment lists none for any user.
pub async fn search_indexes_of(upstream: &Upstream, namespace: &Namespace) -> Result<Option<Vec<String>>> {
    if !upstream.can().await.may_have_search_indexes() {
        return Ok(Some(Vec::new()));
    }
    let pipeline = array![doc! { "$listSearchIndexes": doc! {} }];
    let list = doc! { "aggregate": namespace.collection(), "pipeline": pipeline, "cursor": doc! {} };
    match upstream.rows(namespace.db(), list).await {
        Err(error) if code_of(&error).is_some_and(|code| NO_SEARCH.contains(&code)) => Ok(Some(Vec::new())),
        Err(error) if refusal_of(&error).is_some_and(is_not_in_tier) => Ok(None),
        listed => {
            Ok(Some(listed?.iter().map(|index| index.as_doc().str("name").unwrap_or_default().to_owned()).collect()))
        }
    }
}

/// Why search keeps an existing collection from rolling, if it does.
pub async fn search_obstacle(upstream: &Upstream, namespace: &Namespace) -> Option<String> {
    match search_indexes_of(upstream, namespace).await.map(|names| names.unwrap_or_default().join(", ")) {
        Ok(names) => (!names.is_empty()).then(|| {
            format!("it has Atlas Search indexes ({names}), which would see no period; drop them, or take the rule out")
        }),
        Err(error) => Some(format!("it may have Atlas Search indexes, which cannot be listed: {error:#}")),
    }
}

/// Whether the base may have search indexes, and so must not be replaced. They are recorded as a conflict.
pub async fn has_search_indexes(job: &Job<'_>) -> Result<bool> {
    let Some(names) = search_indexes_of(&job.catalog.upstream, &job.namespace).await? else { return Ok(true) };
    job.catalog.edit_conflicts(&job.namespace, |conflicts| conflicts.search_indexes.clone_from(&names)).await?;
    Ok(!names.is_empty())
}
