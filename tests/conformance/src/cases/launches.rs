//! The bracket around a kernel, and the index tables that compiled code walks.

use std::thread;

use bufferry::{Address, Error, Launch, Op, Operation};

use crate::rig::{Rig, fills};
use crate::support::{Pause, assert_waiting, filled, refused, sample, settle, shape};

const VALUE: &str = "(u8[100], (f32[0], u16[200000]))";

fn a_chain_of_launches_crosses_streams(rig: &Rig) {
    let (value, streams) = (sample(VALUE, 1), [rig.new_stream(), rig.new_stream()]);
    let mut buffer = rig.to_device(sample(VALUE, 1)).unwrap();
    for stream in streams.iter().cycle().take(40) {
        buffer = rig.identity(stream, &buffer).unwrap();
    }
    assert!(rig.from_device(&buffer).unwrap() == value);
    assert_eq!(rig.stats().launches, 40);
}

fn one_event_defines_all_outputs(rig: &Rig) {
    let pause = Pause::of(&rig.stream);
    let mut launch = rig.launch(&rig.stream).unwrap();
    for (text, byte) in [("u8[3]", 1), (VALUE, 2)] {
        rig.enqueue(&rig.stream, &fills(&launch.output(&shape(text)).unwrap(), byte));
    }
    let event = launch.event().clone();
    assert!(!event.is_recorded());
    // SAFETY: the fills write both outputs.
    let outputs = unsafe { launch.commit() }.unwrap();
    assert!(event.is_recorded());
    outputs.iter().for_each(|output| assert_waiting(&output.definition_event()));
    pause.release();
    event.wait().unwrap();
    assert!(outputs.iter().all(|output| output.definition_event().status().is_some()));
    assert_eq!(rig.from_device(&outputs[0]).unwrap(), filled("u8[3]", 1));
    assert!(rig.from_device(&outputs[1]).unwrap() == filled(VALUE, 2));
}

fn an_open_launch_guards_its_inputs_and_promises_its_outputs(rig: &Rig) {
    let mut input = rig.produce("u8[9]", 1);
    let mut launch = rig.launch(&rig.stream).unwrap();
    let (from, to) = (launch.read(&input).unwrap(), launch.output(input.shape()).unwrap());
    let output = launch.take_output(&to).unwrap();
    let download = rig.from_device_async(&output);
    assert_waiting(rig.to_device_into(&filled("u8[9]", 2), &mut input).unwrap().event());
    assert_waiting(download.event());
    refused!(launch.read(&output), Error::InvalidUse(_));

    rig.enqueue(&rig.stream, &crate::rig::copies(&from, &to));
    // SAFETY: the copy reads the input and writes all of the output.
    assert!(unsafe { launch.commit() }.unwrap().is_empty());
    assert_eq!(download.wait().unwrap(), filled("u8[9]", 1));
    assert_eq!(rig.from_device(&input).unwrap(), filled("u8[9]", 2));
}

fn a_promised_input_can_be_awaited(rig: &Rig) {
    let (input, mut producer) = rig.promise(&shape("u8[9]")).unwrap();
    let message = refused!(rig.identity(&rig.stream, &input), Error::NotRecorded { .. });
    assert!(message.contains("promised buffer"), "{message}");
    thread::spawn(move || {
        settle();
        producer.fill([], filled("u8[9]", 1))
    });
    input.definition_event().wait_recorded(None).unwrap();
    let output = rig.identity(&rig.stream, &input).unwrap();
    assert_eq!(rig.from_device(&output).unwrap(), filled("u8[9]", 1));
}

fn an_abandoned_or_failed_launch_fails_only_its_outputs(rig: &Rig) {
    let input = rig.produce("u8[9]", 1);
    let outcome = |end: fn(Launch)| {
        let mut launch = rig.launch(&rig.stream).unwrap();
        launch.read(&input).unwrap();
        let output = launch.output(input.shape()).unwrap();
        let download = rig.from_device_async(&launch.take_output(&output).unwrap());
        end(launch);
        download.wait()
    };
    refused!(outcome(drop), Error::Abandoned);
    let message = refused!(outcome(|launch| launch.fail("no such kernel")), Error::Producer(_));
    assert!(message.contains("no such kernel"), "{message}");
    assert_eq!(rig.from_device(&input).unwrap(), filled("u8[9]", 1));
}

