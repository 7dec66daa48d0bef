//! Retention by class: which retention a document has, and how the retentions of two rules compare.
//!
//! A document has the first of these that applies: its own in `ttl_field`, that of a class in `retention_for`, the rule's.

use serde::{Deserialize, Serialize};

use super::{Retention, Rule};
use crate::value::{Matcher, Millis};

/// The documents that a filter matches, and how long they are kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Class {
    #[serde(rename = "match")]
    pub members: Matcher,
    pub retention: Retention,
}

/// A rule that a period was under until it was replaced by one that keeps more. What had expired by then stays expired.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormerRule {
    pub rule: Rule,
    pub until: Millis,
}

impl Rule {
    /// Those of the classes in their order, and then that of all other documents.
    pub fn retentions(&self) -> impl Iterator<Item = Retention> + Clone {
        self.retention_for.iter().map(|class| class.retention).chain([self.retention])
    }

    /// Whether every document has the same retention.
    pub fn has_one_retention(&self) -> bool {
        self.retention_for.is_empty() && self.ttl_field.is_none()
    }

    /// Whether no document can expire.
    pub fn keeps_forever(&self) -> bool {
        self.ttl_field.is_none() && self.retentions().all(|retention| retention == Retention::Forever)
    }

    /// This rule as a [`FormerRule`] keeps it.
    pub(super) fn for_expiry_alone(&self) -> Rule {
        Rule { archive: None, lineage: false, ..self.clone() }
    }

    /// Times at or before this have expired in every class.
    pub fn edge_of_all(&self, now: Millis) -> Option<Millis> {
        self.retentions().map(|retention| retention.edge(now)).min().flatten()
    }

    /// Times at or before this have expired in some class.
    pub fn edge_of_any(&self, now: Millis) -> Option<Millis> {
        self.retentions().map(|retention| retention.edge(now)).max().flatten()
    }

    /// Whether its retentions are sure to keep every document that those of `other` keep.
    pub fn covers(&self, other: &Rule) -> bool {
        let covers_all = |ours: Retention| other.retentions().all(|theirs| ours.covers(theirs));
        let ours = self.retention_for.iter().map(|class| &class.members);
        match () {
            _ if self.time_field != other.time_field => self.retentions().all(|ours| ours == Retention::Forever),
            _ if ours.eq(other.retention_for.iter().map(|class| &class.members)) => {
                self.retentions().zip(other.retentions()).all(|(ours, theirs)| ours.covers(theirs))
            }
            _ => self.retentions().all(covers_all),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::model::testing::rule;

    #[test]
    fn rule_covers_another_only_if_no_document_can_lose() {
        let errors = |retention| format!("retention_for = [{{ match.level = 'error', retention = '{retention}' }}]");
        let others = "retention_for = [{ match.level = 'warn', retention = '90d' }]".to_owned();
        for (new, old, covers) in [
            (errors("90d"), String::new(), true),
            (errors("7d"), String::new(), false),
            (String::new(), errors("7d"), true),
            (String::new(), errors("90d"), false),
            (errors("14d"), errors("7d"), true),
            (errors("60d"), errors("90d"), false),
            (others, errors("90d"), false),
            ("time_field = 'at'".into(), String::new(), false),
            ("time_field = 'at'\nretention = 'forever'".into(), String::new(), true),
        ] {
            assert_eq!(rule(&new).covers(&rule(&old)), covers, "{new} over {old}");
        }
    }
}
