//! A group of devices: what each gets of an array, that they all work at once, and what they share.

#[expect(dead_code, reason = "the fault tests use the rest")]
#[path = "faults/rig.rs"]
mod rig;

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use bufferry::testing::{Call, TestBackend};
use bufferry::{
    ArrayShape, Device, DeviceGroup, DeviceOptions, Error, FaultKind, Layout, Literal, LiteralMut,
    Operation, OwnedLiteral, Platform, PrimitiveType, Region, Released, Route, ShapedBuffer,
    Sharding, Source, TransferOptions, bf16,
};

use self::rig::{KIB, PATIENCE, Watchdog, eventually, pattern, settle, shape, tiny_staging};

const ROWS: Sharding = Sharding::Split(0);
const COLUMNS: Sharding = Sharding::Split(1);

fn hosts(count: usize) -> Vec<Device> {
    (0..count).map(|ordinal| Device::open(Platform::Host, ordinal).unwrap()).collect()
}

/// A group of devices that can be held, failed and counted.
struct Discrete {
    backends: Vec<Arc<TestBackend>>,
    group: DeviceGroup,
    _watchdog: Watchdog,
}

impl Discrete {
    fn new(count: usize, options: TransferOptions) -> Self {
        Self::over((0..count).map(TestBackend::discrete_host), options)
    }

    fn over(backends: impl Iterator<Item = TestBackend>, options: TransferOptions) -> Self {
        let backends: Vec<_> = backends.map(Arc::new).collect();
        let devices = backends.iter().map(|it| Device::new(it.clone(), DeviceOptions::default()));
        let group = DeviceGroup::with_options(devices, options).unwrap();
        Self { backends, group, _watchdog: Watchdog::new("") }
    }
}

/// Bytes in rows of 384, which three devices split evenly.
fn matrix(bytes: &[u8]) -> Literal<'_> {
    Literal::array(bytes, [bytes.len() / 384, 384]).unwrap()
}

fn matrix_mut(bytes: &mut [u8]) -> LiteralMut<'_> {
    let rows = bytes.len() / 384;
    LiteralMut::array(bytes, [rows, 384]).unwrap()
}

/// Shards whose uploads have completed.
fn spread(group: &DeviceGroup, bytes: &[u8]) -> Vec<ShapedBuffer> {
    let shards = group.to_devices(matrix(bytes), COLUMNS).unwrap();
    shards.iter().for_each(|shard| shard.definition_event().wait().unwrap());
    shards
}

fn soon(group: &DeviceGroup) -> DeviceGroup {
    group.with_deadline(Instant::now() + Duration::from_millis(20))
}

/// Spreads a random array and gathers it, and checks each side against plain loops.
fn round_trip(group: &DeviceGroup, seed: u64) {
    let (mut random, managers) = (fastrand::Rng::with_seed(seed), group.managers());
    let rank = random.usize(1..4);
    let most = [0, 3000, 70, 18][rank];
    let mut size = || if random.u8(..4) == 0 { random.usize(..5) } else { random.usize(..most) };
    let dimensions: Vec<_> = (0..rank).map(|_| size()).collect();
    let (axis, mut order) = (random.usize(..rank), Vec::from_iter(0..rank));
    random.shuffle(&mut order);
    let array = ArrayShape::new(PrimitiveType::U32, &dimensions).unwrap();
    let array = array.with_layout(Layout::new(order)).unwrap().into();

    let values: Vec<u32> = (0..dimensions.iter().product()).map(|_| random.u32(..)).collect();
    let plain = Literal::array(&values, &dimensions).unwrap();
    let mut source = managers[0].pinned_literal(&array).unwrap();
    source.as_literal_mut().copy_from(&plain).unwrap();
    let shards = match random.u8(..3) {
        0 => group.to_devices(&plain, Sharding::Split(axis)),
        1 => group.to_devices(&source, Sharding::Split(axis)),
        _ => group.to_devices(source, Sharding::Split(axis)),
    };
    let (shards, regions) = (shards.unwrap(), group.regions(&array, axis).unwrap());

    let (len, inner) = (dimensions[axis], dimensions[axis + 1..].iter().product::<usize>());
    let mut start = 0;
    for (number, (manager, shard)) in managers.iter().zip(&shards).enumerate() {
        let range = start..start + (len - start).div_ceil(managers.len() - number);
        let is_ours = |position: &usize| range.contains(&(position / inner % len));
        let wanted: Vec<_> = (0..values.len()).filter(is_ours).map(|at| values[at]).collect();
        let found = manager.from_device(shard).unwrap().to_vec::<u32>(&[]).unwrap();
        assert!(found == wanted, "seed {seed}: shard {number} of {array}");
        start = range.end;
        assert_eq!(regions[number], Region::slice(axis, range), "seed {seed}");
    }
    assert!(group.from_devices(&shards, Sharding::Split(axis)).unwrap() == plain, "seed {seed}");

    // Into every second element of the last axis, whose others must stay.
    let (mut wider, mut steps) = (dimensions.clone(), vec![1; rank]);
    (wider[rank - 1], steps[rank - 1]) = (2 * dimensions[rank - 1], 2);
    let (mut out, window) =
        (vec![7; 2 * values.len()], Region::window(&[0; 3][..rank], &dimensions, steps));
    let mut to = LiteralMut::array(&mut out, wider).unwrap().region(&window).unwrap();
    group.from_devices_into(&shards, Sharding::Split(axis), &mut to).unwrap();
    assert!(out.into_iter().eq(values.iter().flat_map(|&value| [value, 7])), "seed {seed}");
}

