//! A worker thread. It sleeps until its TUN queue, its socket or its share of the switch's sockets
//! has packets, and then takes a batch of each.

use std::os::fd::AsFd;
use std::sync::Arc;

use meshd_core::model::Via;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::origin::Origin;
use super::pipeline::{Pipeline, Resources};
use super::udp::ReceiveBatch;
use crate::switch::Forwarder;
use nix::sys::epoll::Epoll;

/// Returns only when the TUN device has been deleted.
pub(super) fn run(resources: Resources, pods: Option<Arc<Epoll>>, read_udp: bool) {
    let queue = resources.queue.clone();
    let socket = resources.socket.clone();
    let mut pipeline = Pipeline::new(resources);
    let mut frame = vec![0; Forwarder::FRAME_LEN];
    let mut received = ReceiveBatch::new();
    let socket_events = if read_udp {
        PollFlags::POLLIN
    } else {
        PollFlags::empty()
    };
    let mut watched = vec![
        PollFd::new(queue.as_fd(), PollFlags::POLLIN),
        PollFd::new(socket.as_fd(), socket_events),
    ];
    watched.extend(
        pods.iter()
            .map(|pods| PollFd::new(pods.0.as_fd(), PollFlags::POLLIN)),
    );
    loop {
        if poll(&mut watched, PollTimeout::NONE).is_err() {
            continue;
        }
        let is_ready = |index: usize| {
            watched
                .get(index)
                .is_some_and(|fd| fd.any().unwrap_or(true))
        };
        let [from_tun, from_socket, from_pods] = [0, 1, 2].map(is_ready);
        if from_socket {
            received.receive(&socket);
            let mut datagrams = received.by_source().flat_map(|(source, ecn, datagrams)| {
                let origin = Origin {
                    ecn,
                    ..Via::Udp(source).into()
                };
                datagrams.map(move |datagram| (origin, datagram))
            });
            pipeline.receive_from(&mut datagrams);
        }
        // The kernel often answers a packet before the write to the TUN returns, so the TUN is read
        // after the socket without another poll.
        if (from_tun || from_socket) && pipeline.send_from_tun(&mut frame).is_err() {
            return;
        }
        if let Some(pods) = pods.as_deref().filter(|_| from_pods || from_socket) {
            pipeline.send_from_switch(pods, &mut frame);
        }
    }
}
