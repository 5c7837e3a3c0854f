//! The engine against an index-by-index reference. These are unit tests because they choose the
//! kernel set, and shrink the thresholds so that small arrays take the paths of large ones.

mod api;
mod cases;
mod casts;
mod reference;
mod sharing;
mod workers;

use std::ops::Range;

use bufferry_shape::{ArrayShape, Layout, PrimitiveType};

use self::cases::Random;
use super::copy::{Ends, copy_bytes};
use super::kernels::Kernels;
use super::runner::Runner;
use super::tuning::Tuning;
use super::{Plan, RelayoutError, Workers, is_castable};
use crate::{LeafError, Strides};

static POOLS: [Workers; 3] = [Workers::serial(), Workers::new(2), Workers::new(5)];
const STALE: u8 = 0xA5;

/// Runs `test` on `count` seeds, or on as many as `BUFFERRY_RELAYOUT_CASES` says.
fn for_seeds(count: u64, test: impl Fn(&mut Random)) {
    let count = std::env::var("BUFFERRY_RELAYOUT_CASES").map_or(count, |n| n.parse().unwrap());
    (0..count).for_each(|seed| test(&mut Random::new(seed)));
}

/// Stale bytes at a random alignment. They end where the allocation does, for the sanitizers.
fn stale(random: &mut Random, len: usize) -> (Vec<u8>, usize) {
    let skew = if random.one_in(2) { random.below(5) * 16 } else { random.below(64) };
    (vec![STALE; skew + len], skew)
}

/// Ranges that cover the payload, in a random order: whole, as the plan cuts it, or cut anywhere.
fn chunks(random: &mut Random, plan: &Plan) -> Vec<Range<usize>> {
    let (len, width, style) = (plan.device_len(), plan.unit, random.below(3));
    let (mut chunks, mut start) = (Vec::new(), 0);
    while start < len {
        let max_len = width + random.below(len);
        let end = match style {
            0 => len,
            1 => plan.chunk_end(start, max_len),
            _ => len.min(start + max_len / width * width),
        };
        assert!(start < end && (style == 0 || end - start <= max_len));
        chunks.push(start..end);
        start = end;
    }
    random.shuffle(&mut chunks);
    chunks
}

fn tuning(random: &mut Random, kernels: &'static Kernels) -> Tuning {
    Tuning {
        kernels,
        block: random.pick(&[64, 1 << 10, 4 << 10, 32 << 10]),
        task: random.pick(&[1, 4 << 10, 1 << 20]),
        bypass_from: random.pick(&[0, 0, usize::MAX]),
        unpacked: random.pick(&[64, 4 << 10, 1 << 20]),
    }
}

/// Makes each byte an element. A negative integer is sign-extended if its byte's highest bit is set.
fn within_range(mut bytes: Vec<u8>, element_type: PrimitiveType) -> Vec<u8> {
    let unused = 8u32.saturating_sub(element_type.bit_width());
    let is_signed = element_type.name().starts_with('s');
    for byte in &mut bytes {
        let top = *byte << unused;
        *byte =
            if is_signed && *byte >= 0x80 { (top as i8 >> unused) as u8 } else { top >> unused };
    }
    bytes
}

/// Checks both directions with every kernel set.
fn check(random: &mut Random, host: &ArrayShape, view: Option<&Strides>, device: &ArrayShape) {
    let strides = view.cloned().unwrap_or_else(|| Strides::dense(host));
    let places = reference::places(host, &strides, device);
    let width = host.element_type().byte_width();
    let host_len = places.iter().map(|place| place.host + width).max().unwrap_or(0);
    let (source, payload) = (random.bytes(host_len), random.bytes(device.payload_byte_size()));
    let source = within_range(source, host.element_type());
    let encoded = reference::encode(&places, host.element_type(), device, &source);
    let decoded =
        reference::decode(&places, host.element_type(), device, &payload, vec![STALE; host_len]);

    for (set, kernels) in Kernels::available().enumerate() {
        let plan = Plan::casting(host, view, device).unwrap().with_tuning(tuning(random, kernels));
        let case = format!("seed {}, set {set}: {host} {view:?} and {device}", random.seed);
        let workers = &POOLS[random.below(POOLS.len())];
        assert!(!plan.is_copy() || source[..encoded.len()] == encoded, "is_copy, {case}");

        let (mut buffer, skew) = stale(random, host_len);
        for range in chunks(random, &plan) {
            let (mut out, at) = stale(random, range.len());
            plan.encode(&source, range.clone(), &mut out[at..], workers).unwrap();
            assert!(out[at..] == encoded[range.clone()], "encoding {range:?}, {case}");
            assert!(out[..at].iter().all(|&byte| byte == STALE), "underrun, {case}");

            out[at..].copy_from_slice(&payload[range.clone()]);
            let result = plan.decode(range, &out[at..], &mut buffer[skew..], workers);
            assert_eq!(result.is_ok(), decoded.is_some(), "overlap, {case}");
        }
        if let Some(decoded) = &decoded {
            assert!(buffer[skew..] == decoded[..], "decoding, {case}");
        }
        let untouched = if decoded.is_some() { &buffer[..skew] } else { &buffer[..] };
        assert!(untouched.iter().all(|&byte| byte == STALE), "stray write, {case}");
    }
}

