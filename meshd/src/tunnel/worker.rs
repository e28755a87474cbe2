//! A worker thread: sleeps until its TUN queue or its socket has packets, and takes a batch of each.

use std::io;
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::offload::VirtioHeader;
use super::pipeline::{Batch, Pipeline};
use super::udp::Receiver;
use crate::model::{MAX_BATCH_BYTES, Via};

/// A batch from the TUN ends after this many packets, or one full send, so the socket gets its turn.
const READS_PER_BATCH: usize = 128;

pub(super) fn run(mut pipeline: Pipeline, udp: bool) {
    let tunnel = pipeline.tunnel.clone();
    let lane = &tunnel.lanes[pipeline.lane];
    let mut frame = vec![0; VirtioHeader::LEN + usize::from(u16::MAX)];
    let mut receiver = Receiver::new();
    let mut watched = [
        PollFd::new(lane.queue.as_fd(), PollFlags::POLLIN),
        PollFd::new(lane.socket.as_fd(), if udp { PollFlags::POLLIN } else { PollFlags::empty() }),
    ];
    loop {
        if poll(&mut watched, PollTimeout::NONE).is_err() {
            continue;
        }
        let [from_tun, from_socket] = watched.each_ref().map(|fd| fd.any().unwrap_or(true));
        if from_socket {
            receiver.receive(&lane.socket);
            pipeline.batch(|batch| {
                batch.receive(&mut receiver.batches().flat_map(|(source, datagrams)| {
                    datagrams.map(move |datagram| (Via::Udp(source).into(), datagram))
                }));
            });
        }
        // A packet written to the TUN is often answered before the write returns.
        if (from_tun || from_socket) && pipeline.batch(|batch| drain(batch, &mut frame)).is_err() {
            return tunnel.device_gone.notify_one();
        }
    }
}

/// Fails only when the device has been deleted.
fn drain(batch: &mut Batch<'_>, frame: &mut [u8]) -> io::Result<()> {
    for _ in 0..READS_PER_BATCH {
        match batch.lane.queue.read(frame) {
            Ok((header, packet)) => batch.send_from_tun(header, packet),
            Err(error) if error.raw_os_error() == Some(libc::EBADFD) => return Err(error),
            Err(_) => break,
        }
        if batch.buffers.outbox.datagrams.total_bytes() > MAX_BATCH_BYTES / 8 * 7 {
            break;
        }
    }
    Ok(())
}
