//! The retention schemes that people run, each from end to end.

mod by_class;
mod by_hand;
mod by_name;
mod by_size;
mod cheaper_with_age;
mod interrupted_carry;
mod lookups;
mod many_survivors;
mod per_document;
mod short_lifetimes;
mod time_formats;
mod ttl_index;
mod two_collections;
