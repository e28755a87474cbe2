//! Lists what is still to be done on this node.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use meshd_core::host_config::{Absent, set_cni_directories, set_options};
use toml_edit::DocumentMut;

use super::image::{Image, PINNED};
use super::step::{Step, backup_names};
use super::targets::{CONTAINERD_SOCKET, Rancher, Service, Target};
use crate::daemon::HostPaths;
use crate::distribution::runtime::{CONTAINERD_CONFIG, RANCHER_SOCKET, with_imports};
use crate::distribution::{HostRoot, Options, rancher_drop_ins};

const K3S_OPTIONS: [(&str, &str); 2] = [
    ("flannel-backend", "none"),
    ("disable-network-policy", "true"),
];

#[derive(Default)]
pub(super) struct Plan {
    pub(super) steps: Vec<Step>,
    /// The changes take effect after these.
    pub(super) restarts: Vec<Step>,
    /// What meshd cannot do, each as a sentence.
    pub(super) left_to_user: Vec<String>,
}

pub(super) struct Planner<'a> {
    pub(super) paths: &'a HostPaths,
    pub(super) options: &'a Options,
    pub(super) image: Option<&'a Image>,
    pub(super) plan: Plan,
}

fn command<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(String::from).into()
}

/// Says whether an earlier run has made a copy since containerd made its socket.
fn is_restart_pending(root: HostRoot<'_>, copy_stem: &Path, socket: &str) -> bool {
    let made = |path: PathBuf| path.metadata().and_then(|found| found.modified()).ok();
    let edited = backup_names(&root.resolve(copy_stem)).map_while(made).max();
    let started = made(root.resolve(socket));
    edited
        .zip(started)
        .is_some_and(|(edited, started)| edited > started)
}

