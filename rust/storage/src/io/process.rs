//! Values that hold a thread, a lock or a connection, and so must not be used across a fork.

use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A static of which each process has its own value, made at its first use and never dropped.
///
/// A forked child never touches the parent's, whose locks may be held and whose threads are gone.
pub struct PerProcess<T> {
    /// With the id of the process that made it.
    latest: AtomicPtr<(u32, T)>,
    make: fn() -> T,
}

impl<T: Sync> PerProcess<T> {
    /// Threads that race may each call `make`, so it must start nothing.
    pub const fn new(make: fn() -> T) -> Self {
        Self { latest: AtomicPtr::new(ptr::null_mut()), make }
    }

    /// It costs a system call.
    pub fn get(&'static self) -> &'static T {
        self.of_process(std::process::id())
    }

    fn of_process(&'static self, id: u32) -> &'static T {
        loop {
            let seen = self.latest.load(Ordering::Acquire);
            // SAFETY: the pointer is null, or to a box that is never freed.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|(maker, _)| *maker == id) {
                return value;
            }
            let new = Box::into_raw(Box::new((id, (self.make)())));
            let _ = self.latest.compare_exchange(seen, new, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}

/// A number that no other object of this process, or of its parents, has.
pub(crate) fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub(crate) fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_gets_its_own_value_while_its_parent_holds_the_lock() {
        static VALUE: PerProcess<Mutex<u32>> = PerProcess::new(Mutex::default);
        *lock(VALUE.of_process(1)) = 7;
        let parents = lock(VALUE.of_process(1));
        assert_eq!((*parents, *VALUE.of_process(2).try_lock().unwrap()), (7, 0));
    }
}
