//! Sorting many positions to their sources at once.
//!
//! A run of consecutive positions reaches each child as a run. While runs are long, a node only
//! lists its light draws, at one hash each. Scattered positions cost two hashes each at every node,
//! but whole arrays descend together, so that each split vectorises and nothing mispredicts.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::split::{LIGHT, ListKernel, MAX_LISTED, RouteKernel};
use super::tree::Tree;
use crate::fill::write_progression;
use crate::{Backend, Result};

/// The mean length below which runs are slower than their positions one by one.
const SHORT_RUN: usize = 48;
/// So many positions are not worth sorting.
const FEW: usize = 4;

/// Replaces positions by what `read` makes of each source's draw numbers.
pub(super) fn route(
    tree: &Tree,
    values: &mut [u64],
    mut read: impl FnMut(usize, &mut [u64]) -> Result<()>,
) -> Result<()> {
    values.chunks_mut(MAX_LISTED).try_for_each(|out| {
        let mut slots: Vec<u16> = (0..out.len() as u16).collect();
        let runs = long_runs(out);
        let mut positions = if runs.is_some() { vec![] } else { out.to_vec() };
        let spare_slots = vec![0; out.len()];
        let mut router = Router { tree, read: &mut read, out, spare: vec![], spare_slots };
        match runs {
            Some(runs) => router.descend_runs(tree.root(), runs, &mut positions, &mut slots),
            None => router.descend(tree.root(), &mut positions, &mut slots),
        }
    })
}

fn long_runs(mut positions: &[u64]) -> Option<Vec<Range<u64>>> {
    let (mut runs, most) = (Vec::new(), positions.len() / SHORT_RUN);
    while let Some(&start) = positions.first() {
        if runs.len() == most {
            return None;
        }
        let strays = |block: &[u64], first: u64| {
            (first..)
                .zip(block)
                .fold(0, |strays, (expected, position)| strays | expected ^ position)
        };
        let blocks = positions.chunks_exact(16).zip((start..).step_by(16));
        let whole = 16 * blocks.take_while(|&(block, first)| strays(block, first) == 0).count();
        let rest = (start + whole as u64..).zip(&positions[whole..]);
        let len = whole + rest.take_while(|&(expected, &position)| expected == position).count();
        runs.push(start..start + len as u64);
        positions = &positions[len..];
    }
    Some(runs)
}

/// A position's *slot* is its place in `out`, and travels down the tree with it.
struct Router<'a, Read> {
    tree: &'a Tree,
    read: Read,
    out: &'a mut [u64],
    spare: Vec<u64>,
    spare_slots: Vec<u16>,
}

impl<Read: FnMut(usize, &mut [u64]) -> Result<()>> Router<'_, Read> {
    /// `room` is where the runs are written out, once they end at a source or grow short.
    fn descend_runs(
        &mut self,
        id: usize,
        mut runs: Vec<Range<u64>>,
        room: &mut Vec<u64>,
        slots: &mut [u16],
    ) -> Result<()> {
        let is_long = !runs.is_empty() && runs.len() * SHORT_RUN <= slots.len();
        let Some(node) = self.tree.node(id).filter(|node| is_long && node.split.can_list()) else {
            room.resize(room.len().max(slots.len()), 0);
            let mut at = 0;
            for run in runs {
                let len = (run.end - run.start) as usize;
                write_progression(run.start, 1, &mut room[at..at + len]);
                at += len;
            }
            return self.descend(id, &mut room[..at], slots);
        };
        let mut light_runs = Vec::with_capacity(runs.len());
        let (backend, split) = (Backend::active(), node.split);
        backend.run(ListKernel { split, runs: &mut runs, light_runs: &mut light_runs, slots });
        let heavies = backend.partition(slots, &mut self.spare_slots);
        let (heavy_slots, light_slots) = slots.split_at_mut(heavies);
        self.descend_runs(node.heavy, runs, room, heavy_slots)?;
        self.descend_runs(node.light, light_runs, room, light_slots)
    }

    fn descend(&mut self, id: usize, positions: &mut [u64], slots: &mut [u16]) -> Result<()> {
        if positions.is_empty() {
            return Ok(());
        }
        let Some(node) = self.tree.node(id) else {
            (self.read)(id, positions)?;
            positions.iter().zip(slots).for_each(|(&value, slot)| self.out[*slot as usize] = value);
            return Ok(());
        };
        if positions.len() <= FEW {
            return self.descend_few(id, positions, slots);
        }
        let backend = Backend::active();
        backend.run(RouteKernel(node.split, positions, slots));
        self.spare.resize(self.spare.len().max(positions.len()), 0);
        backend.partition(positions, &mut self.spare);
        let heavies = backend.partition(slots, &mut self.spare_slots);
        let (heavy, light) = positions.split_at_mut(heavies);
        let (heavy_slots, light_slots) = slots.split_at_mut(heavies);
        self.descend(node.heavy, heavy, heavy_slots)?;
        self.descend(node.light, light, light_slots)
    }

    /// Each position goes its own way, in step with the others so that their waits overlap.
    fn descend_few(&mut self, id: usize, positions: &mut [u64], slots: &mut [u16]) -> Result<()> {
        let (mut ids, mut is_done) = ([id; FEW], false);
        while !std::mem::replace(&mut is_done, true) {
            for (id, position) in ids.iter_mut().zip(&mut *positions) {
                if let Some(node) = self.tree.node(*id) {
                    let routed = node.split.route(*position);
                    *id = select_unpredictable(routed >= LIGHT, node.light, node.heavy);
                    (*position, is_done) = (routed & !LIGHT, false);
                }
            }
        }
        let mut each = ids.into_iter().zip(positions.chunks_mut(1)).zip(slots.chunks_mut(1));
        each.try_for_each(|((source, draw), slot)| self.descend(source, draw, slot))
    }
}
