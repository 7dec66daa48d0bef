//! Estimating how many documents have some property, at a cost that does not grow with their number.

use std::{fmt, iter::Sum};

use anyhow::Result;
use serde::Serialize;

use super::{Size, units};
use crate::{
    array, doc,
    upstream::{Upstream, refusal_of},
    value::{Doc, DocBuf},
};

/// Tells these reads from others in the profiler and the server's log.
const COMMENT: &str = "mongoroll sample";
const SAMPLE: i64 = 200;
/// A sample of large documents is smaller, so that it reads about this many bytes.
const MOST_BYTES: i64 = 4 << 20;
/// The server draws a `$sample` without a scan only if it is less than a twentieth of the collection, and that has
/// over 100 documents. A smaller collection is read whole.
const DOCUMENTS_PER_DRAW: i64 = 21;
const LEAST_SAMPLE: i64 = 5;

/// So many documents of a total.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    pub documents: i64,
    pub of: i64,
    /// Every document was read.
    pub is_exact: bool,
}

impl Estimate {
    pub fn share(self) -> f64 {
        self.documents as f64 / self.of.max(1) as f64
    }
}

impl Sum for Estimate {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Estimate { documents: 0, of: 0, is_exact: true }, |a, b| Estimate {
            documents: a.documents + b.documents,
            of: a.of + b.of,
            is_exact: a.is_exact && b.is_exact,
        })
    }
}

/// Such as `3 of 40 documents (8%)`, or `about 8% of 1,200,000 documents`.
impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (percent, of) = (100.0 * self.share(), units::count(self.of));
        let (is_few, is_most) = (self.documents > 0 && percent < 1.0, self.documents < self.of && percent > 99.0);
        let share = match self.is_exact {
            _ if is_few => "under 1%".into(),
            _ if is_most => "over 99%".into(),
            true => format!("{percent:.0}%"),
            false => format!("about {percent:.0}%"),
        };
        match self.is_exact {
            true => write!(f, "{} of {of} documents ({share})", units::count(self.documents)),
            false => write!(f, "{share} of {of} documents"),
        }
    }
}

/// Some documents of one collection, or all of them.
pub struct Sample {
    rows: Vec<DocBuf>,
    /// How many the collection has.
    of: i64,
}

impl Sample {
    /// The documents are cut down to `fields`. `size` is that of the collection.
    pub async fn draw(upstream: &Upstream, db: &str, name: &str, size: Size, fields: DocBuf) -> Result<Self> {
        let fitting = MOST_BYTES / (size.data_bytes / size.documents.max(1)).max(1);
        let is_cheap = upstream.can().await.has_cheap_samples();
        let rows = |command: DocBuf| upstream.rows(db, command.with("comment", is_cheap.then_some(COMMENT)));
        let first = |limit: i64| doc! { "find": name, "projection": &fields, "limit": limit, "batchSize": limit };
        let whole = (SAMPLE * DOCUMENTS_PER_DRAW).min(fitting);
        if size.documents < whole {
            let rows = rows(first(whole)).await?;
            return Ok(Sample { of: rows.len() as i64, rows });
        }
        let wanted = SAMPLE.min(fitting).min(size.documents / DOCUMENTS_PER_DRAW).max(LEAST_SAMPLE);
        if is_cheap && size.documents >= LEAST_SAMPLE * DOCUMENTS_PER_DRAW {
            let stages = array![doc! { "$sample": doc! { "size": wanted } }, doc! { "$project": &fields }];
            let sample = doc! { "aggregate": name, "pipeline": stages, "cursor": doc! { "batchSize": wanted + 1 } };
            match rows(sample).await {
                // The server gives up if its random cursor keeps finding the same documents.
                Err(error) if refusal_of(&error).is_some() => {}
                rows => return Ok(Sample { rows: rows?, of: size.documents }),
            }
        }
        Ok(Sample { rows: rows(first(wanted)).await?, of: size.documents })
    }

    pub fn docs(&self) -> impl Iterator<Item = Doc<'_>> {
        self.rows.iter().map(DocBuf::as_doc)
    }

    pub fn estimate(&self, has_property: impl Fn(Doc) -> bool) -> Estimate {
        let (found, drawn) = (self.docs().filter(|doc| has_property(*doc)).count() as i64, self.rows.len() as i64);
        Estimate { documents: found * self.of / drawn.max(1), of: self.of, is_exact: drawn == self.of }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn share_is_rounded_but_never_to_none_or_all() {
        let words = [(3, 40, true), (1, 400, true), (399, 400, false), (250, 1000, false), (0, 0, true)]
            .map(|(documents, of, is_exact)| Estimate { documents, of, is_exact }.to_string());
        let expected = [
            "3 of 40 documents (8%)",
            "1 of 400 documents (under 1%)",
            "over 99% of 400 documents",
            "about 25% of 1,000 documents",
            "0 of 0 documents (0%)",
        ];
        assert_eq!(words, expected);
    }
}
