//! A warm pool lends and takes back small blocks without the heap.

#![cfg(not(loom))]

use std::sync::mpsc;

use bufferry_backend::{Device, Event, Frontier, MemoryKind, Platform, Priority};

#[test]
fn a_loop_of_blocks_that_are_dropped_while_busy_allocates_nothing() {
    let device = Device::open(Platform::Host, 0).unwrap();
    let stream = device.create_stream(Priority::Default).unwrap();
    let pool = device.memory(MemoryKind::Device);
    let round = || {
        // The work has stopped, but nobody has asked yet.
        let (hold, (done, has_run)) = (stream.hold().unwrap(), mpsc::channel());
        let events: Vec<Event> = (0..28).map(|_| stream.record().unwrap()).collect();
        stream.run_on_host(&Frontier::default(), move || done.send(()).unwrap()).unwrap();
        hold.release();
        has_run.recv().unwrap();
        assert!(!events[0].is_reached());

        let lend = |event| pool.allocate(4).unwrap().note_use(event);
        allocation_counter::measure(|| events.iter().for_each(lend)).count_total
    };
    assert_eq!([(); 16].map(|()| round())[8..], [0; 8]);
}
