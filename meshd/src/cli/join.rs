//! `meshd join`. kubeadm, k3s and RKE2 make a new node use the apiserver's private address,
//! whichever address it was given. This command therefore DNATs the private address to the public
//! one.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Args;
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};

use crate::dataplane;
use crate::distribution::{HostRoot, Options};
use crate::host::redirect::{self, Method, Record};
use crate::host::{self, redirect_service};
use crate::sockets::connect;
use meshd_core::model::{APISERVER_PORT, HostPort, Redirect};

/// This allows for a slow link with a lost SYN, and for ARP or neighbour discovery to time out.
const CONNECT_TIME: Duration = Duration::from_secs(6);
const PROXY_TIME: Duration = Duration::from_millis(100);
/// An RKE2 agent is given this port of its server, and then dials the apiserver's as well.
const SUPERVISOR_PORT: u16 = 9345;

#[derive(Args)]
pub(super) struct Arguments {
    /// The apiserver's public address, with its port if that differs
    #[arg(long, value_name = "PUBLIC", required_unless_present_any = ["undo", "serve"])]
    via: Option<String>,
    /// The apiserver's private address, if neither the command nor k3s's or RKE2's files name it
    #[arg(long, value_name = "PRIVATE")]
    private: Option<String>,
    /// Remove the redirect
    #[arg(long, conflicts_with_all = ["via", "private", "command"])]
    undo: bool,
    /// Follow the public address's DNS name, and be the redirect on a kernel without NAT
    #[arg(long, hide = true, exclusive = true)]
    serve: bool,
    /// The command that joins the cluster, such as the one that kubeadm printed
    #[arg(last = true, required_unless_present_any = ["undo", "serve"])]
    command: Vec<String>,
}

pub(super) async fn run(arguments: Arguments) -> anyhow::Result<bool> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "run this as root, as joining a cluster needs too"
    );
    if arguments.serve {
        return redirect_service::serve().await.map(|()| true);
    }
    let has_nat = dataplane::missing_features(false).is_empty();
    let method = if has_nat { Method::Nat } else { Method::Proxy };
    let Some(via) = &arguments.via else {
        redirect::undo(method).await?;
        println!("The redirect is gone.");
        return Ok(true);
    };
    let mut words = arguments.command.iter().peekable();
    let variables = std::iter::from_fn(|| words.next_if(|word| word.contains('=')));
    let variables: Vec<_> = variables.filter_map(|word| word.split_once('=')).collect();
    let program = words.next().context("the command names no program")?;
    let (private, supervisor_port) = private_address(&arguments, via)?;
    let mut public = parse_address(via, private.port())?;
    // That is the address which RKE2's users know, but it is not the apiserver's.
    if Some(public.port) == supervisor_port {
        public.port = APISERVER_PORT;
    }
    let name = public.literal().is_none().then(|| public.host.clone());
    let resolved = tokio::net::lookup_host((public.host.as_str(), public.port))
        .await
        .with_context(|| format!("cannot look up {public}"))?;
    let public = resolved
        .into_iter()
        .find(|address| address.is_ipv4() == private.is_ipv4())
        .context("--via needs an address of the private one's IP family")?;
    ensure!(
        public != private,
        "--via is the address that the command already uses; give the public one"
    );
    let redirect = Redirect {
        private,
        public,
        supervisor_port,
    };
    for (_, public) in redirect.translations() {
        if let Err(error) = reach(public).await {
            bail!(
                "{public} does not answer ({error}); open TCP port {} in the firewall in front of \
                 the control plane",
                public.port()
            );
        }
    }
    ensure!(
        !is_on_the_lan(private).await?,
        "{} is in use on this LAN, and a redirect would hide it. If that is the control plane, \
         run the command without `meshd join`; if not, give that machine or this LAN another \
         address",
        private.ip()
    );

    // Ctrl-C then ends only the command, whose failure is undone below.
    let _interrupts = signal(SignalKind::interrupt())?;
    let before = redirect::load(Path::new("/"));
    let record = Record { redirect, name };
    let installed = install(&record, method).await;
    if installed.is_err() && before.is_none() && method == Method::Proxy {
        redirect::undo(method).await?;
    }
    installed?;
    println!("Connections to {private} now go to {public}. Running {program}.");
    let outcome = Command::new(program).envs(variables).args(words).status();
    if !outcome.as_ref().is_ok_and(|status| status.success()) {
        if let Some(before) = before {
            install(&before, method).await?;
            eprintln!("meshd: {program} failed, so the earlier redirect was put back");
        } else {
            redirect::undo(method).await?;
            eprintln!("meshd: {program} failed, so the redirect was removed");
        }
    } else if !redirect::has_systemd() {
        let command = record.commands(method).join("; ");
        println!(
            "This host has no systemd. Have it start `{command}` at boot, before the kubelet."
        );
    }
    Ok(outcome
        .with_context(|| format!("cannot run {program}"))?
        .success())
}

