//! Requests on a scripted library, since real NIXL cannot be made to refuse one part-way.

use std::cell::RefCell;
use std::collections::VecDeque;

use super::library::{IN_PROGRESS, SUCCESS};
use super::*;

const FAILED: Status = -2;

thread_local! {
    /// What the next posts and polls answer.
    static ANSWERS: RefCell<VecDeque<Status>> = const { RefCell::new(VecDeque::new()) };
}

extern "C" fn poll(_agent: Handle, _request: Handle) -> Status {
    ANSWERS.with_borrow_mut(VecDeque::pop_front).unwrap_or(IN_PROGRESS)
}

extern "C" fn post(agent: Handle, request: Handle, _options: Handle) -> Status {
    poll(agent, request)
}

fn read_two_segments(answers: &[Status]) -> Request {
    ANSWERS.set(answers.iter().copied().collect());
    let library =
        Library { post_xfer_req: post, get_xfer_status: poll, ..Library::doing_nothing() };
    let agent = Arc::new(Agent {
        raw: Mutex::new(Some(Owned(null_mut(), library.destroy_agent))),
        library: Box::leak(Box::new(library)),
        name: c"ours".into(),
        metadata: Vec::new(),
        is_tcp: false,
    });
    let segments = [0, 16].map(|at| Segment { local: at, remote: at, len: 8 });
    let spaces = (Space::Host(0), Space::Host(0));
    // SAFETY: this library touches no memory.
    unsafe { agent.start(Direction::Read, c"theirs", spaces, &segments) }.unwrap()
}

#[test]
fn a_read_that_is_refused_part_way_fails_only_once_its_earlier_segments_have_stopped() {
    let mut request = read_two_segments(&[FAILED, IN_PROGRESS, IN_PROGRESS, SUCCESS]);
    assert!(request.poll().is_pending());
    assert!(matches!(request.poll(), Poll::Ready(Err(_))));
}

#[test]
fn a_read_on_a_broken_connection_fails_at_once() {
    for answers in [[FAILED, FAILED], [IN_PROGRESS, FAILED]] {
        assert!(matches!(read_two_segments(&answers).poll(), Poll::Ready(Err(_))));
    }
}
