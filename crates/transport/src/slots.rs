//! A queue whose entries are written and read where they lie.

use std::ops::{Index, IndexMut};

/// Unlike a `VecDeque` it never moves or drops an entry, so the next one can reuse its buffers.
/// It grows with use.
#[derive(Debug, Default)]
pub struct Slots<T> {
    /// Their number is 0 or a power of two.
    slots: Vec<T>,
    front: usize,
    length: usize,
}

impl<T: Default> Slots<T> {
    /// Adds an entry, which still holds whatever was last in its place.
    #[inline(always)]
    pub fn push(&mut self) -> &mut T {
        if self.length == self.slots.len() {
            self.grow();
        }
        self.length += 1;
        let last = self.length - 1;
        &mut self[last]
    }

    #[cold]
    fn grow(&mut self) {
        let front = self.place(0).min(self.length);
        self.slots.rotate_left(front);
        self.front = 0;
        self.slots.resize_with((2 * self.length).max(1), T::default);
    }
}

impl<T> Slots<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.length
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        (!self.is_empty()).then(|| &self[0])
    }

    /// Removes the oldest entry, of which there must be one.
    #[inline(always)]
    pub fn pop(&mut self) {
        self.front = self.front.wrapping_add(1);
        self.length -= 1;
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        for index in 0..std::mem::take(&mut self.length) {
            let (from, to) = (self.place(index), self.place(self.length));
            if keep(&self.slots[from]) {
                self.slots.swap(from, to);
                self.length += 1;
            }
        }
    }

    #[inline(always)]
    fn place(&self, index: usize) -> usize {
        self.front.wrapping_add(index) & self.slots.len().wrapping_sub(1)
    }
}

impl<T> Index<usize> for Slots<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        debug_assert!(index < self.length);
        &self.slots[self.place(index)]
    }
}

impl<T> IndexMut<usize> for Slots<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut T {
        debug_assert!(index < self.length);
        let place = self.place(index);
        &mut self.slots[place]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::VecDeque;

    #[test]
    fn behaves_like_a_deque() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut slots, mut model) = (Slots::default(), VecDeque::new());
        for value in 0..5000u32 {
            match random.u8(..100) {
                0 => {
                    slots.retain(|kept| kept % 3 != 0);
                    model.retain(|kept| kept % 3 != 0);
                }
                1..45 if model.pop_front().is_some() => slots.pop(),
                _ => {
                    *slots.push() = value;
                    model.push_back(value);
                }
            }
            assert!((0..slots.len()).map(|index| &slots[index]).eq(&model));
        }
    }
}
