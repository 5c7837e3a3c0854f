//! A short soak. The `soak` program runs a long one.

use bufferry::Platform;
use bufferry_tests::soak::{Round, Tally};

fn soak(platform: Platform, seeds: std::ops::Range<u64>) {
    let mut tally = Tally::default();
    for seed in seeds {
        let round = Round { platform, seed, threads: 3, operations: 800, deadline: None };
        tally.add(round.run(|_| {}).unwrap_or_else(|difference| panic!("{difference}")));
    }
    assert_eq!(tally.missing(), [""; 0], "some kinds of operation never ran: {tally:?}");
}

#[test]
fn random_programs_match_the_model_on_the_host() {
    soak(Platform::Host, 0..20);
}

#[test]
#[cfg(target_os = "linux")]
fn random_programs_match_the_model_on_the_stand_in_driver() {
    stand_in::StandIn::new().shuffled(1).rerun(|| {
        soak(Platform::Cuda, 100..108);
        assert_eq!(stand_in::counters().zero_byte_calls, 0);
    });
}
