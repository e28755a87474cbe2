//! The packet path: WireGuard between the TUN device and the network.
//!
//! Each worker thread owns a TUN queue and a UDP socket and runs every batch to completion, with no
//! channel or allocation per packet. The tunnel decides nothing about paths: it is given one
//! [`Route`](meshd_core::model::Route) per peer, and reports what it sees as [`Events`].
//!
//! `handle` starts the workers, each with a `pipeline`. A pipeline has four stages, and each uses
//! only those after it: `receive`, `handshake`, `outbound` and `send`. Under the userspace data
//! plane, every packet also passes the switch before it is encrypted and after it is decrypted.
//!
//! Only on a paced path do packets wait in a queue, which one more thread releases.

mod affinity;
mod control;
mod control_messages;
mod decrypt;
mod device;
mod drops;
mod events;
mod exits;
mod fragment;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod handle;
mod handshake;
mod lane;
mod members;
mod offload_state;
mod origin;
mod outbound;
mod peer;
mod pipeline;
mod punched;
mod rate_limit;
mod receive;
mod release_timer;
mod route_probe;
mod send;
mod send_queue;
mod shared;
mod sources;
mod udp;
mod worker;

pub(crate) use events::Events;
pub(crate) use handle::{Options, Tunnel};
pub(crate) use pipeline::Pipeline;
pub(crate) use punched::PunchedSockets;
