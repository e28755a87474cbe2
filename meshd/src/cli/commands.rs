//! The subcommands, and what each of them calls.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use meshd_cni::client::DEFAULT_RUN_DIR;

use super::daemon::overview;
use super::runtime::block_on;
use super::{await_uninstall, doctor, explain, flows, join, ping, rotate_key, run, status};
use crate::daemon::{self, FirewallSettings, HostPaths};
use crate::{host, setup};
use meshd_cli::kubectl::Kubectl;
use meshd_cli::output::{self, Format};
use meshd_cli::{environment, graph, peer};

/// A Kubernetes pod network for clusters that span NATs
#[derive(Parser)]
#[command(
    version,
    max_term_width = 100,
    after_help = "Something wrong? Start with `meshd doctor` on the node, as root."
)]
pub(super) struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Where the daemon's socket and the records of running pods are
    #[arg(
        long,
        env = "MESHD_RUN_DIR",
        value_name = "DIR",
        default_value = DEFAULT_RUN_DIR,
        global = true
    )]
    run_dir: PathBuf,
}

#[derive(Subcommand)]
enum Command {
    /// Show this node, the apiserver, the VIP and each peer's path; fail if something is wrong
    #[command(after_help = "Examples:\n  \
                            meshd status\n  \
                            meshd status --all --kubeconfig ~/.kube/config\n  \
                            kubectl -n meshd-system exec ds/meshd -- meshd status")]
    Status {
        /// Show one line for every node of the cluster instead, as --kubeconfig also does
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        kubectl: Kubectl,
        #[command(flatten)]
        format: Format,
    },
    /// Check this node, with or without meshd, and say how to fix what is wrong
    #[command(after_help = "Examples:\n  meshd doctor\n  meshd doctor --bundle report.txt")]
    Doctor(doctor::Arguments),
    /// Show whether a connection would work: its route, its endpoints, and which policy decides
    #[command(after_help = "Examples:\n  \
                            meshd explain shop/web shop/db:5432\n  \
                            meshd explain shop/web svc/shop/db:sql\n  \
                            meshd explain web 10.96.0.1:443\n  \
                            meshd explain pi 10.244.0.7:53/udp")]
    Explain(meshd_cli::explain::Arguments),
    /// Show connections as they open, and drops as they happen
    #[command(after_help = "Examples:\n  \
                            meshd flows --verdict dropped\n  \
                            meshd flows --all --pod shop/web --port 5432\n  \
                            meshd flows --namespace shop --json | jq .why")]
    Flows(flows::Arguments),
    /// Try every path to another node, and show each one's round trip
    #[command(after_help = "Example:\n  meshd ping pi")]
    Ping {
        node: String,
        #[command(flatten)]
        format: Format,
    },
    /// Draw the cluster's sites, nodes and paths
    #[command(after_help = "Examples:\n  \
                            meshd graph > mesh.svg\n  \
                            meshd graph --dot | dot -Tpng > mesh.png")]
    Graph {
        #[command(flatten)]
        arguments: graph::Arguments,
        #[command(flatten)]
        kubectl: Kubectl,
    },
    /// Connect laptops and phones to the cluster with stock WireGuard
    #[command(after_help = "Examples:\n  \
                            meshd peer add laptop > cluster.conf\n  \
                            meshd peer add phone --qr --dns --expires 30d\n  \
                            meshd peer list\n  \
                            meshd peer remove phone")]
    Peer {
        #[command(subcommand)]
        command: peer::Command,
        #[command(flatten)]
        kubectl: Kubectl,
    },
    /// Prepare this node: import the image, and make k3s, RKE2 or containerd ready for meshd
    #[command(after_help = "Examples:\n  \
                            meshd setup\n  \
                            meshd setup --dry-run\n  \
                            meshd setup --for k3s-server --yes   # before k3s is installed")]
    Setup(setup::Arguments),
    /// Join a kubeadm, k3s or RKE2 cluster that was set up on a private address, through its public
    /// one
    #[command(after_help = "Examples:\n  \
                            meshd join --via 203.0.113.7 -- \
                            kubeadm join 10.0.0.10:6443 --token ...\n  \
                            meshd join --via 203.0.113.7 -- \
                            k3s agent --server https://10.0.0.10:6443 --token ...\n  \
                            meshd join --via 203.0.113.7 -- systemctl start rke2-agent\n  \
                            meshd join --undo")]
    Join(join::Arguments),
    /// Run the daemon
    #[command(
        after_help = "Example:\n  meshd run --node-name pi --kubeconfig /etc/meshd/kubeconfig"
    )]
    Run(Box<run::Arguments>),
    /// Give this node a new key. Connections between nodes pause for a moment, and none breaks
    RotateKey {
        /// Do not ask, even if that cuts off MeshPeers
        #[arg(long, short)]
        yes: bool,
    },
    /// Install the CNI plugin and this command, open firewalld, and note where the kubelet reaches
    /// the apiserver
    Install {
        #[command(flatten)]
        paths: HostPaths,
        #[command(flatten)]
        firewall: FirewallSettings,
    },
    /// Remove all that meshd put on this node, once its daemon has stopped
    Uninstall(HostPaths),
    /// Print a shell's completions
    #[command(after_help = "Example:\n  meshd completions bash > /etc/bash_completion.d/meshd")]
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Wait until the pods that `helm uninstall` has started have cleaned their nodes
    #[command(hide = true)]
    AwaitUninstall(HostPaths),
    /// Do nothing until stopped: the pod that lets the apiserver reach a relay's port
    #[command(hide = true)]
    Anchor,
}

pub(crate) fn main() -> ExitCode {
    output::exit_code(execute(environment::parse()))
}

/// Runs the subcommand, and returns whether the process should exit with success.
fn execute(Cli { command, run_dir }: Cli) -> anyhow::Result<bool> {
    match command {
        Command::Status {
            all,
            kubectl,
            format,
        } if all || kubectl.is_chosen() => {
            return meshd_cli::overview::show(&overview(&run_dir, &kubectl)?, format);
        }
        Command::Status { format, .. } => return status::run(&run_dir, format),
        Command::Doctor(arguments) => return block_on(doctor::run(&arguments, &run_dir)),
        Command::Explain(arguments) => return explain::run(arguments, &run_dir),
        Command::Ping { node, format } => return ping::run(&node, &run_dir, format),
        Command::Flows(arguments) => flows::run(&arguments, &run_dir)?,
        Command::Graph { arguments, kubectl } => {
            graph::run(&arguments, &overview(&run_dir, &kubectl)?)?
        }
        Command::Setup(arguments) => return block_on(setup::run(&arguments)),
        Command::AwaitUninstall(paths) => block_on(await_uninstall::run(&paths))?,
        Command::Join(arguments) => return block_on(join::run(arguments)),
        Command::Run(arguments) => run::run(*arguments, &run_dir)?,
        Command::Peer { command, kubectl } => return peer::run(command, &kubectl),
        Command::RotateKey { yes } => rotate_key::run(yes, &run_dir)?,
        Command::Install { paths, firewall } => {
            block_on(daemon::install(&paths, &firewall, &run_dir))?;
            host::install::command(&paths.cni_bin_dir)?;
        }
        Command::Uninstall(paths) => block_on(daemon::uninstall(&paths, &run_dir))?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "meshd", &mut script);
            output::print(&String::from_utf8(script)?)?;
        }
        Command::Anchor => block_on(async {
            tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?
                .recv()
                .await;
            Ok(())
        })?,
    }
    Ok(true)
}
