//! A collection's definition goes from a client's [`command`] to the [`base`], and from there to the [`periods`].

pub mod base;
pub mod command;
pub mod periods;
#[cfg(test)]
mod tests;
