//! Hears from the kernel when a table of nftables is deleted, as `nft flush ruleset` does. Isolated
//! pods are open until meshd's is back, so that cannot wait for the next inspection.

use std::io;

use meshd_cni::netlink::{DATAGRAM_LIMIT, messages};
use netlink_sys::protocols::NETLINK_NETFILTER;
use netlink_sys::{AsyncSocket, AsyncSocketExt, TokioSocket};

const TABLE_DELETED: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_DELTABLE) as u16;

#[derive(Default)]
pub(crate) struct Flushes(Option<TokioSocket>);

impl Flushes {
    /// While anyone listens, the kernel describes every change of every program.
    pub(crate) fn listen(&mut self, is_wanted: bool) -> io::Result<()> {
        if !is_wanted {
            self.0 = None;
        } else if self.0.is_none() {
            let mut socket = TokioSocket::new(NETLINK_NETFILTER)?;
            socket.socket_mut().bind_auto()?;
            socket.socket_mut().add_membership(libc::NFNLGRP_NFTABLES as u32)?;
            self.0 = Some(socket);
        }
        Ok(())
    }

    /// Also completes when notices were lost.
    pub(crate) async fn next(&self) {
        let Some(socket) = &self.0 else { return std::future::pending().await };
        let mut notices = Vec::with_capacity(DATAGRAM_LIMIT);
        loop {
            notices.clear();
            let is_deletion =
                |notice: &[u8]| notice.get(4..6) == Some(&TABLE_DELETED.to_ne_bytes());
            if socket.recv(&mut notices).await.is_err() || messages(&notices).any(is_deletion) {
                return;
            }
        }
    }
}
