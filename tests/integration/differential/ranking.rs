//! Every answer that MongoDB may give to a query, found without reimplementing its sort order.

use bson::{Document, doc};

use super::compare::{Mismatch, Verdict, bytes, difference, listed};
use crate::fixture::{EVENTS, Reply, Session};

/// All matches of a query in order, as runs of documents that tie.
pub struct Ranking(Vec<Vec<Document>>);

impl Ranking {
    /// Ignores the skip and limit of `find`. Breaking ties by `_id` one way and then the other
    /// reverses each run in place, so a run ends at the document with which its reverse begins.
    pub async fn of(find: &Document, oracle: &mut Session) -> Self {
        let mut sorted = async |direction: i32, projection: Document| {
            let mut sort = find.get_document("sort").cloned().unwrap_or_default();
            if !sort.contains_key("_id") {
                sort.insert("_id", direction);
            }
            let mut command = doc! { "find": EVENTS, "sort": sort, "projection": projection };
            let kept = find.iter().filter(|(name, _)| ["filter", "collation", "hint"].contains(&name.as_str()));
            command.extend(kept.map(|(name, value)| (name.clone(), value.clone())));
            oracle.rows(command).await
        };
        // `s` is in no index, so the `_id` comes from the document, with its type.
        let forwards = sorted(1, doc! { "s": 1 }).await;
        let backwards = sorted(-1, doc! { "s": 1 }).await;
        let rows = sorted(1, find.get_document("projection").cloned().unwrap_or_default()).await;

        let mut runs = Vec::new();
        let mut start = 0;
        while start < rows.len() {
            let last = bytes(&backwards[start]);
            let length = 1 + forwards[start..].iter().position(|row| bytes(row) == last).expect("a reversed run");
            runs.push(rows[start..start + length].to_vec());
            start += length;
        }
        Self(runs)
    }

    /// The documents of which a single-document write may pick any.
    pub fn best(self) -> Vec<Document> {
        self.0.into_iter().next().unwrap_or_default()
    }

    /// Checks that `rows` is a stretch of some allowed order, after the skip of `find`.
    pub fn allows(&self, find: &Document, mut rows: &[Document]) -> Verdict {
        let mut skip = find.number("skip").unwrap_or(0) as usize;
        let mut position = 0;
        for run in &self.0 {
            let skipped = skip.min(run.len());
            skip -= skipped;
            let (taken, rest) = rows.split_at(rows.len().min(run.len() - skipped));
            let strangers = difference(taken, run);
            if !strangers.is_empty() {
                let what = format!("rows {position}..{} are not among those that tie there", position + taken.len());
                return Err(Mismatch::new(&what, listed(&strangers), listed(&difference(run, taken))));
            }
            position += taken.len();
            rows = rest;
        }
        Ok(())
    }
}
