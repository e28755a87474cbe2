//! Checks which CNI configuration the container runtime really uses, and its proxy variables.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnetwork::IpNetwork;
use meshd_core::problem::Problem;

use super::machine::Machine;
use super::report::Report;
use crate::host::cni_config::CONFLIST;
use crate::host::multus;

const PROXIED_PROGRAMS: [&str; 8] = [
    "containerd",
    "dockerd",
    "crio",
    "kubelet",
    "kube-apiserver",
    "k3s-agent",
    "k3s-server",
    "rke2",
];

pub(super) fn configuration(node: &Machine<'_>, report: &mut Report) {
    let paths = node.paths;
    if let Some(mismatch) = paths.runtime_mismatch(&node.options) {
        let finding = Problem::RuntimeLooksElsewhere(mismatch).finding();
        return report.problem(&finding.reason, finding.what, finding.fix);
    }
    let has_multus_first = paths.cni_conf_dir.join(multus::COPY).exists();
    let is_installed = paths.cni_conf_dir.join(CONFLIST).exists();
    let is_config = |path: &PathBuf| {
        path.extension().is_some_and(|end| {
            ["conf", "conflist", "json"]
                .iter()
                .any(|known| end == *known)
        })
    };
    let files = fs::read_dir(&paths.cni_conf_dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    for file in files.filter(is_config) {
        let is_first = file.file_name() < Some(CONFLIST.as_ref());
        let name = file.display();
        match (file.to_string_lossy().contains("multus"), is_first) {
            (false, true) => report.problem(
                "RivalCniConfig",
                format!("The runtime uses {name}, which sorts before meshd's {CONFLIST}."),
                format!("Run `rm {name}`."),
            ),
            (true, false) if is_installed && !has_multus_first => report.problem(
                "MultusPassedOver",
                format!("{name} does not delegate to meshd, so the runtime passes Multus over."),
                "Restart Multus's pod on this node, so that it finds meshd. If Multus is gone, \
                 delete that file.",
            ),
            _ => {}
        }
    }
}

/// Reports proxy variables that make the apiserver, the kubelet or the runtime send cluster traffic
/// to a proxy. Their values are never shown, because they can hold a
/// password.
pub(super) fn proxies(vip: IpAddr, report: &mut Report) {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut affected: Vec<_> = processes
        .filter_map(|process| proxied_program(&process.path(), vip))
        .collect();
    affected.sort();
    affected.dedup();
    if !affected.is_empty() {
        report.note(
            "ProxyWithoutExceptions",
            format!(
                "A proxy variable is set for {}, and NO_PROXY does not cover the cluster. meshd \
                 does not mind, but webhooks, probes and other plugins may.",
                affected.join(" and ")
            ),
            "Add NO_PROXY=localhost,127.0.0.1,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,.svc,\
             .cluster.local where the proxy is set, and restart that service.",
        );
    }
}

/// Returns the name of a process if it is one of `PROXIED_PROGRAMS` and would connect to the VIP
/// through a proxy.
fn proxied_program(process: &Path, vip: IpAddr) -> Option<&'static str> {
    let name = fs::read_to_string(process.join("comm")).ok()?;
    let name = PROXIED_PROGRAMS
        .into_iter()
        .find(|known| *known == name.trim())?;
    let environment = String::from_utf8_lossy_owned(fs::read(process.join("environ")).ok()?);
    let pairs = environment
        .split('\0')
        .filter_map(|pair| pair.split_once('='));
    let set = pairs.filter(|(_, value)| !value.is_empty());
    let variables: BTreeMap<_, _> = set
        .map(|(name, value)| (name.to_ascii_uppercase(), value))
        .collect();
    let has_proxy = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"]
        .iter()
        .any(|name| variables.contains_key(*name));
    let mut exceptions = variables
        .get("NO_PROXY")
        .into_iter()
        .flat_map(|list| list.split(','));
    let covers = |entry: &str| {
        entry.trim() == "*"
            || entry
                .trim()
                .parse::<IpNetwork>()
                .is_ok_and(|range| range.contains(vip))
    };
    (has_proxy && !exceptions.any(covers)).then_some(name)
}
