//! Panics in users' code, at each point in turn where a transfer runs it.
//!
//! A case runs once to count the calls, and then once more for each call, with a panic there. The subscriber has to
//! see the library's threads too, so it is global, and each test runs in a child.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;
use std::{fmt, thread};

use bufferry::testing::{Call, TestBackend};
use bufferry::{
    Address, Allocator, Backend, Block, Device, DeviceOptions, Fault, FaultKind, Frontier,
    HostBackend, HostMemory, LiteralMut, MemoryKind, Op, OwnedLiteral, Priority, Released, Result,
    ShapedBuffer, Source, Transfer, TransferManager,
};
use stand_in::rerun;
use tracing::span::{Attributes, Id, Record};

use crate::rig::*;

/// More staging than one transfer may take, so that it has to wait midway.
const LEN: usize = 4 * KIB;
static OLD: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(LEN, 1));
static NEW: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(LEN, 2));
static NEXT: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(LEN, 3));

/// A kind of call into users' code, and which of them, from 1.
type Point = (&'static str, usize);

/// Counts the calls into one run's user code, and panics in one of them.
#[derive(Debug, Default)]
struct Fuse {
    target: Option<Point>,
    /// `None` while the run is being set up.
    calls: Mutex<Option<BTreeMap<&'static str, usize>>>,
    /// The spans, allocations, callbacks and destructors that the library has yet to see to.
    debts: AtomicIsize,
}

/// The payload of a fuse's panic.
struct Blown;

impl Fuse {
    fn arm(&self) {
        *self.calls.lock().unwrap() = Some(BTreeMap::new());
    }

    fn pass(&self, name: &'static str) {
        let count = |calls: &mut BTreeMap<_, usize>| {
            (name, *calls.entry(name).and_modify(|count| *count += 1).or_insert(1))
        };
        let point = self.calls.lock().unwrap().as_mut().map(count);
        if point.is_some() && point == self.target {
            panic::resume_unwind(Box::new(Blown));
        }
    }

    fn passed(&self) -> Vec<Point> {
        let calls = self.calls.lock().unwrap().clone().unwrap_or_default();
        calls.into_iter().flat_map(|(name, count)| (1..=count).map(move |n| (name, n))).collect()
    }

    fn has_blown(&self) -> bool {
        self.target.is_some_and(|target| self.passed().contains(&target))
    }

    fn owe(&self) {
        self.debts.fetch_add(1, SeqCst);
    }

    fn repay(&self, name: &'static str) {
        self.debts.fetch_sub(1, SeqCst);
        self.pass(name);
    }
}

/// `None` if the fuse's panic reached the caller. Any other panic goes on.
fn unless_blown<T>(code: impl FnOnce() -> T) -> Option<T> {
    match panic::catch_unwind(AssertUnwindSafe(code)) {
        Err(payload) if !payload.is::<Blown>() => panic::resume_unwind(payload),
        result => result.ok(),
    }
}

thread_local! {
    /// The fuses of this thread's run, and of the spans that it is in.
    static CURRENT: RefCell<Vec<Arc<Fuse>>> = const { RefCell::new(Vec::new()) };
}

fn current() -> Option<Arc<Fuse>> {
    CURRENT.with_borrow(|fuses| fuses.last().cloned())
}

/// Runs `code` with its spans and events wired to `fuse`.
fn watched<T>(fuse: &Arc<Fuse>, code: impl FnOnce() -> T) -> Option<T> {
    CURRENT.set(vec![Arc::clone(fuse)]);
    let result = unless_blown(code);
    CURRENT.take();
    result
}

/// Has the fuse of each span, by its id.
#[derive(Default)]
struct Subscriber(Mutex<Vec<Arc<Fuse>>>);

impl Subscriber {
    fn fuse(&self, span: &Id) -> Arc<Fuse> {
        Arc::clone(&self.0.lock().unwrap()[span.into_u64() as usize - 1])
    }
}

impl tracing::Subscriber for Subscriber {
    fn register_callsite(&self, _: &tracing::Metadata<'_>) -> tracing::subscriber::Interest {
        tracing::subscriber::Interest::sometimes()
    }

    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        current().inspect(|fuse| fuse.pass("enabled")).is_some()
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        let fuse = current().unwrap();
        fuse.pass("new_span");
        fuse.owe();
        let mut spans = self.0.lock().unwrap();
        spans.push(fuse);
        Id::from_u64(spans.len() as u64)
    }

    fn record(&self, span: &Id, _: &Record<'_>) {
        self.fuse(span).pass("record");
    }

    fn record_follows_from(&self, span: &Id, _: &Id) {
        self.fuse(span).pass("record_follows_from");
    }

    fn event(&self, _: &tracing::Event<'_>) {
        current().unwrap().pass("event");
    }

    fn enter(&self, span: &Id) {
        self.fuse(span).pass("enter");
        CURRENT.with_borrow_mut(|fuses| fuses.push(self.fuse(span)));
    }

    fn exit(&self, span: &Id) {
        CURRENT.with_borrow_mut(Vec::pop);
        self.fuse(span).pass("exit");
    }

    fn clone_span(&self, span: &Id) -> Id {
        self.fuse(span).pass("clone_span");
        self.fuse(span).owe();
        span.clone()
    }

    fn try_close(&self, span: Id) -> bool {
        self.fuse(&span).repay("try_close");
        true
    }
}

