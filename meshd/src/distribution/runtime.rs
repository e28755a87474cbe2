//! Finds out whether containerd looks for CNI files where meshd puts them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use meshd_core::model::RuntimeMismatch;
use toml_edit::{DocumentMut, Item, TableLike, Value};
use wildmatch::WildMatch;

use super::options::Options;
use super::root::HostRoot;

/// k3s and RKE2 write this file into their data directory.
const GENERATED_CONFIG: &str = "agent/etc/containerd/config.toml";
pub(crate) const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
pub(crate) const RANCHER_SOCKET: &str = "/run/k3s/containerd/containerd.sock";
const OTHER_CONFIGS: [&str; 2] = [
    "/var/snap/microk8s/current/args/containerd.toml",
    CONTAINERD_CONFIG,
];
const KUBELET_FILES: [&str; 3] = ["kubeadm-flags.env", "config.yaml", "instance-config.yaml"];

#[derive(PartialEq)]
pub(crate) enum KubeletRuntime {
    Containerd,
    Docker,
    CriO,
}

/// Returns `None` if kubeadm has set up no kubelet. A containerd configuration alone proves
/// nothing, because Docker has one too.
pub(crate) fn of_kubelet(root: HostRoot<'_>) -> Option<KubeletRuntime> {
    let files = KUBELET_FILES.map(|name| root.read(Path::new("/var/lib/kubelet").join(name)));
    let text = files.concat();
    if text.contains("--network-plugin=cni") || text.contains("cri-dockerd.sock") {
        Some(KubeletRuntime::Docker)
    } else if text.contains("crio.sock") {
        Some(KubeletRuntime::CriO)
    } else {
        (!text.is_empty()).then_some(KubeletRuntime::Containerd)
    }
}

/// Says whether kubeadm has set up this node and no k3s or RKE2 runs, so that their files are
/// leftovers.
pub(crate) fn has_kubeadm_replaced_rancher(root: HostRoot<'_>) -> bool {
    of_kubelet(root).is_some() && !root.has(RANCHER_SOCKET)
}

/// `conflist` and `plugin` are the paths at which this process finds meshd's two files.
pub(crate) fn mismatch(
    root: HostRoot<'_>,
    options: &Options,
    conflist: &Path,
    plugin: &Path,
) -> Option<RuntimeMismatch> {
    if of_kubelet(root).is_some_and(|runtime| runtime != KubeletRuntime::Containerd) {
        return None;
    }
    let mut files = options.in_data_directory(GENERATED_CONFIG);
    if has_kubeadm_replaced_rancher(root) {
        files.clear();
    }
    files.extend(OTHER_CONFIGS.map(PathBuf::from));
    let main = files.into_iter().find(|file| root.has(file))?;
    let configs: Vec<(DocumentMut, _)> = with_imports(root, &main)
        .into_iter()
        .filter_map(|file| Some((root.read(&file).parse().ok()?, file)))
        .collect();
    // containerd 2.1 has a list of directories for plugins, and still reads the older setting.
    [
        ("conf_dir", conflist),
        ("bin_dir", plugin),
        ("bin_dirs", plugin),
    ]
    .into_iter()
    .find_map(|(key, ours)| {
        let (theirs, file) = configs
            .iter()
            .map(|(config, file)| (directories(config, key), file))
            .rfind(|(theirs, _)| !theirs.is_empty())?;
        let first = theirs.first()?.clone();
        let is_found = theirs
            .iter()
            .any(|directory| has_file(root, directory, ours));
        (!is_found).then(|| RuntimeMismatch {
            is_k3s: key == "conf_dir" && first.ends_with("agent/etc/cni/net.d"),
            file: file.clone(),
            key: key.into(),
            theirs: first,
            ours: ours.parent().unwrap_or(ours).into(),
        })
    })
}

/// Returns containerd's main file, and then those that it imports. A later one overrides the rest.
pub(crate) fn with_imports(root: HostRoot<'_>, main: &Path) -> Vec<PathBuf> {
    let config: DocumentMut = root.read(main).parse().unwrap_or_default();
    let patterns = config.get("imports").and_then(Item::as_array);
    let mut files = vec![main.to_path_buf()];
    for pattern in patterns.into_iter().flatten().filter_map(Value::as_str) {
        let pattern = main.parent().unwrap_or(main).join(pattern);
        let matcher = WildMatch::new(&pattern.to_string_lossy());
        for file in root.list(pattern.parent().unwrap_or(&pattern)) {
            if matcher.matches(&file.to_string_lossy()) && !files.contains(&file) {
                files.push(file);
            }
        }
    }
    files
}

/// The plugin that holds the `cni` table differs between versions, so all are searched.
fn directories(config: &DocumentMut, key: &str) -> Vec<PathBuf> {
    let plugins = config.get("plugins").and_then(Item::as_table_like);
    let plugins = plugins.into_iter().flat_map(TableLike::iter);
    let settings = plugins.filter_map(|(_, plugin)| plugin.get("cni")?.get(key)?.as_value());
    let values = settings.flat_map(|value| value.as_array().into_iter().flatten().chain([value]));
    let paths = values.filter_map(Value::as_str);
    paths
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
        .collect()
}

/// Says whether the host's directory has this file of meshd's, or will have once that is written.
/// A container may see the same directory under another path.
fn has_file(root: HostRoot<'_>, directory: &Path, ours: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let our_directory = ours.parent().unwrap_or(ours);
    let is_same = match (identity(&root.resolve(directory)), identity(our_directory)) {
        (Some(theirs), Some(ours)) => theirs == ours,
        _ => directory == our_directory,
    };
    is_same || root.has(directory.join(ours.file_name().unwrap_or_default()))
}
