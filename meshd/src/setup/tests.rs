use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use clap::Parser;
use futures::FutureExt;
use tempfile::TempDir;

use super::plan::{Plan, Planner};
use super::step::Step;
use super::targets::{self, Target};
use crate::daemon::HostPaths;
use crate::distribution::{HostRoot, Options};
use crate::files;

const K3S_CONFIG: &str = "etc/rancher/k3s/config.yaml";
const K3S_UNIT: &str = "etc/systemd/system/k3s.service";
const SERVER: &str = "ExecStart=/usr/local/bin/k3s \\\n    server \\\n";

fn host(content: &[(&str, &str)]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in content {
        files::replace(&root.path().join(path), text.as_bytes(), 0o640).unwrap();
    }
    root
}

fn plan(root: &Path) -> Plan {
    #[derive(Parser)]
    struct Typed {
        #[command(flatten)]
        paths: HostPaths,
    }
    let paths = &Typed::parse_from(["setup", "--host-root", root.to_str().unwrap()]).paths;
    let options = &Options::read(paths.root());
    let mut planner = Planner {
        paths,
        options,
        image: None,
        plan: Plan::default(),
    };
    for target in targets::find(paths.root(), options).unwrap() {
        planner.add(target).now_or_never().unwrap().unwrap();
    }
    planner.plan
}

#[test]
fn what_runs_the_pods_is_found_by_its_files() {
    use Target::{Containerd, Docker, K3sAgent, K3sServer, Rke2Agent, Rke2Server};
    let flags = "var/lib/kubelet/kubeadm-flags.env";
    let sockets = [
        ("run/containerd/containerd.sock", ""),
        ("var/run/docker.sock", ""),
    ];
    let enabled = "etc/systemd/system/multi-user.target.wants/rke2-agent.service";
    let enabled_k3s = "etc/systemd/system/multi-user.target.wants/k3s-agent.service";
    for (content, expected) in [
        (&[(K3S_UNIT, SERVER), sockets[0]][..], &[K3sServer][..]),
        (
            &[(K3S_UNIT, "ExecStart=k3s agent '--server' x '--docker'")],
            &[K3sAgent, Docker],
        ),
        (
            &[(
                "etc/init.d/k3s",
                "command_args=\"server \\\n  >>/var/log/k3s.log\"",
            )],
            &[K3sServer],
        ),
        (
            &[(enabled, "Description=RKE2 (agent)\nExecStart=rke2 agent")],
            &[Rke2Agent],
        ),
        (&[("var/lib/rancher/rke2/server/token", "")], &[Rke2Server]),
        (
            &[(K3S_UNIT, SERVER), (K3S_CONFIG, "docker: true")],
            &[K3sServer, Docker],
        ),
        (
            &[(K3S_UNIT, SERVER), (enabled_k3s, "ExecStart=k3s agent")],
            &[K3sAgent],
        ),
        (&[(K3S_UNIT, SERVER), (flags, "A=")], &[Containerd]),
        (
            &[(enabled_k3s, "ExecStart=k3s agent"), (flags, "A=")],
            &[K3sAgent],
        ),
        (&[sockets[0], sockets[1]], &[Containerd, Docker]),
        (&[sockets[0], sockets[1], (flags, "A=")], &[Containerd]),
        (&[sockets[0], (flags, "A=--network-plugin=cni")], &[Docker]),
        (&[(flags, "A=/run/crio/crio.sock")], &[]),
        (&[(K3S_CONFIG, ""), sockets[0]], &[]),
        (&[], &[]),
    ] {
        let directory = host(content);
        let root = HostRoot(directory.path());
        let found = targets::find(root, &Options::read(root));
        assert_eq!(found.unwrap_or_default(), expected, "{content:?}");
    }
}

#[test]
fn a_k3s_server_is_edited_once_with_copies_and_no_secret_is_shown() {
    let later = "etc/rancher/k3s/config.yaml.d/10.yaml";
    let earlier_copy = "etc/rancher/k3s/config.yaml.before-meshd";
    let root = host(&[
        (K3S_UNIT, SERVER),
        (
            "etc/systemd/system/k3s-backup.service",
            "Description=Save the server\nExecStart=k3s etcd-snapshot",
        ),
        (K3S_CONFIG, "token: secret"),
        (earlier_copy, "older"),
        (later, "flannel-backend: vxlan # ours\n"),
    ]);
    let first = plan(root.path());
    assert_eq!(first.restarts[0].to_string(), "Run systemctl restart k3s");
    assert!(
        first
            .steps
            .iter()
            .all(|step| !step.to_string().contains("secret"))
    );
    first.steps.iter().try_for_each(Step::take).unwrap();
    let read = |path: &str| fs::read_to_string(root.path().join(path)).unwrap();
    assert_eq!(
        read(K3S_CONFIG),
        "token: secret\nflannel-backend: none\ndisable-network-policy: true\n"
    );
    assert_eq!(read(later), "flannel-backend: none # ours\n");
    assert_eq!(
        [read(earlier_copy), read(&format!("{earlier_copy}-2"))],
        ["older", "token: secret"]
    );
    let mode = fs::metadata(root.path().join(K3S_CONFIG))
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o777, 0o640);

    let second = plan(root.path());
    assert!(
        second.steps.is_empty() && second.restarts.is_empty() && second.left_to_user.is_empty()
    );
    assert!(
        first.steps[0].take().is_err(),
        "the file is no longer as it was shown"
    );
}

