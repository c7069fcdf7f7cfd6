//! Passes over long tables, a piece at a time, so that a set-up can be interrupted.

use std::ops::Range;

use crate::{Poll, Result};

/// Items between polls: a few milliseconds, even if each one misses the cache.
pub(crate) const PIECE_LEN: usize = 1 << 16;

/// Calls `work` with consecutive ranges that cover `0..len`, and polls after each.
#[inline(always)]
pub(crate) fn in_pieces(len: usize, poll: Poll, mut work: impl FnMut(Range<usize>)) -> Result<()> {
    for start in (0..len).step_by(PIECE_LEN) {
        work(start..len.min(start + PIECE_LEN));
        poll()?;
    }
    Ok(())
}

/// Polls on one turn of a loop in [`PIECE_LEN`].
#[inline(always)]
pub(crate) fn poll_at(turn: usize, poll: Poll) -> Result<()> {
    if turn.is_multiple_of(PIECE_LEN) { poll() } else { Ok(()) }
}

/// The longest slice that is sorted with no poll: about 30 ms.
const SORT_LEN: usize = 1 << 20;

/// Moves the `count` least of some distinct items to the front, in any order, and then the next.
pub(crate) fn select_least<T: Ord + Copy>(items: &mut [T], count: usize, poll: Poll) -> Result<()> {
    if count >= items.len() {
        return Ok(());
    }
    if items.len() <= SORT_LEN {
        items.select_nth_unstable(count);
        return poll();
    }
    let (lesser, greater) = halve(items, poll)?;
    match count.checked_sub(lesser.len()) {
        Some(more) => select_least(greater, more, poll),
        None => select_least(lesser, count, poll),
    }
}

/// Sorts distinct items.
pub(crate) fn sort<T: Ord + Copy>(items: &mut [T], poll: Poll) -> Result<()> {
    if items.len() <= SORT_LEN {
        items.sort_unstable();
        return poll();
    }
    let (lesser, greater) = halve(items, poll)?;
    sort(lesser, poll)?;
    sort(greater, poll)
}

/// Lomuto's partition, without branches, about the median of some evenly spaced items.
fn halve<'a, T: Ord + Copy>(items: &'a mut [T], poll: Poll) -> Result<(&'a mut [T], &'a mut [T])> {
    let mut spaced: Vec<T> = items.iter().step_by(items.len() / 255).copied().collect();
    let (pivot, mut lesser) = (*spaced.select_nth_unstable(127).1, 0);
    in_pieces(items.len(), poll, |piece| {
        for at in piece {
            let is_less = items[at] < pivot;
            items.swap(at, lesser);
            lesser += usize::from(is_less);
        }
    })?;
    Ok(items.split_at_mut(lesser))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::key::Key;

    #[test]
    fn long_slices_are_selected_from_and_sorted() {
        let items: Vec<u64> = (0..3 * SORT_LEN as u64).map(|at| Key(0).with(at).0).collect();
        let mut expected = items.clone();
        expected.sort_unstable();
        for count in [0, 1, SORT_LEN, items.len() - 1, items.len()] {
            let mut found = items.clone();
            select_least(&mut found, count, &mut || Ok(())).unwrap();
            sort(&mut found[..count], &mut || Ok(())).unwrap();
            assert!(found[..count] == expected[..count]);
        }
        assert_eq!(sort(&mut expected, &mut || Err(Error::Interrupted)), Err(Error::Interrupted));
    }
}
