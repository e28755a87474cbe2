//! The container runtime: which CNI configuration it really uses, and its proxy variables.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use super::{Patient, Report};
use crate::host::CONFLIST;

/// The first that exists counts.
const CONTAINERD_CONFIGS: [&str; 4] = [
    "var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "var/snap/microk8s/current/args/containerd.toml",
    "etc/containerd/config.toml",
];
/// Words in the kubelet's files that show another runtime. Docker has a containerd too, which makes no pod.
const OTHER_RUNTIMES: [&str; 3] = ["--network-plugin=cni", "cri-dockerd.sock", "crio.sock"];
const KUBELET_FILES: [&str; 3] = ["kubeadm-flags.env", "config.yaml", "instance-config.yaml"];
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

/// A key of the `cni` table, under whichever plugin this version of containerd has it.
fn containerd_setting(config: &str, key: &str) -> Option<PathBuf> {
    let config: toml::Table = config.parse().ok()?;
    let value =
        config.get("plugins")?.as_table()?.values().find_map(|plugin| plugin.get("cni")?.get(key));
    value?.as_str().filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub(super) fn configuration(node: &Patient<'_>, report: &mut Report) {
    let places = node.places;
    let kubelet = KUBELET_FILES.map(|name| node.read(&format!("var/lib/kubelet/{name}"))).concat();
    let is_containerd = !OTHER_RUNTIMES.iter().any(|words| kubelet.contains(words));
    let found = CONTAINERD_CONFIGS
        .iter()
        .map(|path| (path, node.read(path)))
        .find(|(_, text)| is_containerd && !text.is_empty());
    for (key, ours, value) in
        [("conf_dir", &places.cni_conf_dir, "cniConf"), ("bin_dir", &places.cni_bin_dir, "cniBin")]
    {
        if let Some((path, config)) = &found
            && let Some(theirs) = containerd_setting(config, key).filter(|theirs| theirs != ours)
        {
            let what = format!(
                "The runtime uses {} (in /{path}), and never sees meshd's files in {}.",
                theirs.display(),
                ours.display()
            );
            return if theirs.starts_with("/var/lib/rancher/k3s") {
                report.problem("K3sFlannelOn", what, "k3s's own Flannel is on. Start every k3s server with `--flannel-backend=none --disable-network-policy`, then restart k3s on each node.")
            } else {
                report.problem("RuntimeLooksElsewhere", what, format!("Set {key} = {ours:?} in that file, and restart containerd. Or, if all nodes are like this one, install the chart with paths.{value}={}.", theirs.display()))
            };
        }
    }
    let is_config = |path: &PathBuf| {
        path.extension()
            .is_some_and(|end| ["conf", "conflist", "json"].iter().any(|known| end == *known))
    };
    let files = fs::read_dir(&places.cni_conf_dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    for file in files.filter(is_config) {
        let (is_first, name) = (file.file_name() < Some(CONFLIST.as_ref()), file.display());
        match (file.to_string_lossy().contains("multus"), is_first) {
            (false, true) => report.problem("RivalCniConfig", format!("The runtime uses {name}, which sorts before meshd's {CONFLIST}."), format!("Run `rm {name}`.")),
            (true, false) => report.problem(
                "MultusPassedOver",
                format!("meshd's {CONFLIST} sorts before {name}, so pods get no second interface."),
                "Give Multus's file a name that sorts first, such as 00-a-multus.conf, and have it delegate to meshd.",
            ),
            _ => {}
        }
    }
}

/// meshd ignores them, but the apiserver and the kubelet send cluster traffic to the proxy. Values
/// are never shown, as they can hold a password.
pub(super) fn proxies(node: &Patient<'_>, report: &mut Report) {
    let vip = super::services::vip(node);
    let mut affected: Vec<_> = (fs::read_dir("/proc").into_iter().flatten().flatten())
        .filter_map(|process| {
            let name = fs::read_to_string(process.path().join("comm")).ok()?.trim().to_owned();
            let environment = PROXIED_PROGRAMS
                .contains(&name.as_str())
                .then(|| fs::read(process.path().join("environ")))?
                .ok()?;
            let environment = String::from_utf8_lossy(&environment);
            let pairs = environment
                .split('\0')
                .filter_map(|pair| pair.split_once('='))
                .filter(|(_, value)| !value.is_empty());
            let variables: BTreeMap<_, _> =
                pairs.map(|(name, value)| (name.to_ascii_uppercase(), value)).collect();
            let has_proxy = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"]
                .iter()
                .any(|name| variables.contains_key(*name));
            let mut exceptions = variables
                .get("NO_PROXY")
                .into_iter()
                .flat_map(|list| list.split(','))
                .map(str::trim);
            let covers = |entry: &str| {
                entry == "*"
                    || entry
                        .parse::<ipnetwork::IpNetwork>()
                        .is_ok_and(|range| range.contains(vip.ip()))
            };
            (has_proxy && !exceptions.any(covers)).then_some(name)
        })
        .collect();
    affected.sort();
    affected.dedup();
    if !affected.is_empty() {
        report.note(
            "ProxyWithoutExceptions",
            format!("A proxy variable is set for {}, and NO_PROXY does not cover the cluster. meshd ignores it, but webhooks, probes and other plugins may not.", affected.join(" and ")),
            "Add NO_PROXY=localhost,127.0.0.1,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,.svc,.cluster.local where the proxy is set, and restart that service.",
        );
    }
}