#[test]
fn a_flag_and_a_broken_file_are_left_to_the_user() {
    let unit = format!(
        "{SERVER}'--flannel-backend=wireguard-native' '--disable-network-policy'\nRestart=always"
    );
    let root = host(&[(K3S_UNIT, &unit), (K3S_CONFIG, "a: [")]);
    let Plan {
        steps,
        left_to_user,
        ..
    } = plan(root.path());
    assert_eq!(steps, []);
    let [file, flag] = &left_to_user[..] else {
        panic!("{left_to_user:?}")
    };
    assert!(file.contains("not a valid YAML map") && flag.contains("--flannel-backend from"));
}

#[test]
fn the_file_that_the_service_reads_is_edited_and_multus_stays() {
    let unit = "ExecStart=/usr/bin/rke2 server --config /opt/rke2.yaml";
    let root = host(&[
        ("etc/systemd/system/rke2-server.service", unit),
        ("etc/rancher/rke2/config.yaml", "cni: [multus, canal]"),
    ]);
    let expected = Step::Edit {
        path: root.path().join("opt/rke2.yaml"),
        copy_stem: root.path().join("opt/rke2.yaml"),
        old: None,
        new: "cni: multus,none\n".into(),
    };
    assert_eq!(plan(root.path()).steps, [expected]);
}

#[test]
fn a_broken_file_of_containerds_is_reported() {
    let root = host(&[
        ("run/containerd/containerd.sock", ""),
        ("etc/containerd/config.toml", "["),
    ]);
    assert!(plan(root.path()).left_to_user[0].contains("not valid TOML"));
}

#[test]
fn a_drop_in_and_an_imported_file_count_too() {
    let drop_in = "ExecStart=\nExecStart=k3s server --flannel-backend=vxlan";
    let root = host(&[
        (K3S_UNIT, SERVER),
        (&format!("{K3S_UNIT}.d/override.conf"), drop_in),
    ]);
    assert!(plan(root.path()).left_to_user[0].contains("--flannel-backend"));

    let imported = "etc/containerd/conf.d/a.toml";
    let root = host(&[
        ("run/containerd/containerd.sock", ""),
        ("etc/containerd/config.toml", "imports = ['conf.d/*']"),
        (imported, "[plugins.cri.cni]\nbin_dir = '/usr/lib/cni'"),
    ]);
    plan(root.path()).steps[0].take().unwrap();
    let edited = fs::read_to_string(root.path().join(imported)).unwrap();
    assert!(edited.contains("/opt/cni/bin"), "{edited}");
    let directory = HostRoot(root.path()).list("/etc/containerd/conf.d");
    assert_eq!(directory, [Path::new("/").join(imported)]);
    let copy = root.path().join("etc/containerd/a.toml.before-meshd");
    assert!(fs::read_to_string(copy).unwrap().contains("/usr/lib/cni"));

    let socket = fs::File::open(root.path().join("run/containerd/containerd.sock")).unwrap();
    socket.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let again = plan(root.path());
    assert_eq!((again.steps.len(), again.restarts.len()), (0, 1));
}

#[test]
fn an_import_that_corrects_the_main_file_is_enough() {
    let main = "imports = ['ours.toml']\n[plugins.cri.cni]\nbin_dir = '/usr/lib/cni'";
    let socket = ("run/containerd/containerd.sock", "");
    let without = host(&[socket, ("etc/containerd/config.toml", main)]);
    assert_eq!(plan(without.path()).steps.len(), 1);
    let with = host(&[
        socket,
        ("etc/containerd/config.toml", main),
        (
            "etc/containerd/ours.toml",
            "plugins.cri.cni.bin_dir = '/opt/cni/bin'",
        ),
    ]);
    assert_eq!(plan(with.path()).steps, []);
}

#[test]
fn what_k3s_has_left_on_a_kubeadm_node_hides_nothing() {
    let generated = "var/lib/rancher/k3s/agent/etc/containerd/config.toml";
    let root = host(&[
        ("var/lib/kubelet/kubeadm-flags.env", "A="),
        (generated, "plugins.cri.cni.bin_dir = '/opt/cni/bin'"),
        (
            "etc/containerd/config.toml",
            "plugins.cri.cni.bin_dir = '/usr/lib/cni'",
        ),
    ]);
    let steps = plan(root.path()).steps;
    assert!(steps[0].to_string().contains("/etc/containerd/config.toml"));
}

#[test]
fn a_restart_of_rke2_that_was_put_off_is_offered_again() {
    let socket = "run/k3s/containerd/containerd.sock";
    let root = host(&[
        (
            "etc/systemd/system/rke2-server.service",
            "ExecStart=rke2 server",
        ),
        ("etc/rancher/rke2/config.yaml", "cni: canal"),
        (socket, ""),
    ]);
    plan(root.path()).steps[0].take().unwrap();
    let socket = fs::File::open(root.path().join(socket)).unwrap();
    for (started, restarts) in [(SystemTime::UNIX_EPOCH, 1), (SystemTime::now(), 0)] {
        socket.set_modified(started).unwrap();
        assert_eq!(plan(root.path()).restarts.len(), restarts);
    }
}
