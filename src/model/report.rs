//! What a proxy tells operators about itself. It stores this in its lease, where `status` and other proxies read it.

use serde::{Deserialize, Serialize};

use super::{Namespace, Rule};

/// Nothing but reports depends on it, so it is stored in a catalog of any format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProxyReport {
    pub host: String,
    pub version: String,
    pub connection_string: String,
    /// Why it distrusts the upstream's clock, if it does.
    pub clock_doubt: Option<String>,
    pub rules: Vec<LoadedRule>,
    pub waiting: Vec<WaitingRule>,
    pub failures: Vec<Failure>,
}

/// A `[[collection]]` table of the config.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct LoadedRule {
    /// As the config has it, with any wildcards.
    pub namespace: String,
    /// Its terms, in words.
    pub keeps: String,
    /// How many rolling collections have a name that matches.
    pub collections: usize,
}

/// A rule that is not in force for a collection which it matches.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct WaitingRule {
    pub namespace: Namespace,
    pub rule: Rule,
    pub reason: WaitReason,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitReason {
    /// The collection has data, and does not roll yet.
    Adopt,
    /// The rule keeps less than the one in force.
    Shorten,
    /// The rule expires nothing sooner, but only `apply` may set it.
    Change,
    /// `apply` would refuse it too, for this cause.
    Refused(String),
}

impl WaitingRule {
    pub fn needs_apply(&self) -> bool {
        !matches!(self.reason, WaitReason::Refused(_))
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub namespace: Namespace,
    pub kind: FailureKind,
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// A step of rolling or expiry failed, and will be tried again.
    Maintenance,
    /// An archiving task failed, and will be tried again.
    Archive,
    /// Something has not reached the archive, and no further try can bring it there.
    ArchiveGap,
}
