//! What passes through the feeds, from and to which managers.

use std::thread;

use bufferry::{
    Device, DeviceOptions, Layout, Leaf, Literal, Platform, Shape, TransferManager,
    TransferOptions, cuda,
};

use crate::program::Program;
use crate::xla::{Code, assert_refused};
use crate::{NAME, attach, attached, attached_with, on_any_driver, pattern, pop, push, row};

#[test]
fn a_tree_passes_through_both_feeds() {
    on_any_driver(|| {
        let (manager, program) = (attached(), Program::new());
        let (matrix, large) = ([1.5f32, 2.0, 3.0, 4.0, 5.0, 6.0], pattern(3 << 20, 1));
        let arrays = [
            Literal::array(&matrix, [2, 3]).unwrap(),
            Literal::array::<i16>(&[], [0, 3]).unwrap(),
            Literal::scalar(&true),
            row(&large),
        ];
        let inner = Literal::tuple(arrays[1..].to_vec()).unwrap();
        let tree = Literal::tuple([arrays[0].clone(), Literal::token(), inner]).unwrap();
        manager.infeed().push(&tree, None).unwrap();

        let results = ["f32[2,3]", "s16[0,3]", "pred[]", "u8[3145728]"].map(|it| program.array(it));
        program.infeed(&results.each_ref()).unwrap();
        assert!(program.read(&results[3]) == large);
        program.outfeed(&results.each_ref()).unwrap();
        program.outfeed(&[&results[0]]).unwrap();
        program.outfeed(&[]).unwrap();
        for wanted in [Literal::tuple(arrays.clone()), Ok(arrays[0].clone()), Literal::tuple([])] {
            assert!(manager.outfeed().pop(None).unwrap() == wanted.unwrap());
        }
    });
}

/// A driver takes a run of 16 uploads or downloads as one batch, whose copies are in no order.
#[test]
fn many_small_arrays_keep_their_places() {
    on_any_driver(|| {
        let (_manager, program) = (attached(), Program::new());
        let values = Vec::from_iter((0..40).map(|seed| pattern(1 + usize::from(seed), seed)));
        let operands = Vec::from_iter(values.iter().map(|value| program.holding(value)));
        let results = Vec::from_iter(values.iter().map(|value| program.row(value.len())));
        program.offload(&Vec::from_iter(&operands)).unwrap();
        program.reload(&Vec::from_iter(&results)).unwrap();
        assert_eq!(Vec::from_iter(results.iter().map(|result| program.read(result))), values);
    });
}

#[test]
fn a_value_in_any_layout_or_memory_arrives_row_major() {
    on_any_driver(|| {
        let program = Program::new();
        let layouts = ["{0,1}", "{1,0:T(2,4)}", "{1,0:S(5)}", "{0,1:S(5)}", "{1,0:S(6)}"];
        for (text, kernels) in layouts.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let shape: Shape = format!("u8[3,5]{text}").parse().unwrap();
            let layout: Layout = shape.as_array().unwrap().layout().clone();
            let options = TransferOptions::default()
                .device_layout(move |_, array| Ok(array.with_layout(layout.clone())?));
            let manager = attached_with(DeviceOptions::default().kernels(kernels), options);
            manager.device().kernels();
            let (value, result) = (pattern(15, 1), program.array("u8[3,5]"));
            manager.infeed().push(Literal::array(&value, [3, 5]).unwrap(), None).unwrap();
            program.infeed(&[&result]).unwrap();
            assert_eq!(program.read(&result), value, "{text}");
            program.outfeed(&[&result]).unwrap();
            assert_eq!(pop(&manager).unwrap(), value, "{text}");
        }
    });
}

#[test]
fn a_dynamic_value_must_have_the_programs_size() {
    on_any_driver(|| {
        let (manager, program) = (attached(), Program::new());
        let leaf = Leaf::new(&[1, 2, 3, 4, 5, 6, 7, 8]).with_dynamic_sizes(&[3]);
        let value = Literal::from_leaves(&"u8[<=8]".parse().unwrap(), [leaf]).unwrap();
        manager.infeed().push(value, None).unwrap();
        assert_refused(program.infeed(&[&program.row(8)]), Code::INVALID_ARGUMENT, "u8[8]");
        let result = program.row(3);
        program.infeed(&[&result]).unwrap();
        assert_eq!(program.read(&result), [1, 2, 3]);
    });
}

