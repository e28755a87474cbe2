//! The nodes and their network on one virtual clock.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::cluster::{API_DELAY, Published};
use super::nat::Kind;
use super::network::Network;
use super::node::{Node, Options, peer_id};
use super::packet::{Packet, Payload};
use crate::model::{PathKind, Route};

pub(super) struct World {
    pub(super) now: Instant,
    pub(super) rng: Rng,
    pub(super) network: Network,
    pub(super) nodes: Vec<Node>,
    /// The times at which nodes next see each other's changes.
    publications: VecDeque<Instant>,
    packets_sent: u32,
}

/// Of the steps that are due at the same time, the first in this order is taken first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Publish,
    Arrival,
    Timeout(usize),
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            now: crate::testing::start_time(),
            network: Network::new(rng.fork()),
            rng,
            nodes: Vec::new(),
            publications: VecDeque::new(),
            packets_sent: 0,
        }
    }

    /// Adds a node at a site of its own, and returns its index.
    pub(super) fn add(&mut self, kind: Kind, is_relay: bool) -> usize {
        let site = self.network.add_site(kind);
        self.add_to(site, is_relay)
    }

    pub(super) fn add_to(&mut self, site: usize, is_relay: bool) -> usize {
        let index = self.network.add_host(site, is_relay);
        let node = self.start(index, Options::default());
        self.nodes.push(node);
        index
    }

    pub(super) fn stop(&mut self, index: usize) {
        self.network.hosts[index].running = false;
    }

    /// The node loses its sessions, its streams and all that it knew about paths.
    pub(super) fn restart(&mut self, index: usize, options: Options) {
        self.network.close_streams(self.now, index);
        self.nodes[index] = self.start(index, options);
    }

    fn start(&mut self, index: usize, options: Options) -> Node {
        self.publications.push_back(self.now + API_DELAY);
        let host = &mut self.network.hosts[index];
        host.running = true;
        Node::start(self.now, index, host, options, self.rng.fork())
    }

    pub(super) fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some((at, step)) = self.next_step().filter(|(at, _)| *at <= end) {
            self.now = self.now.max(at);
            match step {
                Step::Publish => self.publish(),
                Step::Arrival => {
                    if let Some((index, arrival)) = self.network.advance() {
                        self.act(index, |node, now| node.handle_arrival(now, arrival));
                    }
                }
                Step::Timeout(index) => self.act(index, Node::handle_timeout),
            }
        }
        self.now = end;
    }

    /// A pod sends a packet as large as its path allows. Returns the packet's number.
    pub(super) fn send(&mut self, from: usize, to: usize) -> u32 {
        self.send_bytes(from, to, 1400)
    }

    pub(super) fn send_bytes(&mut self, from: usize, to: usize, size: u16) -> u32 {
        self.packets_sent += 1;
        let packet = Packet {
            size,
            payload: Payload::Pod(self.packets_sent),
        };
        self.act(from, |node, now| {
            node.tunnel.send_packet(now, peer_id(to), packet)
        });
        self.packets_sent
    }

    pub(super) fn kind(&self, from: usize, to: usize) -> PathKind {
        self.nodes[from].paths.report(peer_id(to)).unwrap().kind
    }

    pub(super) fn route(&self, from: usize, to: usize) -> Option<Route> {
        self.nodes[from].paths.report(peer_id(to)).unwrap().route
    }

    fn running(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(|index| self.network.hosts[*index].running)
    }

    fn next_step(&self) -> Option<(Instant, Step)> {
        let publication = self.publications.front().map(|at| (*at, Step::Publish));
        let arrival = self.network.next_arrival().map(|at| (at, Step::Arrival));
        let timeouts = self
            .running()
            .map(|index| (self.nodes[index].poll_timeout(), Step::Timeout(index)));
        timeouts.chain(publication).chain(arrival).min()
    }

    fn publish(&mut self) {
        self.publications.pop_front();
        for reader in Vec::from_iter(self.running()) {
            for author in (0..self.nodes.len()).filter(|author| *author != reader) {
                let spec = Published::by(&self.nodes[author]).spec(author, reader, &self.network);
                self.act(reader, |node, now| {
                    node.tunnel.add_peer(peer_id(author));
                    node.paths.set_peer(now, peer_id(author), spec);
                });
            }
        }
    }

    /// Applies `change` to a node, and carries out all that follows from it at this instant.
    pub(super) fn act(&mut self, index: usize, change: impl FnOnce(&mut Node, Instant)) {
        let node = &mut self.nodes[index];
        let before = Published::by(node);
        change(node, self.now);
        node.run(self.now, &mut self.network);
        if Published::by(node) != before {
            self.publications.push_back(self.now + API_DELAY);
        }
    }
}
