//! Writes that take several backend commands, between which the world can change.

mod bulks;
mod computed_keys;
mod late;
mod lineage;
mod many;
mod scale;
