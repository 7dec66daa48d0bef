//! The retention schemes that people run, each from end to end.

mod by_class;
mod by_hand;
mod by_name;
mod lookups;
mod per_document;
mod time_formats;
mod ttl_index;
mod two_collections;