fn under_subscriber(body: impl FnOnce()) {
    let child = || {
        tracing::subscriber::set_global_default(Subscriber::default()).unwrap();
        body();
    };
    rerun(|_| {}, child);
}

#[derive(Debug)]
struct UsersAllocator(Arc<TestBackend>, Arc<Fuse>);

// SAFETY: the memory comes fresh from the backend.
unsafe impl Allocator for UsersAllocator {
    fn allocate(&self, len: usize, _alignment: usize) -> Result<Address, Fault> {
        self.1.pass("allocate");
        self.0.allocate(MemoryKind::Device, len).inspect(|_| self.1.owe())
    }

    unsafe fn free(&self, start: Address, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.0.free(MemoryKind::Device, start, len) }.unwrap();
        self.1.repay("free");
    }
}

/// A value whose destructor is a point. It also serves as an error, and as a task.
#[derive(Debug)]
struct Destructor(Arc<Fuse>, &'static str);

impl Drop for Destructor {
    fn drop(&mut self) {
        self.0.repay(self.1);
    }
}

impl std::error::Error for Destructor {}

impl fmt::Display for Destructor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.1)
    }
}

impl Wake for Destructor {
    fn wake(self: Arc<Self>) {
        self.0.pass("wake");
    }
}

struct UsersMemory(Block, #[expect(dead_code, reason = "held for its drop")] Destructor);

// SAFETY: a pool's host memory is initialised, lies elsewhere, and is this block's alone.
unsafe impl HostMemory for UsersMemory {
    fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(self.0.address().as_ptr()).unwrap();
        NonNull::slice_from_raw_parts(start, self.0.size())
    }
}

/// A kernel that cannot run yet is to copy `input`, which holds `OLD`, to `output`.
struct World {
    fuse: Arc<Fuse>,
    backend: Arc<TestBackend>,
    manager: TransferManager,
    input: ShapedBuffer,
    output: ShapedBuffer,
    /// These hold `NEW`: on our device, and on `neighbour`'s, which copies by a registered function.
    near: ShapedBuffer,
    far: ShapedBuffer,
    neighbour: TransferManager,
}

#[derive(Clone, Copy, Debug)]
struct Setting {
    is_discrete: bool,
    /// The kernel's launch has not ended, so work parks on the host and not behind a stream.
    is_open: bool,
}

