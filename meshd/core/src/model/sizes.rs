//! The tunnel's packet sizes, from which the MTU and GSO limit of a pod's link follow.

/// The default MTU of pods. With WireGuard's overhead it fits a 1500-byte IPv6 underlay.
pub const DEFAULT_MTU: u16 = 1420;
/// The largest packet inside a tunnel: a jumbo frame with a relay's header, and room to spare.
pub const MAX_PACKET: u16 = 9216;
/// The bytes that WireGuard's header and authentication tag add to a packet.
pub const WIREGUARD_OVERHEAD: u16 = 32;
/// The largest WireGuard message.
pub const MAX_DATAGRAM: usize = (MAX_PACKET + WIREGUARD_OVERHEAD) as usize;
/// The largest payload of one UDP GSO send, which leaves room for the IPv6 and UDP headers.
pub const MAX_BATCH_BYTES: usize = 65535 - 48;

/// Returns the GSO size limit of a pod's link. It is chosen so that all segments of one GSO packet
/// fit in one UDP send after encryption. Otherwise each GSO packet would need a second, small send,
/// which costs as much to route as the first. Limiting the number of segments instead of bytes
/// would slow connections with a small MSS.
pub fn gso_max_size(mtu: u32) -> u32 {
    const TCP_HEADERS: u32 = 52;
    /// The kernel subtracts up to this many bytes from the limit for headers.
    const HEADROOM: u32 = 512;
    MAX_BATCH_BYTES as u32 / (mtu + u32::from(WIREGUARD_OVERHEAD)) * mtu.saturating_sub(TCP_HEADERS)
        + HEADROOM
}