#[test]
fn each_device_gets_its_part_and_gives_it_back() {
    for (count, seeds) in (1..=4).zip((0..).step_by(30)) {
        let shuffled = |ordinal| TestBackend::discrete_host(ordinal).shuffled(seeds);
        let with_kernels = |ordinal| TestBackend::discrete_host(ordinal).with_kernels();
        let staged = Discrete::over((0..count).map(shuffled), tiny_staging());
        let kernels = Discrete::over((0..count).map(with_kernels), TransferOptions::default());
        let groups = [&DeviceGroup::new(hosts(count)).unwrap(), &staged.group, &kernels.group];
        for seed in seeds..seeds + 30 {
            groups.iter().for_each(|group| round_trip(group, seed));
        }
    }
}

#[test]
fn replicas_may_be_tuples_and_one_device_may_hold_several() {
    let group = DeviceGroup::new([hosts(2), hosts(1)].concat()).unwrap();
    let bytes = pattern(384 * 100, 0);
    let tree =
        Literal::tuple([matrix(&bytes), Literal::scalar(&1.5f32), Literal::token()]).unwrap();
    let replicas = group.to_devices(&tree, Sharding::Replicated).unwrap();
    for (manager, replica) in group.managers().iter().zip(&replicas) {
        assert!(manager.from_device(replica).unwrap() == tree);
    }
    assert!(group.from_devices(&replicas, Sharding::Replicated).unwrap() == tree);
}

#[test]
fn views_that_exist_may_be_uneven_regions_in_any_layout() {
    let Discrete { group, .. } = &Discrete::new(2, TransferOptions::default());
    let [first, second] = group.managers() else { panic!() };
    let mut cache = first.allocate_zeroed(&shape("u8[4,3]")).unwrap();
    let mut other = second.allocate(&shape("u8[3,3]{0,1}")).unwrap();
    let (page, values) = (Region::slice(0, 2..3), Vec::from_iter(1..=12u8));
    let source = Literal::array(&values, [4, 3]).unwrap();

    let views = [cache.region_mut(&page).unwrap(), (&mut other).into()];
    for transfer in group.to_devices_into(&source, ROWS, views).unwrap() {
        transfer.wait().unwrap();
    }
    let around = first.from_device(&cache).unwrap().to_vec::<u8>(&[]).unwrap();
    assert_eq!(around, [0, 0, 0, 0, 0, 0, 1, 2, 3, 0, 0, 0]);
    let views = [cache.region(&page).unwrap(), other.as_view()];
    assert_eq!(group.from_devices(views, ROWS).unwrap(), source);
}