/// Lets the kernel run, and gives what it saw.
type Gate = Box<dyn FnOnce() -> mpsc::Receiver<Vec<u8>>>;

impl World {
    fn new(fuse: &Arc<Fuse>, setting: Setting) -> (Self, Gate) {
        let backend = Arc::new(match setting.is_discrete {
            true => TestBackend::discrete_host(0),
            false => TestBackend::new(Arc::new(HostBackend::new(0))),
        });
        let allocator = Arc::new(UsersAllocator(Arc::clone(&backend), Arc::clone(fuse)));
        let device = Device::new(backend.clone(), DeviceOptions::default().allocator(allocator));
        let (in_layout, in_copy) = (Arc::clone(fuse), Arc::clone(fuse));
        let options = tiny_staging().spill_bytes(LEN).device_layout(move |_, array| {
            in_layout.pass("device_layout");
            Ok(array.clone())
        });
        let [stream, link] = [(); 2].map(|()| device.create_stream(Priority::Default).unwrap());
        let manager = TransferManager::with_options(device, options).unwrap();
        let neighbour = TransferManager::new(Device::new(backend.clone(), Default::default()));
        let platform = manager.device().info().platform;
        // SAFETY: it panics before it starts, or else its event follows a copy of every range.
        unsafe {
            neighbour.register_copy(platform, platform, move |_, _, ranges| {
                in_copy.pass("registered copy");
                let ops =
                    ranges.iter().map(|it| Op::Copy { from: it.from, to: it.to, len: it.len });
                Ok(link.submit(&Frontier::default(), &ops.collect::<Vec<_>>()).ok())
            });
        }
        let [input, near, far] = [(&manager, &OLD), (&manager, &NEW), (&neighbour, &NEW)]
            .map(|(manager, data)| manager.to_device(row(data)).unwrap());
        [&input, &near, &far].iter().for_each(|it| it.definition_event().wait().unwrap());

        let (hold, mut launch) = (stream.hold().unwrap(), manager.launch(&stream).unwrap());
        launch.read(&input).unwrap();
        let output = launch.output(input.shape()).unwrap();
        let output = launch.take_output(&output).unwrap();
        let (sender, seen) = mpsc::channel();
        let mut commit = Some(move || {
            let outputs = launch.run(move |inputs, outputs| {
                outputs[0].copy_from_slice(inputs[0]);
                sender.send(inputs[0].to_vec()).unwrap();
            });
            outputs.unwrap();
        });
        commit.take_if(|_| !setting.is_open).into_iter().for_each(|commit| commit());
        let gate = Box::new(move || {
            commit.into_iter().for_each(|commit| commit());
            hold.release();
            seen
        });
        let fuse = Arc::clone(fuse);
        (Self { fuse, backend, manager, input, output, near, far, neighbour }, gate)
    }

    fn destructor(&self, name: &'static str) -> Destructor {
        self.fuse.owe();
        Destructor(Arc::clone(&self.fuse), name)
    }

    /// It repays its debt only if it is called, and not if it is dropped.
    fn callback<T>(&self, name: &'static str) -> impl FnOnce(T) + Send + use<T> {
        let fuse = Arc::clone(&self.fuse);
        fuse.owe();
        move |_| fuse.repay(name)
    }

    /// Memory that may still be in use has leaked, so that leaves the debt.
    fn release(&self) -> impl FnOnce(Released) + Send + use<> {
        let repay = self.callback("release");
        move |released| {
            if released == Released::Unused {
                repay(());
            }
        }
    }

