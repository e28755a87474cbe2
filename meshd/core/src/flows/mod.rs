//! The decisions of the userspace data plane: where each packet goes, and under which addresses.
//!
//! The [`Tracker`] finds a packet's connection in the `table`. For a first packet it asks
//! `opening`, which applies Services, host ports, steering, policy and masquerade, in that order.
//! Nothing here sees a packet's bytes.

mod affinity;
mod host_routes;
mod layout;
mod opening;
mod shares;
mod table;
#[cfg(test)]
mod tests;
mod tracker;
mod types;

pub use host_routes::{HostRoutes, host_routes};
pub use tracker::Tracker;
pub use types::{Forward, HostStack, Kind, Rejection, Side, Tuple};
