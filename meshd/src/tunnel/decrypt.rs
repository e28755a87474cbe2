//! Decrypts one data message.

use std::time::{Duration, Instant};

use boringtun::noise::errors::WireGuardError;
use boringtun::noise::{Packet, Tunn, TunnResult};
use meshd_core::model::MAX_PACKET;

use super::drops::DropReason;
use super::fragment;
use super::lane::Lane;
use super::members::Member;
use super::origin::Origin;
use crate::packet::batch::PacketBatch;
use crate::packet::ecn::Ecn;
use crate::packet::ip::{CONTROL, IpPacket, RELAYED};

/// ECN marks are ignored for this long after a false one, on all paths from that peer.
const DISTRUST_TIME: Duration = Duration::from_secs(600);

/// Returns the receiver index of a data message, and `None` for any other datagram.
pub(super) fn receiver_index(datagram: &[u8]) -> Option<u32> {
    match Tunn::parse_incoming_packet(datagram) {
        Ok(Packet::PacketData(data)) => Some(data.receiver_idx),
        _ => None,
    }
}

/// Adds the packet in a data message to `packets`. Returns whether it was traffic, as opposed to a
/// keepalive or a control message.
pub(super) fn decrypt(
    from: &Member,
    lane: &mut Lane,
    origin: Origin,
    datagram: &[u8],
    now: Instant,
    packets: &mut PacketBatch,
) -> Result<bool, DropReason> {
    let session = lane.session.as_mut().ok_or(DropReason::Unauthentic)?;
    let buffer = packets.reserve(datagram.len());
    let packet = match session.tunn.decapsulate(None, datagram, buffer) {
        TunnResult::WriteToTunnelV4(packet, _) | TunnResult::WriteToTunnelV6(packet, _) => packet,
        TunnResult::Err(WireGuardError::InvalidCounter | WireGuardError::DuplicateCounter) => {
            return Err(DropReason::ReplayWindow);
        }
        TunnResult::Err(_) => return Err(DropReason::Unauthentic),
        TunnResult::Done | TunnResult::WriteToNetwork(_) => return Ok(false),
    };
    let length = packet.len();
    let ip = IpPacket::new(packet)
        .filter(|_| length <= MAX_PACKET.into())
        .ok_or(DropReason::Malformed)?;
    let has_relay_header = ip.protocol() == RELAYED;
    let is_control = ip.protocol() == CONTROL;
    if from.is_external && (has_relay_header || is_control) {
        return Err(DropReason::RelayRefused);
    }
    let is_fragment = is_control && fragment::is_fragment(packet);
    let is_traffic = is_fragment || !is_control;
    // A control message leaves without ECN. If some router sets those bits regardless, believing it
    // would drop every packet that cannot be marked.
    let is_believed = lane
        .ecn_mangled_at
        .is_none_or(|at| now > at + DISTRUST_TIME);
    if !is_traffic && origin.ecn != Ecn::NotCapable {
        lane.ecn_mangled_at = Some(now);
    } else if is_believed && !origin.ecn.pass_inwards(packet) {
        return Err(DropReason::Congestion);
    }
    if !is_fragment {
        packets.commit(length);
    } else if let Some(session) = receiver_index(datagram)
        && let Some(whole) = lane.reassembler.add(packet, session, now)
    {
        packets.push(&whole);
    }
    if is_traffic {
        lane.count_received(length, origin.via, has_relay_header);
    }
    Ok(is_traffic)
}
