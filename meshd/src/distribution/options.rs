//! The options that the kubelet, k3s, RKE2 and k0s were given, wherever people put those.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::root::HostRoot;

const RANCHER_CONFIGS: [&str; 2] = [
    "/etc/rancher/k3s/config.yaml",
    "/etc/rancher/rke2/config.yaml",
];
/// These directories have units, init scripts, and files of variables and flags.
const SERVICE_DIRECTORIES: [&str; 6] = [
    "/etc/systemd/system",
    "/etc/init.d",
    "/etc/default",
    "/etc/sysconfig",
    "/var/lib/kubelet",
    "/var/snap/microk8s/current/args",
];
/// These set variables for every service, or for the kubelet's. Only proxies are taken from them.
const OTHER_VARIABLES: [&str; 5] = [
    "/etc/systemd/system.conf",
    "/etc/systemd/system.conf.d",
    "/run/systemd/system/kubelet.service.d",
    "/usr/lib/systemd/system/kubelet.service.d",
    "/etc/environment",
];
/// The names of those files start with one of these, and so do those of the running programs.
const PROGRAMS: [&str; 6] = [
    "k3s",
    "rke2",
    "k0s",
    "kubelet",
    "kubeadm-flags",
    "containerd",
];
const DATA_DIRECTORIES: [&str; 3] = [
    "/var/lib/rancher/k3s",
    "/var/lib/rancher/rke2",
    "/var/lib/k0s",
];

/// Each option has the name of its flag. Some values are secrets, so none is ever printed.
#[derive(Default)]
pub(crate) struct Options(Vec<(String, String)>);

impl Options {
    /// The running programs come first, because files may be left from an earlier install.
    pub(crate) fn read(root: HostRoot<'_>) -> Self {
        let mut options = Self::default();
        for process in root.list("/proc") {
            options.add_process(root, &process);
        }
        for config in RANCHER_CONFIGS {
            let later = rancher_drop_ins(root, config).into_iter().rev();
            for path in later.chain([config.into()]) {
                options.add_yaml(&root.read(path));
            }
        }
        let entries = SERVICE_DIRECTORIES.iter().flat_map(|path| root.list(path));
        for entry in entries.filter(|entry| is_program(entry)) {
            for path in root.list(&entry).into_iter().chain([entry]) {
                options.add_script(&root.read(path));
            }
        }
        let mut others = Self::default();
        for entry in OTHER_VARIABLES {
            for path in root.list(entry).into_iter().chain([entry.into()]) {
                others.add_script(&root.read(path));
            }
        }
        options.0.extend(
            others
                .0
                .into_iter()
                .filter(|(name, _)| name.ends_with("-proxy")),
        );
        options
    }

    /// Reads a command, which may start with variables and may hold a script.
    pub(crate) fn of_command(words: &[String]) -> Self {
        let mut options = Self::default();
        options.add_words(words);
        words.iter().for_each(|word| options.add_script(word));
        options
    }

    pub(crate) fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        let named = self.0.iter().filter(move |(known, _)| known == name);
        named.map(|(_, value)| value.as_str())
    }

    /// Returns where k3s, RKE2 or k0s may keep this file, the likeliest place first.
    pub(crate) fn in_data_directory(&self, file: &str) -> Vec<PathBuf> {
        let given = self.values("data-dir").chain(self.values("d"));
        let mut paths = Vec::new();
        for path in given
            .chain(DATA_DIRECTORIES)
            .map(|path| Path::new(path).join(file))
        {
            if path.is_absolute() && !paths.contains(&path) {
                paths.push(path);
            }
        }
        paths
    }

    /// Only root's processes outside any container count, so no pod or user has a say.
    fn add_process(&mut self, root: HostRoot<'_>, process: &Path) {
        let name = process.file_name().unwrap_or_default().to_string_lossy();
        if name.parse::<u32>().is_err() {
            return;
        }
        // Reading `cmdline` hangs while that process is stuck on a dead mount, and this does not.
        let status = root.read(process.join("status"));
        let field = |label| status.lines().find_map(|line| line.strip_prefix(label));
        let is_trusted =
            field("Uid:") == Some("\t0\t0\t0\t0") && field("NSpid:").map(str::trim) == Some(&name);
        if !is_trusted || !field("Name:").is_some_and(|name| is_program(name.trim().as_ref())) {
            return;
        }
        let line = root.read(process.join("cmdline"));
        let words: Vec<_> = line.split('\0').map(String::from).collect();
        self.add_words(&words);
        // A process's variables can be read only with all of its capabilities.
        let variables = root.read(process.join("environ"));
        let variables = variables
            .split('\0')
            .filter_map(|word| word.split_once('='));
        for (name, value) in variables.filter(|(name, _)| name.to_lowercase().ends_with("_proxy")) {
            self.add(name, value);
        }
        // k3s hides its own arguments, but runs its containerd out of its data directory.
        let directories = words.iter().filter_map(|word| {
            let config = word.strip_suffix("/agent/etc/containerd/config.toml");
            config.or(word.rsplit_once("/data/").map(|(directory, _)| directory))
        });
        directories.for_each(|directory| self.add("data-dir", directory));
    }

    fn add_yaml(&mut self, text: &str) {
        let Ok(Value::Object(config)) = serde_saphyr::from_str(text) else {
            return;
        };
        for (name, value) in &config {
            let values = value.as_array().into_iter().flatten().chain([value]);
            for value in values {
                match value {
                    Value::String(text) => self.add(name, text),
                    Value::Bool(flag) => self.add(name, &flag.to_string()),
                    _ => {}
                }
            }
        }
    }

    /// Splits a unit or a script into words, line by line. A line whose quote goes on in the next
    /// is split at its spaces.
    pub(crate) fn words_of(text: &str) -> Vec<String> {
        let lines = text.lines().map(|line| line.trim().trim_end_matches('\\'));
        let split =
            |line: &str| shlex::split(line).or_else(|| shlex::split(&line.replace('"', "")));
        lines.filter_map(split).flatten().collect()
    }

    fn add_script(&mut self, text: &str) {
        self.add_words(&Self::words_of(text));
    }

    fn add_words(&mut self, words: &[String]) {
        for (index, word) in words.iter().enumerate() {
            if let Some((name, value)) = word.split_once('=') {
                self.add(name, value);
            } else if let Some(value) = words.get(index + 1).filter(|_| word.starts_with('-')) {
                self.add(word, value);
            }
        }
    }

    /// A value may hold further options, as that of `--kubelet-arg` or `KUBELET_EXTRA_ARGS` does.
    fn add(&mut self, name: &str, value: &str) {
        let name = name
            .trim_matches(['-', '+'])
            .to_lowercase()
            .replace('_', "-");
        let name = name.trim_prefix("k3s-").trim_prefix("rke2-");
        self.0.push((name.into(), value.trim().into()));
        if ["arg", "args", "environment"]
            .iter()
            .any(|end| name.ends_with(end))
        {
            self.add_script(value);
        }
    }
}

