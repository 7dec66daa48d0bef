//! A rule's `archive`: where expired documents go instead of vanishing.

use serde::{Deserialize, Serialize};

use super::Retention;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Archive {
    pub url: String,
    #[serde(default = "forever")]
    pub retention: Retention,
    #[serde(default)]
    pub stream: bool,
}

fn forever() -> Retention {
    Retention::Forever
}

impl Archive {
    /// Why the config's table cannot be used, if it cannot.
    pub fn check(&self) -> Result<(), String> {
        Ok(())
    }

    /// Whether going from `old` to this destroys nothing, and so needs no `mongoroll apply`.
    pub fn keeps_all_of(&self, old: &Archive) -> bool {
        self.retention.covers(old.retention)
    }
}
