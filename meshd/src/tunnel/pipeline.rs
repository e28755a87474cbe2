//! One thread's way into the packet path: its buffers, and the operations that run as a batch.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use arc_swap::ArcSwap;
use meshd_core::model::{PeerId, Route, Via};

use super::affinity::Worker;
use super::device::Queue;
use super::exits::TunnelExits;
use super::handshake::{Handshakes, Target};
use super::members::{Member, Members};
use super::origin::Origin;
use super::receive::{ReceiveBuffers, Receiver};
use super::send::Sender;
use super::send_queue::SendQueue;
use super::shared::Shared;
use super::udp::Socket;
use crate::packet::batch::PacketBatch;
use crate::packet::offload::VirtioHeader;
use crate::switch::{Forwarder, Switch};
use meshd_core::flows::Side;
use nix::sys::epoll::Epoll;

/// A batch from the TUN ends after this many packets or full sends, so that the socket gets its
/// turn. Ending it after every send costs a tenth of the rate when traffic goes both ways.
const READS_PER_BATCH: usize = 128;
const SENDS_PER_BATCH: usize = 8;

/// What a pipeline is built from. It lends each stage only the parts that the stage needs.
#[derive(Clone)]
pub(super) struct Resources {
    pub(super) queue: Arc<Queue>,
    pub(super) socket: Arc<Socket>,
    pub(super) worker: Worker,
    pub(super) members: Arc<ArcSwap<Members>>,
    pub(super) handshakes: Arc<Handshakes>,
    pub(super) shared: Arc<Shared>,
    pub(super) switch: Option<Arc<Switch>>,
}

impl Resources {
    fn exits<'a, 'batch>(&'a self, sender: &'a mut Sender<'batch>) -> TunnelExits<'a, 'batch> {
        TunnelExits {
            sender,
            queue: &self.queue,
            drops: &self.shared.drops,
        }
    }
}

pub(crate) struct Pipeline {
    resources: Resources,
    send_queue: SendQueue,
    relay_buffer: PacketBatch,
    receive_buffers: Vec<ReceiveBuffers>,
}

impl Pipeline {
    pub(super) fn new(resources: Resources) -> Self {
        let send_queue = SendQueue::new(resources.socket.clone(), resources.shared.clone());
        Self {
            resources,
            send_queue,
            relay_buffer: PacketBatch::default(),
            receive_buffers: Vec::new(),
        }
    }

    /// Runs `work` with one view of the members and one reading of the clock, then sends what it
    /// has queued.
    fn batch<T>(
        &mut self,
        work: impl FnOnce(&mut Sender<'_>, &Resources, &mut Vec<ReceiveBuffers>) -> T,
    ) -> T {
        let resources = &self.resources;
        let members = resources.members.load();
        let mut sender = Sender::new(
            &members,
            Instant::now(),
            &mut self.send_queue,
            &mut self.relay_buffer,
            &resources.shared,
            resources.worker,
        );
        let result = work(&mut sender, resources, &mut self.receive_buffers);
        for mut answer in std::mem::take(&mut sender.answers) {
            let switch = resources.switch.as_deref();
            resources
                .exits(&mut sender)
                .deliver(switch, VirtioHeader::default(), &mut answer);
        }
        for (peer, lane, via) in std::mem::take(&mut sender.lanes_to_open) {
            if let Some(member) = members.get(peer) {
                let target = Target { member, lane };
                resources.handshakes.initiate(&mut sender, target, &[via]);
            }
        }
        sender.flush();
        result
    }

    /// Runs a batch for one peer, if it is still a member.
    fn with_member(
        &mut self,
        peer: PeerId,
        work: impl FnOnce(&mut Sender<'_>, &Resources, &Member),
    ) {
        self.batch(|sender, resources, _| {
            if let Some(member) = sender.members().get(peer) {
                work(sender, resources, member);
            }
        });
    }

    /// Sets where a peer's packets go, and sends those that were staged for it.
    pub(crate) fn set_route(&mut self, peer: PeerId, route: Option<Route>) {
        self.with_member(peer, |sender, _, member| sender.set_route(member, route));
    }

    /// Starts a handshake, sending the same initiation on every one of `vias`.
    pub(crate) fn initiate(&mut self, peer: PeerId, vias: &[Via]) {
        self.with_member(peer, |sender, resources, member| {
            resources
                .handshakes
                .initiate(sender, Target::first(member), vias);
        });
    }

    /// Sends a control message, padded to a packet of `size` bytes, if a session is confirmed.
    pub(crate) fn send_control(
        &mut self,
        peer: PeerId,
        via: Via,
        message: &[u8],
        size: u16,
        hop_limit: Option<u8>,
    ) {
        self.with_member(peer, |sender, _, member| {
            sender.send_control(member, via, message, size, hop_limit);
        });
    }

    /// Sends queued packets as they become due, and never returns.
    pub(super) fn release_queues(mut self) {
        loop {
            let peer = self.resources.shared.timer.next();
            self.with_member(peer, |sender, _, member| {
                sender.shape(member, |_, _| {});
            });
        }
    }

    pub(crate) fn send_empty(&mut self, via: Via, hop_limit: Option<u8>) {
        self.batch(|sender, _, _| sender.send_plain(via, &[], hop_limit));
    }

    /// Takes in datagrams that arrived on a stream or a punched socket.
    pub(crate) fn receive(&mut self, via: Via, datagrams: &mut dyn Iterator<Item = &[u8]>) {
        self.receive_from(&mut datagrams.map(|datagram| (via.into(), datagram)));
    }

    pub(super) fn receive_from(&mut self, datagrams: &mut dyn Iterator<Item = (Origin, &[u8])>) {
        self.batch(|sender, resources, buffers| {
            let mut receiver = Receiver {
                sender,
                buffers,
                handshakes: &resources.handshakes,
                queue: &resources.queue,
                switch: resources.switch.as_deref(),
            };
            receiver.receive(datagrams);
        });
    }

    /// Sends one batch of what the TUN queue holds. Fails only when the device has been deleted.
    pub(super) fn send_from_tun(&mut self, frame: &mut [u8]) -> io::Result<()> {
        self.batch(|sender, resources, _| {
            let mut sends = 0;
            for _ in 0..READS_PER_BATCH {
                match resources.queue.read(frame) {
                    Ok((header, packet)) if let Some(switch) = &resources.switch => {
                        Forwarder(switch).forward(
                            Side::Host,
                            header,
                            packet,
                            &mut resources.exits(sender),
                        );
                    }
                    Ok((header, packet)) => sender.send_packet(header, packet),
                    Err(error) if error.raw_os_error() == Some(libc::EBADFD) => return Err(error),
                    Err(_) => break,
                }
                if sender.is_full() {
                    sender.flush();
                    sends += 1;
                }
                if sends == SENDS_PER_BATCH {
                    break;
                }
            }
            Ok(())
        })
    }

    /// Forwards one batch from the switch's sockets that this worker waits on.
    pub(super) fn send_from_switch(&mut self, sockets: &Epoll, frame: &mut [u8]) {
        self.batch(|sender, resources, _| {
            if let Some(switch) = &resources.switch {
                Forwarder(switch).read(sockets, frame, &mut resources.exits(sender));
            }
        });
    }

    /// Runs the timers of WireGuard and of the shapers, and must be called once a second.
    pub(crate) fn tick(&mut self) {
        self.batch(|sender, resources, _| {
            resources.handshakes.tick(sender);
            for member in sender.members().iter() {
                sender.check_shaper(member);
            }
        });
    }
}
