//! The sizes of the tunnel that a pod's link is fitted to.

/// What WireGuard adds to a packet.
pub const SEAL_OVERHEAD: u16 = 32;
/// The bytes of one UDP GSO send, under an IPv6 header.
pub const MAX_BATCH_BYTES: usize = 65535 - 48;

/// A pod's super-packets are kept to what one UDP send holds once each segment is sealed. Otherwise
/// every one leaves a remainder that costs as much to route as the rest. A limit on segments instead
/// of bytes would slow connections with a small MSS.
pub(crate) fn super_packet_limit(mtu: u32) -> u32 {
    const TCP_HEADERS: u32 = 52;
    /// The kernel takes up to this much off the limit for headers.
    const HEADROOM: u32 = 512;
    MAX_BATCH_BYTES as u32 / (mtu + u32::from(SEAL_OVERHEAD)) * mtu.saturating_sub(TCP_HEADERS)
        + HEADROOM
}
