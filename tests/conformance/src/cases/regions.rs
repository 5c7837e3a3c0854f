//! Regions of buffers: the right bytes move, and no others.

use bufferry::{
    BufferViewMut, Destination, Error, Literal, LiteralMut, OwnedLiteral, Region, RegionProblem,
    Source, Strides,
};

use crate::rig::Rig;
use crate::support::{filled, put, refused, sample, sample_for, shape, shuffled};

const HOST: &str = "u16[24,10,16]";
const LAYOUTS: [&str; 6] = [
    "u16[24,10,16]",
    "u16[24,10,16]{0,2,1}",
    "u16[24,10,16]{2,1,0:T(4,8)}",
    "u16[24,10,16]{1,2,0:T(4,4)(2,1)}",
    "u16[24,10,16]{2,1,0:S(5)}",
    "u16[24,10,16]{1,0,2:T(3)S(6)}",
];

fn regions() -> [Region; 8] {
    [
        Region::slice(0, 3..9),
        Region::slice(1, 2..3),
        Region::slice(2, 15..16),
        Region::slice(1, 4..4),
        Region::window([1, 0, 3], [8, 5, 4], [3, 2, 3]),
        Region::indices(0, [7, 8, 9, 2, 23]),
        Region::indices(2, [15, 0, 1]),
        shuffled(24, 24, 1),
    ]
}

/// The gaps of a window are shorter than a leaf's alignment, as padding is.
fn a_region_is_written_and_read_and_its_gaps_stay(rig: &Rig) {
    for rig in [rig, &rig.with_tiny_staging()] {
        for layout in LAYOUTS {
            let mut model = sample(HOST, 1);
            let mut buffer = rig.holding(layout, &model);
            for (seed, region) in (2..).zip(regions()) {
                let value = sample_for(&model, &region, seed);
                let source =
                    if seed % 2 == 0 { Source::from(&value) } else { rig.pinned(&value).into() };
                rig.to_device_into(source, buffer.region_mut(&region).unwrap()).unwrap();
                put(&mut model, &region, &value.as_literal());
                let part = buffer.region(&region).unwrap();
                let pinned = rig.pinned_literal(value.shape()).unwrap();
                assert!(rig.from_device(&part).unwrap() == value, "{layout}, {region}");
                assert!(rig.download(&part, pinned).wait().unwrap() == value, "{layout}, {region}");
                assert!(rig.from_device(&buffer).unwrap() == model, "{layout}, {region}");
            }
        }
    }
}

fn regions_are_copied_between_layouts_and_devices(rig: &Rig) {
    let (neighbour, [host, stranger]) = (rig.neighbour(), rig.strangers());
    let value = sample(HOST, 1);
    for (case, there) in [rig, rig, &neighbour, &host, &stranger].into_iter().enumerate() {
        for (turn, from) in LAYOUTS.into_iter().enumerate() {
            let to = LAYOUTS[(turn + case % 2 * (case + turn)) % LAYOUTS.len()];
            let mut model = sample(HOST, 2);
            let (source, mut target) = (rig.holding(from, &value), there.holding(to, &model));
            for region in regions() {
                let (part, over) =
                    (source.region(&region).unwrap(), target.region_mut(&region).unwrap());
                rig.copy(&part).over(there, over).unwrap();
                let wanted = value.as_literal().region(&region).unwrap();
                put(&mut model, &region, &wanted);
                assert!(there.from_device(&target).unwrap() == model, "{from} to {to}, {region}");
                let alone = rig.copy(part).to(there).unwrap();
                assert!(there.from_device(&alone).unwrap() == wanted, "{from}, {region}");
            }
        }
    }
}

