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

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::future::join;

    use super::*;
    use crate::error::Error;
    use crate::testing::wait;

    #[test]
    fn one_try_is_shared_and_only_a_success_is_kept() {
        let (cache, tries) = (Cache::new(8), Cell::new(0));
        let ask = |outcome: Result<u32>| {
            shared(&cache, 0, async {
                tries.set(tries.get() + 1);
                tokio::task::yield_now().await;
                outcome
            })
        };
        let both = |first, second| {
            let (first, second) = wait(async { Ok(join(ask(first), ask(second)).await) }).unwrap();
            (first.ok(), second.ok(), tries.get())
        };
        assert_eq!(both(Err(Error::invalid("an outage".into())), Ok(1)), (None, None, 1));
        assert_eq!(both(Ok(2), Ok(3)), (Some(2), Some(2), 2));
        assert_eq!(both(Ok(4), Ok(5)), (Some(2), Some(2), 2));
    }
}
