//! What a rolling collection consists of, and which of its periods a request needs. Pure.

mod archive;
mod change;
pub mod event;
mod fence;
mod filter;
mod layout;
mod namespace;
mod period;
pub mod pipeline;
mod prune;
mod rule;
pub mod sources;
mod span;
mod template;
mod unique;
mod view;
mod zone;

pub use archive::Archive;
pub use change::Change;
pub use fence::{fence, is_fence, is_fence_error};
pub use filter::{Bits, KeyFilter, bits_for, hash_key};
pub use layout::{Alteration, CLOCK_MARGIN, FORMAT, Layout, MoveHold, ProxyId};
pub use namespace::Namespace;
pub use period::{Contents, Leftover, Period, Slot, State};
pub use prune::Selector;
pub use rule::{Placement, Retention, Rule};
pub use span::Span;
pub use template::{PARKED, Template, collation_or_simple};
pub use unique::{Claim, Key, UniqueIndex, Wanted, compare_keys};
pub use view::{Bound, Home, View, both, by_id};
pub use zone::{Range, Times, Zone};
