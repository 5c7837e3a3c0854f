//! The shape of a transfer's work on CUDA: the threads that it wakes, and what it allocates and asks.

#![cfg(target_os = "linux")]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use bufferry::{
    Device, Literal, LiteralMut, Operation, Priority, StreamPolicy, TransferManager,
    TransferOptions,
};
use bufferry_tests::heap::Heap;
use memmap2::MmapMut;
use stand_in::StandIn;

const MIB: usize = 1 << 20;

#[global_allocator]
static HEAP: Heap = Heap;

fn manager(options: TransferOptions) -> TransferManager {
    TransferManager::with_options(Device::open_default().unwrap(), options).unwrap()
}

fn row(bytes: &[u8]) -> Literal<'_> {
    Literal::array(bytes, [bytes.len()]).unwrap()
}

fn row_mut(bytes: &mut [u8]) -> LiteralMut<'_> {
    let len = bytes.len();
    LiteralMut::array(bytes, [len]).unwrap()
}

/// The names of the library's threads, and whether each is asleep.
fn threads() -> Vec<(String, bool)> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let stats =
        tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("stat")).ok());
    let parse = |stat: String| {
        let (name, rest) = stat.split_once("(bufferry-")?.1.split_once(") ")?;
        Some((name.to_owned(), rest.starts_with('S')))
    };
    stats.filter_map(parse).collect()
}

#[track_caller]
fn eventually(done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "the condition never came true");
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_large_transfer_wakes_each_of_its_lanes_once() {
    StandIn::new().free_bus().rerun(|| {
        let (manager, mut data) =
            (manager(TransferOptions::default().threads(8)), vec![1; 256 * MIB]);
        let mut buffer = manager.to_device(row(&data)).unwrap();
        manager.from_device_into(&buffer, &mut row_mut(&mut data)).unwrap();
        for operation in [Operation::ToDevice, Operation::FromDevice] {
            eventually(|| threads().iter().all(|(_, is_asleep)| *is_asleep));
            let before = manager.stats();
            match operation {
                Operation::ToDevice => {
                    manager.to_device_into(row(&data), &mut buffer).unwrap().wait()
                }
                _ => manager.from_device_into(&buffer, &mut row_mut(&mut data)),
            }
            .unwrap();
            let after = manager.stats();
            let chunks = after.total(operation).copies - before.total(operation).copies;
            // The caller is the eighth.
            assert_eq!((after.lanes_woken - before.lanes_woken, chunks), (7, 256), "{operation}");
        }
        assert!(!threads().iter().any(|(name, _)| name.starts_with("copy")), "{:?}", threads());
    });
}

/// A page that stops the thread which touches it, as a file on a slow disk would.
mod trap {
    use super::*;

    static PAGE: AtomicUsize = AtomicUsize::new(0);
    static IS_SET: AtomicBool = AtomicBool::new(false);
    pub static CAUGHT: AtomicUsize = AtomicUsize::new(0);

    fn protect(protection: i32) {
        let page = std::ptr::without_provenance_mut(PAGE.load(SeqCst));
        // SAFETY: the page is in a mapping of the test's.
        assert_eq!(unsafe { libc::mprotect(page, 1, protection) }, 0);
    }

    pub fn set(page: &u8) {
        extern "C" fn wait(_: i32) {
            CAUGHT.fetch_add(1, SeqCst);
            while IS_SET.load(SeqCst) {
                thread::sleep(Duration::from_millis(1));
            }
        }
        PAGE.store(std::ptr::from_ref(page).addr(), SeqCst);
        CAUGHT.store(0, SeqCst);
        IS_SET.store(true, SeqCst);
        // SAFETY: the handler only sleeps, and the access that it interrupted is then tried again.
        unsafe { libc::signal(libc::SIGSEGV, wait as *const () as libc::sighandler_t) };
        protect(libc::PROT_NONE);
    }

    pub fn release() {
        protect(libc::PROT_READ | libc::PROT_WRITE);
        IS_SET.store(false, SeqCst);
    }
}

