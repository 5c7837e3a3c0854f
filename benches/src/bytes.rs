//! Host memory to move.

use std::ops::{Deref, DerefMut};

/// The alignment that XLA gives a literal's arrays.
const ALIGNMENT: usize = 64;

/// An ordinary heap allocation, aligned as XLA's literals are, with every page touched.
#[derive(Debug)]
pub struct Bytes {
    heap: Vec<u8>,
    start: usize,
}

impl Bytes {
    /// `len` bytes of noise. The seed decides them, so another process can make the same.
    pub fn random(len: usize, seed: usize) -> Self {
        let mut heap = vec![0; len.next_multiple_of(8) + ALIGNMENT];
        let start = heap.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let mut state = (seed as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        for word in heap[start..].as_chunks_mut().0 {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            *word = state.to_le_bytes();
        }
        heap.truncate(start + len);
        Self { heap, start }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.heap[self.start..]
    }
}

impl DerefMut for Bytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.heap[self.start..]
    }
}
