//! Memory that a silent peer may still touch, after its transfer has ended.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bufferry::{Block, RemoteError};

use crate::lock;

#[derive(Debug)]
pub struct HeldBack {
    limit: usize,
    /// By the block's identity. Each block is here once, so its count of handles tells whether its user has dropped it.
    blocks: Mutex<HashMap<usize, Entry>>,
}

#[derive(Debug)]
struct Entry {
    block: Arc<Block>,
    bytes: usize,
}

/// Keeps a block from being reused or freed.
#[derive(Debug)]
pub struct Held {
    list: Arc<HeldBack>,
    key: usize,
    bytes: usize,
}

impl HeldBack {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, blocks: Mutex::default() })
    }

    /// Holds a block of which `bytes`, at least one, are at risk.
    pub fn hold(self: &Arc<Self>, block: Arc<Block>, bytes: usize) -> Held {
        let key = Arc::as_ptr(&block).addr();
        lock(&self.blocks).entry(key).or_insert(Entry { block, bytes: 0 }).bytes += bytes;
        Held { list: Arc::clone(self), key, bytes }
    }

    /// One stalled page of a huge cache costs a page while the cache is in use, and the whole cache after that.
    pub fn bytes(&self) -> usize {
        let cost = |Entry { block, bytes }: &Entry| match Arc::strong_count(block) {
            1 => block.size(),
            _ => block.size().min(*bytes),
        };
        lock(&self.blocks).values().map(cost).sum()
    }

    pub fn check(&self) -> Result<(), RemoteError> {
        let (bytes, limit) = (self.bytes(), self.limit);
        if bytes > limit { Err(RemoteError::HeldBack { bytes, limit }) } else { Ok(()) }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut blocks = lock(&self.list.blocks);
        let Some(entry) = blocks.get_mut(&self.key) else { return };
        entry.bytes -= self.bytes;
        if entry.bytes == 0 {
            blocks.remove(&self.key);
        }
    }
}