#[test]
fn a_stalled_lane_stops_no_other() {
    StandIn::new().rerun(|| {
        // Four times as many chunks as may be in flight.
        let (chunk, chunks) = (64 << 10, 64);
        let options =
            TransferOptions::default().threads(8).chunk_bytes(chunk).staging_bytes(64 * chunk);
        let manager = manager(options);
        let mut expected = vec![0; chunk * chunks];
        fastrand::Rng::with_seed(1).fill(&mut expected);
        let mut memory = MmapMut::map_anon(expected.len()).unwrap();
        let mut buffer = manager.allocate(row(&expected).shape()).unwrap();
        // The caller's own lane is likely to take the first chunk, and a helper a later one.
        for stalled in [0, 5, 40] {
            let while_stalled = |transfer: &mut (dyn FnMut() + Send)| {
                stand_in::reset_counters();
                thread::scope(|threads| {
                    let transfer = threads.spawn(transfer);
                    eventually(|| {
                        trap::CAUGHT.load(SeqCst) == 1
                            && stand_in::counters().copies >= chunks as u64 - 1
                    });
                    assert!(!transfer.is_finished());
                    trap::release();
                });
            };
            memory.copy_from_slice(&expected);
            trap::set(&memory[stalled * chunk]);
            while_stalled(&mut || {
                manager.to_device_into(row(&memory), &mut buffer).unwrap().wait().unwrap()
            });
            memory.fill(0);
            trap::set(&memory[stalled * chunk]);
            while_stalled(&mut || {
                manager.from_device_into(&buffer, &mut row_mut(&mut memory)).unwrap()
            });
            assert!(*memory == *expected);
        }
    });
}

#[test]
fn a_warm_small_transfer_allocates_nothing_and_starts_no_thread() {
    StandIn::new().free_bus().rerun(|| {
        let (manager, word, mut back) =
            (manager(TransferOptions::default()), row(&[1, 2, 3, 4]), [0; 4]);
        let (mut buffer, mut other) = (manager.to_device(&word).unwrap(), [0; 4]);
        let (mut to, prepared) =
            (row_mut(&mut back), manager.prepare(word.shape(), word.shape()).unwrap());
        let mut allocations = || {
            let before = HEAP.allocations();
            for _ in 0..1000 {
                manager.to_device_into(&word, &mut buffer).unwrap().wait().unwrap();
                manager.from_device_into(&buffer, &mut to).unwrap();
                // These two are not waited for in between.
                prepared.to_device_into([&other[..]], &mut buffer).unwrap();
                prepared.from_device_into(&buffer, [&mut other[..]]).unwrap();
            }
            HEAP.allocations() - before
        };
        assert!(allocations() > 0, "the first ones fill the pools");
        assert_eq!(allocations(), 0);
        manager.from_device_async(&buffer).wait().unwrap();
        assert_eq!(threads(), []);
    });
}

#[test]
fn a_small_transfer_is_one_copy_and_one_event() {
    StandIn::new().rerun(|| {
        let manager = manager(TransferOptions::default());
        let buffer = manager.to_device(row(&[1, 2, 3, 4])).unwrap();
        assert_eq!(manager.from_device_async(&buffer).wait().unwrap(), row(&[1, 2, 3, 4]));
        let counters = stand_in::counters();
        assert_eq!((counters.copies, counters.calls("cuEventRecord")), (2, 2));
    });
}

#[test]
fn a_waiter_asks_only_about_its_own_event() {
    StandIn::new().rerun(|| {
        let device = Device::open_default().unwrap();
        let stream = device.create_stream(Priority::Default).unwrap();
        let options = TransferOptions::default().stream_policy(StreamPolicy::Merged(stream));
        let manager = TransferManager::with_options(device, options).unwrap();
        let (small, large) = ([7; 4], vec![8; MIB]);
        let buffers =
            [&small[..], &small, &small, &large].map(|data| manager.to_device(row(data)).unwrap());
        eventually(|| stand_in::counters().live.copies == 0);
        stand_in::settle();
        stand_in::reset_counters();
        buffers.iter().rev().for_each(|buffer| buffer.definition_event().wait().unwrap());
        assert_eq!(stand_in::counters().calls("cuEventQuery"), 1);
    });
}

#[test]
fn one_lanes_chunks_overlap_and_survive_a_late_or_refused_copy() {
    StandIn::new().rerun(|| {
        let (manager, mut data) = (manager(TransferOptions::default()), vec![0; MIB + 1]);
        fastrand::Rng::with_seed(1).fill(&mut data);
        let hold = stand_in::hold();
        let mut buffer = manager.to_device(row(&data)).unwrap();
        assert_eq!(stand_in::counters().live.copies, 5);
        thread::scope(|threads| {
            let download = threads.spawn(|| manager.from_device(&buffer).unwrap());
            eventually(|| manager.waits().len() == 1);
            drop(hold);
            assert!(download.join().unwrap() == row(&data));
        });
        for nth in 1..=5 {
            stand_in::fail("cuMemcpyDtoHAsync_v2", nth, stand_in::code::INVALID_VALUE);
            assert!(manager.from_device(&buffer).is_err());
            stand_in::fail("cuMemcpyHtoDAsync_v2", nth, stand_in::code::INVALID_VALUE);
            assert!(manager.to_device_into(row(&data), &mut buffer).unwrap().wait().is_err());
            assert!(manager.from_device(&buffer).is_err());
            data.rotate_left(1);
            manager.to_device_into(row(&data), &mut buffer).unwrap();
            assert!(manager.from_device(&buffer).unwrap() == row(&data));
        }
    });
}
