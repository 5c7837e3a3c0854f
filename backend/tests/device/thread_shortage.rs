//! While no thread can be started, work runs on its caller or is refused. Nothing is harmed for good.

use std::pin::pin;
use std::sync::mpsc;
use std::task::{Context, Wake, Waker};

use bufferry_backend::FaultKind;
use bufferry_backend::runtime::{WorkQueue, without_new_threads, yield_now};
use bufferry_backend::testing::Call;

use crate::*;

#[test]
fn a_stream_refuses_work_and_then_recovers() {
    let (_, device) = open();
    let (producer, stream, block) = (stream(&device), stream(&device), block(&device, 64));
    let hold = producer.hold().unwrap();
    without_new_threads(|| {
        let refused = unsafe { stream.submit(&nothing(), &[fill_op(&block, 1)]) }.unwrap_err();
        assert!(refused.to_string().contains("cannot start a stream's thread"));
        assert!(refused.enqueued.unwrap().status().is_some());
        stream.run_on_host(&nothing(), || unreachable!()).unwrap_err();
        stream.wait_for(&producer.tail().into()).unwrap_err();
        assert_eq!(stream.record_foreign_work().unwrap().status(), Some(Ok(())));
    });
    hold.release();
    assert_eq!(device.check(), Ok(()));
    assert_eq!(read(&device, &block, &fill(&stream, &block, 7)), [7; 64]);
}

#[test]
fn a_future_resolves_without_a_waiter_thread() {
    let (_, device) = open();
    let stream = stream(&device);
    let pending = stream.run_on_host(&nothing(), || std::thread::sleep(MOMENT)).unwrap();
    assert_eq!(without_new_threads(|| awaited(pending)), Ok(()));
}

#[test]
fn a_queue_still_runs_one_job_at_a_time_in_order() {
    let (queue, (sender, log)) = (WorkQueue::new("test"), mpsc::channel());
    let inner = queue.clone();
    without_new_threads(|| {
        queue.push(move || {
            let later = sender.clone();
            inner.push(move || later.send("second").unwrap());
            sender.send(if inner.is_current() { "first" } else { "a stranger" }).unwrap();
        })
    });
    assert_eq!(log.try_iter().collect::<Vec<_>>(), ["first", "second"]);
    assert!(!queue.is_current() && queue.drain(Instant::now()));
}

#[test]
fn a_long_chain_of_tasks_does_not_recurse() {
    fn chain(queue: WorkQueue, left: u32, done: mpsc::Sender<()>) {
        queue.clone().spawn(async move {
            yield_now().await;
            if left == 0 { done.send(()).unwrap() } else { chain(queue, left - 1, done) }
        });
    }
    let (done, finished) = mpsc::channel();
    without_new_threads(|| chain(WorkQueue::new("test"), 50_000, done));
    assert_eq!(finished.try_recv(), Ok(()));
}

#[test]
fn the_news_of_a_loss_comes_outside_the_streams_lock() {
    struct UsesStream(Stream, mpsc::Sender<()>);
    impl Wake for UsesStream {
        fn wake(self: Arc<Self>) {
            self.0.on_next_point(drop);
            _ = self.1.send(());
        }
    }
    let (backend, device) = open();
    let (stream, (woken, wakes)) = (stream(&device), mpsc::channel());
    let _hold = stream.hold().unwrap();
    let waker = Waker::from(Arc::new(UsesStream(stream.clone(), woken)));
    let mut pending = pin!(stream.tail());
    assert!(pending.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    // The first poll is the future's, and the second is the waiter thread going to sleep.
    eventually(|| backend.counters().calls(Call::Poll) >= 2);
    (1..=3).for_each(|nth| backend.inject(Call::Record, nth, FaultKind::Failed));
    std::thread::spawn(move || without_new_threads(|| stream.record()));
    assert_eq!(wakes.recv_timeout(PATIENCE), Ok(()));
}
