//! What a rolling collection consists of, as the catalog stores it. Pure.

mod archive;
mod automatic_filter;
mod class;
mod compression;
mod conflicts;
mod distance;
mod expiry;
mod fence;
mod format;
mod index_retention;
mod key_filter;
mod layout;
pub mod names;
mod namespace;
mod period;
mod range_index;
mod report;
mod retired;
mod rule;
mod size;
mod span;
mod template;
#[cfg(test)]
pub mod testing;
mod transactions;
mod ttl;
mod unique;
mod zone;

pub use archive::Archive;
pub use automatic_filter::{AutomaticFilter, FilterState, Withdrawal, searchable_fields};
pub use class::{Class, FormerRule};
pub use compression::Compression;
pub use conflicts::{RefusedIndex, SchemaConflicts, UnlikePeriod};
pub use distance::Distance;
pub use expiry::{Cutoff, OLD_VERSION};
pub use fence::{
    Fence, SIGN as FENCE_SIGN, fence_as_filter, idle_validation, is_fence, is_fence_error, is_idle, open_validator,
};
pub use format::Format;
pub use index_retention::{IndexDrop, IndexRetention};
pub use key_filter::{Bits, KeyCollector, KeyFilter, bits_for, bytes_for, hash_key};
pub use layout::{
    Alteration, Announcement, Aside, BatchRun, CLOCK_MARGIN, Carry, Delay, DelayCause, END_OF_TIME, GroupingPhase,
    Layout, Level, LiveView, MOST_SEARCH_VIEWS, MoveHold, Overflow, ProxyId, RECORD_LIFE, Trimming, Unroll,
    UnrollBatch, Watched,
};
pub use namespace::Namespace;
pub use period::{Period, Periods, Slot, State};
pub use report::{Failure, FailureKind, LoadedRule, ProxyReport, WaitReason, WaitingRule};
pub use retired::{Cause, Contents, READER_GRACE, Retired};
pub use rule::{Follows, Placement, Retention, Rule, SplitBy};
pub use size::Size;
pub use span::Span;
pub use template::{Template, VALIDATION, collation_or_simple};
pub use transactions::{EXPIRY_TRANSACTIONS, Events, OWN_TRANSACTIONS, SHOWN_TRANSACTIONS};
pub use ttl::{DISABLED_COLLECTION_TTL, DISABLED_TTL, TTL, TtlIndex, stored_ttl, with_valid_ttl};
pub use unique::{Key, UniqueIndex, compare_keys};
pub use zone::{Range, Times, Zone};
