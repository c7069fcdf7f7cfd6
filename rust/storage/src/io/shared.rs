//! One try for all who want the same value.

use std::convert::Infallible;
use std::hash::Hash;

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use crate::error::Result;

/// Those who want a value at the same time share one try. They share its failure too, or each would
/// sit out an outage in turn. Only a success is kept.
pub(super) async fn shared<Key: Copy + Eq + Hash, Value: Clone>(
    cache: &Cache<Key, Result<Value>, impl Weighter<Key, Result<Value>> + Clone>,
    key: Key,
    work: impl Future<Output = Result<Value>>,
) -> Result<Value> {
    let Ok(outcome) =
        cache.get_or_insert_async(&key, async { Ok::<_, Infallible>(work.await) }).await;
    outcome.inspect_err(|_| drop(cache.remove_if(&key, Result::is_err)))
}
