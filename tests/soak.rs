//! A short soak. The `soak` program runs a long one.

use bufferry::Platform;
use bufferry_tests::soak::{Round, Tally};

/// What a round reaches also depends on how its threads interleave, so a rare kind may take further rounds.
fn soak(platform: Platform, first_seed: u64, rounds: u64) {
    let mut tally = Tally::default();
    for (done, seed) in (1..=8 * rounds).zip(first_seed..) {
        let round = Round { platform, seed, threads: 3, operations: 800, deadline: None };
        tally.add(round.run(|_| {}).unwrap_or_else(|difference| panic!("{difference}")));
        if done >= rounds && tally.missing().is_empty() {
            return;
        }
    }
    panic!("these kinds of operation never ran: {:?} in {tally:?}", tally.missing());
}

#[test]
fn random_programs_match_the_model_on_the_host() {
    soak(Platform::Host, 0, 12);
}

#[test]
#[cfg(target_os = "linux")]
fn random_programs_match_the_model_on_the_stand_in_driver() {
    stand_in::StandIn::new().shuffled(1).rerun(|| {
        soak(Platform::Cuda, 100, 6);
        assert_eq!(stand_in::counters().zero_byte_calls, 0);
    });
}