#[test]
fn a_held_device_delays_no_other() {
    let Discrete { group, backends, .. } = &Discrete::new(3, tiny_staging());
    let (bytes, mut back) = (pattern(384 * KIB, 0), vec![0; 384 * KIB]);
    let shard = 128 * KIB as u64;
    thread::scope(|scope| {
        let hold = backends[0].hold_all();
        let upload = scope.spawn(|| spread(group, &bytes));
        eventually(|| backends[1..].iter().all(|it| it.counters().bytes_uploaded == shard));
        assert!(!upload.is_finished() && backends[0].counters().bytes_uploaded < shard);
        hold.release();
        let shards = upload.join().unwrap();

        let (hold, mut to) = (backends[0].hold_all(), matrix_mut(&mut back));
        let download = scope.spawn(move || group.from_devices_into(&shards, COLUMNS, &mut to));
        eventually(|| backends[1..].iter().all(|it| it.counters().bytes_downloaded == shard));
        assert!(!download.is_finished());
        hold.release();
        download.join().unwrap().unwrap();
    });
    assert!(back == bytes);
}

/// A source that is pinned for the first `pinned` devices, and tells when it is released.
fn pinned_source(
    group: &DeviceGroup,
    pinned: usize,
) -> (Source<'static>, mpsc::Receiver<Released>) {
    let (bytes, (sender, releases)) = (Arc::new(pattern(384 * KIB, 0)), mpsc::channel());
    let pin = |manager: &bufferry::TransferManager| {
        let (start, len, kept) = (bytes.as_ptr(), bytes.len(), Arc::clone(&bytes));
        // SAFETY: the callback keeps the bytes, and nothing writes them.
        unsafe { manager.device().pin_read_only(start, len, |_| drop(kept)) }.unwrap()
    };
    let kept = (Vec::from_iter(group.managers()[..pinned].iter().map(pin)), Arc::clone(&bytes));
    let release = move |released| {
        drop(kept);
        sender.send(released).unwrap();
    };
    // SAFETY: as above.
    (unsafe { Source::raw(matrix(&bytes), release) }, releases)
}

#[test]
fn an_owned_source_goes_directly_and_is_released_after_the_last_device() {
    for (sharding, bytes) in [(ROWS, 256 * 384), (Sharding::Replicated, 384 * KIB as u64)] {
        let Discrete { group, backends, .. } = &Discrete::new(4, TransferOptions::default());
        let ((source, releases), hold) = (pinned_source(group, 3), backends[1].hold_all());
        let shards = group.to_devices(source, sharding).unwrap();
        [0, 2, 3].iter().for_each(|&number| shards[number].definition_event().wait().unwrap());
        settle();
        assert!(releases.try_recv().is_err(), "one device still reads it");
        hold.release();
        assert!(matches!(Vec::from_iter(releases)[..], [Released::Unused]));

        let stats = group.managers().iter().map(|manager| manager.stats());
        let direct = stats.map(|stats| stats.traffic(Operation::ToDevice, Route::Direct).bytes);
        assert_eq!(Vec::from_iter(direct), [bytes, bytes, bytes, 0]);
        assert!(group.from_devices(&shards, sharding).unwrap() == matrix(&pattern(384 * KIB, 0)));
    }
}

#[test]
fn an_owned_source_hears_of_a_lost_device_and_of_a_refusal() {
    let Discrete { group, backends, .. } = &Discrete::new(2, TransferOptions::default());
    let (source, releases) = pinned_source(group, 2);
    group.to_devices(source, Sharding::Split(2)).unwrap_err();
    assert!(matches!(releases.try_recv(), Ok(Released::Unused)));

    let ((source, releases), hold) = (pinned_source(group, 2), backends[1].hold_all());
    backends[0].inject(Call::Execute, 1, FaultKind::Lost);
    let shards = group.to_devices(source, ROWS).unwrap();
    shards[0].definition_event().wait().unwrap_err();
    hold.release();
    shards[1].definition_event().wait().unwrap();
    assert!(matches!(Vec::from_iter(releases)[..], [Released::MayBeInUse(_)]));
}