fn parse_address(text: &str, default_port: u16) -> anyhow::Result<HostPort> {
    let text = text.trim().to_ascii_lowercase();
    let text = text.trim_prefix("https://").trim_end_matches('/');
    Ok(HostPort::parse(text, default_port)?)
}

/// Returns the apiserver's private address, and RKE2's further port if this is RKE2.
fn private_address(arguments: &Arguments, via: &str) -> anyhow::Result<(SocketAddr, Option<u16>)> {
    let command = Options::of_command(&arguments.command);
    let files = Options::read(HostRoot(Path::new("/")));
    let variables = ["K3S_URL", "RKE2_URL"].map(|name| std::env::var(name).unwrap_or_default());
    let urls_in = |options: &Options| -> Vec<String> {
        let urls = ["server", "s", "url"]
            .into_iter()
            .flat_map(|name| options.values(name));
        urls.map(String::from).collect()
    };
    // kubeadm has the address as a word of its own, with its port.
    let words = arguments
        .command
        .iter()
        .flat_map(|word| word.split_whitespace());
    let words = words.filter(|word| word.trim_prefix("https://").parse::<SocketAddr>().is_ok());
    let mut urls = urls_in(&command);
    urls.extend(
        words
            .map(String::from)
            .chain(variables)
            .chain(urls_in(&files)),
    );
    let servers = urls
        .iter()
        .flat_map(|url| parse_address(url, APISERVER_PORT));
    let servers: Vec<_> = servers.collect();

    let via = parse_address(via, APISERVER_PORT)?;
    let private = match &arguments.private {
        Some(text) => {
            let given = parse_address(text, APISERVER_PORT)?.literal();
            given
                .context("--private needs an IP address, as `kubectl get nodes -o wide` shows it")?
        }
        None => {
            let mut others = servers.iter().filter(|server| server.host != via.host);
            others.find_map(HostPort::literal).context(
                "the command names no address such as 10.0.0.10:6443, other than --via; give the \
                 control plane's private address with --private",
            )?
        }
    };
    let given_port = servers.first().map(|server| server.port);
    if ![Some(private.port()), given_port].contains(&Some(SUPERVISOR_PORT)) {
        return Ok((private, None));
    }
    Ok(((private.ip(), APISERVER_PORT).into(), Some(SUPERVISOR_PORT)))
}

async fn install(record: &Record, method: Method) -> anyhow::Result<()> {
    redirect::install(record, method).await?;
    let redirect = record.redirect;
    let deadline = Instant::now() + CONNECT_TIME;
    // Without the proxy's route, the connection would wait for the address itself.
    let dial = || timeout(PROXY_TIME, TcpStream::connect(redirect.private));
    while method == Method::Proxy && !matches!(dial().await, Ok(Ok(_))) {
        ensure!(
            Instant::now() < deadline,
            "the proxy for {} has not started; stop any server that listens on that port",
            redirect.private
        );
        sleep(PROXY_TIME).await;
    }
    Ok(())
}

/// Connects to the address itself, bypassing the DNAT of any earlier `meshd join`.
async fn reach(address: SocketAddr) -> std::io::Result<()> {
    timeout(CONNECT_TIME, connect(address)).await?.map(drop)
}

async fn is_on_the_lan(address: SocketAddr) -> anyhow::Result<bool> {
    if !host::facts()?.on_link(address.ip()) {
        return Ok(false);
    }
    let answers = reach(address).await.map_or_else(
        |error| error.kind() == ErrorKind::ConnectionRefused,
        |()| true,
    );
    // A machine that drops connections still answers ARP, which sets the entry's flags.
    let neighbours = fs::read_to_string("/proc/net/arp").unwrap_or_default();
    let is_known = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [ip, _, flags, ..] => ip.parse::<IpAddr>() == Ok(address.ip()) && flags != "0x0",
        _ => false,
    };
    Ok(answers || neighbours.lines().any(is_known))
}
