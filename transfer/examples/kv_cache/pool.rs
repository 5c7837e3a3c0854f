//! Which pages are free, and what each should hold: the plain model that the device is checked against.

use bufferry::bf16;

use crate::cache::{PAGE, TOKEN};

pub struct Pool {
    free: Vec<usize>,
    values: Vec<bf16>,
}

impl Pool {
    /// Zeroed pages, which it hands out in no order, as a cache does that has been in use for a while.
    pub fn new(pages: usize, random: &mut fastrand::Rng) -> Self {
        let mut free = Vec::from_iter(0..pages);
        random.shuffle(&mut free);
        Self { free, values: vec![bf16::ZERO; pages * PAGE] }
    }

    /// The pages that were freed last, which the device may still be working on.
    pub fn take(&mut self, count: usize) -> Vec<usize> {
        self.free.split_off(self.free.len() - count)
    }

    pub fn free(&mut self, pages: Vec<usize>) {
        self.free.extend(pages);
    }

    pub fn values(&self) -> &[bf16] {
        &self.values
    }

    pub fn read(&self, pages: &[usize]) -> Vec<bf16> {
        pages.iter().flat_map(|page| &self.values[page * PAGE..][..PAGE]).copied().collect()
    }

    pub fn write(&mut self, pages: &[usize], values: &[bf16]) {
        for (page, values) in pages.iter().zip(values.chunks(PAGE)) {
            self.values[page * PAGE..][..PAGE].copy_from_slice(values);
        }
    }

    pub fn write_token(&mut self, (page, slot): (usize, usize), token: &[bf16]) {
        self.values[page * PAGE + slot * TOKEN..][..TOKEN].copy_from_slice(token);
    }
}
