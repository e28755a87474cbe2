//! Listens on the VIP, and passes its connections on to where it leads.

use std::net::SocketAddr;

use anyhow::Context;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::model::BYPASS_MARK;
use crate::plan::Plan;
use crate::sockets;

/// A node's pods keep a few connections each. Beyond this, new ones are closed.
const CONNECTION_LIMIT: usize = 400;

#[derive(Default)]
pub(super) struct Proxy {
    /// Each VIP that is listened on, with where it leads.
    vips: Vec<(SocketAddr, watch::Sender<Vec<SocketAddr>>)>,
    servers: JoinSet<()>,
}

impl Proxy {
    pub(super) fn serve(&mut self, plan: &Plan) -> anyhow::Result<()> {
        for vip in &plan.vips {
            let targets = vip.targets.iter().map(|target| target.address).collect();
            match self.vips.iter().find(|(address, _)| *address == vip.address) {
                Some((_, current)) => drop(current.send_replace(targets)),
                None => {
                    let listener = sockets::listen_ahead(vip.address)
                        .with_context(|| format!("cannot listen on {}", vip.address))?;
                    let (current, targets) = watch::channel(targets);
                    self.servers.spawn(pass_on(listener, targets));
                    self.vips.push((vip.address, current));
                }
            }
        }
        Ok(())
    }
}

async fn pass_on(listener: TcpListener, targets: watch::Receiver<Vec<SocketAddr>>) {
    let mut connections = JoinSet::new();
    loop {
        let (client, _) = sockets::next_client(|| listener.accept()).await;
        while connections.try_join_next().is_some() {}
        if let Some(&target) = fastrand::choice(targets.borrow().iter())
            .filter(|_| connections.len() < CONNECTION_LIMIT)
        {
            connections.spawn(join(client, target));
        }
    }
}

async fn join(mut client: TcpStream, target: SocketAddr) -> std::io::Result<()> {
    client.set_nodelay(true)?;
    let mut server = sockets::connect(target, BYPASS_MARK).await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}
