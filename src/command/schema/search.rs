//! The commands that manage Atlas Search indexes.

use crate::{
    catalog::Level,
    command::Answer,
    exec::{Call, Result, unsupported},
    model::Namespace,
};

pub fn is_search_command(name: &str) -> bool {
    matches!(name, "createSearchIndexes" | "updateSearchIndex" | "dropSearchIndex")
}

/// A search index would see only the base, so none is made on a rolling collection. One that exists can be dropped.
pub async fn manage(call: &mut Call<'_>) -> Result<Answer> {
    let request = call.request();
    let namespace = Namespace::new(request.db, request.target.as_str().unwrap_or_default());
    let snapshot = call.pin(Level::Read).await?.snapshot.clone();
    let rolls = snapshot.rolling(&namespace).is_some() || snapshot.view(&namespace).is_some();
    if rolls && request.name != "dropSearchIndex" {
        let cause = "an Atlas Search index would see no period; run `mongoroll unroll` first";
        return Err(unsupported(format_args!("{}, since {cause}", request.name)).into());
    }
    Ok(Answer::Relay(None))
}
