//! Parts of literals, against a model that lists where each element lies.

use std::ptr::NonNull;

use bufferry_literal::{
    Leaf, LeafError, LeafMut, Literal, LiteralError, LiteralMut, OwnedLiteral, Strides,
};
use bufferry_shape::{Region, RegionProblem};
use fastrand::Rng;

use crate::{cause, counting, shape};

/// An array of `u16`: its dimensions, and the place of each element in row-major order.
struct Model {
    sizes: Vec<usize>,
    places: Vec<usize>,
}

impl Model {
    /// An array in any dimension order with any gaps and reversals, and the elements of its memory.
    fn draw(rng: &mut Rng) -> (Self, Strides, usize) {
        let sizes: Vec<usize> = (0..rng.usize(1..5)).map(|_| rng.usize(1..7)).collect();
        let (mut order, is_plain) = (Vec::from_iter((0..sizes.len()).rev()), rng.bool());
        if !is_plain {
            rng.shuffle(&mut order);
        }
        let (mut strides, mut origin, mut len) = (vec![0; sizes.len()], 0, 1);
        for axis in order {
            let stride = len + if is_plain { 0 } else { rng.usize(..3) };
            len += stride * (sizes[axis] - 1);
            strides[axis] = 2 * stride as isize;
            if !is_plain && rng.bool() {
                origin += stride * (sizes[axis] - 1);
                strides[axis] *= -1;
            }
        }
        let mut places = vec![origin];
        for (&size, stride) in sizes.iter().zip(&strides) {
            let row =
                |at: usize| (0..size as isize).map(move |i| at.strict_add_signed(i * stride / 2));
            places = places.into_iter().flat_map(row).collect();
        }
        (Self { sizes, places }, Strides::new(2 * origin, strides), len)
    }

    fn take(&mut self, axis: usize, indices: &[usize]) {
        let inner: usize = self.sizes[axis + 1..].iter().product();
        let planes = self.places.chunks((inner * self.sizes[axis]).max(1));
        let rows =
            planes.flat_map(|plane| indices.iter().map(move |i| &plane[i * inner..][..inner]));
        self.places = rows.flatten().copied().collect();
        self.sizes[axis] = indices.len();
    }

    /// Takes a slice, a window or a list.
    fn take_any(&mut self, rng: &mut Rng, may_repeat: bool) -> Region {
        let axis = rng.usize(..self.sizes.len());
        let size = self.sizes[axis];
        match rng.usize(..4) {
            0 => {
                let start = rng.usize(..=size / 2);
                let range = start..rng.usize(size / 2..=size);
                self.take(axis, &Vec::from_iter(range.clone()));
                Region::slice(axis, range)
            }
            1 => {
                let (mut starts, mut steps) = (Vec::new(), Vec::new());
                for axis in 0..self.sizes.len() {
                    let (start, step) = (rng.usize(..=self.sizes[axis] / 2), rng.usize(1..3));
                    self.take(axis, &Vec::from_iter((start..self.sizes[axis]).step_by(step)));
                    starts.push(start);
                    steps.push(step);
                }
                Region::window(starts, &self.sizes, steps)
            }
            _ => {
                let copies = if may_repeat { 2 } else { 1 };
                let mut indices = Vec::from_iter((0..size * copies).map(|index| index % size));
                rng.shuffle(&mut indices);
                indices.truncate(rng.usize(indices.len() / 2..=indices.len()));
                self.take(axis, &indices);
                Region::indices(axis, indices)
            }
        }
    }
}

#[test]
fn regions_of_regions_read_what_the_model_does() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let (mut model, strides, len) = Model::draw(rng);
        let memory = Vec::from_iter(0..len as u16);
        let mut part = Literal::strided(&memory, &model.sizes, strides).unwrap();
        for _ in 0..rng.usize(1..4) {
            part = part.region(&model.take_any(rng, true)).unwrap();
        }
        let values = Vec::from_iter(model.places.iter().map(|&place| place as u16));
        let expected = Literal::array(&values, &model.sizes).unwrap();
        assert_eq!(part.to_vec::<u16>(&[]).unwrap(), values, "seed {seed}");
        assert_eq!(part, expected, "seed {seed}");
        assert_eq!(format!("{part:#}"), format!("{expected:#}"), "seed {seed}");
        assert_eq!(OwnedLiteral::from_literal(&part).unwrap(), expected, "seed {seed}");
        check_stored_forms(&part, &expected);

        let (leaf, places) = (&part.leaves()[0], &model.places);
        let is_dense = places.windows(2).all(|pair| pair[0] + 1 == pair[1]);
        assert_eq!(leaf.strides().is_none(), is_dense, "seed {seed}");
        if let Some((&lowest, &highest)) = places.iter().min().zip(places.iter().max()) {
            let span: &[u8] = bytemuck::cast_slice(&memory[lowest..=highest]);
            assert!(std::ptr::eq(leaf.bytes(), span), "seed {seed}");
        }
        Literal::from_leaves(part.shape(), [leaf.clone()]).unwrap();
    }
}

