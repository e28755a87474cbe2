//! The sockets of birthday punches. Each talks to one address, and few of them ever hear from it,
//! so they are read by tasks and not by the workers.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use meshd_core::model::{MAX_DATAGRAM, Via};
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::net::UdpSocket;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::pipeline::Pipeline;
use super::udp::Socket;
use crate::packet::batch::PacketBatch;

/// This is twice what a punch opens. Beyond it, nothing is sent.
const SOCKET_LIMIT: usize = 1024;
/// A socket is closed if nothing arrives for this long: at first, and once something has.
const FIRST_ANSWER_TIME: Duration = Duration::from_secs(15);
const IDLE_TIME: Duration = Duration::from_secs(60);
const READS_PER_BATCH: usize = 32;

pub(crate) struct PunchedSockets {
    open: Mutex<BTreeMap<Via, Arc<UdpSocket>>>,
    receiver: Mutex<Option<(Pipeline, PacketBatch)>>,
    runtime: Handle,
}

impl PunchedSockets {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            open: Mutex::default(),
            receiver: Mutex::default(),
            runtime: Handle::current(),
        })
    }

    pub(crate) fn deliver_to(&self, pipeline: Pipeline) {
        *self.receiver.lock() = Some((pipeline, PacketBatch::default()));
    }

    /// A datagram that cannot be sent is lost, as it might be on the way.
    pub(crate) fn send(self: &Arc<Self>, via: Via, datagrams: &mut dyn Iterator<Item = &[u8]>) {
        if let Ok(socket) = self.socket(via) {
            datagrams.for_each(|datagram| drop(SockRef::from(&*socket).send(datagram)));
        }
    }

    fn socket(self: &Arc<Self>, via: Via) -> io::Result<Arc<UdpSocket>> {
        let mut open = self.open.lock();
        if let Some(socket) = open.get(&via) {
            return Ok(socket.clone());
        }
        let to = via.udp_address().filter(|_| open.len() < SOCKET_LIMIT);
        let socket = Socket::bind(0, false, Arc::default())?
            .connect(to.ok_or(io::ErrorKind::QuotaExceeded)?)?;
        let _runtime = self.runtime.enter();
        let socket = Arc::new(UdpSocket::from_std(socket)?);
        open.insert(via, socket.clone());
        tokio::spawn(self.clone().read(via, socket.clone()));
        Ok(socket)
    }

    async fn read(self: Arc<Self>, via: Via, socket: Arc<UdpSocket>) {
        let mut limit = FIRST_ANSWER_TIME;
        while matches!(timeout(limit, socket.readable()).await, Ok(Ok(()))) {
            if self.deliver(via, &socket) > 0 {
                limit = IDLE_TIME;
            }
            tokio::task::yield_now().await;
        }
        self.open.lock().remove(&via);
    }

    /// Returns how many datagrams there were.
    fn deliver(&self, via: Via, socket: &UdpSocket) -> usize {
        let Some((pipeline, batch)) = &mut *self.receiver.lock() else {
            return 0;
        };
        batch.clear();
        for _ in 0..READS_PER_BATCH {
            match socket.try_recv(batch.reserve(MAX_DATAGRAM)) {
                Ok(0) => {}
                Ok(length) => batch.commit(length),
                Err(_) => break,
            }
        }
        pipeline.receive(via, &mut batch.iter());
        batch.count()
    }
}