impl Planner<'_> {
    pub(super) async fn add(&mut self, target: Target) -> anyhow::Result<()> {
        match target {
            Target::K3sServer => self.rancher("k3s", &K3S_OPTIONS).await?,
            Target::K3sAgent => self.rancher("k3s", &[]).await?,
            Target::Rke2Server => {
                // Multus stays, and delegates to meshd.
                let has_multus = self.options.values("cni").any(|all| all.contains("multus"));
                let plugins = if has_multus { "multus,none" } else { "none" };
                self.rancher("rke2", &[("cni", plugins)]).await?;
            }
            Target::Rke2Agent => self.rancher("rke2", &[]).await?,
            Target::Containerd => self.containerd().await?,
            Target::Docker => self.docker().await,
        }
        Ok(())
    }

    fn root(&self) -> HostRoot<'_> {
        self.paths.root()
    }

    /// Says whether the file needs the change. One that cannot be edited is left to the user.
    fn edit(
        &mut self,
        path: &Path,
        copy_stem: &Path,
        by_hand: &str,
        change: impl FnOnce(&str) -> Result<String, String>,
    ) -> anyhow::Result<bool> {
        let path = self.root().resolve(path);
        let copy_stem = self.root().resolve(copy_stem);
        let old = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            read => Some(read.with_context(|| format!("cannot read {}", path.display()))?),
        };
        let text = old.as_deref().unwrap_or_default();
        match change(text) {
            Ok(new) if new == text => return Ok(false),
            Ok(new) => self.plan.steps.push(Step::Edit {
                path,
                copy_stem,
                old,
                new,
            }),
            Err(why) => {
                let path = path.display();
                self.plan.left_to_user.push(format!(
                    "meshd cannot edit {path}, because {why}. It needs {by_hand}, \
                     and then a restart."
                ));
            }
        }
        Ok(true)
    }

    async fn containerd(&mut self) -> anyhow::Result<()> {
        self.import(command(["ctr", "--namespace=k8s.io"])).await;
        let root = self.paths.root();
        let main = Path::new(CONTAINERD_CONFIG);
        let files = with_imports(root, main);
        // The directory that the files name is fine if meshd has been installed there.
        let mismatch = self.paths.runtime_mismatch(self.options);
        let is_mismatched = mismatch.is_some_and(|one| files.contains(&one.file));
        let [bin, conf] =
            [&self.paths.cni_bin_dir, &self.paths.cni_conf_dir].map(|path| path.to_string_lossy());
        let by_hand = format!("bin_dir = {bin:?} and conf_dir = {conf:?}");
        let change = |text: &str| {
            set_cni_directories(text, &bin, &conf)
                .map_err(|error| format!("it is not valid TOML: {}", error.message()))
        };
        let mut needs_restart = false;
        for file in files {
            // A pattern such as `conf.d/*` would import a copy that lay beside its file.
            let copy_stem = main.with_file_name(file.file_name().unwrap_or_default());
            needs_restart |= is_restart_pending(root, &copy_stem, CONTAINERD_SOCKET);
            if is_mismatched || root.read(&file).parse::<DocumentMut>().is_err() {
                needs_restart |= self.edit(&file, &copy_stem, &by_hand, change)?;
            }
        }
        if needs_restart {
            self.plan
                .restarts
                .push(Step::Run(command(["systemctl", "restart", "containerd"])));
        }
        Ok(())
    }

    async fn import(&mut self, ctr: Vec<String>) {
        let Some(image) = self.image else { return };
        if !image.is_in_containerd(&ctr).await {
            let import = command(["images", "import", &image.path.to_string_lossy()]);
            let pin = command(["images", "label", &image.name, PINNED]);
            let steps = [import, pin].map(|words| Step::Run([ctr.clone(), words].concat()));
            self.plan.steps.extend(steps);
        }
    }

    async fn docker(&mut self) {
        if let Some(image) = self.image
            && !image.is_in_docker().await
        {
            let load = command(["docker", "load", "--input", &image.path.to_string_lossy()]);
            self.plan.steps.push(Step::Run(load));
        }
    }

    async fn rancher(
        &mut self,
        product: &'static str,
        wanted: &[(&str, &str)],
    ) -> anyhow::Result<()> {
        let rancher = Rancher::read(self.root(), self.options, product, Some(!wanted.is_empty()));
        if let Some(Service {
            path, is_server, ..
        }) = &rancher.service
        {
            let role = if *is_server { "server" } else { "agent" };
            let path = path.display();
            ensure!(
                *is_server != wanted.is_empty(),
                "{path} starts a {product} {role}; leave out --for"
            );
        }
        let mut needs_restart = self.set_rancher_options(&rancher, wanted)?;
        needs_restart |= self.give_rancher_image(&rancher).await;
        // An agent learns at its start that its server has turned Flannel off.
        needs_restart |= self
            .paths
            .runtime_mismatch(self.options)
            .is_some_and(|one| one.is_k3s);
        if let Some(Service { path: service, .. }) =
            rancher.service.as_ref().filter(|_| needs_restart)
        {
            let name = service.file_stem().unwrap_or_default().to_string_lossy();
            self.plan
                .restarts
                .push(Step::Run(if service.starts_with("/etc/init.d") {
                    command([&service.to_string_lossy(), "restart"])
                } else {
                    command(["systemctl", "restart", &name])
                }));
        }
        Ok(())
    }

    /// Says whether it takes a restart. A later file overrides the main one, and a flag overrides
    /// both.
    fn set_rancher_options(
        &mut self,
        rancher: &Rancher,
        wanted: &[(&str, &str)],
    ) -> anyhow::Result<bool> {
        if wanted.is_empty() {
            return Ok(false);
        }
        let later = rancher_drop_ins(self.root(), &rancher.config);
        let later = later.into_iter().map(|path| (path, Absent::Leave));
        let by_hand = Vec::from_iter(
            wanted
                .iter()
                .map(|(key, value)| format!("`{key}: {value}`")),
        );
        let mut needs_restart = false;
        for (path, absent) in [((&rancher.config).into(), Absent::Add)]
            .into_iter()
            .chain(later)
        {
            needs_restart |= is_restart_pending(self.root(), &path, RANCHER_SOCKET);
            let change = |text: &str| Ok(set_options(text, wanted, absent)?);
            needs_restart |= self.edit(&path, &path, &by_hand.join(" and "), change)?;
        }
        if let Some(Service {
            path: service,
            flags,
            ..
        }) = &rancher.service
        {
            for (key, value) in wanted {
                // A boolean flag that stands alone seems to have the next word as its value.
                let differs = |given: &str| match *value {
                    "true" => given.eq_ignore_ascii_case("false"),
                    _ => given != *value,
                };
                if flags.values(key).any(differs) {
                    self.plan.left_to_user.push(format!(
                        "Remove the flag --{key} from {} or its drop-ins, because it \
                         overrides {}. Then run `systemctl daemon-reload`, and restart {}.",
                        service.display(),
                        rancher.config,
                        rancher.product,
                    ));
                }
            }
        }
        Ok(needs_restart)
    }

    /// Says whether it takes a restart, at which k3s and RKE2 import their directory of images.
    async fn give_rancher_image(&mut self, rancher: &Rancher) -> bool {
        let Some(image) = self.image else {
            return false;
        };
        let to = self
            .root()
            .resolve(rancher.data.join("agent/images/meshd.tar"));
        let is_new = fs::read(&to).ok() != fs::read(&image.path).ok();
        if is_new {
            let from = image.path.clone();
            self.plan.steps.push(Step::Copy { from, to });
        }
        let programs = ["data/current/bin/ctr", "bin/ctr"].map(|path| rancher.data.join(path));
        let ctr = programs.iter().find(|path| self.root().has(path));
        let is_running = UnixStream::connect(self.root().resolve(RANCHER_SOCKET)).is_ok();
        let Some(ctr) = ctr.filter(|_| is_running) else {
            return is_new;
        };
        let address = format!("--address={RANCHER_SOCKET}");
        self.import(command([
            &ctr.to_string_lossy(),
            &address,
            "--namespace=k8s.io",
        ]))
        .await;
        false
    }
}