#[test]
fn any_layout_and_strides() {
    for_seeds(1500, |random| {
        let host = cases::host_shape(random, 400);
        let device = cases::tiled_shape(random, &host);
        let strides = random.one_in(2).then(|| cases::strides(random, &host));
        check(random, &host, strides.as_ref(), &device);
    });
}

#[test]
fn arrays_of_many_blocks() {
    for_seeds(120, |random| {
        let host = cases::host_shape(random, 20_000);
        let device = cases::practical_shape(random, &host);
        let strides = random.one_in(4).then(|| cases::strides(random, &host));
        check(random, &host, strides.as_ref(), &device);
    });
}

/// Checks any mix of lists, a cast and a smaller host.
fn check_parts(
    random: &mut Random,
    elements: usize,
    device_shape: fn(&mut Random, &ArrayShape) -> ArrayShape,
) {
    let (mut host, is_cast) = (cases::host_shape(random, elements), random.one_in(2));
    let whole = if is_cast { cases::castable(random, &host) } else { host.clone() };
    let device = device_shape(random, &whole);
    if is_cast {
        host = cases::castable(random, &host);
    }
    if random.one_in(3) {
        host = cases::smaller(random, &host);
    }
    let strides = match random.below(4) {
        0 => None,
        1 => Some(cases::strides(random, &host)),
        _ => Some(cases::listed_strides(random, &host)),
    };
    check(random, &host, strides.as_ref(), &device);
}

#[test]
fn lists_casts_and_smaller_hosts_in_any_layout() {
    for_seeds(2000, |random| check_parts(random, 400, cases::tiled_shape));
}

#[test]
fn lists_casts_and_smaller_hosts_of_many_blocks() {
    for_seeds(150, |random| check_parts(random, 20_000, cases::practical_shape));
}

#[test]
fn narrow_transposes() {
    use PrimitiveType::{C128, F32, F64, U8, U16};
    let random = &mut Random::new(0);
    for element_type in [U8, U16, F32, F64, C128] {
        for channels in [2, 3, 4, 5, 8, 16] {
            for pixels in [3, 16, 33, 64, 131] {
                let host = ArrayShape::new(element_type, [pixels, channels]).unwrap();
                check(random, &host, None, &host.with_layout(Layout::column_major(2)).unwrap());
            }
        }
    }
}

#[test]
fn long_runs_of_elements_and_of_padding() {
    for (host, device) in [
        ("u8[5,3000]", "u8[5,3000]{1,0:T(2,8192)}"),
        ("f32[3,2,700]", "f32[3,2,700]{2,0,1}"),
        ("s4[3001]", "s4[3001]{0:L(9000)E(4)}"),
        ("u2[3001]", "u2[3001]{0:T(1024)E(2)}"),
        ("u1[3001]", "u1[3001]{0:E(1)}"),
    ] {
        for seed in 0..8 {
            check(&mut Random::new(seed), &host.parse().unwrap(), None, &device.parse().unwrap());
        }
    }
}

#[test]
fn one_element_out_of_range_is_found_on_every_path() {
    let arrays = [
        ("s4[3001]", "{0:E(4)}", [16, -9]),
        ("s2[61,50]", "{0,1:E(2)}", [4, -3]),
        ("u1[3001]", "{0:T(1024)E(1)}", [2, 255]),
        ("f6e2m3fn[61,50]", "{0,1:T(8,8)}", [64, 128]),
    ];
    for_seeds(200, |random| {
        let (host, layout, values) = random.pick(&arrays);
        let device: ArrayShape = format!("{host}{layout}").parse().unwrap();
        let (host, value): (ArrayShape, i16) = (host.parse().unwrap(), random.pick(&values));
        let (element_type, mut places) =
            (host.element_type(), reference::places(&host, &Strides::dense(&host), &device));
        let place = places.swap_remove(random.below(places.len()));
        let mut source = within_range(random.bytes(host.host_byte_size()), element_type);
        source[place.host] = value as u8;
        let at = place.slot * device.device_element_bits() as usize / 8;
        let refusal =
            LeafError::ElementOutOfRange { element: place.index.into(), value, element_type };

        for kernels in Kernels::available() {
            let plan =
                Plan::new(&host, None, &device).unwrap().with_tuning(tuning(random, kernels));
            for range in chunks(random, &plan) {
                let (mut out, skew) = stale(random, range.len());
                let expected = range.contains(&at).then(|| RelayoutError::Value(refusal.clone()));
                let result = plan.encode(
                    &source,
                    range,
                    &mut out[skew..],
                    &POOLS[random.below(POOLS.len())],
                );
                assert_eq!(result.err(), expected, "seed {}", random.seed);
            }
        }
    });
}

