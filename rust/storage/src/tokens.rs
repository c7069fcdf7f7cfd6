//! Token files: where each format keeps its arrays, and the rows that are read from them.

pub(crate) mod corpus;
pub(crate) mod formats;
pub(crate) mod selection;
pub(crate) mod sequences;
#[cfg(test)]
mod tests;
pub(crate) mod view;
