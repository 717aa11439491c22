//! Finds extents by where their pages are now.
//!
//! It is a treap in the order of their starts, whose nodes know the highest end below them. One
//! thread at a time changes it. Another may search it meanwhile, and then gets any answer.

use crate::extents::{Extents, Id, Link};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// No sound tree is this deep.
const DEEPEST: usize = 256;

#[derive(Default)]
pub struct Tree {
    pub extents: Extents,
    root: Link,
}

impl Tree {
    /// Of the extents that overlap `range`, one with the lowest start.
    #[inline]
    pub fn first_in(&self, range: &Range<u64>) -> Option<Id> {
        let mut id = self.root.get()?;
        for _ in 0..DEEPEST {
            let extent = &self.extents[id];
            let (own, [left, right]) = (extent.range(), &extent.children);
            id = match left.get().filter(|&left| self.reach(Some(left)) > range.start) {
                Some(left) => left,
                None if own.start >= range.end || range.is_empty() => return None,
                None if own.end > range.start => return Some(id),
                None => right.get().filter(|&right| self.reach(Some(right)) > range.start)?,
            };
        }
        None
    }

    /// Visits each extent that overlaps `range`.
    pub fn for_each_in(&self, range: &Range<u64>, visit: &mut impl FnMut(Id)) {
        if !range.is_empty() {
            self.visit_below(self.root.get(), range, visit);
        }
    }

    fn visit_below(&self, mut top: Option<Id>, range: &Range<u64>, visit: &mut impl FnMut(Id)) {
        while let Some(id) = top.filter(|_| self.reach(top) > range.start) {
            let (own, [left, right]) = (self.extents[id].range(), &self.extents[id].children);
            self.visit_below(left.get(), range, visit);
            if own.start >= range.end {
                return;
            } else if own.end > range.start {
                visit(id);
            }
            top = right.get();
        }
    }

    /// The longest runs within `range` in which every page is in some extent.
    pub fn runs(&self, mut range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        std::iter::from_fn(move || {
            let start = self.extents[self.first_in(&range)?].range().start.max(range.start);
            let further = |&end: &u64| {
                Some(self.reach_from(end)).filter(|&further| further > end && end < range.end)
            };
            range.start = std::iter::successors(Some(start), further).last()?.min(range.end);
            Some(start..range.start)
        })
    }

    /// The runs within `range` in which no page is.
    pub fn gaps(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let runs = self.runs(range.clone()).chain(std::iter::once(range.end..range.end));
        let gaps =
            runs.scan(range.start, |start, run| Some(std::mem::replace(start, run.end)..run.start));
        gaps.filter(|gap| !gap.is_empty())
    }

    /// The highest end of those that start at `address` or before.
    fn reach_from(&self, address: u64) -> u64 {
        let (mut top, mut reach) = (self.root.get(), 0);
        while let Some(id) = top {
            let (own, [left, right]) = (self.extents[id].range(), &self.extents[id].children);
            if own.start <= address {
                reach = reach.max(own.end).max(self.reach(left.get()));
            }
            top = if own.start <= address { right.get() } else { left.get() };
        }
        reach
    }

    /// Its range must not change until it is removed.
    pub fn insert(&self, id: Id) {
        self.root.set(self.with(self.root.get(), id));
    }

    pub fn remove(&self, id: Id) {
        self.root.set(self.without(self.root.get(), id));
    }

    fn with(&self, top: Option<Id>, id: Id) -> Option<Id> {
        let Some(top) = top.filter(|&top| rank(top) > rank(id)) else {
            return self.attach(id, self.split(top, self.key(id)));
        };
        let (extent, child) = (&self.extents[top], self.child_toward(top, id));
        child.set(self.with(child.get(), id));
        extent.reach.store(self.reach(Some(top)).max(self.extents[id].range().end), Relaxed);
        Some(top)
    }

    fn without(&self, top: Option<Id>, id: Id) -> Option<Id> {
        let top = top?;
        if top == id {
            let [left, right] = self.children(id);
            return self.join(left, right);
        }
        let child = self.child_toward(top, id);
        child.set(self.without(child.get(), id));
        self.attach(top, self.children(top))
    }

