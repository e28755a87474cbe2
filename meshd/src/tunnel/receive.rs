//! The inbound path: decrypt each datagram, then deliver its packet to the TUN, to the path logic
//! or, on a relay, to another peer. A packet that came through a relay takes both steps twice.

use std::cell::RefCell;
use std::io::IoSlice;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use meshd_core::model::flow_log::DropCause;
use meshd_core::model::{PeerId, TunnelEvent, Via};
use meshd_core::shaping::Message;

use super::affinity::lane_of_index;
use super::control;
use super::decrypt::{decrypt, receiver_index};
use super::device::Queue;
use super::drops::DropReason;
use super::exits::TunnelExits;
use super::handshake::{Handshakes, Target};
use super::members::Member;
use super::origin::Origin;
use super::send::Sender;
use crate::packet::batch::PacketBatch;
use crate::packet::ecn::Ecn;
use crate::packet::ip::{CONTROL, IpPacket, RELAYED};
use crate::packet::offload::{Coalescer, Transport, VirtioHeader};
use crate::switch::Switch;

/// Decrypted packets are delivered once they fill this much, while they are still in the cache.
const DELIVERY_BYTES: usize = 128 * 1024;
/// No control message is longer than this without its padding.
const CONTROL_LIMIT: usize = 512;

#[derive(Default)]
pub(super) struct ReceiveBuffers {
    packets: PacketBatch,
    runs: Vec<Run>,
    /// The relayed packets that are for this node, as indices into `packets`.
    to_decapsulate: Vec<(Origin, usize)>,
    /// The relayed packets that are to be forwarded, all to the same peer.
    to_forward: PacketBatch,
    /// The shapers' messages, which are handled once the packets before them have been delivered.
    messages: Vec<(Run, Message)>,
    coalescer: Coalescer,
    /// The packet that is passing the switch.
    frame: RefCell<Vec<u8>>,
}

/// Consecutive decrypted packets from one lane of a peer, on one path.
#[derive(Clone)]
struct Run {
    peer: PeerId,
    lane: u8,
    via: Via,
    indices: Range<usize>,
}

/// Receives for the length of one batch.
pub(super) struct Receiver<'a, 'batch> {
    pub(super) sender: &'a mut Sender<'batch>,
    /// A stack, because relayed packets are received while their outer packets are still in use.
    pub(super) buffers: &'a mut Vec<ReceiveBuffers>,
    pub(super) handshakes: &'a Handshakes,
    pub(super) queue: &'a Queue,
    pub(super) switch: Option<&'a Switch>,
}

/// Returns the peer and the lane that a data message claims to be from.
fn claimed_lane(datagram: &[u8]) -> Option<(PeerId, u8)> {
    receiver_index(datagram).map(lane_of_index)
}

impl Receiver<'_, '_> {
    pub(super) fn receive(&mut self, datagrams: &mut dyn Iterator<Item = (Origin, &[u8])>) {
        let mut buffers = self.buffers.pop().unwrap_or_default();
        let mut datagrams = datagrams.peekable();
        while let Some((origin, first)) = datagrams.next() {
            let Some((id, lane)) = claimed_lane(first) else {
                self.handshakes.receive(self.sender, origin, first);
                continue;
            };
            let member = self.sender.members().get(id);
            let member = member.filter(|one| one.may_use(origin.via));
            let Some(member) = member.filter(|one| one.peer.lane_numbers().contains(&lane)) else {
                self.sender.shared.drops.count(DropReason::NoPeer);
                continue;
            };
            let mut bytes = buffers.packets.total_bytes();
            let rest = std::iter::from_fn(|| {
                let (_, next) = datagrams.next_if(|(from, next)| {
                    bytes < DELIVERY_BYTES
                        && (from.via, from.ecn) == (origin.via, origin.ecn)
                        && claimed_lane(next) == Some((id, lane))
                })?;
                bytes += next.len();
                Some(next)
            });
            let run = [first].into_iter().chain(rest);
            self.decrypt_run(member, lane, origin, run, &mut buffers);
            if bytes >= DELIVERY_BYTES {
                self.deliver(&mut buffers);
            }
        }
        self.deliver(&mut buffers);
        self.buffers.push(buffers);
    }

