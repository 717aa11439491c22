//! Objects by number, where a freed number rests before it is used again.

use std::collections::VecDeque;

/// Late packets and stale keys should miss, not hit the next object.
const RESTING: usize = 1024;

#[derive(Debug)]
pub struct Pool<T> {
    items: Vec<Option<T>>,
    freed: VecDeque<u32>,
    limit: u32,
}

impl<T> Pool<T> {
    pub fn new(limit: u32) -> Self {
        Self { items: Vec::new(), freed: VecDeque::new(), limit }
    }

    /// The number that [`insert`](Self::insert) will use, unless all are taken.
    pub fn vacancy(&self) -> Option<u32> {
        let fresh = self.items.len() as u32;
        if self.freed.len() > RESTING || fresh == self.limit {
            self.freed.front().copied()
        } else {
            Some(fresh)
        }
    }

    /// Fills the [`vacancy`](Self::vacancy).
    pub fn insert(&mut self, index: u32, item: T) {
        if self.freed.pop_front_if(|freed| *freed == index).is_none() {
            self.items.push(None);
        }
        self.items[index as usize] = Some(item);
    }

    pub fn remove(&mut self, index: u32) -> Option<T> {
        let item = self.items.get_mut(index as usize)?.take()?;
        self.freed.push_back(index);
        Some(item)
    }

    pub fn get(&self, index: u32) -> Option<&T> {
        self.items.get(index as usize)?.as_ref()
    }

    pub fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.items.get_mut(index as usize)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(&self.items).filter_map(|(index, item)| Some((index, item.as_ref()?)))
    }
}
