//! The cases, one file for each area.

mod bad_input;
mod bound;
mod buffers;
mod cancellation;
mod casts;
mod completion;
mod copies;
mod deadlines;
mod destinations;
mod donation;
mod dynamic;
mod external_writes;
mod failures;
mod feeds;
mod host_memory;
mod interop;
mod launches;
mod layouts;
mod loads;
mod observing;
mod ordering;
mod policies;
mod prepared;
mod promises;
mod region_launches;
mod region_order;
mod region_routes;
mod regions;
mod round_trips;
mod routes;
mod saves;
mod streams;

use crate::rig::Rig;

pub type Body = fn(&Rig);
type Case = (&'static str, Body);

/// Lists a file's cases. One that is left out is dead code, which the lints refuse.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub const CASES: &[super::Case] = &[$((stringify!($case), $case)),*];
    };
}
use cases;

const AREAS: &[(&str, &[Case])] = &[
    ("bad_input", bad_input::CASES),
    ("bound", bound::CASES),
    ("buffers", buffers::CASES),
    ("cancellation", cancellation::CASES),
    ("casts", casts::CASES),
    ("completion", completion::CASES),
    ("copies", copies::CASES),
    ("deadlines", deadlines::CASES),
    ("destinations", destinations::CASES),
    ("donation", donation::CASES),
    ("dynamic", dynamic::CASES),
    ("external_writes", external_writes::CASES),
    ("failures", failures::CASES),
    ("feeds", feeds::CASES),
    ("host_memory", host_memory::CASES),
    ("interop", interop::CASES),
    ("launches", launches::CASES),
    ("layouts", layouts::CASES),
    ("loads", loads::CASES),
    ("observing", observing::CASES),
    ("ordering", ordering::CASES),
    ("policies", policies::CASES),
    ("prepared", prepared::CASES),
    ("promises", promises::CASES),
    ("region_launches", region_launches::CASES),
    ("region_order", region_order::CASES),
    ("region_routes", region_routes::CASES),
    ("regions", regions::CASES),
    ("round_trips", round_trips::CASES),
    ("routes", routes::CASES),
    ("saves", saves::CASES),
    ("streams", streams::CASES),
];

/// Every case, named `area::case`.
pub fn all() -> impl Iterator<Item = (String, Body)> {
    AREAS.iter().flat_map(|(area, cases)| {
        cases.iter().map(move |(name, body)| (format!("{area}::{name}"), *body))
    })
}