#[test]
fn a_source_may_be_cast() {
    let Discrete { group, .. } = &Discrete::new(2, TransferOptions::default());
    let values = [1.0f32, 257.0, 3.0, -0.1, 5.0, 6.0];
    let plain = Literal::array(&values, [2, 3]).unwrap();
    for source in [Source::from(&plain), OwnedLiteral::from_literal(&plain).unwrap().into()] {
        let shards = group.to_devices(source.cast(PrimitiveType::BF16), COLUMNS).unwrap();
        let back = group.from_devices(&shards, COLUMNS).unwrap();
        assert_eq!(back.to_vec::<bf16>(&[]).unwrap(), values.map(bf16::from_f32));
    }
}

#[test]
fn an_element_that_does_not_fit_is_the_calls_error() {
    let mut values = vec![1u8; 200_000];
    values[199_999] = 16;
    let source = Literal::from_bytes(&shape("u4[200000]"), [&values[..]]).unwrap();
    let discrete = Discrete::new(2, tiny_staging());
    for group in [&discrete.group, &DeviceGroup::new(hosts(2)).unwrap()] {
        assert!(matches!(group.to_devices(&source, ROWS), Err(Error::Literal(_))));
    }
}

#[test]
fn a_shard_may_wait_for_its_own_caller() {
    let Discrete { group, .. } = &Discrete::new(2, TransferOptions::default());
    let (half, bytes) = (shape("u8[1,384]"), pattern(2 * 384, 0));
    let (promised, mut producer) = group.managers()[0].promise(&half).unwrap();
    let mut shards = [promised, group.managers()[1].allocate(&half).unwrap()];
    group.to_devices_into(matrix(&bytes.clone()), ROWS, &mut shards).unwrap();
    assert!(matches!(soon(group).from_devices(&shards, ROWS), Err(Error::TimedOut)));
    producer.fill([], matrix(&[0; 384])).unwrap();
    assert_eq!(group.from_devices(&shards, ROWS).unwrap(), matrix(&bytes));
}

#[test]
fn a_deadline_ends_the_borrow_of_a_source() {
    let Discrete { group, backends, .. } = &Discrete::new(3, tiny_staging());
    let mut bytes = vec![0; 384 * KIB];
    let (mut shards, hold) = (spread(group, &bytes), backends[1].hold_all());
    let late = soon(group).to_devices_into(matrix(&bytes), COLUMNS, &mut shards);
    assert!(matches!(late, Err(Error::TimedOut)));
    let uploaded = || Vec::from_iter(backends.iter().map(|it| it.counters().bytes_uploaded));
    let before = uploaded();
    bytes.fill(1);
    hold.release();
    assert!(matches!(shards[1].definition_event().wait(), Err(Error::Cancelled)));
    settle();
    assert_eq!(uploaded(), before);
}