    fn owner(&self, literal: OwnedLiteral) -> Result<Source<'static>> {
        Source::owned((literal, self.destructor("owner's drop")), |owner| Ok(owner.0.as_literal()))
    }

    fn users_literal(&self, data: &[u8]) -> Result<OwnedLiteral> {
        let block = self.manager.device().memory(MemoryKind::UnpinnedHost).allocate(LEN)?;
        let memory = Box::new(UsersMemory(block, self.destructor("host memory's drop")));
        let mut literal = OwnedLiteral::in_memory(row(data).shape(), memory)?;
        literal.slice_mut(&[])?.copy_from_slice(data);
        Ok(literal)
    }

    fn overwrite<'a>(&mut self, source: impl Into<Source<'a>>) -> Result<Rest> {
        self.manager.to_device_into(source, &mut self.input).map(written)
    }

    fn giving(&self, buffer: &ShapedBuffer, data: &'static [u8]) -> Result<Rest> {
        Ok(gives(self.manager.from_device_async(buffer), data))
    }
}

/// Waits for what a case has begun, and says whether that has overwritten the input.
type Rest = Box<dyn FnOnce() -> Result<bool>>;

fn written(transfer: Transfer) -> Rest {
    Box::new(|| transfer.wait().map(|()| true))
}

fn gives(download: Transfer<OwnedLiteral>, data: &'static [u8]) -> Rest {
    Box::new(move || download.wait().and_then(|literal| got(&bytes_of(&literal), data)?()))
}

fn got(bytes: &[u8], data: &[u8]) -> Result<Rest> {
    assert!(bytes == data, "a download succeeded with the wrong bytes");
    Ok(Box::new(|| Ok(false)))
}

fn heap_row(data: &[u8]) -> OwnedLiteral {
    OwnedLiteral::from_literal(&row(data)).unwrap()
}

/// Makes the next staged upload warn.
fn refuse_to_pin(manager: &TransferManager, backend: &TestBackend) {
    eventually(|| (manager.trim(), manager.stats().upload_staging.reserved).1 == 0);
    backend.inject(Call::AllocatePinned, 1, FaultKind::Failed);
}