fn both_sides_may_be_lists(rig: &Rig) {
    for (text, pages) in [("u8[40,3]", 30), ("u32[64,4096]", 40)] {
        let (pool, mut model) =
            (std::sync::Arc::new(rig.pinned(&sample(text, 1))), sample(text, 2));
        let (mut cache, [here, there]) =
            (rig.holding(text, &model), [1, 2].map(|seed| shuffled(pages, 40, seed)));
        let source = Source::from(pool.clone()).region(&here).unwrap();
        rig.to_device_into(source, cache.region_mut(&there).unwrap()).unwrap();
        put(&mut model, &there, &pool.as_literal().region(&here).unwrap());
        assert!(rig.from_device(&cache).unwrap() == model, "{text}");

        let mut wanted = sample(text, 3);
        let to = Destination::from(rig.pinned(&wanted)).region(&there);
        put(&mut wanted, &there, &model.as_literal().region(&here).unwrap());
        assert!(rig.download(cache.region(&here).unwrap(), to).wait().unwrap() == wanted, "{text}");
    }
}

/// Strides may come from a longer list than the array that takes them.
fn a_list_counts_only_as_far_as_its_axis(rig: &Rig) {
    let mut memory = sample("u8[20,2048]", 1);
    let listed = Region::indices(0, [2, 0, 17, 3]);
    let strides =
        memory.as_literal().region(&listed).unwrap().leaves()[0].strides().cloned().unwrap();
    let (zeros, mut wanted) = (filled("u8[2,2048]", 0), sample("u8[20,2048]", 1));
    let first_rows = &mut memory.slice_mut::<u8>(&[]).unwrap()[..3 * 2048];
    let mut rows = LiteralMut::strided(first_rows, [2, 2048], strides).unwrap();
    let buffer = rig.to_device(rows.as_literal()).unwrap();
    assert!(rig.from_device(&buffer).unwrap() == rows.as_literal());
    rig.from_device_into(&rig.to_device(&zeros).unwrap(), &mut rows).unwrap();
    put(&mut wanted, &Region::indices(0, [2, 0]), &zeros.as_literal());
    assert!(memory == wanted);
}

fn an_arena_holds_arrays_of_any_type_and_layout(rig: &Rig) {
    let mut arena = rig.allocate_zeroed(&shape("u8[1024]")).unwrap();
    let plan = [
        (4, "f32[3,5]{0,1:T(2,2)}", "f32[3,5]"),
        (101, "s4[7]{0:E(4)}", "s4[7]"),
        (106, "u16[<=9]", "u16[<=9]"),
    ];
    let mut wanted = vec![0; 1024];
    for (offset, device, host) in plan {
        let (region, value) = (Region::at(offset, &shape(device)), sample(host, 1));
        rig.to_device_into(&value, arena.region_mut(&region).unwrap()).unwrap();
        assert_eq!(rig.from_device(arena.region(&region).unwrap()).unwrap(), value);
        let bytes = rig.device_bytes(&rig.holding(device, &value));
        wanted[offset..][..bytes.len()].copy_from_slice(&bytes);
    }
    assert_eq!(rig.device_bytes(&arena), wanted);
    let dynamic = arena.region(&Region::at(106, &shape("u16[<=9]"))).unwrap();
    assert_eq!(rig.current_shape(dynamic).wait().unwrap(), shape("u16[9]"));
}

fn packed_elements_go_by_whole_bytes(rig: &Rig) {
    let mut model = sample("s4[6,8]", 1);
    let mut buffer = rig.to_device(&model).unwrap();
    for region in [Region::indices(0, [5, 1]), Region::slice(1, 2..6)] {
        let value = sample_for(&model, &region, 2);
        rig.to_device_into(&value, buffer.region_mut(&region).unwrap()).unwrap();
        put(&mut model, &region, &value.as_literal());
        assert_eq!(rig.from_device(&buffer).unwrap(), model);
    }
    refused!(buffer.region(&Region::slice(1, 1..5)), Error::Region { cause, .. } if cause.problem == RegionProblem::CutsByte);
}

fn a_strided_region_is_read_in_any_direction(rig: &Rig) {
    let bytes = sample("u8[4096]", 1);
    let buffer = rig.to_device(&bytes).unwrap();
    for (offset, strides) in [(4001, [-100, 3]), (2, [0, 2]), (0, [2, 80]), (6, [40, 2])] {
        let region = Region::strided(offset, &shape("u16[40,20]"), strides);
        let leaf = bufferry::Leaf::new(bytes.slice(&[]).unwrap())
            .with_strides(Strides::new(offset, strides));
        let wanted = Literal::from_leaves(&shape("u16[40,20]"), [leaf]).unwrap();
        let copy = rig.copy(buffer.region(&region).unwrap()).to(rig).unwrap();
        assert!(rig.from_device(&copy).unwrap() == wanted, "{region}");
        assert!(rig.from_device(buffer.region(&region).unwrap()).unwrap() == wanted, "{region}");
    }
}

