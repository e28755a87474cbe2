//! Finds what runs this node's pods.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use clap::ValueEnum;

use crate::distribution::runtime::{self, KubeletRuntime};
use crate::distribution::{HostRoot, Options};

/// RKE2 installs the units of both roles elsewhere, so only the one that is enabled is found here.
const UNIT_DIRECTORIES: [&str; 3] = ["/etc/systemd/system", ENABLED_UNITS, "/etc/init.d"];
const ENABLED_UNITS: &str = "/etc/systemd/system/multi-user.target.wants";
const ENABLED_SCRIPTS: &str = "/etc/runlevels/default";
pub(super) const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
const CHOICE: &str =
    "say what this node runs, or will run, with --for; `meshd setup --help` lists the choices";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Target {
    K3sServer,
    K3sAgent,
    Rke2Server,
    Rke2Agent,
    Containerd,
    Docker,
}

/// An installation of k3s or of RKE2, or one that is still to come.
pub(super) struct Rancher {
    pub(super) product: &'static str,
    pub(super) config: String,
    pub(super) data: PathBuf,
    pub(super) service: Option<Service>,
}

/// A systemd unit or an init script that starts a server or an agent.
pub(super) struct Service {
    pub(super) path: PathBuf,
    pub(super) flags: Options,
    pub(super) is_server: bool,
    is_enabled: bool,
    uses_docker: bool,
}

impl Service {
    fn read(root: HostRoot<'_>, path: PathBuf, product: &str) -> Option<Self> {
        let name = path.file_name()?.to_str()?.trim_suffix(".service");
        let is_its = name.starts_with(product) && !name.contains('.');
        if !is_its {
            return None;
        }
        let drop_ins = root.list(format!("{}/{name}.service.d", UNIT_DIRECTORIES[0]));
        let files = drop_ins.iter().chain([&path]);
        let words: Vec<_> = files
            .flat_map(|file| Options::words_of(&root.read(file)))
            .collect();
        // An init script has all the arguments in one variable.
        let parts: Vec<_> = words
            .iter()
            .flat_map(|word| word.split(['=', ' ']))
            .collect();
        let role = parts.array_windows().find_map(|&[before, role]| {
            let follows_program = before.ends_with(product) || before == "command_args";
            (follows_program && matches!(role, "server" | "agent")).then_some(role)
        });
        let links = [
            format!("{ENABLED_UNITS}/{name}.service"),
            format!("{ENABLED_SCRIPTS}/{name}"),
        ];
        Some(Self {
            is_enabled: links.iter().any(|link| root.has(link)),
            path,
            is_server: role? == "server",
            uses_docker: parts.contains(&"--docker"),
            flags: Options::of_command(&words),
        })
    }
}

impl Rancher {
    /// A node may have the services of both roles. `is_server` says which is meant, if it is known.
    pub(super) fn read(
        root: HostRoot<'_>,
        options: &Options,
        product: &'static str,
        is_server: Option<bool>,
    ) -> Self {
        let entries = UNIT_DIRECTORIES.iter().flat_map(|path| root.list(path));
        let services = entries.filter_map(|path| Service::read(root, path, product));
        let service = services.min_by_key(|service| {
            let length = service.path.file_stem().map(OsStr::len);
            (
                is_server != Some(service.is_server),
                !service.is_enabled,
                length,
            )
        });
        let flags = service.as_ref().map(|service| &service.flags);
        let flag = |name| flags.into_iter().flat_map(move |flags| flags.values(name));
        let mut configs = flag("config")
            .chain(flag("c"))
            .chain(options.values("config-file"));
        let config = configs.find(|path| path.starts_with('/'));
        drop(configs);
        let config = config.map_or(format!("/etc/rancher/{product}/config.yaml"), String::from);
        // Some of the directories that the options name are only guesses from running programs.
        let text = root.read(&config);
        let is_real = |path: &&str| {
            let is_named =
                text.contains(path) || flag("data-dir").chain(flag("d")).any(|own| own == *path);
            path.starts_with('/')
                && (is_named || (service.is_some() && root.has(format!("{path}/agent"))))
        };
        let data = options
            .values("data-dir")
            .chain(options.values("d"))
            .find(is_real);
        let data = data.map_or(Path::new("/var/lib/rancher").join(product), PathBuf::from);
        Self {
            product,
            config,
            data,
            service,
        }
    }

    /// Returns `None` if it is not installed.
    fn is_server(&self, root: HostRoot<'_>) -> Option<bool> {
        let has_data = |role| root.has(self.data.join(role));
        let by_data = || (has_data("server") || has_data("agent")).then(|| has_data("server"));
        self.service
            .as_ref()
            .map(|service| service.is_server)
            .or_else(by_data)
    }
}

pub(super) fn find(root: HostRoot<'_>, options: &Options) -> anyhow::Result<Vec<Target>> {
    for (product, [agent, server]) in [
        ("k3s", [Target::K3sAgent, Target::K3sServer]),
        ("rke2", [Target::Rke2Agent, Target::Rke2Server]),
    ] {
        let rancher = Rancher::read(root, options, product, None);
        let is_enabled = rancher.service.as_ref().is_some_and(|one| one.is_enabled);
        if !is_enabled && runtime::has_kubeadm_replaced_rancher(root) {
            continue;
        }
        let Some(is_server) = rancher.is_server(root) else {
            ensure!(
                !root.has(&rancher.config) || runtime::of_kubelet(root).is_some(),
                "{product} is not installed yet; {CHOICE}"
            );
            continue;
        };
        let role = if is_server { server } else { agent };
        let uses_docker = rancher.service.is_some_and(|service| service.uses_docker)
            || options.values("docker").any(|value| value == "true");
        let docker = uses_docker.then_some(Target::Docker);
        return Ok([role].into_iter().chain(docker).collect());
    }
    let running = [
        (Target::Containerd, CONTAINERD_SOCKET),
        (Target::Docker, "/var/run/docker.sock"),
    ];
    let running = running.into_iter().filter(|(_, socket)| root.has(socket));
    let running: Vec<_> = running.map(|(target, _)| target).collect();
    match runtime::of_kubelet(root) {
        Some(KubeletRuntime::Containerd) => Ok(vec![Target::Containerd]),
        Some(KubeletRuntime::Docker) => Ok(vec![Target::Docker]),
        Some(KubeletRuntime::CriO) => {
            bail!(
                "this node runs CRI-O, which needs no change but the image; \
                 load that with `podman load -i meshd-image.tar`"
            )
        }
        None if running.is_empty() => {
            bail!("found no k3s, RKE2, containerd or Docker; start the runtime, or {CHOICE}")
        }
        // It is not known yet which of them the kubelet will use.
        None => Ok(running),
    }
}
