//! Makes a device's configuration, and prints it.

use std::net::IpAddr;

use anstyle::{Ansi256Color, Color, Style};
use anyhow::{Context, bail};
use clap::Args;
use ipnetwork::IpNetwork;
use meshd_core::model::{HostPort, is_public, truncated};
use meshd_core::plan::external::{DeviceConfig, Gateway, gateways, outermost};
use qrcode::render::unicode::Dense1x2;
use qrcode::{EcLevel, QrCode};

use super::cluster::ClusterState;
use super::handshake::Line;
use crate::output::{note, print};

/// A camera needs black on white, whatever the terminal's own colours are.
const BLACK_ON_WHITE: Style = Ansi256Color(16)
    .on_default()
    .bg_color(Some(Color::Ansi256(Ansi256Color(231))));

#[derive(Args)]
pub struct Options {
    /// Use cluster DNS. All of the device's lookups then go there while it is connected
    #[arg(long)]
    dns: bool,
    /// Route this range to the cluster too, such as that of a MeshRoute to come
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    allow: Vec<IpNetwork>,
}

impl Options {
    pub(super) fn dns(
        &self,
        cluster: &ClusterState<'_>,
        address: IpAddr,
    ) -> anyhow::Result<Option<IpAddr>> {
        self.dns.then(|| cluster.dns(address)).transpose()
    }

    /// Returns the ranges that a device with this address routes into its tunnel.
    pub(super) fn allowed_ips(
        &self,
        cluster: &ClusterState<'_>,
        address: IpAddr,
        endpoint: &HostPort,
    ) -> Vec<IpNetwork> {
        let line = Line::open(endpoint);
        let remote = line.as_ref().map(|line| line.remote);
        let remote = remote.or(endpoint.literal().map(|at| at.ip()));
        // A node makes configurations for other machines, whose networks are not its own.
        let local = line
            .map(|line| line.local)
            .filter(|ip| !cluster.is_node_address(*ip));
        let mut ranges = cluster.ranges();
        for (name, (routed, _)) in cluster.review(&cluster.objects).routes {
            for range in routed.into_iter().map(|range| range.dialled) {
                match remote
                    .into_iter()
                    .chain(local)
                    .find(|ip| range.contains(*ip))
                {
                    Some(ip) => note(&format!(
                        "{range} of the MeshRoute {name} is left out, because the device needs \
                         {ip} outside the tunnel. Give that route an alias, or add --allow {range}."
                    )),
                    None => ranges.push(range),
                }
            }
        }
        ranges.extend(self.allow.iter().copied().map(truncated));
        ranges.retain(|range| range.is_ipv4() == address.is_ipv4());
        outermost(ranges)
    }
}

pub(super) fn show(
    cluster: &ClusterState<'_>,
    name: &str,
    options: &Options,
) -> anyhow::Result<()> {
    let review = cluster.review(&cluster.objects);
    if let Some(finding) = review
        .refusal_of_peer(name)
        .map(|problem| problem.finding())
    {
        bail!("{} {}", finding.what, finding.fix);
    }
    let peer = review
        .peers
        .get(name)
        .with_context(|| format!("there is no MeshPeer {name}; `meshd peer list` names them"))?;
    let all = gateways(&cluster.snapshot, cluster.server().as_ref());
    let gateway = all.iter().find(|gateway| gateway.name == peer.node);
    let gateway = gateway.with_context(|| format!("{} does not run meshd", peer.node))?;
    let endpoint = match cluster.objects.peers[name].endpoint.as_str() {
        "" => likeliest_endpoint(gateway).context("its node has no address; set spec.endpoint")?,
        text => HostPort::parse(text, gateway.port).context("cannot read spec.endpoint")?,
    };
    let config = DeviceConfig {
        private_key: None,
        address: peer.address,
        dns: options.dns(cluster, peer.address)?,
        node_key: gateway.key,
        allowed_ips: options.allowed_ips(cluster, peer.address, &endpoint),
        endpoint,
    };
    print(&config.to_string())
}

/// The apiserver's name may be that of a load balancer, so a public address is likelier.
fn likeliest_endpoint(gateway: &Gateway) -> Option<HostPort> {
    let endpoints = gateway.endpoints.iter();
    let usable = endpoints.filter(|one| one.literal().is_some() || Line::open(one).is_some());
    let best = usable.min_by_key(|endpoint| match endpoint.literal() {
        Some(at) if is_public(at.ip()) => 0,
        None => 1,
        Some(_) => 2,
    });
    gateway.outside_endpoint.as_ref().or(best).cloned()
}

pub(super) fn as_qr_code(config: &DeviceConfig) -> anyhow::Result<String> {
    let code = QrCode::with_error_correction_level(config.to_string(), EcLevel::L);
    let code = code.context(
        "the configuration has too many ranges for a QR code; leave out --qr, and copy the file",
    )?;
    let picture = code.render::<Dense1x2>().build();
    let lines = picture
        .lines()
        .map(|line| format!("{BLACK_ON_WHITE}{line}{BLACK_ON_WHITE:#}\n"));
    Ok(lines.collect())
}
