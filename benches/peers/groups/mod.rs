//! A module per group of measurements.

pub mod hop;
pub mod ingest;
pub mod memory;
pub mod reads;
pub mod writes;