/// Returns the files that k3s or RKE2 reads after `config`, in order.
pub(crate) fn rancher_drop_ins(root: HostRoot<'_>, config: &str) -> Vec<PathBuf> {
    let mut paths = root.list(format!("{config}.d"));
    paths.retain(|path| {
        path.extension()
            .is_some_and(|end| end == "yaml" || end == "yml")
    });
    paths
}

fn is_program(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    PROGRAMS.iter().any(|program| name.starts_with(program))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files;

    #[test]
    fn an_option_is_found_wherever_people_put_it() -> anyhow::Result<()> {
        let unit = "/etc/systemd/system/k3s-agent.service";
        let config = "/etc/rancher/k3s/config.yaml";
        let flags = "/var/lib/kubelet/kubeadm-flags.env";
        for (path, text, name) in [
            (
                "/etc/environment",
                "HTTPS_PROXY=\"/a b\"\r\n",
                "https-proxy",
            ),
            (
                "/etc/systemd/system.conf.d/1.conf",
                "DefaultEnvironment=A=1 \"https_proxy=/a b\"",
                "https-proxy",
            ),
            (config, "data-dir: /a b\r\ntoken: x\r\n", "data-dir"),
            (
                "/etc/rancher/rke2/config.yaml.d/1.yaml",
                "data-dir: '/a b' ",
                "data-dir",
            ),
            (config, "kubelet-arg+:\n- cluster-dns='/a b'", "cluster-dns"),
            (
                unit,
                "ExecStart=k3s \\\n agent \\\r\n\t'--data-dir' \\\n\t'/a b' \\\n",
                "data-dir",
            ),
            (
                unit,
                "# --data-dir /old\nExecStart=k3s agent \"--data-dir=/a b\"",
                "data-dir",
            ),
            (&format!("{unit}.env"), "K3S_DATA_DIR='/a b'", "data-dir"),
            (
                &format!("{unit}.d/1.conf"),
                "Environment=\"K3S_DATA_DIR='/a b'\"",
                "data-dir",
            ),
            (
                flags,
                "KUBELET_KUBEADM_ARGS=\"-v 2 --cluster-dns '/a b'\"",
                "cluster-dns",
            ),
            (
                "/proc/7/cmdline",
                "/usr/bin/kubelet\0--cluster-dns\0/a b\0",
                "cluster-dns",
            ),
            (
                "/proc/7/cmdline",
                "/a b/data/3f/bin/containerd-shim-runc-v2\0",
                "data-dir",
            ),
        ] {
            let directory = tempfile::tempdir()?;
            let root = HostRoot(directory.path());
            let write =
                |path, text: &str| files::replace(&root.resolve(path), text.as_bytes(), 0o600);
            write(path, text)?;
            write(
                "/etc/rancher/k3s/config.yaml.d/1.yaml.before-meshd",
                "data-dir: /old",
            )?;
            write(
                "/proc/7/status",
                "Name:\tkubelet\nUid:\t0\t0\t0\t0\nNSpid:\t7\n",
            )?;
            write(
                "/proc/8/status",
                "Name:\tkubelet\nUid:\t0\t0\t0\t0\nNSpid:\t8\t1\n",
            )?;
            write(
                "/proc/8/cmdline",
                "kubelet\0--data-dir=/pod\0--cluster-dns=/pod",
            )?;
            let options = Options::read(root);
            assert_eq!(Vec::from_iter(options.values(name)), ["/a b"], "{text}");
        }
        Ok(())
    }
}