#[cfg_attr(
    not(any(feature = "file", feature = "proto", feature = "serde")),
    expect(unused_variables)
)]
fn check_stored_forms(part: &Literal<'_>, dense: &Literal<'_>) {
    #[cfg(feature = "file")]
    {
        let [mut left, mut right] = [Vec::new(), Vec::new()];
        part.write_to(&mut left).and(dense.write_to(&mut right)).unwrap();
        assert_eq!(left, right);
    }
    #[cfg(feature = "proto")]
    assert_eq!(part.to_proto().unwrap(), dense.to_proto().unwrap());
    #[cfg(feature = "serde")]
    assert_eq!(serde_json::to_string(part).unwrap(), serde_json::to_string(dense).unwrap());
}

#[test]
fn regions_of_regions_write_their_elements_and_no_gap() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let (mut model, strides, len) = Model::draw(rng);
        let (mut memory, mut expected) = (vec![u16::MAX; len], vec![u16::MAX; len]);
        let mut part = LiteralMut::strided(&mut memory, &model.sizes, strides).unwrap();
        for _ in 0..rng.usize(1..4) {
            part = part.region(&model.take_any(rng, false)).unwrap();
        }
        let mut values = Vec::from_iter(1..=model.places.len() as u16);
        if rng.bool() {
            part.fill_zeros();
            values.fill(0);
        } else {
            part.copy_from(&Literal::array(&values, &model.sizes).unwrap()).unwrap();
        }
        if let Some(last) = values.last_mut() {
            *last = 7777;
            part.set(&[], &Vec::from_iter(model.sizes.iter().map(|size| size - 1)), *last).unwrap();
        }
        model.places.iter().zip(values).for_each(|(&place, value)| expected[place] = value);
        assert_eq!(memory, expected, "seed {seed}");
    }
}

#[test]
fn equal_windows_have_equal_strides_wherever_they_lie() {
    let whole = counting(&shape("f32[8,6]{0,1}"));
    let [left, right] = [[0, 0], [3, 2]]
        .map(|starts| whole.as_literal().region(&Region::window(starts, [2, 2], [2, 3])).unwrap());
    assert_eq!(left.shape(), &shape("f32[2,2]{0,1}"));
    assert_eq!(left.leaves()[0].strides(), Some(&Strides::new(0, [8, 96])));
    assert_eq!(left.leaves()[0].strides(), right.leaves()[0].strides());
}

#[test]
fn bytes_take_another_meaning() {
    let whole = counting(&shape("u8[4,4]"));
    let rows = whole.as_literal().region(&Region::slice(0, 1..3)).unwrap();
    for (region, text) in [
        (Region::at(2, &shape("u8[2,2]{0,1:S(1)}")), "u8[2,2] { { 6, 8 }, { 7, 9 } }"),
        (Region::at(6, &shape("u16[]")), "u16[] 2826"),
        (Region::at(8, &shape("f64[0]")), "f64[0] {}"),
        (Region::reshape([8]), "u8[8] {4, 5, 6, 7, 8, 9, 10, 11}"),
        (Region::bitcast(&shape("u16[4]")), "u16[4] {1284, 1798, 2312, 2826}"),
        (Region::strided(7, &shape("u8[2,2]"), [0, -3]), "u8[2,2] { { 11, 8 }, { 11, 8 } }"),
    ] {
        assert_eq!(rows.region(&region).unwrap().display().one_line().to_string(), text);
    }

    let mut arena = [0u8; 6];
    let whole = LiteralMut::array(&mut arena, [6]).unwrap();
    whole.region(&Region::at(2, &shape("s16[]"))).unwrap().set(&[], &[], -2i16).unwrap();
    assert_eq!(arena, [0, 0, 254, 255, 0, 0]);
}

