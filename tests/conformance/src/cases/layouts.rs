//! The device holds exactly the bytes that a layout defines, whatever the host side looks like.

use bufferry::relayout::Plan;
use bufferry::{
    ArrayShape, Layout, Leaf, LeafMut, Literal, LiteralMut, Shape, Strides, Tile, TransferOptions,
};
use fastrand::Rng;

use crate::random;
use crate::rig::Rig;
use crate::support::{sample, shape};

/// Each element's byte on the host, and its slot on the device.
fn places(host: &ArrayShape, strides: &Strides, device: &ArrayShape) -> Vec<(usize, usize)> {
    let plan = Plan::new(host, None, device).unwrap();
    let place = |mut number: usize| {
        let (mut index, mut byte) = (Vec::new(), strides.origin() as isize);
        for (size, stride) in host.dimensions().iter().zip(strides.byte_strides()) {
            index.push(number % size);
            byte += (number % size) as isize * stride;
            number /= size;
        }
        (byte as usize, plan.element_offset(&index).unwrap())
    };
    (0..host.element_count()).map(place).collect()
}

/// Sends seeded host views into seeded layouts and back, and checks both an element at a time.
fn check_seeds(rig: &Rig, seeds: std::ops::Range<u64>, elements: usize) {
    for seed in seeds {
        let seeded = &mut Rng::with_seed(seed);
        let host = random::host_shape(seeded, elements);
        let device = match elements {
            ..1000 => random::tiled_shape(seeded, &host),
            _ => random::practical_shape(seeded, &host),
        };
        let strides =
            if seeded.bool() { random::strides(seeded, &host) } else { Strides::dense(&host) };
        let case = format!("seed {seed}: {host} with {strides:?} to {device}");
        let places = places(&host, &strides, &device);
        let (width, bits) =
            (host.element_type().byte_width(), device.device_element_bits() as usize);
        let len = places.iter().map(|(byte, _)| byte + width).max().unwrap_or(strides.origin());
        let memory = random::elements(seeded, host.element_type(), len);
        let mut target = random::bytes(seeded, len);

        let (mut payload, mut expected) = (vec![0; device.payload_byte_size()], target.clone());
        for (byte, slot) in places {
            let element = &mut expected[byte..][..width];
            element.copy_from_slice(&memory[byte..][..width]);
            if bits < 8 {
                payload[slot * bits / 8] |= element[0] << (slot * bits % 8);
            } else {
                payload[slot * width..][..width].copy_from_slice(element);
            }
        }

        // Whatever the upload leaves unwritten shows as ones.
        let (mut buffer, host) = (rig.produce(&device.to_string(), 0xFF), Shape::from(host));
        let source =
            Literal::from_leaves(&host, [Leaf::new(&memory).with_strides(strides.clone())]);
        rig.to_device_into(source.unwrap(), &mut buffer).unwrap();
        assert!(rig.device_bytes(&buffer) == payload, "{case}");

        // Strides that overlap make no destination.
        let leaf = LeafMut::new(&mut target).with_strides(strides);
        if let Ok(mut destination) = LiteralMut::from_leaves(&host, [leaf]) {
            rig.from_device_into(&buffer, &mut destination).unwrap();
            assert!(target == expected, "{case}");
        }
    }
}

fn random_tiles_and_strides(rig: &Rig) {
    check_seeds(rig, 0..150, 500);
    check_seeds(&rig.with_tiny_staging(), 150..300, 500);
}

fn random_layouts_across_chunks_and_threads(rig: &Rig) {
    check_seeds(
        &rig.with(TransferOptions::default().staging_bytes(64 << 10).threads(3)),
        0..40,
        20_000,
    );
}

fn a_large_transpose(rig: &Rig) {
    let values: Vec<u32> = (0..1100 * 1300).collect();
    let mut buffer = rig.allocate(&shape("u32[1100,1300]{0,1}")).unwrap();
    rig.to_device_into(Literal::array(&values, [1100, 1300]).unwrap(), &mut buffer).unwrap();
    let held = rig.from_device(&buffer).unwrap();
    let transposed = (0..1300).flat_map(|column| (0..1100).map(move |row| row * 1300 + column));
    assert!(held.slice::<u32>(&[]).unwrap().iter().copied().eq(transposed));

    let mut back = vec![0u32; values.len()];
    rig.from_device_into(&buffer, &mut LiteralMut::array(&mut back, [1100, 1300]).unwrap())
        .unwrap();
    assert!(back == values);
}

fn narrow_types_are_packed_even_in_tuples(rig: &Rig) {
    let host = shape("(u4[3], u2[5], u1[9])");
    let leaves: [&[u8]; 3] = [&[1, 2, 3], &[3, 0, 1, 2, 1], &[1, 0, 0, 0, 0, 0, 0, 1, 1]];
    let value = Literal::from_bytes(&host, leaves).unwrap();
    let buffer = rig.to_device(&value).unwrap();
    assert_eq!(buffer.shape(), &shape("(u4[3]{0:E(4)}, u2[5]{0:E(2)}, u1[9]{0:E(1)})"));
    let held = [0, 1, 2].map(|leaf| rig.device_bytes(buffer.view([leaf]).unwrap()));
    assert_eq!(held, [[0x21, 0x03], [0b1001_0011, 0b01], [0x81, 0x01]]);
    assert_eq!(rig.from_device(&buffer).unwrap(), value);
}

fn the_runtime_chooses_the_devices_layout(rig: &Rig) {
    let rig = rig.with(TransferOptions::default().device_layout(|index, array| match index[..] {
        [1] => Ok(array.with_layout(Layout::column_major(2).with_tiles([Tile::new([2, 2])]))?),
        _ => Ok(array.clone()),
    }));
    let value = sample("(f32[3,5], f32[3,5])", 1);
    let buffer = rig.to_device(&value).unwrap();
    assert_eq!(buffer.shape(), &shape("(f32[3,5]{1,0}, f32[3,5]{0,1:T(2,2)})"));
    assert_eq!(&rig.device_shape(value.shape()).unwrap(), buffer.shape());
    assert_eq!(rig.from_device(&buffer).unwrap(), value);
}

super::cases![
    random_tiles_and_strides,
    random_layouts_across_chunks_and_threads,
    a_large_transpose,
    narrow_types_are_packed_even_in_tuples,
    the_runtime_chooses_the_devices_layout,
];
