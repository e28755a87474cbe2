//! Keeps the Unix socket, and the servers on the overlay addresses.

use std::collections::BTreeMap;
use std::mem;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use meshd_cni::client::SOCKET_NAME;
use meshd_core::model::Block;
use tokio::task::JoinSet;

use super::requests::Requests;
use crate::files::ManagedFile;
use crate::{api, forward, sockets};

pub(super) struct Listeners {
    backend: Arc<Requests>,
    run_dir: PathBuf,
    socket_file: ManagedFile,
    /// Dropping a set stops its servers.
    socket_server: JoinSet<()>,
    metrics_port: u16,
    /// Here the VIP leads to the apiserver by way of an HTTP proxy.
    proxy_port: Option<u16>,
    http_servers: BTreeMap<SocketAddr, JoinSet<()>>,
}

impl Listeners {
    pub(super) fn open(
        backend: Arc<Requests>,
        run_dir: &Path,
        metrics_port: u16,
        proxy_port: Option<u16>,
    ) -> anyhow::Result<Self> {
        let (socket_file, socket_server) = serve_socket(run_dir, &backend)?;
        Ok(Self {
            backend,
            run_dir: run_dir.into(),
            socket_file,
            socket_server,
            metrics_port,
            proxy_port,
            http_servers: BTreeMap::new(),
        })
    }

    pub(super) fn reconcile(&mut self, blocks: &[Block], verify: bool) -> anyhow::Result<()> {
        let served = self.serve_http(blocks);
        if verify && !self.socket_file.is_intact() {
            (self.socket_file, self.socket_server) = serve_socket(&self.run_dir, &self.backend)?;
        }
        served
    }

    /// A port that is taken holds up no other.
    fn serve_http(&mut self, blocks: &[Block]) -> anyhow::Result<()> {
        let mut earlier = mem::take(&mut self.http_servers);
        let mut outcome = Ok(());
        for block in blocks {
            for port in [self.metrics_port].into_iter().chain(self.proxy_port) {
                let address = (block.overlay(), port).into();
                match earlier
                    .remove(&address)
                    .map_or_else(|| self.serve(address), Ok)
                {
                    Ok(server) => drop(self.http_servers.insert(address, server)),
                    Err(error) => outcome = Err(error),
                }
            }
        }
        outcome
    }

    fn serve(&self, address: SocketAddr) -> anyhow::Result<JoinSet<()>> {
        let mut server = JoinSet::new();
        if address.port() == self.metrics_port {
            let listener = api::http::bind(address)?;
            server.spawn(api::http::serve(listener, self.backend.clone()));
        } else {
            let listener = sockets::listen_freebind(address);
            let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
            let dialer = self.backend.cluster.dialer.clone();
            server.spawn(forward::serve(listener, move || {
                let dialer = dialer.clone();
                async move { dialer.connect_by_proxy().await }
            }));
        }
        Ok(server)
    }
}

fn serve_socket(
    run_dir: &Path,
    backend: &Arc<Requests>,
) -> anyhow::Result<(ManagedFile, JoinSet<()>)> {
    let listener = api::socket::bind(run_dir)?;
    let server = JoinSet::from_iter([api::socket::serve(listener, backend.clone())]);
    Ok((ManagedFile::new(run_dir.join(SOCKET_NAME), 0o600), server))
}
