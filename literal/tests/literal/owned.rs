//! The memory of owned literals.

use std::ptr::NonNull;
use std::sync::Arc;

use bufferry_literal::{HostMemory, LiteralError, OwnedLiteral};

use crate::{assortment, shape};

/// Part of another literal's block. `_alive` counts the windows that exist.
struct Window {
    bytes: NonNull<[u8]>,
    _block: OwnedLiteral,
    _alive: Arc<()>,
}

// SAFETY: `bytes` points into `_block`, which is `Send`.
unsafe impl Send for Window {}
// SAFETY: a shared reference only tells the address.
unsafe impl Sync for Window {}
// SAFETY: the block is initialised, does not move with its owner, and has no other user.
unsafe impl HostMemory for Window {
    fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }
}

fn window(range: std::ops::Range<usize>, alive: &Arc<()>) -> Box<Window> {
    let mut block = OwnedLiteral::zeroed(&shape("u8[256]")).unwrap();
    let bytes = NonNull::from(&mut block.slice_mut::<u8>(&[]).unwrap()[range]);
    Box::new(Window { bytes, _block: block, _alive: alive.clone() })
}

#[test]
fn leaves_are_aligned_and_start_as_zeros_at_their_bounds() {
    let literal = OwnedLiteral::zeroed(assortment().shape()).unwrap();
    for leaf in literal.leaves() {
        assert_eq!(leaf.bytes().as_ptr().addr() % OwnedLiteral::ALIGNMENT, 0);
        assert!(leaf.bytes().iter().all(|&byte| byte == 0));
    }
    assert_eq!(literal.sizes(&[0]).unwrap(), [3, 2]);
}

#[test]
fn no_memory_left_is_an_error() {
    let error = OwnedLiteral::zeroed(&shape("u8[4611686018427387904]")).unwrap_err();
    assert_eq!(error, LiteralError::OutOfMemory { bytes: 1 << 62 });

    let both = shape("(u8[4611686018427387904], u8[4611686018427387904])");
    assert_eq!(OwnedLiteral::zeroed(&both).unwrap_err(), LiteralError::TooLarge { shape: both });
}

#[test]
fn a_foreign_block_is_checked_used_and_released() {
    let (tree, alive) = (shape("(u8[62,<=1], f32[2])"), Arc::new(()));
    assert_eq!(OwnedLiteral::byte_size_for(&tree), Ok(192));
    let short = OwnedLiteral::in_memory(&tree, window(0..191, &alive)).unwrap_err();
    assert_eq!(short, LiteralError::BlockTooSmall { needed: 192, given: 191 });
    let shifted = OwnedLiteral::in_memory(&tree, window(8..256, &alive)).unwrap_err();
    assert!(matches!(shifted, LiteralError::BlockMisaligned { .. }), "{shifted}");

    let literal = OwnedLiteral::in_memory(&tree, window(64..256, &alive)).unwrap();
    let start = literal.memory().bytes().addr().get();
    assert_eq!(literal.slice::<f32>(&[1]).unwrap().as_ptr().addr(), start + 128);
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(literal);
    assert_eq!(Arc::strong_count(&alive), 1);
}
