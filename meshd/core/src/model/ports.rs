//! The ports that the daemon listens on.

use std::ops::RangeInclusive;

pub const DEFAULT_PORT: u16 = 51830;
pub const APISERVER_PORT: u16 = 6443;
pub const DEFAULT_KUBELET_PORT: u16 = 10250;
/// The source ports with which the userspace data plane masquerades. They are above those that
/// Linux gives to clients.
pub const MASQUERADE_PORTS: RangeInclusive<u16> = 61440..=u16::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ports {
    /// The UDP and TCP port that is advertised to peers.
    pub public: u16,
    /// The TCP port on which the daemon listens for streams. It differs from `public` only if that
    /// port was in use.
    pub streams: u16,
    /// The port for health and metrics, on loopback and the overlay addresses.
    pub metrics: u16,
}