fn a_reshape_and_a_bitcast_move_nothing(rig: &Rig) {
    let mut buffer =
        rig.to_device(Literal::array(&[1u16, 2, 3, 4, 5, 6], [2, 3]).unwrap()).unwrap();
    let address = buffer.as_view().addresses().next();
    buffer.reshape([3, 2]).unwrap();
    assert_eq!(
        rig.from_device(buffer.region(&Region::slice(1, 1..2)).unwrap())
            .unwrap()
            .to_vec::<u16>(&[])
            .unwrap(),
        [2, 4, 6]
    );
    buffer.bitcast(&shape("u32[3]")).unwrap();
    assert_eq!(
        rig.from_device(&buffer).unwrap().to_vec::<u32>(&[]).unwrap(),
        [0x2_0001, 0x4_0003, 0x6_0005]
    );
    assert_eq!(buffer.as_view().addresses().next(), address);
    refused!(buffer.reshape([4]), Error::Region { .. });
    refused!(buffer.bitcast(&shape("u8[13]")), Error::Region { .. });
    assert_eq!(*buffer.shape(), shape("u32[3]"));
}

fn zeroed_memory_shows_no_earlier_bytes(rig: &Rig) {
    const TREE: &str = "(u8[3], f32[100000], u8[5000], u16[9]{0:S(5)}, token[], u8[<=7])";
    rig.produce("(u8[3], f32[100000], u8[5000])", 0xFF).definition_event().wait().unwrap();
    let buffer = rig.allocate_zeroed(&shape(TREE)).unwrap();
    for leaf in [0, 1, 2, 3, 5] {
        assert!(rig.device_bytes(buffer.view([leaf]).unwrap()).iter().all(|byte| *byte == 0));
    }
    assert!(rig.stats().total(bufferry::Operation::ToDevice).bytes < 1000);
}

fn pages_are_copied_within_their_buffer(rig: &Rig) {
    for layout in LAYOUTS {
        let mut model = sample(HOST, 1);
        let mut buffer = rig.holding(layout, &model);
        let pairs = [
            (Region::slice(0, 0..4), Region::slice(0, 4..8)),
            (Region::indices(0, [3, 3, 20]), Region::indices(0, [9, 0, 1])),
            (
                Region::window([0; 3], [24, 10, 8], [1, 1, 2]),
                Region::window([0, 0, 1], [24, 10, 8], [1, 1, 2]),
            ),
        ];
        for (from, to) in pairs {
            rig.copy_within(&mut buffer, &from, &to).unwrap();
            let value =
                OwnedLiteral::from_literal(&model.as_literal().region(&from).unwrap()).unwrap();
            put(&mut model, &to, &value.as_literal());
            assert!(rig.from_device(&buffer).unwrap() == model, "{layout}, {from}");
        }
    }
}

fn a_prepared_transfer_takes_any_region_of_its_shape(rig: &Rig) {
    let mut buffer = rig.allocate_zeroed(&shape("u8[4,2]")).unwrap();
    let prepared = rig.prepare(&shape("u8[2,2]{0,1}"), &shape("u8[2,2]")).unwrap();
    for (region, first) in [(Region::indices(0, [3, 0]), 1), (Region::slice(0, 1..3), 5)] {
        let (bytes, mut back) = ([first, first + 1, first + 2, first + 3], [0; 4]);
        prepared.to_device_into([&bytes[..]], buffer.region_mut(&region).unwrap()).unwrap();
        prepared.from_device_into(buffer.region(&region).unwrap(), [&mut back[..]]).unwrap();
        assert_eq!(back, bytes);
    }
    assert_eq!(rig.device_bytes(&buffer), [2, 4, 5, 7, 6, 8, 1, 3]);
}

