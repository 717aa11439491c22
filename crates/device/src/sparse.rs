//! Some of a device's objects, under the numbers that they have in the whole device.

pub struct Sparse<T>(Vec<Option<Box<T>>>);

impl<T> Default for Sparse<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Sparse<T> {
    #[inline(always)]
    pub fn get(&self, number: u32) -> Option<&T> {
        self.0.get(number as usize)?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.0.get_mut(number as usize)?.as_deref_mut()
    }

    pub fn insert(&mut self, number: u32, item: Box<T>) {
        self.0.resize_with(self.0.len().max(number as usize + 1), || None);
        self.0[number as usize] = Some(item);
    }

    pub fn remove(&mut self, number: u32) -> Option<Box<T>> {
        self.0.get_mut(number as usize)?.take()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(&self.0).filter_map(|(number, item)| Some((number, item.as_deref()?)))
    }

    pub fn drain(&mut self) -> impl Iterator<Item = (u32, Box<T>)> + use<T> {
        (0..).zip(std::mem::take(&mut self.0)).filter_map(|(number, item)| Some((number, item?)))
    }
}
