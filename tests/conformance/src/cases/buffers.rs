//! Who owns a leaf's memory as buffers are viewed, split, joined and dropped.

use bufferry::{Address, Error, Literal, ShapedBuffer};

use crate::rig::Rig;
use crate::support::{Pause, assert_waiting, eventually, filled, refused, sample, shape, tuple_of};

fn three_pairs() -> String {
    tuple_of(3, "(f32[4], u8[300000])")
}

fn addresses(buffer: &ShapedBuffer) -> Vec<Address> {
    buffer.as_view().addresses().collect()
}

fn in_use(rig: &Rig) -> usize {
    rig.stats().device.memory.in_use
}

fn assigning_over_a_buffer_frees_it(rig: &Rig) {
    let other = rig.neighbour();
    let mut buffer = rig.allocate(&shape(&three_pairs())).unwrap();
    assert!(in_use(rig) > 900_000 && buffer.device() == rig.device());
    buffer = other.allocate(&shape("f32[1]")).unwrap();
    assert!(in_use(rig) == 0 && in_use(&other) > 0);
    drop(Box::new(buffer) as Box<dyn Send>);
    assert_eq!(in_use(&other), 0);
}

fn a_view_has_its_subtrees_shape_and_addresses(rig: &Rig) {
    let buffer = rig.allocate(&shape(&three_pairs())).unwrap();
    let view = buffer.view([1]).unwrap();
    assert_eq!(view.shape(), &shape("(f32[4], u8[300000])"));
    assert_eq!(view.addresses().collect::<Vec<_>>(), addresses(&buffer)[2..4]);
    assert_eq!(view.view([1]).unwrap().addresses().next(), Some(addresses(&buffer)[3]));
}

fn a_subtree_is_taken_out_and_put_back(rig: &Rig) {
    let value = sample(&three_pairs(), 1);
    let mut buffer = rig.to_device(&value).unwrap();
    let before = addresses(&buffer);
    let mut taken = buffer.take([1]).unwrap();
    assert_eq!(addresses(&taken), before[2..4]);
    assert_eq!(addresses(&buffer), [&before[..2], &[Address(0); 2], &before[4..]].concat());
    assert!(rig.from_device(&taken).unwrap() == value.subtree(&[1]).unwrap());
    assert!(rig.from_device(buffer.view([2]).unwrap()).unwrap() == value.subtree(&[2]).unwrap());
    refused!(rig.from_device(&buffer), Error::Taken { index } if index[..] == [1, 0]);
    refused!(rig.to_device_into(&value, &mut buffer), Error::Taken { .. });
    refused!(buffer.take([1, 1]), Error::Taken { .. });

    buffer.swap([1], &mut taken).unwrap();
    assert!(rig.from_device(&buffer).unwrap() == value);
}

fn a_taken_leaf_keeps_its_event_and_outlives_its_tree(rig: &Rig) {
    let pause = Pause::of(&rig.stream);
    let taken = rig.produce(&three_pairs(), 5).take([2, 0]).unwrap();
    assert_waiting(&taken.definition_event());
    pause.release();
    let others = rig.to_device(&sample(&three_pairs(), 1)).unwrap();
    assert_eq!(rig.from_device(&taken).unwrap(), filled("f32[4]", 5));
    drop((taken, others));
    eventually(|| in_use(rig) == 0);
}

fn buffers_join_without_copying(rig: &Rig) {
    let parts = [rig.produce("u8[3]", 1), rig.produce("(u16[], u8[])", 1)];
    let before: Vec<_> = parts.iter().flat_map(addresses).collect();
    let joined = ShapedBuffer::tuple(rig.device(), parts).unwrap();
    assert_eq!(addresses(&joined), before);
    assert_eq!(rig.from_device(&joined).unwrap(), filled("(u8[3], (u16[], u8[]))", 1));
    refused!(ShapedBuffer::tuple(rig.neighbour().device(), [joined]), Error::WrongDevice { .. });
}

fn byte_ranges_are_read_and_written(rig: &Rig) {
    let mut buffer = rig.produce("(u8[], u16[3])", 1);
    let patch = Literal::array(&[7u8, 8], [2]).unwrap();
    rig.to_device_into(&patch, buffer.view_mut([1]).unwrap().bytes(1..3).unwrap()).unwrap();
    let leaf = buffer.view([1]).unwrap();
    assert_eq!(rig.device_bytes(leaf.clone()), [1, 7, 8, 1, 1, 1]);
    assert_eq!(rig.device_bytes(leaf.bytes(2..6).unwrap().bytes(0..2).unwrap()), [8, 1]);
    refused!(leaf.bytes(4..7), Error::Range { len: 6, .. });
    refused!(buffer.as_view().bytes(0..0), Error::Range { .. });

    let mut unwritten = rig.allocate(&shape("u8[4]")).unwrap();
    let part = unwritten.view_mut([]).unwrap().bytes(0..2).unwrap();
    refused!(rig.to_device_into(&patch, part), Error::Undefined { .. });
}

fn a_buffer_prints_its_shape_device_and_addresses(rig: &Rig) {
    let buffer = rig.allocate(&shape("(f32[2], u8[])")).unwrap();
    let (text, second) = (format!("{buffer:?}"), addresses(&buffer)[1].0);
    for part in ["f32[2]".into(), rig.device().to_string(), format!("{second:#x}")] {
        assert!(text.contains(&part), "{text}");
    }
}

super::cases![
    assigning_over_a_buffer_frees_it,
    a_view_has_its_subtrees_shape_and_addresses,
    a_subtree_is_taken_out_and_put_back,
    a_taken_leaf_keeps_its_event_and_outlives_its_tree,
    buffers_join_without_copying,
    byte_ranges_are_read_and_written,
    a_buffer_prints_its_shape_device_and_addresses,
];
