//! Changes of element type on the way.

use bufferry::PrimitiveType::{BF16, F8E4M3FN, F8E5M2, F16, F32, S32};
use bufferry::relayout::{Plan, Workers};
use bufferry::{Destination, Error, Literal, OwnedLiteral, PrimitiveType, Region, Shape, Source};

use crate::rig::Rig;
use crate::support::{put, refused, sample, shape};

const TYPES: [PrimitiveType; 5] = [F32, F16, BF16, F8E4M3FN, F8E5M2];

/// What the CPU's engine makes of a row-major array. Its own tests hold that to `ml_dtypes`.
fn cast(value: &OwnedLiteral, to: PrimitiveType) -> OwnedLiteral {
    let from = value.shape().as_array().unwrap();
    let mut result = OwnedLiteral::zeroed(&Shape::array(to, from.dimensions()).unwrap()).unwrap();
    let plan = Plan::casting(from, None, result.shape().as_array().unwrap()).unwrap();
    let (source, out) =
        (value.as_literal().leaves()[0].bytes(), result.leaves_mut().next().unwrap());
    plan.encode(source, 0..plan.device_len(), out.into_bytes(), &Workers::serial()).unwrap();
    result
}

fn every_route_casts_to_the_same_bits(rig: &Rig) {
    for (from, to) in TYPES.into_iter().flat_map(|from| TYPES.map(|to| (from, to))) {
        let value = sample(&format!("{from}[260,256]"), 1);
        let (wanted, uncast) = (cast(&value, to), rig.to_device(&value).unwrap());
        let buffers = [
            rig.to_device(Source::from(&value).cast(to)),
            rig.to_device(Source::from(rig.pinned(&value)).cast(to)),
            rig.copy(&uncast).cast(to).to(rig),
        ];
        let pinned = Destination::from(rig.pinned_literal(wanted.shape()).unwrap());
        let downloads =
            [Destination::allocated(), pinned].map(|it| rig.download(&uncast, it.cast(to)).wait());
        let results =
            buffers.map(|buffer| rig.from_device(&buffer.unwrap())).into_iter().chain(downloads);
        for (route, result) in results.enumerate() {
            let result = result.unwrap();
            let [ours, theirs] = [&result, &wanted].map(|it| it.as_literal().leaves()[0].bytes());
            assert!(
                result.shape() == wanted.shape() && ours == theirs,
                "{from} to {to}, route {route}"
            );
        }
    }
}

fn a_cast_goes_with_a_layout_and_a_region(rig: &Rig) {
    let (mut model, window) =
        (sample("bf16[300,200]", 1), Region::window([1, 0], [140, 150], [2, 1]));
    let mut buffer = rig.holding("bf16[300,200]{0,1:T(8,16)}", &model);
    for is_pinned in [false, true] {
        let value = sample("f32[140,150]", 2 + u64::from(is_pinned));
        let source =
            if is_pinned { Source::from(rig.pinned(&value)) } else { Source::from(&value) };
        rig.to_device_into(source.cast(BF16), buffer.region_mut(&window).unwrap()).unwrap();
        put(&mut model, &window, &cast(&value, BF16).as_literal());
        assert!(rig.from_device(&buffer).unwrap() == model);
        let back =
            rig.download(buffer.region(&window).unwrap(), Destination::allocated().cast(F32));
        assert!(back.wait().unwrap() == cast(&cast(&value, BF16), F32));
    }
}

fn a_tree_casts_only_its_floats(rig: &Rig) {
    let value = Literal::tuple([
        Literal::scalar(&1.5f32),
        Literal::scalar(&7i32),
        Literal::scalar(&0.1f32),
    ])
    .unwrap();
    let new = rig.to_device(Source::from(&value).cast(F16)).unwrap();
    assert_eq!(*new.shape(), shape("(f16[], s32[], f16[])"));
    let mut mixed = rig.allocate(&shape("(f16[], s32[], f32[])")).unwrap();
    rig.to_device_into(Source::from(&value).cast(F16), &mut mixed).unwrap();
    let back = rig.download(&mixed, Destination::allocated().cast(F32)).wait().unwrap();
    assert_eq!(back, value);
}

fn a_prepared_transfer_casts_each_way(rig: &Rig) {
    let (host, device) = (shape("f32[2]"), shape("bf16[2]"));
    refused!(rig.prepare(&host, &device), Error::Mismatch { .. });
    let (prepared, mut buffer) =
        (rig.prepare_cast(&host, &device).unwrap(), rig.allocate(&device).unwrap());
    let bytes = |values: [f32; 2]| values.map(f32::to_le_bytes).concat();
    let mut back = [0; 8];
    prepared.to_device_into([&bytes([257.0, 259.0])[..]], &mut buffer).unwrap();
    prepared.from_device_into(&buffer, [&mut back[..]]).unwrap();
    assert_eq!(back[..], bytes([256.0, 260.0]));
}

fn nothing_is_cast_unless_it_is_asked_for(rig: &Rig) {
    let (value, half) = (sample("f32[4]", 1), sample("f16[4]", 2));
    let (source, mut buffer) = (rig.to_device(&value).unwrap(), rig.to_device(&half).unwrap());
    let text = refused!(rig.to_device_into(&value, &mut buffer), Error::Mismatch { .. });
    assert!(["f32[4]", "f16[4]", "cast"].iter().all(|part| text.contains(part)), "{text}");
    refused!(
        rig.to_device_into(Source::from(&value).cast(BF16), &mut buffer),
        Error::Mismatch { .. }
    );
    refused!(rig.copy(&source).over(rig, &mut buffer), Error::Mismatch { .. });
    refused!(rig.download(&buffer, sample("f32[4]", 1)).wait(), Error::Mismatch { .. });
    refused!(rig.to_device(Source::from(&value).cast(S32)), Error::InvalidUse(_));
    refused!(rig.to_device(Source::from(sample("f64[4]", 1)).cast(F32)), Error::InvalidUse(_));
    assert!(rig.from_device(&buffer).unwrap() == half);
}

super::cases![
    every_route_casts_to_the_same_bits,
    a_cast_goes_with_a_layout_and_a_region,
    a_tree_casts_only_its_floats,
    a_prepared_transfer_casts_each_way,
    nothing_is_cast_unless_it_is_asked_for,
];
