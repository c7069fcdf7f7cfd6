//! A Huffman tree of splits, which finds (source, draw number) in O(log K) for K sources.
//!
//! Each split errs by less than 1, and that error reaches a source scaled by the source's share
//! of the node. Weights along a Huffman path grow at least as Fibonacci numbers do, so a source's
//! count errs by less than the sum of their reciprocals: 3.36.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::split::Split;
use crate::key::Key;

pub(super) struct Node {
    pub split: Split,
    pub light: usize,
    pub heavy: usize,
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

    pub fn root(&self) -> usize {
        self.root
    }

    /// The node with this id, unless it is a source's.
    pub fn node(&self, id: usize) -> Option<&Node> {
        id.checked_sub(self.sources).map(|at| &self.nodes[at])
    }
}
