//! Each index keeps its value, whatever the layouts.

use bufferry::{Literal, LiteralMut, OwnedLiteral, Strides};

use crate::rig::*;

const ORDERS: [&str; 6] = ["2,1,0", "2,0,1", "1,2,0", "1,0,2", "0,2,1", "0,1,2"];

fn indices() -> impl Iterator<Item = [usize; 3]> {
    (0..24).map(|position| [position / 12, position / 4 % 3, position % 4])
}

/// Where an index of a 2 x 3 x 4 array lies in a minor-to-major order.
fn place(index: [usize; 3], order: &str) -> usize {
    let axes = order.rsplit(',').map(|axis| axis.parse::<usize>().unwrap());
    axes.fold(0, |place, axis| place * [2, 3, 4][axis] + index[axis])
}

#[test]
fn every_axis_order_survives_transfer_export_and_saving() {
    let (rig, values) = (Rig::new(), (1..=24).collect::<Vec<u8>>());
    let laid_out = |order: &str| {
        let mut memory = vec![0; 24];
        indices().zip(&values).for_each(|(index, &value)| memory[place(index, order)] = value);
        (shape(&format!("u8[2,3,4]{{{order}}}")), memory)
    };
    let dense = ORDERS.map(laid_out);
    let gapped: Vec<u8> = values.iter().flat_map(|&value| [0xFF, value]).collect();
    let sources = dense.iter().map(|(shape, memory)| Literal::from_slice(shape, memory));
    let sources =
        sources.chain([Literal::strided(&gapped, [2, 3, 4], Strides::new(1, [24, 8, 2]))]);
    for source in sources.map(Result::unwrap) {
        for (device_shape, device_bytes) in &dense {
            let mut buffer = rig.allocate(device_shape).unwrap();
            rig.to_device_into(&source, &mut buffer).unwrap();
            let export = buffer.as_view().export().unwrap();
            export.ready().wait().unwrap();
            let start = rig.device().host_view(export.addresses()[0]).unwrap();
            // SAFETY: the export holds these bytes, and they are ready.
            assert_eq!(unsafe { std::slice::from_raw_parts(start, 24) }, device_bytes);
            assert_eq!(export.shape(), device_shape);

            let mut file = Vec::new();
            rig.from_device(&buffer).unwrap().write_to(&mut file).unwrap();
            assert_eq!(
                OwnedLiteral::read_from(&file[..]).unwrap().to_vec::<u8>(&[]).unwrap(),
                values
            );
        }
    }
}

#[test]
fn a_download_takes_its_destinations_layout_and_leaves_the_padding() {
    let rig = Rig::new();
    let buffer = rig.to_device(Literal::array(&[1u8, 2, 3, 4, 5, 6], [2, 3]).unwrap()).unwrap();
    let (mut by_column, mut padded) = ([0u8; 6], [9u8; 11]);
    let destinations = [
        LiteralMut::from_slice(&shape("u8[2,3]{0,1}"), &mut by_column),
        LiteralMut::strided(&mut padded, [2, 3], Strides::new(1, [5, 1])),
    ];
    for destination in destinations {
        rig.from_device_into(&buffer, &mut destination.unwrap()).unwrap();
    }
    assert_eq!((by_column, padded), ([1, 4, 2, 5, 3, 6], [9, 1, 2, 3, 9, 9, 4, 5, 6, 9, 9]));
}
