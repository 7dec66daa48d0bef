//! A module per group of measurements.

mod aging;
mod dashboards;
mod driver;
mod expiry;
mod hop;
mod idle;
mod ingest;
mod inserts;
mod large;
mod memory;
mod network;
mod periods;
mod reads;
mod roll;
mod sessions;
mod survivors;
mod writes;

use strum::{Display, EnumIter, IntoEnumIterator};

use crate::selection::Selection;
use crate::stock::Stock;
use crate::summary::Summary;

/// In the order in which they run. Of those that share data, the ones that change less come first.
#[derive(Clone, Copy, Display, EnumIter)]
#[strum(serialize_all = "lowercase")]
pub enum Group {
    Reads,
    Hop,
    Writes,
    Dashboards,
    Ingest,
    Inserts,
    Roll,
    Driver,
    Network,
    Large,
    Periods,
    Idle,
    Expiry,
    Survivors,
    Aging,
    Sessions,
    Growth,
    Memory,
}

impl Group {
    pub fn names() -> String {
        Self::iter().map(|group| group.to_string()).collect::<Vec<_>>().join(" ")
    }

    /// The groups that `words` name, or else the default ones. Takes their names out of `words`.
    pub fn take_named(words: &mut Vec<String>) -> Vec<Self> {
        let named: Vec<_> = Self::iter().filter(|group| words.contains(&group.to_string())).collect();
        words.retain(|word| named.iter().all(|group| group.to_string() != *word));
        if named.is_empty() { Self::iter().filter(|group| group.is_default()).collect() } else { named }
    }

    /// The others run only when they are named.
    fn is_default(self) -> bool {
        !matches!(self, Self::Growth | Self::Memory)
    }

    pub fn uses_stock(self) -> bool {
        matches!(self, Self::Reads | Self::Hop | Self::Writes)
    }

    pub async fn run(self, selection: &Selection, stock: &Stock, summary: &Summary) {
        match self {
            Self::Reads => reads::run(selection, stock, summary).await,
            Self::Hop => hop::run(selection, stock, summary).await,
            Self::Writes => writes::run(selection, stock, summary).await,
            Self::Dashboards => dashboards::run(selection, summary).await,
            Self::Ingest => ingest::run(selection, summary).await,
            Self::Inserts => inserts::run(selection, summary).await,
            Self::Roll => roll::run(selection, summary).await,
            Self::Driver => driver::run(selection, summary).await,
            Self::Network => network::run(selection, summary).await,
            Self::Large => large::run(selection, summary).await,
            Self::Periods => periods::run(selection, summary).await,
            Self::Idle => idle::run(selection, summary).await,
            Self::Expiry => expiry::run(selection, summary).await,
            Self::Survivors => survivors::run(selection, summary).await,
            Self::Aging => aging::run(selection).await,
            Self::Sessions => sessions::run(selection, summary).await,
            Self::Growth => driver::run_growth(selection, summary).await,
            Self::Memory => memory::run(selection).await,
        }
    }
}