type Case = (&'static str, fn(&mut World) -> Result<Rest>);

const UPLOADS: &[Case] = &[
    ("a borrowed upload", |it| it.overwrite(row(&NEW))),
    ("an owned upload", |it| it.overwrite(it.owner(heap_row(&NEW))?)),
    ("a pinned upload", |it| it.overwrite(it.owner(pinned_row(&it.manager, &NEW)?)?)),
    ("an upload of the user's memory", |it| it.overwrite(it.users_literal(&NEW)?)),
    // SAFETY: the source is a static.
    ("a raw upload", |it| it.overwrite(unsafe { Source::raw(row(&NEW), it.release()) })),
    ("a borrowed upload past the spill limit", |it| {
        it.overwrite(row(&OLD)).and_then(|_| it.overwrite(row(&NEW)))
    }),
    ("an upload to a new buffer", |it| {
        it.giving(&it.manager.to_device(it.owner(heap_row(&NEW))?)?, &NEW)
    }),
    ("an upload that cannot pin its staging", |it| {
        // It goes to a new buffer, since a parked upload may find that another has made its staging.
        refuse_to_pin(&it.manager, &it.backend);
        it.manager.to_device(heap_row(&NEW[..8]))?.definition_event().wait()?;
        it.overwrite(heap_row(&NEW))
    }),
    ("a prepared upload", |it| {
        let prepared = it.manager.prepare(row(&NEW).shape(), it.input.shape())?;
        prepared.to_device_into([&NEW[..]], &mut it.input)?;
        let event = it.input.definition_event();
        Ok(Box::new(move || event.wait().map(|()| true)))
    }),
    ("an upload with a task and a callback", |it| {
        let mut upload = it.manager.to_device_into(heap_row(&NEW), &mut it.input)?;
        let task = Arc::new(it.destructor("waker's drop"));
        let (gone, waker) = (Arc::downgrade(&task), Waker::from(task));
        if let Poll::Ready(outcome) = Pin::new(&mut upload).poll(&mut Context::from_waker(&waker)) {
            return Ok(Box::new(|| outcome.map(|()| true)));
        }
        // This waits behind the task, and so is lost if the task's panic cuts the waking short.
        upload.event().on_ready(it.callback("on_ready"));
        drop(waker);
        Ok(Box::new(move || {
            eventually(|| gone.strong_count() == 0);
            written(upload)()
        }))
    }),
];

const DOWNLOADS: &[Case] = &[
    ("a blocking download", |it| got(&bytes_of(&it.manager.from_device(&it.output)?), &OLD)),
    ("an asynchronous download", |it| it.giving(&it.output, &OLD)),
    ("a pinned download", |it| {
        let literal = pinned_row(&it.manager, &NEW)?;
        Ok(gives(it.manager.from_device_into_owned(&it.output, literal), &OLD))
    }),
    ("an unclaimed download to the user's memory", |it| {
        let download = it.manager.from_device_into_owned(&it.output, it.users_literal(&NEW)?);
        let event = download.event().clone();
        Ok(Box::new(move || event.wait().map(|()| false)))
    }),
    ("a raw download", |it| {
        let (mut memory, release) = (vec![0u8; LEN], it.release());
        // SAFETY: the callback owns the memory, and nothing else uses it.
        let download = unsafe {
            let to =
                LiteralMut::array(std::slice::from_raw_parts_mut(memory.as_mut_ptr(), LEN), [LEN])?;
            it.manager.from_device_into_raw(&it.output, to, move |released| {
                drop(memory);
                release(released);
            })
        }?;
        Ok(Box::new(|| download.wait().map(|()| false)))
    }),
    ("a download with a callback", |it| {
        let download = it.manager.from_device_async(&it.output);
        let event = download.event().clone();
        download.on_ready(it.callback("on_ready"));
        Ok(Box::new(move || event.wait().map(|()| false)))
    }),
    ("a prepared download", |it| {
        let mut bytes = vec![0; LEN];
        let prepared = it.manager.prepare(row(&OLD).shape(), it.output.shape())?;
        prepared.from_device_into(&it.output, [&mut bytes[..]])?;
        got(&bytes, &OLD)
    }),
];

const COPIES: &[Case] = &[
    ("a direct copy", |it| it.manager.copy(&it.near).over(&it.manager, &mut it.input).map(written)),
    ("a relayed copy", |it| {
        it.neighbour.copy(&it.far).relayed().over(&it.manager, &mut it.input).map(written)
    }),
    ("a registered copy", |it| {
        it.neighbour.copy(&it.far).over(&it.manager, &mut it.input).map(written)
    }),
    ("a copy to a new buffer", |it| it.giving(&it.manager.copy(&it.output).to(&it.manager)?, &OLD)),
];

const STEPS: &[Case] = &[
    ("a scope", |it| {
        let mut bytes = vec![0; LEN];
        let upload = it.manager.scope("step", |step| {
            step.from_device_into(&it.output, LiteralMut::array(&mut bytes, [LEN])?)?;
            step.to_device_into(row(&NEW), &mut it.input)
        })?;
        got(&bytes, &OLD).map(|_| written(upload))
    }),
    ("a launch", |it| {
        it.output.definition_event().wait_recorded(None)?;
        let mut launch =
            it.manager.launch(&it.manager.device().create_stream(Priority::Default)?)?;
        launch.read(&it.output)?;
        let pair = launch.output(&shape(&format!("(u8[{LEN}], u8[0])")))?;
        launch.root_address(&pair)?;
        let outputs = launch.run(|inputs, outputs| outputs[0].copy_from_slice(inputs[0]))?;
        it.giving(&outputs[0], &OLD)
    }),
    ("a launch that donates", |it| {
        it.output.definition_event().wait_recorded(None)?;
        let mut launch =
            it.manager.launch(&it.manager.device().create_stream(Priority::Default)?)?;
        launch.donate(&mut it.input)?;
        it.input = launch.run(|_, outputs| outputs[0].copy_from_slice(&NEW))?.remove(0);
        let event = it.input.definition_event();
        Ok(Box::new(move || event.wait().map(|()| true)))
    }),
    ("a launch that fails", |it| {
        let mut launch =
            it.manager.launch(&it.manager.device().create_stream(Priority::Default)?)?;
        launch.read(&it.input)?;
        launch.fail(it.destructor("error's drop"));
        it.giving(&it.input, &OLD)
    }),
    ("a copy from a producer that fails", |it| {
        let (promised, mut producer) = it.manager.promise(it.input.shape())?;
        let copy = it.manager.copy(&promised).over(&it.manager, &mut it.input)?;
        producer.fail([], it.destructor("error's drop"))?;
        assert!(copy.wait().is_err());
        it.overwrite(heap_row(&NEW))
    }),
];

/// Begins a case, overwrites the kernel's operands, and checks the data once the kernel has run.
fn play((_, begin): Case, world: &mut World) {
    let (fuse, manager) = (Arc::clone(&world.fuse), world.manager.clone());
    fuse.arm();
    let rest = watched(&fuse, || begin(world));
    let between = manager.from_device_async(&world.input);
    for buffer in [&mut world.input, &mut world.output] {
        manager.to_device_into(heap_row(&NEXT), buffer).unwrap();
    }

    let outcome = rest.and_then(|rest| unless_blown(|| rest?()));
    let between = between.wait().map(|literal| bytes_of(&literal));
    match outcome {
        Some(Ok(true)) => assert!(between.unwrap() == *NEW, "the write succeeded, but is lost"),
        Some(Ok(false)) => assert!(between.unwrap() == *OLD, "the input has changed"),
        _ => {
            assert!(fuse.has_blown(), "it failed without a panic: {outcome:?}");
            assert!(between.iter().all(|it| *it == *OLD || *it == *NEW), "the input is torn");
        }
    }
    for buffer in [&world.input, &world.output] {
        assert!(bytes_of(&manager.from_device(buffer).unwrap()) == *NEXT, "the next write is lost");
    }
}

/// Checks that nothing is left once the user has let go of everything.
fn assert_no_leak(world: World) {
    let (fuse, managers) =
        (Arc::clone(&world.fuse), [world.manager.clone(), world.neighbour.clone()]);
    drop(world);
    for manager in managers {
        eventually(|| {
            manager.trim();
            let stats = manager.stats();
            let pools = [stats.device.memory, stats.device.pinned, stats.device.host];
            let staging = stats.upload_staging.reserved + stats.download_staging.reserved;
            stats.running + stats.spilled + staging == 0 && pools.iter().all(|it| it.reserved == 0)
        });
    }
    eventually(|| fuse.debts.load(SeqCst) == 0);
}

/// Plays a case once for each target, side by side, so that all share one [`settle`].
fn play_all(case: Case, setting: Setting, targets: &[Option<Point>]) -> Vec<Arc<Fuse>> {
    let _watchdog = Watchdog::new(case.0);
    let fuse = |&target| Arc::new(Fuse { target, ..Fuse::default() });
    let fuses: Vec<_> = targets.iter().map(fuse).collect();
    let worlds: Vec<_> = fuses.iter().map(|fuse| World::new(fuse, setting)).collect();
    let start = |(mut world, gate): (World, Gate)| {
        let name = format!("{}, with a panic at {:?}", case.0, world.fuse.target);
        let run = move || {
            play(case, &mut world);
            assert_no_leak(world);
        };
        (thread::Builder::new().name(name).spawn(run).unwrap(), gate)
    };
    let runs: Vec<_> = worlds.into_iter().map(start).collect();
    settle();
    let runs: Vec<_> = runs.into_iter().map(|(run, gate)| (run, gate())).collect();
    for (run, seen) in runs {
        let name = run.thread().name().unwrap().to_owned();
        assert!(seen.recv().unwrap() == *OLD, "{name}: a write passed the kernel");
        assert!(run.join().is_ok(), "{name}");
    }
    fuses
}

/// `points` are those beyond a span's, which some case must reach.
fn sweep(cases: &[Case], points: &[&str], setting: Setting) {
    under_subscriber(|| {
        let mut blown = BTreeSet::new();
        for &case in cases {
            let passed = play_all(case, setting, &[None])[0].passed();
            let targets: Vec<_> = passed.into_iter().map(Some).collect();
            // Each run has a dozen threads.
            let fuses = targets.chunks(12).flat_map(|targets| play_all(case, setting, targets));
            blown.extend(fuses.filter(|it| it.has_blown()).filter_map(|it| it.target));
        }
        // The library clones no span. If it did, that would be swept as well.
        let everywhere = ["enabled", "new_span", "enter", "exit", "record", "try_close", "free"];
        for name in everywhere.iter().chain(points) {
            // The host has no staging to warn about.
            let is_due = setting.is_discrete || *name != "event";
            assert!(!is_due || blown.contains(&(name, 1)), "no case panicked in {name}");
        }
    });
}

macro_rules! sweeps {
    ($($name:ident: $cases:expr, $points:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn keep_order_and_leak_nothing_behind_a_held_kernel() {
                sweep($cases, &$points, Setting { is_discrete: true, is_open: false });
            }

            #[test]
            fn keep_order_and_leak_nothing_behind_an_open_launch() {
                sweep($cases, &$points, Setting { is_discrete: true, is_open: true });
            }

            #[test]
            fn keep_order_and_leak_nothing_behind_a_held_kernel_on_the_host() {
                sweep($cases, &$points, Setting { is_discrete: false, is_open: false });
            }

            #[test]
            fn keep_order_and_leak_nothing_behind_an_open_launch_on_the_host() {
                sweep($cases, &$points, Setting { is_discrete: false, is_open: true });
            }
        }
    )*};
}