#[test]
fn runs_that_meet_within_a_line() {
    for (host, device) in [
        ("f32[17,700]", "f32[17,700]{1,0:T(8,128)}"),
        ("u8[20,2500]", "u8[20,2500]{1,0:T(16,259)}"),
        ("u16[19,18,131]", "u16[19,18,131]{2,0,1}"),
    ] {
        for seed in 0..8 {
            check(&mut Random::new(seed), &host.parse().unwrap(), None, &device.parse().unwrap());
        }
    }
}

#[test]
fn blocks_that_spread_over_many_pages() {
    let host = ArrayShape::new(PrimitiveType::F32, [600, 17]).unwrap();
    let (device, strides) = ("f32[600,17]{0,1}".parse().unwrap(), Strides::new(0, [4100, 4]));
    for seed in 0..8 {
        check(&mut Random::new(seed), &host, Some(&strides), &device);
    }
}

#[test]
#[cfg(target_arch = "aarch64")]
fn arm_has_a_set_besides_the_portable_one() {
    assert_eq!(Kernels::available().count(), 2);
}

#[test]
fn plain_copies_of_any_length_and_alignment() {
    for_seeds(300, |random| {
        for kernels in Kernels::available() {
            let bound = random.pick(&[200, 5_000, 70_000]);
            let (len, from) = (random.below(bound), random.below(64));
            let source = random.bytes(from + len);
            let (mut out, at) = stale(random, len + 1);
            let (tuning, workers) = (&tuning(random, kernels), &POOLS[random.below(POOLS.len())]);
            let ends = Ends { src: source[from..].as_ptr(), dst: out[at..].as_mut_ptr() };
            // SAFETY: both vectors have `len` bytes from these addresses.
            unsafe { copy_bytes(ends, len, Runner { tuning, workers, bypass: random.one_in(2) }) };
            assert!(out[at..at + len] == source[from..], "seed {}", random.seed);
            out.drain(at..at + len);
            assert!(out.iter().all(|&byte| byte == STALE), "stray write, seed {}", random.seed);
        }
    });
}

#[test]
fn offsets_and_dynamic_prefixes() {
    for_seeds(500, |random| {
        let host = cases::host_shape(random, 200);
        let device = cases::tiled_shape(random, &host);
        let host = if random.one_in(2) { cases::smaller(random, &host) } else { host };
        let is_cast = is_castable(host.element_type());
        let host = if is_cast { cases::castable(random, &host) } else { host };
        let plan = Plan::casting(&host, None, &device).unwrap();
        let sizes: Vec<usize> = host.dimensions().iter().map(|&n| random.below(n + 2)).collect();
        let within = plan.device_len_within(&sizes);
        assert!(within <= plan.device_len() && within.is_multiple_of(plan.unit), "{device}");
        for place in reference::places(&host, &Strides::dense(&host), &device) {
            assert_eq!(plan.element_offset(&place.index), Some(place.slot), "{device}");
            if place.index.iter().zip(&sizes).all(|(i, size)| i < size) {
                let end_bit = (place.slot + 1) * device.device_element_bits() as usize;
                assert!(end_bit <= within * 8, "{device} within {sizes:?}");
            }
        }
    });
}

#[test]
fn only_uneven_folds_leave_the_fast_path() {
    let has_grid = |host: &str, device: &str| {
        Plan::new(&host.parse().unwrap(), None, &device.parse().unwrap()).unwrap().grid.is_some()
    };
    assert!(has_grid("f32[9,11]", "f32[9,11]{0,1:T(3,5)(2,2)(3,1,2)}"));
    assert!(has_grid("f32[2,7,8,11,10]", "f32[2,7,8,11,10]{4,3,2,1,0:T(*,*,2,*,3)}"));
    assert!(has_grid("f32[5,8]{0,1}", "f32[5,8]{1,0:T(*,16)}"));
    assert!(!has_grid("f32[5,8]{0,1}", "f32[5,8]{1,0:T(*,3)}"));
}
