//! What somebody has made on the base or on a period, and what the proxy can neither apply nor take away.

use serde::{Deserialize, Serialize};

use crate::value::DocBuf;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SchemaConflicts {
    /// Indexes of the base that some period refused. The template leaves them out.
    pub indexes: Vec<RefusedIndex>,
    /// Periods that could not be made like the template.
    pub periods: Vec<UnlikePeriod>,
    /// The names of the base's Atlas Search indexes.
    pub search_indexes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RefusedIndex {
    /// As the application declared it.
    pub spec: DocBuf,
    pub cause: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnlikePeriod {
    pub name: String,
    pub cause: String,
}

impl RefusedIndex {
    pub fn name(&self) -> &str {
        self.spec.as_doc().str("name").unwrap_or_default()
    }
}

impl SchemaConflicts {
    /// Each conflict with its cause and the way out.
    pub fn notices(&self) -> Vec<String> {
        let indexes = self.indexes.iter().map(|index| {
            format!(
                "The index {} is not in force: it is on the base, but the periods refused it ({}). Drop it, or remove \
                 the cause and run `createIndexes` through the proxy.",
                index.name(),
                index.cause
            )
        });
        let periods = self.periods.iter().map(|UnlikePeriod { name, cause }| {
            format!("The period {name} differs from the base ({cause}). Remove the cause and run `mongoroll repair`.")
        });
        let search = (!self.search_indexes.is_empty()).then(|| {
            format!(
                "The base has Atlas Search indexes ({}), which see no period and keep it from being emptied. Drop \
                 them, or run `mongoroll unroll`.",
                self.search_indexes.join(", ")
            )
        });
        indexes.chain(periods).chain(search).collect()
    }
}