#[track_caller]
fn problem<T: std::fmt::Debug>(result: Result<T, LiteralError>) -> RegionProblem {
    match result {
        Err(LiteralError::Region(error)) => error.problem,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_region_that_does_not_fit_is_refused_by_name() {
    use RegionProblem::{Dynamic, LayoutAttributes, Misaligned, NotAnArray, NotContiguous};
    let at = |offset, text| Region::at(offset, &shape(text));
    for (whole, region, expected) in [
        ("u8[16]", at(2, "f32[2]"), Misaligned { offset: 2, width: 4 }),
        ("u8[16]", at(0, "f32[<=2]"), Dynamic),
        ("u8[<=16]", at(0, "f32[2]"), Dynamic),
        ("u8[<=16]", Region::slice(0, 0..1), Dynamic),
        ("u8[16]", at(0, "u8[3]{0:T(2)}"), LayoutAttributes),
        ("u8[16]", Region::bitcast(&shape("s4[16]{0:E(4)}")), LayoutAttributes),
        ("(u8[16])", Region::reshape([4, 4]), NotAnArray),
    ] {
        assert_eq!(problem(counting(&shape(whole)).as_literal().region(&region)), expected);
    }

    let mut whole = counting(&shape("u8[4,4]"));
    let columns = whole.as_literal().region(&Region::slice(1, 0..2)).unwrap();
    assert_eq!(problem(columns.region(&Region::reshape([8]))), NotContiguous);
    assert_eq!(
        columns.region(&Region::indices(1, [2])).unwrap_err().to_string(),
        "cannot take the indices [2] of axis 1 from u8[4,2]{1,0}: \
         index 2 is out of bounds for axis 1, whose size is 2"
    );
    assert_eq!(
        problem(whole.as_literal_mut().region(&Region::indices(1, [3, 0, 3]))),
        RegionProblem::RepeatedIndex { axis: 1, index: 3 }
    );
    let strided = Region::strided(0, &shape("u8[2]"), [1]);
    assert_eq!(problem(whole.as_literal_mut().region(&strided)), RegionProblem::ReadOnly);
}

#[test]
fn lists_are_checked_when_another_leaf_takes_their_strides() {
    let part = Literal::array(&[0u8; 4], [4]).unwrap().region(&Region::indices(0, [3, 0, 3]));
    let strides = part.unwrap().leaves()[0].strides().unwrap().clone();
    assert_eq!(
        Literal::strided(&[1u8, 2, 3, 4], [2], strides.clone()).unwrap().to_vec(&[]),
        Ok(vec![4u8, 1])
    );
    assert_eq!(
        cause(Literal::strided(&[0u8; 4], [4], strides.clone())),
        LeafError::IndexCount { dimension: 0, expected: 4, given: 3 }
    );
    assert_eq!(
        cause(Literal::strided(&[0u8; 3], [3], strides.clone())),
        LeafError::StridesOutOfBounds { start: 0, end: 4, length: 3 }
    );
    assert!(LiteralMut::strided(&mut [0u8; 4], [2], strides.clone()).is_ok());
    assert_eq!(
        cause(LiteralMut::strided(&mut [0u8; 4], [3], strides)),
        LeafError::OverlappingStrides
    );
}

#[test]
fn only_listed_elements_have_their_values_checked() {
    let whole = Literal::from_leaves(&shape("u4[4]"), [Leaf::new(&[1, 99, 3, 4])]).unwrap();
    let check = |indices: [usize; 3]| {
        let part = whole.region(&Region::indices(0, indices)).unwrap();
        part.leaves()[0].check_values(part.shape().as_array().unwrap())
    };
    assert_eq!(check([3, 0, 2]), Ok(()));
    assert_eq!(
        check([3, 0, 1]).unwrap_err().to_string(),
        "element [2] is 99, which does not fit u4"
    );
}

#[test]
fn threads_write_interleaved_columns_at_once() {
    let mut memory = [9u8; 3 * 64];
    let (bytes, whole) = (NonNull::from(&mut memory[..]), shape("u8[64,3]"));
    let [mut left, mut right] = [0, 2].map(|column| {
        // SAFETY: each literal is at once cut down to a column of its own, which is only copied to.
        let whole = LiteralMut::from_leaves(&whole, [unsafe { LeafMut::from_raw(bytes) }]);
        whole.unwrap().region(&Region::slice(1, column..column + 1)).unwrap()
    });
    std::thread::scope(|scope| {
        scope.spawn(|| left.fill_zeros());
        right.copy_from(&Literal::array(&[1u8; 64], [64, 1]).unwrap()).unwrap();
    });
    assert_eq!(memory, [[0, 9, 1]; 64].as_flattened());
}

#[test]
fn zeros_fill_every_leaf_and_leave_its_sizes() {
    let mut tree = counting(&shape("(s16[<=3], token[], f32[2,0], u8[2])"));
    tree.set_sizes(&[0], &[2]).unwrap();
    tree.as_literal_mut().fill_zeros();
    assert!(tree.leaves().flat_map(|leaf| leaf.bytes()).all(|&byte| byte == 0));
    assert_eq!(tree.sizes(&[0]), Ok(vec![2]));
}