#[test]
fn a_value_that_does_not_fit_stays_the_oldest() {
    on_any_driver(|| {
        let (manager, program) = (attached(), Program::new());
        push(&manager, &[1, 2, 3, 4]);
        push(&manager, &[5, 6, 7, 8]);
        // Each has the value's bytes.
        for shape in ["s8[4]", "u8[2,2]", "u32[]"] {
            assert_refused(program.infeed(&[&program.array(shape)]), Code::INVALID_ARGUMENT, shape);
        }
        let result = program.row(4);
        assert_refused(program.infeed(&[]), Code::INVALID_ARGUMENT, "wants 0 arrays");
        program.infeed(&[&result]).unwrap();
        assert_eq!(program.read(&result), [1, 2, 3, 4]);
    });
}

#[test]
fn an_empty_or_full_feed_times_out_and_a_closed_one_ends() {
    on_any_driver(|| {
        let options = TransferOptions::default().feed_capacity(1);
        let (manager, program) = (attached_with(DeviceOptions::default(), options), Program::new());
        let (array, brief) = (program.holding(&[1]), program.timeout_ms(5));
        assert_refused(brief.infeed(&[&array]), Code::DEADLINE_EXCEEDED, "infeed of \"test\"");
        program.outfeed(&[&array]).unwrap();
        program.write(&array, &[2]);
        assert_refused(brief.outfeed(&[&array]), Code::DEADLINE_EXCEEDED, "outfeed of \"test\"");
        manager.infeed().close();
        manager.outfeed().close();
        assert_refused(program.infeed(&[&array]), Code::OUT_OF_RANGE, "closed");
        assert_refused(program.outfeed(&[&array]), Code::OUT_OF_RANGE, "closed");
        assert_eq!(pop(&manager).unwrap(), [1]);
        assert!(pop(&manager).is_err());
    });
}

/// Runs a loop that reuses one array for more values than the queues hold.
fn stream_through(manager: &TransferManager, program: &Program) {
    let values = Vec::from_iter((0..30).map(|seed| pattern(70_000, seed)));
    let array = program.row(70_000);
    thread::scope(|threads| {
        threads.spawn(|| values.iter().for_each(|value| push(manager, value)));
        threads.spawn(|| values.iter().for_each(|value| assert!(pop(manager).unwrap() == *value)));
        for _ in &values {
            program.infeed(&[&array]).unwrap();
            program.offload(&[&array]).unwrap();
        }
        // Twice reversed, so that the stacks' order shows.
        for _ in &values {
            program.reload(&[&array]).unwrap();
            program.key("again").offload(&[&array]).unwrap();
        }
        for _ in &values {
            program.key("again").reload(&[&array]).unwrap();
            program.outfeed(&[&array]).unwrap();
        }
    });
}

#[test]
fn a_loop_streams_through_a_manager_on_its_own_gpu() {
    on_any_driver(|| stream_through(&attached(), &Program::new()));
}

#[test]
fn a_loop_streams_through_a_manager_on_the_host() {
    on_any_driver(|| {
        let manager = TransferManager::new(Device::open(Platform::Host, 0).unwrap());
        stream_through(&attach(NAME, manager), &Program::new());
    });
}

#[test]
fn a_loop_streams_through_a_manager_on_another_gpu() {
    on_any_driver(|| match cuda::device_count().unwrap() {
        1 => println!("there is no other GPU"),
        _ => stream_through(&attached(), &Program::on_gpu(1)),
    });
}

#[test]
fn a_loop_streams_on_the_null_stream() {
    on_any_driver(|| {
        let mut program = Program::new();
        program.use_null_stream();
        stream_through(&attached(), &program);
    });
}