sweeps! {
    uploads: UPLOADS, [
        "event", "allocate", "device_layout", "release", "on_ready", "wake",
        "owner's drop", "host memory's drop", "waker's drop",
    ];
    downloads: DOWNLOADS, ["release", "on_ready", "host memory's drop"];
    copies: COPIES, ["allocate", "registered copy"];
    scopes_launches_and_producers: STEPS, ["allocate", "error's drop"];
}

fn blowing_at(name: &'static str) -> Arc<Fuse> {
    let fuse = Arc::new(Fuse { target: Some((name, 1)), ..Fuse::default() });
    fuse.arm();
    fuse
}

/// No statistic shows a chunk that was claimed and never made, so this tries to lose them all.
#[test]
fn a_panic_in_the_warning_about_pinning_costs_no_staging() {
    under_subscriber(|| {
        let rig = Rig::tiny();
        for _ in 0..8 {
            let fuse = blowing_at("event");
            refuse_to_pin(&rig, &rig.backend);
            let buffer = watched(&fuse, || rig.to_device(heap_row(&[1; 8])).unwrap()).unwrap();
            _ = buffer.definition_event().wait_deadline(Instant::now() + PATIENCE / 4);
            assert!(fuse.has_blown(), "the upload never got to its staging: {:?}", rig.waits());
        }
        assert!(rig.read(&rig.holding(&NEW)) == *NEW);
    });
}

#[test]
fn a_panic_in_the_warning_about_spilling_costs_no_upload() {
    under_subscriber(|| {
        let rig = Rig::with(DeviceOptions::default(), tiny_staging().spill_bytes(0));
        let (mut buffer, fuse) = (rig.holding(&OLD), blowing_at("event"));
        let export = buffer.as_view().export().unwrap();
        watched(&fuse, || rig.to_device_into(row(&NEW), &mut buffer).unwrap());
        drop(export);
        assert!(fuse.has_blown() && rig.read(&buffer) == *NEW);
    });
}
