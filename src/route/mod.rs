//! What a rolling collection consists of, and which of its periods a request needs. Pure.

mod archive;
mod change;
pub mod event;
mod expiry;
mod fence;
mod filter;
#[cfg(test)]
mod fuzz;
mod index;
mod layout;
mod namespace;
pub mod naming;
mod period;
pub mod pipeline;
pub mod projection;
mod prune;
mod removal;
mod rule;
pub mod sources;
mod span;
mod stamp;
mod template;
mod ttl;
mod unique;
mod view;
mod zone;

pub use archive::Archive;
pub use change::Change;
pub use expiry::{Cutoff, OLD_VERSION};
pub use fence::{fence, is_fence, is_fence_error, open_validator};
pub use filter::{Bits, KeyFilter, bits_for, hash_key};
pub use layout::{Alteration, Aside, CLOCK_MARGIN, FORMAT, Layout, Merging, MoveHold, ProxyId};
pub use namespace::Namespace;
pub use period::{Contents, Leftover, Period, Slot, State};
pub use prune::{Selector, equality};
pub use removal::{Removal, one_of};
pub use rule::{Follows, Placement, Retention, Rule, Shift, SplitBy};
pub use span::Span;
pub use stamp::Stamp;
pub use template::{Template, collation_or_simple};
pub use ttl::PARKED;
pub use unique::{Claim, Key, UniqueIndex, Wanted, compare_keys};
pub use view::{Bound, Home, View, among_ids, both, by_id, by_ids, no_match};
pub use zone::{Range, Times, Zone};
