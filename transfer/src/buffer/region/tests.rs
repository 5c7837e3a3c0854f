//! Regions against a reference that works element by element.

use std::collections::BTreeSet;

use super::*;

const ARRAYS: [&str; 12] = [
    "u16[24]",
    "u8[6,8]",
    "f32[4,3,6]{0,2,1}",
    "u8[8,6]{1,0:T(4,2)}",
    "u16[3,5,7]{2,1,0:T(2,4)}",
    "u16[9,8]{1,0:T(4,4)(2,1)}",
    "u8[5,6]{0,1:T(3)}",
    "u8[7]{0:T(2,4)}",
    "u8[4,3,4]{2,1,0:T(*,5)}",
    "s4[6,8]{1,0:E(4)}",
    "u2[4,8,3]{2,1,0:E(2)}",
    "u8[5,4]{1,0:L(16)}",
];

/// A random region of an array with these dimensions, and the indices that it takes from each axis.
fn draw(random: &mut fastrand::Rng, sizes: &[usize]) -> (Region, Vec<Vec<usize>>) {
    let mut indices: Vec<Vec<_>> = sizes.iter().map(|&size| (0..size).collect()).collect();
    if random.bool() {
        let axis = random.usize(..sizes.len());
        indices[axis] = (0..random.usize(1..6)).map(|_| random.usize(..sizes[axis])).collect();
        return (Region::indices(axis, &indices[axis]), indices);
    }
    let [mut starts, mut lens, mut steps] = [vec![], vec![], vec![]];
    for (indices, &size) in indices.iter_mut().zip(sizes) {
        let (mut start, mut step) = (0, 1);
        if random.bool() {
            (start, step) = (random.usize(..size), random.usize(..4).max(1));
            *indices = (start..size).step_by(step).take(random.usize(1..=size)).collect();
        }
        starts.push(start);
        lens.push(indices.len());
        steps.push(step);
    }
    (Region::window(starts, lens, steps), indices)
}

/// A region of a region, and the indices that it takes from the leaf.
fn draw_nested(random: &mut fastrand::Rng, leaf: &Shape) -> Option<(LeafRegion, Vec<Vec<usize>>)> {
    let (region, mut indices) = draw(random, leaf.as_array()?.dimensions());
    let mut found = LeafRegion::new(&region, None, leaf, 0).ok()?;
    if random.bool() {
        let (region, inner) = draw(random, found.shape.as_array()?.dimensions());
        found = LeafRegion::new(&region, Some(&found), leaf, 0).ok()?;
        for (outer, inner) in indices.iter_mut().zip(inner) {
            *outer = inner.iter().map(|&position| outer[position]).collect();
        }
    }
    Some((found, indices))
}

/// The place of each byte of the compact form.
fn places(region: &LeafRegion, range: std::ops::Range<usize>) -> Vec<usize> {
    let whole = Runs::one(Address(0).offset(region.start + range.start), range.len());
    let runs = region.runs().map_or(whole, |runs| runs.runs(Address(0), range));
    runs.flat_map(|(start, len)| start.0 as usize..start.0 as usize + len).collect()
}

fn bytes_of(region: &LeafRegion) -> Vec<usize> {
    places(region, 0..region.shape.as_array().unwrap().device_byte_size())
}

