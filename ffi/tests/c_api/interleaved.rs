//! Leaves that lie in each other's gaps, and destinations that really overlap.

use std::ptr;

use bufferry::{Literal, OwnedLiteral};
use bufferry_ffi::c::*;

use crate::{Outcome, assert_refused, host, made, on_host_and_cuda, outcome, shape};

/// `len` numbers from `data`. A stride makes it a leaf whose first element is at `origin`, in bytes.
fn leaf(data: *mut i32, len: usize, strided: Option<(usize, &isize)>) -> BufferryLeaf {
    BufferryLeaf {
        struct_size: size_of::<BufferryLeaf>(),
        data: data.cast(),
        size: len * size_of::<i32>(),
        byte_strides: strided.map_or(ptr::null(), |(_, stride)| stride),
        origin: strided.map_or(0, |(origin, _)| origin),
        dynamic_sizes: ptr::null_mut(),
    }
}

fn literal(shape: &BufferryShape, leaves: &[BufferryLeaf]) -> BufferryLiteral {
    let struct_size = size_of::<BufferryLiteral>();
    BufferryLiteral {
        struct_size,
        shape,
        leaves: leaves.as_ptr(),
        leaf_count: leaves.len(),
        ..unsafe { std::mem::zeroed() }
    }
}

fn download(
    manager: &BufferryManager,
    value: &Literal<'_>,
    leaves: &[BufferryLeaf],
) -> Outcome<()> {
    let (buffer, shape) =
        (manager.0.to_device(value).unwrap(), BufferryShape(value.shape().clone()));
    let (buffer, to) = (BufferryBuffer(buffer), literal(&shape, leaves));
    outcome(unsafe { bufferry_from_device_into(Some(manager), Some(&buffer), ptr::null(), &to) })
}

#[test]
fn the_fields_of_an_array_of_structs_are_leaves_both_ways() {
    // Enough for several threads to write the same cache lines.
    const COUNT: usize = 600_000;
    on_host_and_cuda(|manager| {
        let fields = |records: *mut i32| [0, 4].map(|at| leaf(records, 3 * COUNT, Some((at, &12))));
        let mut records = Vec::from_iter(0..3 * COUNT as i32);
        let shape = BufferryShape(shape(&format!("(s32[{COUNT}], s32[{COUNT}])")));
        let leaves = fields(records.as_mut_ptr());
        let from = literal(&shape, &leaves);
        let buffer = made(|buffer| unsafe {
            bufferry_to_device(Some(manager), &from, None, ptr::null_mut(), buffer)
        });
        let value = manager.0.from_device(&buffer.unwrap().0).unwrap();

        let mut back = vec![-1; 3 * COUNT];
        download(manager, &value.as_literal(), &fields(back.as_mut_ptr())).unwrap();
        records.iter_mut().skip(2).step_by(3).for_each(|gap| *gap = -1);
        assert!(back == records);
    });
}

#[test]
fn a_dense_leaf_and_dynamic_sizes_may_lie_in_a_gap() {
    let mut value = OwnedLiteral::zeroed(&shape("(s32[<=2], s32[2])")).unwrap();
    value.slice_mut(&[0]).unwrap().copy_from_slice(&[5, 6]);
    value.slice_mut(&[1]).unwrap().copy_from_slice(&[7, 8]);
    let mut memory = [0; 5];
    let start = memory.as_mut_ptr();
    let around =
        BufferryLeaf { dynamic_sizes: start.wrapping_add(3), ..leaf(start, 5, Some((16, &-16))) };
    download(&host(), &value.as_literal(), &[around, leaf(start.wrapping_add(1), 2, None)])
        .unwrap();
    assert_eq!(memory, [6, 7, 8, 2, 5]);
}

#[test]
fn a_destination_whose_leaves_share_bytes_is_refused() {
    let (manager, mut memory) = (host(), [-1; 16]);
    let start = memory.as_mut_ptr();
    let dense = |at| leaf(start.wrapping_add(at), 3, None);
    let strided = |origin, stride| leaf(start, 16, Some((origin, stride)));
    let sized = |at, sizes| BufferryLeaf { dynamic_sizes: start.wrapping_add(sizes), ..dense(at) };
    let (fixed, dynamic) = ("(s32[3], s32[3], s32[3])", "(s32[<=3], s32[<=3])");
    for (text, leaves, words) in [
        (fixed, &[dense(0), dense(8), dense(2)][..], "`leaves[0].data` and `leaves[2].data`"),
        (
            fixed,
            &[dense(12), strided(0, &8), strided(0, &8)],
            "`leaves[1].data` and `leaves[2].data`",
        ),
        (fixed, &[dense(12), strided(0, &8), dense(4)], "`leaves[1].data` and `leaves[2].data`"),
        (
            fixed,
            &[strided(8, &-4), dense(8), strided(4, &24)],
            "`leaves[0].data` and `leaves[2].data`",
        ),
        (
            dynamic,
            &[sized(0, 9), sized(3, 9)],
            "`leaves[0].dynamic_sizes` and `leaves[1].dynamic_sizes`",
        ),
        ("s32[<=3]", &[sized(0, 2)], "`leaves[0].data` and `leaves[0].dynamic_sizes`"),
    ] {
        let value = OwnedLiteral::zeroed(&shape(text)).unwrap();
        assert_refused(
            download(&manager, &value.as_literal(), leaves),
            BUFFERRY_INVALID_ARGUMENT,
            words,
        );
    }
    assert_eq!(memory, [-1; 16]);
}
