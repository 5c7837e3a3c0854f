//! Faults that other transfer libraries have shipped, each as a scenario, and a sweep that fails every call in turn.
//!
//! The ignored tests are slow, or need several gigabytes.

#[cfg(target_os = "linux")]
mod affinity;
mod callback_waits;
mod cancelled_writes;
mod capture;
mod driver_queue;
mod dropped;
mod exhaustion;
mod failures;
mod fairness;
mod full_pool;
#[cfg(target_os = "linux")]
mod graphs;
mod held_work;
mod host_kernels;
mod kernel_load;
mod lanes;
mod layouts;
mod lent_memory;
mod out_of_memory;
#[cfg(target_os = "linux")]
mod panics;
mod pinned_failures;
#[cfg(target_os = "linux")]
mod process;
mod races;
mod refusals;
mod rig;
mod shutdown;
mod sizes;
mod slabs;
mod staging;
mod stalls;
mod sub_byte;
mod sweep;
#[cfg(target_os = "linux")]
mod traces;
mod unclaimed;
