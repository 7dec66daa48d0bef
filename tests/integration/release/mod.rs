//! Taking over from the last release, and running beside it.

mod stored;