    /// Decrypts consecutive data messages of one lane, taking its lock only once.
    fn decrypt_run<'d>(
        &mut self,
        member: &Member,
        number: u8,
        origin: Origin,
        datagrams: impl Iterator<Item = &'d [u8]>,
        buffers: &mut ReceiveBuffers,
    ) {
        let now = self.sender.now();
        let start = buffers.packets.count();
        let via = origin.via;
        let mut lane = member.peer.lane(number).lock();
        let mut last_authentic = None;
        let mut traffic = false;
        for datagram in datagrams {
            match decrypt(
                member,
                &mut lane,
                origin,
                datagram,
                now,
                &mut buffers.packets,
            ) {
                Ok(is_traffic) => {
                    last_authentic = Some(datagram);
                    traffic |= is_traffic;
                }
                Err(reason) => self.sender.shared.drops.count(reason),
            }
        }
        let index = last_authentic.and_then(receiver_index);
        let Some((session, index)) = lane.session.as_mut().zip(index) else {
            return;
        };
        let is_new = session.confirm_by_data(index, now) && number == 0;
        if matches!(via, Via::Udp(_)) && lane.changes_reader_often(self.sender.worker.number) {
            member.peer.are_lanes_mixed.store(true, Relaxed);
        }
        let reports = [
            is_new.then(|| lane.session_report(via, now)),
            // A MeshPeer that has moved may send nothing but keepalives.
            (traffic || member.is_external)
                .then(|| lane.source_report(via, now))
                .flatten(),
            traffic.then(|| lane.traffic_report(now)).flatten(),
        ];
        drop(lane);
        for report in reports.into_iter().flatten() {
            self.sender.shared.events.report(member.id, report);
        }
        buffers.runs.push(Run {
            peer: member.id,
            lane: number,
            via,
            indices: start..buffers.packets.count(),
        });
        if is_new {
            self.sender.start_session(member);
        }
    }

    fn deliver(&mut self, buffers: &mut ReceiveBuffers) {
        let mut runs = std::mem::take(&mut buffers.runs);
        for run in runs.drain(..) {
            self.dispatch(run, buffers);
        }
        buffers.runs = runs;
        match self.switch {
            Some(switch) => self.pass_to_switch(switch, buffers),
            None => self.write_to_tun(&buffers.packets, &mut buffers.coalescer),
        }
        for (run, message) in buffers.messages.drain(..) {
            self.handle_message(run, message);
        }
        if !buffers.to_decapsulate.is_empty() {
            let packets = &buffers.packets;
            let mut inner = buffers
                .to_decapsulate
                .drain(..)
                .filter_map(|(origin, index)| {
                    Some((origin, IpPacket::new(packets.get(index))?.payload()))
                });
            self.receive(&mut inner);
        }
        buffers.packets.clear();
    }

    fn handle_message(
        &mut self,
        Run {
            peer, lane, via, ..
        }: Run,
        message: Message,
    ) {
        let Some(member) = self.sender.members().get(peer) else {
            return;
        };
        match message {
            Message::Marker(marker) => self.sender.answer_marker(member, lane, via, marker),
            Message::Receipt(receipt) => self.sender.receive_receipt(member, receipt),
            Message::Handshake { lane, message } => {
                let target = Target { member, lane };
                self.handshakes
                    .receive_for_lane(self.sender, target, via, &message);
            }
        }
    }

    /// Checks the source of each packet of a run, and passes the packet to its next step.
    fn dispatch(&mut self, run: Run, buffers: &mut ReceiveBuffers) {
        let Run {
            peer, via, indices, ..
        } = run.clone();
        let members = self.sender.members();
        let Some(from) = members.get(peer) else {
            return self
                .sender
                .shared
                .drops
                .add(DropReason::NoPeer, indices.len());
        };
        // The packets of a run mostly share their addresses, so both lookups are cached.
        let mut allowed: Option<IpAddr> = None;
        let mut is_allowed_ip = |source| {
            if allowed != Some(source) && members.owner(source).is_some_and(|m| m.id == peer) {
                allowed = Some(source);
            }
            allowed == Some(source)
        };
        let mut next_hop: Option<(IpAddr, &Member)> = None;
        for index in indices {
            let packet = buffers.packets.get(index);
            let Some(ip) = IpPacket::new(packet) else {
                self.sender.shared.drops.count(DropReason::Malformed);
                continue;
            };
            match ip.protocol() {
                CONTROL => {
                    let message = &ip.payload()[..ip.payload().len().min(CONTROL_LIMIT)];
                    self.sender
                        .agree_on_lanes(from, control::announced_lanes(packet));
                    match Message::decode(message) {
                        Some(message) => buffers.messages.push((run.clone(), message)),
                        None => self
                            .sender
                            .shared
                            .events
                            .report(peer, TunnelEvent::Control(via, message.to_vec())),
                    }
                }
                // Relay headers never nest, which bounds the recursion of `receive`.
                RELAYED if matches!(via, Via::Relay(_)) => {
                    self.sender.shared.drops.count(DropReason::RelayRefused);
                }
                RELAYED if from.relay && members.overlay.contains(&ip.destination()) => {
                    let origin = Origin {
                        via: Via::Relay(peer),
                        sender: Some(ip.source()),
                        ecn: Ecn::of(packet),
                    };
                    buffers.to_decapsulate.push((origin, index));
                }
                RELAYED => {
                    let to = ip.destination();
                    if next_hop.is_none_or(|(last, _)| last != to) {
                        self.forward(next_hop, &mut buffers.to_forward);
                        next_hop = members
                            .owner(to)
                            .filter(|m| m.id != peer && !m.is_external)
                            .map(|m| (to, m));
                    }
                    // A packet from another relay has had its source checked there. It only must
                    // not claim to be from this node.
                    let is_source_valid = if from.relay {
                        !members.overlay.contains(&ip.source())
                    } else {
                        is_allowed_ip(ip.source())
                    };
                    let hops = ip.hop_limit_offset();
                    if members.relay && is_source_valid && next_hop.is_some() && packet[hops] > 0 {
                        let copy = buffers.to_forward.reserve(packet.len());
                        copy.copy_from_slice(packet);
                        copy[hops] -= 1;
                        buffers.to_forward.commit(packet.len());
                    } else {
                        self.sender.shared.drops.count(DropReason::RelayRefused);
                    }
                }
                _ if is_allowed_ip(ip.source()) => {
                    buffers.coalescer.add(&buffers.packets, index, |transport| {
                        self.queue.offloads(transport)
                            && self.sender.shared.offloads.allows_coalescing(transport)
                            && (self.switch.is_none() || transport == Transport::Tcp)
                    });
                }
                _ => self.sender.shared.drops.report(
                    DropReason::WrongSource,
                    DropCause::ForgedSource,
                    packet,
                ),
            }
        }
        self.forward(next_hop, &mut buffers.to_forward);
    }

    fn forward(&mut self, next_hop: Option<(IpAddr, &Member)>, packets: &mut PacketBatch) {
        if let Some((_, member)) = next_hop.filter(|_| packets.count() > 0) {
            self.sender.forward(member, packets);
            self.sender.flush();
            packets.clear();
        }
    }

    fn pass_to_switch(&mut self, switch: &Switch, buffers: &mut ReceiveBuffers) {
        let drops = &self.sender.shared.drops;
        let exits = RefCell::new(TunnelExits {
            sender: self.sender,
            queue: self.queue,
            drops,
        });
        let pass = |parts: &[IoSlice<'_>]| {
            let frame = &mut *buffers.frame.borrow_mut();
            frame.clear();
            parts.iter().for_each(|part| frame.extend_from_slice(part));
            let (header, packet) = frame.split_at_mut(VirtioHeader::LEN);
            exits
                .borrow_mut()
                .deliver(Some(switch), VirtioHeader::decode(header), packet);
        };
        let merged = |_, parts: &[IoSlice<'_>]| {
            pass(parts);
            true
        };
        let single = |packet: &[u8]| pass(&[&[0; VirtioHeader::LEN], packet].map(IoSlice::new));
        buffers.coalescer.drain(&buffers.packets, merged, single);
    }

    fn write_to_tun(&self, packets: &PacketBatch, coalescer: &mut Coalescer) {
        coalescer.drain(
            packets,
            |transport, parts| match self.queue.write_parts(parts) {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                    self.sender.shared.offloads.disable_coalescing(transport);
                    false
                }
                Err(_) => false,
                Ok(()) => true,
            },
            |packet| {
                if self.queue.write(packet).is_err() {
                    self.sender.shared.drops.count(DropReason::WriteFailed);
                }
            },
        );
    }
}
