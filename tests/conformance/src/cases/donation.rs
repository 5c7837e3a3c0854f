//! An output that takes over an input's memory.

use bufferry::Error;

use crate::rig::{Rig, fills};
use crate::support::{Pause, assert_waiting, filled, refused, sample};

const PAIR: &str = "(u8[100], u8[200])";

fn the_output_takes_the_memory_after_its_readers(rig: &Rig) {
    let (mut state, readers_stream) = (rig.produce(PAIR, 1), rig.new_stream());
    let pause = Pause::of(&readers_stream);
    let reader = rig.identity(&readers_stream, &state).unwrap();
    let before: Vec<_> = state.as_view().addresses().collect();

    let mut launch = rig.launch(&rig.stream).unwrap();
    let donated = launch.donate(&mut state).unwrap();
    assert_eq!(donated.addresses(), before);
    rig.enqueue(&rig.stream, &fills(&donated, 2)[1..]);
    // SAFETY: the fill writes only the output, which is not new.
    let next = unsafe { launch.commit() }.unwrap().remove(0);
    refused!(rig.from_device(&state), Error::Taken { .. });
    assert_waiting(&next.definition_event());
    pause.release();

    assert_eq!(rig.from_device(&reader).unwrap(), filled(PAIR, 1));
    assert_eq!(rig.device_bytes(next.view([0]).unwrap()), [1; 100]);
    assert_eq!(rig.device_bytes(next.view([1]).unwrap()), [2; 200]);
}

fn a_leaf_that_others_hold_is_refused(rig: &Rig) {
    let mut state = rig.produce(PAIR, 1);
    let hold = state.view([1]).unwrap().export().unwrap();
    let mut launch = rig.launch(&rig.stream).unwrap();
    refused!(launch.donate(&mut state), Error::Exported { index } if index[..] == [1]);
    launch.donate(state.view_mut([0]).unwrap()).expect("its neighbour in the slab is free");
    drop(hold);
    launch.donate(state.view_mut([1]).unwrap()).unwrap();
}

fn a_launch_cannot_donate_what_it_reads_or_donate_twice(rig: &Rig) {
    let mut state = rig.produce(PAIR, 1);
    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.read(state.view([0]).unwrap()).unwrap();
    let message = refused!(launch.donate(state.view_mut([0]).unwrap()), Error::InvalidUse(_));
    assert!(message.contains("cannot wait for itself"), "{message}");
    launch.donate(state.view_mut([1]).unwrap()).unwrap();
    refused!(launch.donate(state.view_mut([1]).unwrap()), Error::Taken { .. });
    refused!(launch.read(state.view([1]).unwrap()), Error::Taken { .. });
}

fn cancelling_gives_the_donation_back(rig: &Rig) {
    let value = sample(PAIR, 1);
    let mut state = rig.to_device(&value).unwrap();
    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.output(value.shape()).unwrap();
    launch.donate(state.view_mut([1]).unwrap()).unwrap();
    let [mut returned] = launch.cancel().try_into().unwrap();
    state.swap([1], &mut returned).unwrap();
    assert_eq!(rig.from_device(&state).unwrap(), value);
}

fn abandoning_fails_the_donation(rig: &Rig) {
    let mut launch = rig.launch(&rig.stream).unwrap();
    let donated = launch.donate(&mut rig.produce(PAIR, 1)).unwrap();
    let output = launch.take_output(&donated).unwrap();
    drop(launch);
    refused!(rig.from_device(&output), Error::Abandoned);
}

super::cases![
    the_output_takes_the_memory_after_its_readers,
    a_leaf_that_others_hold_is_refused,
    a_launch_cannot_donate_what_it_reads_or_donate_twice,
    cancelling_gives_the_donation_back,
    abandoning_fails_the_donation,
];