/// Runs a gather that `cuts_short` while the first device is held, and checks that nothing is written afterwards.
fn ends_the_borrow(cuts_short: impl Fn(&Discrete, &[ShapedBuffer], &mut LiteralMut<'_>)) {
    // The short way, and a job.
    for len in [384, 384 * KIB] {
        let (devices, bytes) = (Discrete::new(3, tiny_staging()), pattern(len, 0));
        let (shards, mut back) = (spread(&devices.group, &bytes), vec![0; len]);
        let hold = devices.backends[0].hold_all();
        cuts_short(&devices, &shards, &mut matrix_mut(&mut back));
        back.fill(9);
        hold.release();
        assert!(devices.group.from_devices(&shards, COLUMNS).unwrap() == matrix(&bytes));
        settle();
        assert!(back.iter().all(|&byte| byte == 9));
    }
}

#[test]
fn a_deadline_ends_the_borrow_of_a_destination() {
    ends_the_borrow(|devices, shards, to| {
        let late = soon(&devices.group).from_devices_into(shards, COLUMNS, to);
        assert!(matches!(late, Err(Error::TimedOut)));
    });
}

#[test]
fn a_failed_shard_ends_the_borrow_of_a_destination() {
    for call in [Call::Enqueue, Call::Execute] {
        ends_the_borrow(|devices, shards, to| {
            devices.backends[2].inject(call, 1, FaultKind::Failed);
            let failed = devices.group.from_devices_into(shards, COLUMNS, to);
            assert!(matches!(failed, Err(Error::Copy { .. })), "{failed:?}");
        });
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: bufferry::Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn what_cannot_be_split_is_refused() {
    assert_refused(DeviceGroup::new([]), "at least one device");
    assert_refused(DeviceGroup::with_options(hosts(1), tiny_staging().threads(0)), "threads");
    let group = DeviceGroup::new(hosts(2)).unwrap();
    for (text, reason) in [
        ("(u8[2,2])", "it is not an array"),
        ("u8[2]", "it has no such axis"),
        ("u8[2,<=2]", "it is dynamic"),
    ] {
        let words = format!("cannot be split along axis 1: {reason}");
        let source = OwnedLiteral::zeroed(&shape(text)).unwrap();
        assert_refused(group.to_devices(&source, COLUMNS), &words);
        let replicas = group.to_devices(&source, Sharding::Replicated).unwrap();
        assert_refused(group.from_devices(&replicas, COLUMNS), &words);
    }
}

#[test]
fn a_refused_last_shard_changes_nothing() {
    let group = DeviceGroup::new(hosts(2)).unwrap();
    let [first, second] = group.managers() else { panic!() };
    let zeros = |text| second.allocate_zeroed(&shape(text)).unwrap();
    let (mut frozen, mut taken) = (zeros("u8[1,384]"), zeros("u8[1,384]"));
    frozen.freeze();
    taken.take([]).unwrap();
    let undefined = second.allocate(&shape("u8[1,384]")).unwrap();
    let stranger = first.allocate_zeroed(&shape("u8[1,384]")).unwrap();
    let (both, up, down) = ([true, true], [true, false], [false, true]);
    for (rest, sharding, [to_devices, from_devices], words) in [
        (vec![], ROWS, both, "which is 2, but was given 1"),
        (vec![zeros("u8[1,384]"), zeros("u8[0,384]")], ROWS, both, "but was given 3"),
        (vec![stranger], ROWS, both, "belongs to host:0"),
        (vec![zeros("u8[2,384]")], ROWS, both, "add up to u8[3,384]"),
        (vec![zeros("u8[1,383]")], ROWS, both, "shard 1 is u8[1,383]"),
        (vec![zeros("s8[1,384]")], ROWS, both, "shard 1 is s8[1,384]"),
        (vec![zeros("u8[384]")], ROWS, both, "shard 1 is u8[384]"),
        (vec![zeros("u8[2,384]")], Sharding::Replicated, down, "replicas may differ only"),
        (vec![taken], ROWS, both, "donated or taken"),
        (vec![frozen], ROWS, up, "read-only"),
        (vec![undefined], ROWS, down, "nothing has written"),
    ] {
        let mut shards = vec![first.to_device(matrix(&[1; 384])).unwrap()];
        shards.extend(rest);
        let mut host = [2; 2 * 384];
        if to_devices {
            assert_refused(group.to_devices_into(matrix(&host), sharding, &mut shards), words);
        }
        if from_devices {
            let to = &mut matrix_mut(&mut host);
            assert_refused(group.from_devices_into(&shards, sharding, to), words);
        }
        assert_eq!(host, [2; 2 * 384], "{words}");
        assert_eq!(first.from_device(&shards[0]).unwrap(), matrix(&[1; 384]), "{words}");
    }
}

/// Each of these has a process to itself.
#[cfg(target_os = "linux")]
mod alone {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use bufferry_tests::heap::Heap;
    use stand_in::{StandIn, rerun};
    use tracing::span::{Attributes, Id};
    use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

    use super::rig::MIB;
    use super::*;

    #[global_allocator]
    static HEAP: Heap = Heap;

    /// The library's threads that have this name, and perhaps a number.
    fn threads(name: &str) -> usize {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap();
        let names = tasks.flat_map(|task| std::fs::read_to_string(task?.path().join("comm")));
        names.filter(|it| it.starts_with(name)).count()
    }

    #[test]
    fn on_cuda() {
        StandIn::new().rerun(|| {
            let devices = [0, 1].map(|ordinal| Device::open(Platform::Cuda, ordinal).unwrap());
            let group = DeviceGroup::new(devices).unwrap();
            (0..40).for_each(|seed| round_trip(&group, seed));
        });
    }

    #[test]
    fn the_managers_share_their_copy_threads_until_the_last_shuts_down() {
        rerun(
            |_| (),
            || {
                let options = TransferOptions::default().threads(3);
                let (group, bytes) =
                    (DeviceGroup::with_options(hosts(4), options).unwrap(), vec![5; 6 * MIB]);
                let upload =
                    |group: &DeviceGroup| group.to_devices(matrix(&bytes), Sharding::Replicated);
                upload(&group).unwrap();
                eventually(|| threads("bufferry-copy") >= 2);
                settle();
                assert_eq!(threads("bufferry-copy"), 2);

                // Neither a second shutdown nor a manager that was only dropped upsets the count.
                let deadline = Instant::now() + PATIENCE;
                (0..4).for_each(|_| group.managers()[0].shutdown(deadline).unwrap());
                assert!(matches!(upload(&group), Err(Error::ShutDown)));
                let last = group.managers()[1].clone();
                drop(group);
                let buffer = last.to_device(matrix(&bytes)).unwrap();
                assert!(last.from_device(&buffer).unwrap() == matrix(&bytes));
                settle();
                assert_eq!(threads("bufferry-copy"), 2);
                last.shutdown(deadline).unwrap();
                eventually(|| threads("bufferry-copy") == 0);
            },
        );
    }

    #[test]
    fn the_managers_share_their_lanes() {
        rerun(
            |_| (),
            || {
                let options = tiny_staging().staging_bytes(64 * KIB).lane_bytes(4 * KIB).threads(3);
                let Discrete { group, .. } = &Discrete::new(4, options);
                let bytes = pattern(384 * KIB, 0);
                for manager in group.managers() {
                    while manager.stats().lanes_woken == 0 {
                        manager.to_device(matrix(&bytes)).unwrap();
                    }
                }
                spread(group, &bytes);
                assert!(threads("bufferry-lane") <= 2);
                group.shutdown(Instant::now() + PATIENCE).unwrap();
                eventually(|| threads("bufferry-lane") == 0);
            },
        );
    }

    #[test]
    fn there_is_no_temporary() {
        rerun(
            |_| (),
            || {
                let (bytes, mut back) = (pattern(12 * MIB, 0), vec![0; 12 * MIB]);
                let options = TransferOptions::default().staging_bytes(2 * MIB).threads(2);
                let discrete = Discrete::new(3, options.clone());
                let on_host = DeviceGroup::with_options(hosts(3), options).unwrap();
                for group in [&discrete.group, &on_host] {
                    // This also fills the staging and the pools.
                    let mut shards = spread(group, &bytes);
                    group.from_devices(&shards, COLUMNS).unwrap();
                    let ((), growth) = HEAP.peak_growth(|| {
                        // One manager would copy a source that has to wait.
                        let hold = discrete.backends[0].hold_all();
                        let earlier = group.managers()[0].from_device_async(&shards[0]);
                        thread::spawn(|| (settle(), hold.release()));
                        group.to_devices_into(matrix(&bytes), COLUMNS, &mut shards).unwrap();
                        drop(earlier);
                        group
                            .from_devices_into(&shards, COLUMNS, &mut matrix_mut(&mut back))
                            .unwrap();
                    });
                    assert!(growth < MIB, "the heap grew by {growth} bytes");
                    assert!(std::mem::replace(&mut back, vec![0; 12 * MIB]) == bytes);
                }
            },
        );
    }

    struct PanicsInThirdSpan(AtomicUsize);

    impl<S: tracing::Subscriber> Layer<S> for PanicsInThirdSpan {
        fn on_new_span(&self, _: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
            if self.0.fetch_add(1, SeqCst) == 2 {
                std::panic::resume_unwind(Box::new(()));
            }
        }
    }

    #[test]
    fn a_panic_ends_the_borrow_of_a_destination() {
        rerun(
            |_| (),
            || {
                ends_the_borrow(|devices, shards, to| {
                    let subscriber =
                        tracing_subscriber::registry().with(PanicsInThirdSpan(0.into()));
                    let _default = tracing::subscriber::set_default(subscriber);
                    let gather = || devices.group.from_devices_into(shards, COLUMNS, to);
                    assert!(catch_unwind(AssertUnwindSafe(gather)).is_err());
                });
            },
        );
    }
}
