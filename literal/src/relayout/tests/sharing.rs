//! Threads that decode different ranges into one host array.

use std::ops::Range;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Barrier;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::thread;

use bufferry_shape::ArrayShape;

use super::cases::Random;
use super::reference::{self, Place};
use super::{STALE, chunks, tuning};
use crate::Strides;
use crate::relayout::kernels::Kernels;
use crate::relayout::{Plan, Workers};

/// Between them, these are decoded by every kind of kernel and on every route. Each has the host's
/// shape, and the device's type and layout.
const LAYOUTS: [(&str, &str, &str); 13] = [
    ("f32[70,150]", "f32", "{0,1}"),
    ("u8[70,300]", "u8", "{0,1}"),
    ("u8[3,900,3]", "u8", "{1,2,0}"),
    ("f32[17,700]", "f32", "{1,0:T(8,128)}"),
    ("u16[17,300]", "u16", "{1,0:T(8,128)(2,1)}"),
    ("u8[40,30,11]", "u8", "{2,0,1}"),
    ("f32[25,8]", "f32", "{0,1:T(*,3)}"),
    ("u16[9001]", "u16", "{0}"),
    ("s4[9001]", "s4", "{0:E(4)}"),
    ("u2[61,150]", "u2", "{0,1:E(2)}"),
    ("f16[9001]", "f32", "{0}"),
    ("f32[9001]", "f8e5m2", "{0}"),
    ("f32[61,150]", "bf16", "{0,1}"),
];

struct Case {
    name: String,
    plan: Plan,
    device: ArrayShape,
    places: Vec<Place>,
    payload: Vec<u8>,
    memory: Vec<AtomicU8>,
    skew: usize,
}

impl Case {
    fn for_each(test: impl Fn(&mut Random, Self)) {
        for (seed, (host, stored, layout)) in (0..).zip(LAYOUTS.repeat(3)) {
            let random = &mut Random::new(seed);
            for (set, kernels) in Kernels::available().enumerate() {
                let dimensions = host.trim_start_matches(char::is_alphanumeric);
                let device: ArrayShape = format!("{stored}{dimensions}{layout}").parse().unwrap();
                let (host, skew): (ArrayShape, _) = (host.parse().unwrap(), random.below(64));
                let case = Self {
                    name: format!("seed {}, set {set}: {device}", random.seed),
                    plan: Plan::casting(&host, None, &device)
                        .unwrap()
                        .with_tuning(tuning(random, kernels)),
                    places: reference::places(&host, &Strides::dense(&host), &device),
                    payload: random.bytes(device.payload_byte_size()),
                    memory: (0..skew + host.payload_byte_size()).map(|_| STALE.into()).collect(),
                    device,
                    skew,
                };
                test(random, case);
            }
        }
    }

    fn host(&self) -> &[AtomicU8] {
        &self.memory[self.skew..]
    }

    /// Whether each byte of the host belongs to an element in `range`.
    fn bytes_of(&self, range: &Range<usize>) -> Vec<bool> {
        let (bits, mut owned) = (self.device.device_element_bits(), vec![false; self.host().len()]);
        for place in &self.places {
            owned[place.host..][..self.plan.width]
                .fill(range.contains(&(place.slot * bits as usize / 8)));
        }
        owned
    }

    /// # Safety
    ///
    /// No other thread may use the host's bytes of `range` meanwhile.
    unsafe fn decode(&self, range: Range<usize>) {
        let host =
            slice_from_raw_parts_mut(self.host().as_ptr().cast_mut().cast(), self.host().len());
        let input = &self.payload[range.clone()];
        // SAFETY: atomics may be written through a shared reference, and the caller does the rest.
        unsafe { self.plan.decode_raw(range, input, host, &Workers::serial()) }.unwrap();
    }
}

#[test]
fn ranges_decoded_at_once_make_the_whole_array() {
    Case::for_each(|random, case| {
        let ranges = chunks(random, &case.plan);
        let (case, start) = (&case, &Barrier::new(ranges.len()));
        thread::scope(|scope| {
            for range in ranges {
                scope.spawn(move || {
                    start.wait();
                    // SAFETY: the ranges are disjoint.
                    unsafe { case.decode(range) }
                });
            }
        });
        let host: Vec<u8> = case.host().iter().map(|byte| byte.load(Relaxed)).collect();
        let stale = vec![STALE; host.len()];
        let expected = reference::decode(
            &case.places,
            case.plan.host.shape.element_type(),
            &case.device,
            &case.payload,
            stale,
        );
        assert!(Some(host) == expected, "{}", case.name);
    });
}

/// A byte that is read and written back looks untouched afterwards. So this counts in the bytes next
/// to a range while it is decoded, and a write-back loses a count.
#[test]
fn a_range_neither_writes_nor_writes_back_the_bytes_of_another() {
    const WATCHED: usize = 8;
    const DECODES: usize = 100;
    Case::for_each(|random, case| {
        let (width, cuts) = (case.plan.unit, case.plan.device_len() / case.plan.unit);
        let start = 1 + random.below(cuts / 4);
        let range = start * width..(start + cuts / 2) * width;
        let owned = case.bytes_of(&range);
        let is_neighbour = |&at: &usize| !owned[at] && (owned[at - 1] || owned[at + 1]);
        let mut watched: Vec<usize> = (1..owned.len() - 1).filter(is_neighbour).collect();
        random.shuffle(&mut watched);
        watched.truncate(WATCHED);
        assert!(!watched.is_empty(), "{}", case.name);

        let (host, mut count) = (case.host(), STALE);
        thread::scope(|scope| {
            // SAFETY: the other thread uses only bytes outside the range.
            let decode = || (0..DECODES).for_each(|_| unsafe { case.decode(range.clone()) });
            let decoder = scope.spawn(decode);
            while !decoder.is_finished() {
                for &at in &watched {
                    assert_eq!(host[at].fetch_add(1, Relaxed), count, "byte {at}, {}", case.name);
                }
                count = count.wrapping_add(1);
            }
        });
        for at in (0..host.len()).filter(|&at| !owned[at]) {
            let expected = if watched.contains(&at) { count } else { STALE };
            assert_eq!(host[at].load(Relaxed), expected, "byte {at}, {}", case.name);
        }
    });
}
