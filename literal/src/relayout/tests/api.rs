//! Refusals, the cache, and the thresholds that users get.

use std::sync::Arc;

use bufferry_shape::{ArrayShape, Pick};

use super::cases::Random;
use super::{POOLS, STALE};
use crate::Strides;
use crate::relayout::{Plan, PlanCache, RelayoutError, copy, copy_streaming};

fn shape(text: &str) -> ArrayShape {
    text.parse().unwrap()
}

#[test]
fn impossible_plans_are_refused() {
    use RelayoutError::{HostLayout, Incompatible, Shape, StrideCount, StridesOutOfRange};
    let refusal = |host, strides: Option<Strides>, device| {
        Plan::new(&shape(host), strides.as_ref(), &shape(device)).unwrap_err()
    };
    let strided = |origin, strides: &[isize]| {
        refusal("f32[2,3]", Some(Strides::new(origin, strides)), "f32[2,3]")
    };
    assert!(matches!(refusal("f32[2,3]", None, "f32[3,2]"), Incompatible { .. }));
    assert!(matches!(refusal("f32[2,3]", None, "s32[2,3]"), Incompatible { .. }));
    assert!(matches!(refusal("f32[8]{0:T(4)}", None, "f32[8]"), HostLayout { .. }));
    assert!(matches!(refusal("pred[8]", None, "pred[8]{0:E(1)}"), Shape(_)));
    assert_eq!(strided(0, &[4]), StrideCount { strides: 1, rank: 2 });
    assert_eq!(strided(11, &[-12, 4]), StridesOutOfRange);
    assert_eq!(strided(0, &[4, isize::MAX]), StridesOutOfRange);
    assert_eq!(strided(0, &[isize::MIN, 4]), StridesOutOfRange);
    assert_eq!(strided(usize::MAX, &[12, 4]), StridesOutOfRange);
}

#[test]
fn bad_ranges_and_slices_are_refused_before_any_write() {
    use RelayoutError::{ChunkLength, HostTooShort, Range};
    let plan = Plan::new(&shape("f32[2,3]"), None, &shape("f32[2,3]{0,1}")).unwrap();
    let bad_range = |start, end| Range { range: start..end, width: 4, len: 24 };
    for (host_len, start, end, chunk_len, error) in [
        (23, 0, 24, 24, HostTooShort { needed: 24, actual: 23 }),
        (24, 0, 24, 20, ChunkLength { expected: 24, actual: 20 }),
        (24, 0, 28, 28, bad_range(0, 28)),
        (24, 2, 8, 6, bad_range(2, 8)),
        (24, 0, 6, 6, bad_range(0, 6)),
        (24, 8, 4, 0, bad_range(8, 4)),
    ] {
        let (mut host, mut chunk) = (vec![STALE; host_len], vec![0; chunk_len]);
        assert_eq!(plan.encode(&host, start..end, &mut chunk, &POOLS[0]), Err(error.clone()));
        assert_eq!(plan.decode(start..end, &chunk, &mut host, &POOLS[0]), Err(error));
        assert_eq!((host, chunk), (vec![STALE; host_len], vec![0; chunk_len]));
    }
}

#[test]
fn the_cache_is_bounded_and_keeps_what_is_in_use() {
    let (cache, busy) = (PlanCache::new(8), shape("f32[2,3]"));
    let first = cache.get(&busy, None, &busy).unwrap();
    for len in 0..100 {
        let other = shape(&format!("u8[{len}]"));
        assert_eq!(cache.get(&other, None, &other).unwrap().device_len(), len);
        assert!(Arc::ptr_eq(&first, &cache.get(&busy, None, &busy).unwrap()));
        assert!(cache.len() <= 8);
    }
    assert!(first.is_copy());
    assert!(!cache.get(&busy, Some(&Strides::new(0, [4, 8])), &busy).unwrap().is_copy());
    assert!(!cache.get(&busy, None, &shape("f32[2,3]{0,1}")).unwrap().is_copy());
}

