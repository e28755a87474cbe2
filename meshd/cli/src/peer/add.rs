//! `meshd peer add`.
//!
//! The MeshPeer first has a key that only this process knows, with which it tries the nodes, and
//! expires within minutes. It gets the device's key last, so a run that is cut short lets nobody
//! in.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use boringtun::x25519::{self, StaticSecret};
use clap::Args;
use meshd_core::model::{HostPort, MeshPeer, PublicKey};
use meshd_core::objects::GROUP;
use meshd_core::plan::external::{DeviceConfig, Gateway, free_address, gateways};
use serde_json::{Value, json};

use super::cluster::ClusterState;
use super::{config, gateway, handshake};
use crate::kubectl::Kubectl;
use crate::output::print;

/// This leaves room for a clock that is a little off.
const TRIAL_TIME: Duration = Duration::from_mins(15);
/// A MeshPeer has this as its endpoint while nodes are being tried.
const UNFINISHED: &str = "(being added)";

#[derive(Args)]
pub struct Arguments {
    /// Draw the configuration as a QR code, for WireGuard's app on a phone
    #[arg(long, conflicts_with = "public_key")]
    qr: bool,
    /// Take this key, whose private half is on the device, and make none
    #[arg(long, value_name = "KEY")]
    public_key: Option<PublicKey>,
    /// Cut the device off after a time such as 8h or 30d, or at one such as 2030-01-31T18:00:00Z
    #[arg(long, value_name = "TIME", value_parser = expiry)]
    expires: Option<SystemTime>,
    /// Connect through this node [default: the first that answers]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Where the device reaches that node [default: the first that answers]
    #[arg(long, value_name = "HOST[:PORT]")]
    endpoint: Option<String>,
    /// Give the device this private address [default: a free one in 10.251.0.0/16]
    #[arg(long)]
    address: Option<IpAddr>,
    #[command(flatten)]
    options: config::Options,
}

fn expiry(text: &str) -> Result<SystemTime, &'static str> {
    let text = text.trim();
    let now = SystemTime::now();
    // Both cases of M have a meaning, which is minutes and months.
    let folded = text
        .chars()
        .map(|c| if c == 'M' { c } else { c.to_ascii_lowercase() });
    let at = match humantime::parse_duration(&folded.collect::<String>()) {
        Ok(time) => jiff::Timestamp::try_from(now).and_then(|now| now.checked_add(time)),
        Err(_) => text
            .parse()
            .or_else(|_| format!("{text}T00:00:00Z").parse()),
    };
    let at = at.map_err(|_| "write it like 8h, 30d, 2030-01-31 or 2030-01-31T18:00:00Z")?;
    Some(at.into())
        .filter(|at| *at > now)
        .ok_or("that time has passed")
}

pub(super) fn run(kubectl: &Kubectl, name: &str, arguments: &Arguments) -> anyhow::Result<()> {
    let mut cluster = ClusterState::read(kubectl)?;
    match cluster.objects.peers.get(name) {
        Some(old) if old.endpoint == UNFINISHED => {
            kubectl.run(&["delete", "meshpeer", name])?;
            cluster.objects.peers.remove(name);
        }
        Some(_) => bail!(
            "the MeshPeer {name} exists; `meshd peer show {name}` prints its configuration, and \
             `meshd peer remove {name}` removes it"
        ),
        None => {}
    }
    let candidates = candidates(&cluster, arguments)?;
    let free = || free_address(&cluster.snapshot, &cluster.objects, name);
    let address = arguments
        .address
        .or_else(free)
        .context("no address is free")?;
    let (secret, made_key) = key_pair()?;
    let key = arguments.public_key.unwrap_or(made_key);
    let peer = MeshPeer {
        public_key: key.into(),
        address: address.to_string(),
        node: candidates[0].name.to_string(),
        seniority: (i64::MAX, 0),
        ..MeshPeer::default()
    };
    check(&cluster, name, peer)?;
    let dns = arguments.options.dns(&cluster, address)?;
    let given = arguments
        .endpoint
        .as_ref()
        .map(|text| HostPort::parse(text, candidates[0].port));
    let given = given.transpose()?;

    let (trial_secret, trial_key) = key_pair()?;
    let spec = json!({
        "publicKey": trial_key,
        "address": address,
        "node": candidates[0].name,
        "endpoint": UNFINISHED,
        "expires": timestamp(SystemTime::now() + TRIAL_TIME),
    });
    let object = json!({
        "apiVersion": format!("{GROUP}/v1"),
        "kind": MeshPeer::KIND,
        "metadata": { "name": name },
        "spec": spec,
    });
    kubectl.run_with(&["create", "--filename=-"], &object.to_string())?;
    let finish = || {
        let (node, endpoint) =
            gateway::choose(&cluster, &candidates, given.as_ref(), |gateway, lines| {
                patch(kubectl, name, json!({ "node": gateway.name }))?;
                handshake::answering(&trial_secret, gateway.key, lines)
            })?;
        let spec = json!({
            "publicKey": key,
            "node": node.name,
            "endpoint": endpoint.to_string(),
            "expires": arguments.expires.map(timestamp),
        });
        let config = DeviceConfig {
            private_key: (key == made_key).then(|| BASE64_STANDARD.encode(secret.as_bytes())),
            address,
            dns,
            node_key: node.key,
            allowed_ips: arguments.options.allowed_ips(&cluster, address, &endpoint),
            endpoint,
        };
        let text = if arguments.qr {
            config::as_qr_code(&config)?
        } else {
            config.to_string()
        };
        patch(kubectl, name, spec)?;
        print(&text)
    };
    finish().inspect_err(|_| drop(kubectl.run(&["delete", "meshpeer", name])))
}

/// Returns the nodes to try, of which there is at least one.
fn candidates(cluster: &ClusterState<'_>, arguments: &Arguments) -> anyhow::Result<Vec<Gateway>> {
    let mut all = gateways(&cluster.snapshot, cluster.server().as_ref());
    ensure!(
        !all.is_empty(),
        "meshd has not started on any node yet; `kubectl -n meshd-system get pods` shows its pods"
    );
    if let Some(node) = &arguments.node {
        all.retain(|gateway| gateway.name.as_str().eq_ignore_ascii_case(node.trim()));
        ensure!(
            !all.is_empty(),
            "no such node runs meshd; `kubectl get meshnodes` lists those that do"
        );
    }
    Ok(all)
}

/// Fails if the new peer would be refused, or would cause a route to be.
fn check(cluster: &ClusterState<'_>, name: &str, peer: MeshPeer) -> anyhow::Result<()> {
    let mut objects = cluster.objects.clone();
    objects.peers.insert(name.into(), Arc::new(peer));
    let before = cluster.review(&cluster.objects).problems;
    if let Some(problem) = cluster.review(&objects).problems.difference(&before).next() {
        let what = problem.finding().what;
        bail!("this would not work; choose another key or --address. {what}");
    }
    Ok(())
}

fn key_pair() -> anyhow::Result<(StaticSecret, PublicKey)> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).context("cannot make a key")?;
    let secret = StaticSecret::from(bytes);
    let public = PublicKey(x25519::PublicKey::from(&secret).to_bytes());
    Ok((secret, public))
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

fn patch(kubectl: &Kubectl, name: &str, spec: Value) -> anyhow::Result<()> {
    let patch = format!("--patch={}", json!({ "spec": spec }));
    kubectl
        .run(&["patch", "meshpeer", name, "--type=merge", &patch])
        .map(drop)
}