fn a_closure_is_a_kernel_on_the_host_alone(rig: &Rig) {
    let input = rig.produce("(u8[2], u8[2])", 3);
    let run = |kernel: fn(&[&[u8]], &mut [&mut [u8]])| {
        let mut launch = rig.launch(&rig.new_stream())?;
        launch.read(&input)?;
        launch.output(&shape("u8[2]"))?;
        rig.from_device(&launch.run(kernel)?[0])
    };
    let sum = run(|inputs, outputs| outputs[0].fill(inputs[0][0] + inputs[1][1]));
    if rig.backend.host_view(input.as_view().addresses().next().unwrap()).is_none() {
        refused!(sum, Error::InvalidUse(_));
        return;
    }
    assert_eq!(sum.unwrap(), filled("u8[2]", 6));
    let panicked = run(|_, _| std::panic::resume_unwind(Box::new("out of cheese")));
    assert!(refused!(panicked, Error::Kernel { .. }).contains("out of cheese"));
}

/// Reads device memory as a kernel would.
fn peek(rig: &Rig, address: Address, entries: usize) -> Vec<Address> {
    let mut launch = rig.launch(&rig.stream).unwrap();
    let output = launch.output(&shape(&format!("u64[{entries}]"))).unwrap();
    rig.enqueue(&rig.stream, &[Op::Copy { from: address, to: output.address(), len: 8 * entries }]);
    // SAFETY: the copy writes all of the output, and the caller's launch keeps the table alive.
    let table = rig.from_device(&unsafe { launch.commit() }.unwrap()[0]).unwrap();
    table.to_vec(&[]).unwrap().into_iter().map(Address).collect()
}

fn compiled_code_walks_a_tuple_from_its_root(rig: &Rig) {
    let buffer = rig.produce("(u8[3], (f32[0], u16[5], ()), token[])", 1);
    let mut launch = rig.launch(&rig.stream).unwrap();
    let (whole, array) = (launch.read(&buffer).unwrap(), buffer.view([0]).unwrap());
    let (leaves, null) = (whole.addresses(), Address(0));
    let root = peek(rig, launch.root_address(&whole).unwrap(), 3);
    assert_eq!([root[0], root[2]], [leaves[0], null]);
    assert_eq!(peek(rig, root[1], 3), [null, leaves[2], null]);

    for (part, address) in [(buffer.view([1]).unwrap(), root[1]), (array, leaves[0])] {
        let part = launch.read(part).unwrap();
        assert_eq!(launch.root_address(&part).unwrap(), address);
    }
}

fn tables_are_written_on_request_and_once(rig: &Rig) {
    let mut buffer = rig.produce("(u8[3], u8[4])", 1);
    let uploads = || rig.stats().total(Operation::ToDevice).copies;
    let table = |buffer: &bufferry::ShapedBuffer| {
        let mut launch = rig.launch(&rig.stream).unwrap();
        let input = launch.read(buffer).unwrap();
        assert_eq!(peek(rig, launch.root_address(&input).unwrap(), 2), input.addresses());
    };
    rig.identity(&rig.stream, &buffer).unwrap();
    assert_eq!(uploads(), 0);
    table(&buffer);
    table(&buffer);
    assert_eq!(uploads(), 1);
    buffer.swap([1], &mut rig.produce("u8[4]", 2)).unwrap();
    table(&buffer);
    assert_eq!(uploads(), 2);
}

super::cases![
    a_chain_of_launches_crosses_streams,
    one_event_defines_all_outputs,
    an_open_launch_guards_its_inputs_and_promises_its_outputs,
    a_promised_input_can_be_awaited,
    an_abandoned_or_failed_launch_fails_only_its_outputs,
    a_closure_is_a_kernel_on_the_host_alone,
    compiled_code_walks_a_tuple_from_its_root,
    tables_are_written_on_request_and_once,
];