    fn child_toward(&self, top: Id, id: Id) -> &Link {
        &self.extents[top].children[usize::from(self.key(top) < self.key(id))]
    }

    fn key(&self, id: Id) -> (u64, u32) {
        (self.extents[id].range().start, id.0)
    }

    #[inline]
    fn reach(&self, top: Option<Id>) -> u64 {
        top.map_or(0, |id| self.extents[id].reach.load(Relaxed))
    }

    fn children(&self, id: Id) -> [Option<Id>; 2] {
        self.extents[id].children.each_ref().map(Link::get)
    }

    fn attach(&self, id: Id, [left, right]: [Option<Id>; 2]) -> Option<Id> {
        let extent = &self.extents[id];
        extent.children[0].set(left);
        extent.children[1].set(right);
        extent
            .reach
            .store(extent.range().end.max(self.reach(left)).max(self.reach(right)), Relaxed);
        Some(id)
    }

    /// Gives those below `key`, and the rest.
    fn split(&self, top: Option<Id>, key: (u64, u32)) -> [Option<Id>; 2] {
        let Some(id) = top else { return [None, None] };
        let [left, right] = self.children(id);
        if self.key(id) < key {
            let [lower, higher] = self.split(right, key);
            [self.attach(id, [left, lower]), higher]
        } else {
            let [lower, higher] = self.split(left, key);
            [lower, self.attach(id, [higher, right])]
        }
    }

    fn join(&self, lower: Option<Id>, higher: Option<Id>) -> Option<Id> {
        let (Some(low), Some(high)) = (lower, higher) else { return lower.or(higher) };
        if rank(low) > rank(high) {
            let [left, right] = self.children(low);
            self.attach(low, [left, self.join(right, higher)])
        } else {
            let [left, right] = self.children(high);
            self.attach(high, [self.join(lower, left), right])
        }
    }
}

/// As good as random, so that the tree stays shallow.
fn rank(id: Id) -> u32 {
    let mix = |number: u32| (number ^ number >> 15).wrapping_mul(0x9e37_79b1);
    mix(mix(mix(id.0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_list() {
        let (mut random, tree) = (fastrand::Rng::with_seed(1), Tree::default());
        let mut list: Vec<(Id, Range<u64>)> = Vec::new();
        for _ in 0..5000 {
            let mut some_range = |longest| {
                let start = random.u64(..300);
                start..start + random.u64(1..longest)
            };
            let (fresh, asked) = (some_range(20), some_range(100));
            if random.usize(..60) < list.len() {
                let (id, _) = list.swap_remove(random.usize(..list.len()));
                tree.remove(id);
                tree.extents.free(id);
            } else {
                let id = tree.extents.allocate().unwrap();
                tree.extents[id].set_range(fresh.clone());
                tree.insert(id);
                list.push((id, fresh));
            }

            let mut found = Vec::new();
            tree.for_each_in(&asked, &mut |id| found.push(id));
            list.sort_by_key(|(id, range)| (range.start, id.0));
            let overlapping =
                list.iter().filter(|(_, range)| range.start < asked.end && asked.start < range.end);
            assert!(overlapping.map(|(id, _)| id).eq(&found));
            assert_eq!(tree.first_in(&asked), found.first().copied());

            let (covered, bare): (Vec<u64>, Vec<u64>) =
                asked.clone().partition(|page| list.iter().any(|(_, range)| range.contains(page)));
            assert!(tree.runs(asked.clone()).flatten().eq(covered));
            assert!(tree.gaps(asked.clone()).flatten().eq(bare));
            assert!(tree.runs(asked).is_sorted_by(|first, second| first.end < second.start));
        }
    }

    #[test]
    fn it_stays_shallow_when_filled_in_order() {
        fn depth(tree: &Tree, top: Option<Id>) -> usize {
            top.map_or(0, |id| {
                1 + tree.children(id).map(|child| depth(tree, child)).into_iter().max().unwrap()
            })
        }
        let tree = Tree::default();
        for page in 0..100_000 {
            let id = tree.extents.allocate().unwrap();
            tree.extents[id].set_range(page..page + 1);
            tree.insert(id);
        }
        assert!(depth(&tree, tree.root.get()) < 60);
    }
}