#[test]
fn an_efficient_chunk_has_long_runs_on_the_host() {
    for (host, layout, len) in [
        ("f32[4096,4096]", "{1,0}", 256),
        ("f32[4096,4096]", "{1,0:T(8,128)}", 256),
        ("f32[4096,4096]", "{0,1}", 64 * 4096 * 4),
        ("s4[8192,8192]", "{0,1:E(4)}", 256 * 8192 / 2),
        ("f32[32,224,224,3]", "{2,1,3,0}", 224 * 224 * 3 * 4),
        ("f32[2,3]", "{0,1}", 24),
        ("f32[]", "", 4),
    ] {
        let plan = Plan::new(&shape(host), None, &shape(&format!("{host}{layout}"))).unwrap();
        assert_eq!(plan.efficient_chunk_len(), len, "{host}{layout}");
    }
}

#[test]
fn copies_on_both_sides_of_each_threshold() {
    let source = Random::new(0).bytes((9 << 20) + 1);
    for len in [0, 100, 65_537, 600_001, (3 << 20) + 7, 9 << 20] {
        for (workers, copy) in POOLS.iter().flat_map(|w| [copy, copy_streaming].map(|f| (w, f))) {
            let mut out = vec![STALE; len];
            copy(&mut out, &source[1..=len], workers);
            assert!(out == source[1..=len], "{len} bytes");
        }
    }
}

#[test]
fn a_large_transpose_with_the_native_tuning() {
    let (rows, columns) = (739, 727);
    let host = shape(&format!("c128[{rows},{columns}]"));
    let plan = Plan::new(&host, None, &shape(&format!("c128[{rows},{columns}]{{0,1}}"))).unwrap();
    let len = plan.device_len();
    let (source, mut device, mut back) = (Random::new(0).bytes(len), vec![0; len], vec![0; len]);
    plan.encode(&source, 0..len, &mut device, &POOLS[1]).unwrap();
    for (number, element) in source.chunks(16).enumerate() {
        let slot = number % columns * rows + number / columns;
        assert!(device[slot * 16..][..16] == *element, "element {number}");
    }
    plan.decode(0..len, &device, &mut back, &POOLS[1]).unwrap();
    assert!(back == source);
}

#[test]
fn only_a_casting_plan_takes_another_type_or_a_smaller_host() {
    use RelayoutError::{DoesNotFit, Incompatible, NoCast};
    let (cache, host) = (PlanCache::default(), shape("f32[2,3]"));
    for device in ["bf16[2,3]", "f32[2,4]", "f8e5m2[<=8,3]"].map(shape) {
        let plan = cache.get_casting(&host, None, &device).unwrap();
        assert!(!plan.is_copy());
        assert!(Arc::ptr_eq(&plan, &cache.get_casting(&host, None, &device).unwrap()));
        assert!(matches!(cache.get(&host, None, &device), Err(Incompatible { .. })));
        assert!(matches!(Plan::new(&host, None, &device), Err(Incompatible { .. })));
    }
    assert!(cache.get_casting(&host, None, &host).unwrap().is_copy());
    let refusal = |device| Plan::casting(&host, None, &shape(device)).unwrap_err();
    assert!(matches!(refusal("f64[2,3]"), NoCast { .. }));
    assert!(matches!(refusal("f32[3,2]"), DoesNotFit { .. }));
    assert!(matches!(refusal("f32[2,3,1]"), DoesNotFit { .. }));
}

#[test]
fn the_cache_keeps_no_list() {
    let (cache, array) = (PlanCache::default(), shape("u8[3]"));
    let listed = Strides::dense(&array).pick(&[Pick::List([2, 0, 1].into())]);
    assert!(!cache.get(&array, Some(&listed), &array).unwrap().is_copy());
    assert!(cache.is_empty());
}
