//! The CNI plugin, which gives a pod a routed veth pair. It talks to the kernel and to the daemon's
//! socket, never to the network.
//!
//! The public modules are what it and the daemon agree on: how a block maps to links and addresses,
//! what is recorded about a pod, and the messages between the two.

pub mod attachment;
pub mod block;
mod capabilities;
mod environment;
mod error;
#[cfg(feature = "fuzz")]
mod fuzz;
mod lease;
mod link;
mod loopback;
pub mod message;
pub mod netlink;
mod pod;
pub mod port;
mod program;
mod protocol;
mod sandbox;
mod shaping;
pub mod sizes;

pub use program::main;
