//! A Huffman tree of splits, which finds (source, draw number) in O(log K) for K sources.
//!
//! Each split errs by less than 1, and that error reaches a source scaled by the source's share
//! of the node. Weights along a Huffman path grow at least as Fibonacci numbers do, so a source's
//! count errs by less than the sum of their reciprocals: 3.36.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::split::{LIGHT, RouteKernel, Split};
use crate::Backend;
use crate::key::Key;

struct Node {
    split: Split,
    light: usize,
    heavy: usize,
}

/// Sources have the ids `0..sources`, and nodes the ids after those.
pub(super) struct Tree {
    sources: usize,
    nodes: Vec<Node>,
    parents: Vec<Option<usize>>,
    root: usize,
}

impl Tree {
    /// At least one weight must be positive, and their sum must fit 63 bits.
    pub fn new(weights: &[u64], key: Key) -> Self {
        let positive = weights.iter().copied().zip(0..).filter(|&(weight, _)| weight > 0);
        let mut lightest: BinaryHeap<_> = positive.map(Reverse).collect();
        let (sources, mut nodes) = (weights.len(), Vec::new());
        let (mut parents, mut root) = (vec![None; 2 * sources], 0);
        while let Some(Reverse((light_weight, light))) = lightest.pop() {
            root = light;
            if let Some(Reverse((heavy_weight, heavy))) = lightest.pop() {
                (parents[light], parents[heavy]) = (Some(nodes.len()), Some(nodes.len()));
                lightest.push(Reverse((light_weight + heavy_weight, sources + nodes.len())));
                let split = Split::new(light_weight, heavy_weight, key.with(nodes.len() as u64));
                nodes.push(Node { split, light, heavy });
            }
        }
        Self { sources, nodes, parents, root }
    }

    /// Every source's draws among the first `t` positions.
    pub fn counts(&self, t: u64) -> Vec<u64> {
        let mut counts = vec![0; self.sources + self.nodes.len()];
        counts[self.root] = t;
        for (at, node) in self.nodes.iter().enumerate().rev() {
            let total = counts[self.sources + at];
            counts[node.light] = node.split.light_count(total);
            counts[node.heavy] = total - counts[node.light];
        }
        counts.truncate(self.sources);
        counts
    }

    /// The draws of one source or node among the first `t` positions.
    pub fn count(&self, id: usize, t: u64) -> u64 {
        let Some(parent) = self.parents[id] else { return if id == self.root { t } else { 0 } };
        let (node, total) = (&self.nodes[parent], self.count(self.sources + parent, t));
        let light = node.split.light_count(total);
        if id == node.light { light } else { total - light }
    }

    /// Sorts positions to their sources. `visit` gets a source, its draw numbers, and the slots
    /// of `positions` that they came from.
    ///
    /// Whole arrays descend together, so that each split vectorises and nothing mispredicts.
    pub fn route(&self, positions: &mut [u64], mut visit: impl FnMut(usize, &mut [u64], &[u32])) {
        let mut slots: Vec<u32> = (0..positions.len() as u32).collect();
        let mut spare = (vec![0; positions.len()], vec![0; positions.len()]);
        let mut pending = vec![(self.root, positions, &mut slots[..])];
        while let Some((id, positions, slots)) = pending.pop() {
            if positions.is_empty() {
                continue;
            }
            let Some(node) = id.checked_sub(self.sources).map(|at| &self.nodes[at]) else {
                visit(id, positions, slots);
                continue;
            };
            Backend::active().run(RouteKernel(node.split, positions));
            let heavies = heavy_first(positions, slots, &mut spare.0, &mut spare.1);
            let (heavy, light) = positions.split_at_mut(heavies);
            let (heavy_slots, light_slots) = slots.split_at_mut(heavies);
            pending.extend([(node.heavy, heavy, heavy_slots), (node.light, light, light_slots)]);
        }
    }
}

/// A stable partition without branches, which also clears the marks. Returns the heavy count.
fn heavy_first(
    routed: &mut [u64],
    slots: &mut [u32],
    spare: &mut [u64],
    spare_slots: &mut [u32],
) -> usize {
    let mut lights = 0;
    for at in 0..routed.len() {
        let (value, slot) = (routed[at], slots[at]);
        (routed[at - lights], slots[at - lights]) = (value, slot);
        (spare[lights], spare_slots[lights]) = (value & !LIGHT, slot);
        lights += usize::from(value >= LIGHT);
    }
    let heavies = routed.len() - lights;
    routed[heavies..].copy_from_slice(&spare[..lights]);
    slots[heavies..].copy_from_slice(&spare_slots[..lights]);
    heavies
}