#[test]
fn every_element_of_a_region_is_where_its_leaf_has_it() {
    let mut checked = [0; ARRAYS.len()];
    for seed in 0..6000 {
        let (mut random, which) = (fastrand::Rng::with_seed(seed), seed as usize % ARRAYS.len());
        let leaf: Shape = ARRAYS[which].parse().unwrap();
        let Some((region, indices)) = draw_nested(&mut random, &leaf) else { continue };
        let (whole, part) = (leaf.as_array().unwrap(), region.shape.as_array().unwrap());
        let tiling = |array: &ArrayShape| Tiling::new(array.dimensions(), array.layout()).unwrap();
        let (bytes, bits) = (bytes_of(&region), whole.device_element_bits() as usize);
        let elements = LeafRegion::elements(Some(&region), part);
        tiling(part).for_each_index(0..tiling(part).slots, |slot, index| {
            let Some(index) = index else { return };
            let in_leaf = indices.iter().zip(index).map(|(indices, &position)| indices[position]);
            let wanted = tiling(whole).slot_of(in_leaf) * bits;
            assert_eq!(bytes[slot * bits / 8] * 8 + slot * bits % 8, wanted, "seed {seed}");
            if let Some(Placement { origin, axes, .. }) = &elements {
                let terms = axes.iter().zip(index).map(|(axis, &position)| axis.offset(position));
                assert_eq!((origin + terms.sum::<isize>()) as usize * 8, wanted, "seed {seed}");
            }
        });
        let start = random.usize(..bytes.len());
        let range = start..random.usize(start..=bytes.len());
        assert_eq!(places(&region, range.clone()), bytes[range], "seed {seed}");
        let is_repeated = BTreeSet::from_iter(&bytes).len() < bytes.len();
        assert_eq!(region.check_writable().is_err(), is_repeated, "seed {seed}");
        checked[which] += 1;
    }
    assert!(checked.iter().all(|count| *count > 30), "{checked:?}");
}

#[test]
fn footprints_are_exact_sets_of_bytes() {
    let mut outcomes = BTreeSet::new();
    for seed in 0..6000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut leaf = "";
        let mut draw = || loop {
            if leaf.is_empty() || random.u8(..4) == 0 {
                leaf = ARRAYS[random.usize(..ARRAYS.len())];
            }
            if let Some((region, _)) = draw_nested(&mut random, &leaf.parse().unwrap()) {
                return (BTreeSet::from_iter(bytes_of(&region)), region.footprint);
            }
        };
        let [(a_bytes, a), (b_bytes, b), (c_bytes, c), (d_bytes, d)] = [(); 4].map(|()| draw());
        let listed =
            |runs: &mut dyn Iterator<Item = std::ops::Range<usize>>| Vec::from_iter(runs.flatten());
        let own = listed(&mut a.shared_outside(&a, &[]));
        assert!(own.iter().eq(&a_bytes), "seed {seed}");
        assert_eq!(a.cover, own[0]..own[own.len() - 1] + 1, "seed {seed}");
        assert_eq!(a.overlaps(&b), !a_bytes.is_disjoint(&b_bytes), "seed {seed}");
        assert_eq!(a.contains(&b), a_bytes.is_superset(&b_bytes), "seed {seed}");
        let rest = &(&a_bytes & &b_bytes) - &(&c_bytes | &d_bytes);
        assert!(listed(&mut a.shared_outside(&b, &[&c, &d])).iter().eq(&rest), "seed {seed}");
        assert_eq!(Footprint::find_overlap(&[&a, &b]).is_some(), a.overlaps(&b), "seed {seed}");
        outcomes.insert((a.overlaps(&b), a.contains(&b)));
    }
    assert_eq!(outcomes.len(), 3);
}

#[test]
fn windows_of_a_placement_cover_it_in_order() {
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let leaf = ARRAYS[seed as usize % ARRAYS.len()].parse().unwrap();
        let Some((region, _)) = draw_nested(&mut random, &leaf) else { continue };
        let Some(runs) = region.runs() else { continue };
        let (most, mut start, mut bytes) = (random.usize(1..20), 0, Vec::new());
        while start < runs.units() {
            let end = runs.window_end(start, most);
            let window = runs.window(start, end);
            assert!(end - start <= most && window.units() == end - start, "seed {seed}");
            let runs = window.runs(Address(0), 0..window.len());
            bytes.extend(runs.flat_map(|(start, len)| start.0 as usize..start.0 as usize + len));
            start = end;
        }
        assert_eq!(bytes, bytes_of(&region), "seed {seed}");
    }
}
