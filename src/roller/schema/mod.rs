//! Keeping the catalog and the periods like the base, whose options and indexes are the truth.
//!
//! A change reaches the base from a [`client`] through a proxy, or on a direct connection. [`base`] puts it into the
//! catalog, under a mark that lets any proxy finish the [`alteration`], and [`periods`] applies it to each period.

mod alteration;
mod base;
mod client;
mod conversion;
mod duplicates;
mod periods;
mod rename;
mod replace;
mod rule;
mod search;
mod views;

pub use self::{
    alteration::{catch_up, conform, finish_alteration, purge_hidden_times},
    base::{base_twin, has_data, purge_duplicates, take_in},
    client::{ClientChange, abandon, await_rule, begin_alteration, dry_run, ensure_base},
    conversion::try_conversion,
    duplicates::{MOST_DUPLICATES, duplicates},
    periods::update as update_period,
    replace::{begin_replacement, replace_base},
    rule::{mark_disabled_ttl, set_rule},
    search::{has_search_indexes, search_indexes_of, search_obstacle},
    views::{record_views, views_reading},
};
