//! Exits, forks, and the end of an endpoint that nobody holds.

use std::io::Read;
use std::os::unix::net::UnixStream;

use bufferry::{DeviceError, Error, RemoteError};
use bufferry_remote::{Endpoint, Terms};
use bufferry_tests::process::{Usage, in_fork};
use stand_in::rerun;

use crate::half_way::HalfWay;
use crate::pair::{MIXED, Pair, Target, end_of};
use crate::peer::{End, NEVER, Peer};
use crate::proxy::Proxy;
use crate::sockets;
use crate::support::{PATIENCE, eventually, in_good_time, outcome, refused, settle};
use crate::timing::Allowance;
use crate::transport::Transport;
use crate::wire::Side;

fn a_process_exits_in_silence_with_offers_and_pulls_standing() {
    let [mut first, mut second] = [(); 2].map(|()| Peer::local(&mut Peer::command()));
    first.send(&mut second);
    second.pull(1, &first.offer(1, MIXED, NEVER), NEVER);
    first.pull(2, &second.offer(2, MIXED, NEVER), NEVER);
    first.produce(1, [0, 1]);
    eventually(|| second.landed(1) == [0, 1]);

    assert_eq!(first.exit(false), "");
    assert!(matches!(second.end_of_pull(1), End::Peer(_)));
    second.offer(3, MIXED, NEVER);
    let printed = second.exit(true);
    assert!(!printed.contains("panicked"), "{printed}");
}

fn a_receiver_exits_with_a_read_in_flight() {
    exit_with_a_copy_in_flight(Transport::Queues);
}

fn a_sender_exits_with_a_write_in_flight() {
    exit_with_a_copy_in_flight(Transport::Tcp);
}

/// The side that started the copy exits, while the other is stopped.
fn exit_with_a_copy_in_flight(transport: Transport) {
    let (mut passive, passive_sends) = (transport.peer(), transport.passive_side() == Side::Sender);
    for (seed, drops_everything) in [(1, false), (2, true)] {
        let mut active = transport.peer();
        let (sender, receiver) =
            if passive_sends { (&mut passive, &mut active) } else { (&mut active, &mut passive) };
        sender.send(receiver);
        let ticket = sender.offer(seed, "(u8[8000000])", NEVER);
        let (proxy, clock) = (Proxy::on_loopback(ticket.address()), Allowance(PATIENCE).start());
        receiver.pull(seed, &proxy.redirect(&ticket), NEVER);
        transport.stall_a_copy(seed, (sender, &proxy, receiver), &clock).unwrap();
        let printed = active.exit(drops_everything);
        assert!(!printed.contains("panicked"), "{printed}");

        passive.resume();
        if passive_sends {
            passive.withdraw(seed);
            assert_eq!(passive.end_of_offer(seed), End::Done);
        } else {
            assert!(matches!(passive.end_of_pull(seed), End::Peer(_)));
        }
    }
    passive.assert_comes_to_rest();
}

fn dropped_endpoints_finish_their_work_and_then_leave_nothing() {
    rerun(
        |_| {},
        || {
            let threads = Usage::now().threads;
            let pair = Pair::on(Target::Host);
            let (manager, mut it) =
                (pair.receiver.manager().clone(), HalfWay::new(&pair, Terms::default()));
            drop(pair);
            settle();
            it.produce([2, 3]);
            outcome(&it.pull).and_then(|()| end_of(&it.offer)).unwrap();
            assert!(manager.from_device(&it.buffer).unwrap() == it.value);
            eventually(|| sockets::listeners(std::process::id()).is_empty());
            drop((it, manager));
            eventually(|| Usage::now().threads <= threads);
        },
    );
}

fn a_forked_child_is_refused_and_disturbs_nothing() {
    rerun(
        |_| {},
        || {
            let pair = Pair::on(Target::Host);
            let mut kept = Some((HalfWay::new(&pair, Terms::default()), pair));
            let is_refused = |error| matches!(error, Some(Error::Device(DeviceError::Forked)));
            for _ in 0..10 {
                in_fork(|| {
                    let (mut it, Pair { sender, receiver }) = kept.take().unwrap();
                    let ticket = it.offer.ticket();
                    it.offer.withdraw();
                    it.pull.cancel();
                    _ = sender.stats();
                    is_refused(sender.offer(&it.source, Terms::default()).err())
                        && is_refused(receiver.pull(ticket, in_good_time()).err())
                        && is_refused(
                            receiver.pull_into(ticket, &mut it.buffer, in_good_time()).err(),
                        )
                        && is_refused(it.offer.wait().err())
                        && is_refused(sender.shutdown(in_good_time()).err())
                        && is_refused(Endpoint::open(sender.manager()).err())
                });
            }
            let (mut it, pair) = kept.unwrap();
            it.produce([2, 3]);
            outcome(&it.pull).and_then(|()| end_of(&it.offer)).unwrap();
            it.assert_has([2, 3], &pair);
            pair.assert_works();
        },
    );
}

fn a_shutdown_is_heard_although_a_forked_child_has_the_sockets() {
    rerun(
        |_| {},
        || {
            let pair = Pair::on(Target::Host);
            pair.assert_works();
            let offer = pair.offer(&pair.source(MIXED, 1).0);
            let (ours, theirs) = UnixStream::pair().unwrap();
            // SAFETY: the child only waits until its parent's end is closed, and then ends without unwinding.
            let child = unsafe { libc::fork() };
            if child == 0 {
                drop(ours);
                _ = (&theirs).read(&mut [0]);
                // SAFETY: as above.
                unsafe { libc::_exit(0) };
            }
            pair.sender.shutdown(in_good_time()).unwrap();
            // The first may find the old connection, and the second then finds the listener.
            for _ in 0..2 {
                refused!(pair.fetch(&offer), Error::Remote(RemoteError::Peer { .. }));
            }
            drop(ours);
            // SAFETY: it is our child, and its status is not wanted.
            assert_eq!(unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) }, child);
        },
    );
}

crate::cases![ALONE: fn() =
    a_shutdown_is_heard_although_a_forked_child_has_the_sockets,
    a_process_exits_in_silence_with_offers_and_pulls_standing,
    a_receiver_exits_with_a_read_in_flight,
    a_sender_exits_with_a_write_in_flight,
    dropped_endpoints_finish_their_work_and_then_leave_nothing,
    a_forked_child_is_refused_and_disturbs_nothing,
];