fn a_bad_region_is_named_and_changes_nothing(rig: &Rig) {
    let value = sample("(u8[], f32[8,6])", 1);
    let mut tree = rig.to_device(&value).unwrap();
    let cases = [
        (Region::slice(0, 5..9), "the slice 5..9 of axis 0", "index 8 is out of bounds"),
        (Region::slice(2, 0..1), "of axis 2", "no axis 2"),
        (
            Region::window([0, 1], [2, 3], [1, usize::MAX]),
            "starts [0, 1]",
            "out of bounds for axis 1",
        ),
        (Region::window([0, 0], [1, 1], [1, 0]), "steps [1, 0]", "step of axis 1 is 0"),
        (Region::window([0], [1], [1]), "the window", "each of 2 axes"),
        (Region::indices(0, [1, 8]), "the indices [1, 8]", "index 8 is out of bounds"),
        (Region::indices(0, [4, 1, 4]), "the indices [4, 1, 4]", "index 4 of axis 0 is repeated"),
        (Region::at(2, &shape("f32[2]")), "f32[2]{0} at byte 2", "misaligned"),
        (Region::at(188, &shape("f32[2]")), "at byte 188", "188..196 are out of bounds"),
        (Region::at(usize::MAX, &shape("u8[2]")), "u8[2]", "out of bounds"),
        (Region::strided(0, &shape("u8[2]"), [2]), "byte strides [2]", "can only be read"),
        (Region::reshape([7, 7]), "the reshape to [7, 7]", "49 elements"),
    ];
    for (region, name, cause) in cases {
        let text = refused!(tree.view_mut([1]).unwrap().region(&region), Error::Region { .. });
        assert!(["leaf {1}", name, cause].iter().all(|part| text.contains(part)), "{text}");
    }
    let (rows, column) = (Region::slice(0, 0..4), Region::slice(1, 5..6));
    refused!(tree.region(&rows), Error::Region { cause, .. } if cause.problem == RegionProblem::NotAnArray);
    let text = refused!(
        rig.copy_within(tree.view_mut([1]).unwrap(), &rows, &Region::slice(0, 3..7)),
        Error::Region { .. }
    );
    assert!(text.contains("3..7") && text.contains("overlaps the slice 0..4"), "{text}");
    refused!(tree.view_mut([1]).unwrap().split([&rows, &column]), Error::Region { .. });

    let with_gaps = tree.view([1]).unwrap().region(&column).unwrap();
    refused!(with_gaps.bytes(0..4), Error::Region { .. });
    refused!(with_gaps.export(), Error::InvalidUse(_));
    refused!(
        rig.from_device_into(&with_gaps, &mut LiteralMut::array(&mut [0f32; 8], [8]).unwrap()),
        Error::Mismatch { .. }
    );
    let mut download =
        rig.download(&with_gaps, Destination::from(filled("f32[8,1]", 7)).region(&column));
    assert_eq!(download.take_back(), Some(filled("f32[8,1]", 7)));
    refused!(download.wait(), Error::Literal(_));
    assert_eq!(rig.from_device(&tree).unwrap(), value);

    let mut new = rig.allocate(&shape("f32[8,6]")).unwrap();
    let part = BufferViewMut::from(&mut new).region(&rows).unwrap();
    refused!(rig.to_device_into(filled("f32[4,6]", 0), part), Error::Undefined { .. });
}

super::cases![
    a_region_is_written_and_read_and_its_gaps_stay,
    regions_are_copied_between_layouts_and_devices,
    both_sides_may_be_lists,
    a_list_counts_only_as_far_as_its_axis,
    an_arena_holds_arrays_of_any_type_and_layout,
    packed_elements_go_by_whole_bytes,
    a_strided_region_is_read_in_any_direction,
    a_reshape_and_a_bitcast_move_nothing,
    zeroed_memory_shows_no_earlier_bytes,
    pages_are_copied_within_their_buffer,
    a_prepared_transfer_takes_any_region_of_its_shape,
    a_bad_region_is_named_and_changes_nothing,
];
