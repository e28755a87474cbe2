//! Debian's packages: installed on the machine, or unpacked into the cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::architecture::Architecture;
use crate::command::{Run, shell};
use crate::tools;

pub fn install(packages: &str) -> Result<()> {
    let is_installed = |package: &&str| {
        let status =
            Command::new("dpkg-query").args(["-W", "-f=${db:Status-Status}", package]).text();
        status.is_ok_and(|status| status.contains("installed") && !status.contains("not-"))
    };
    let missing = packages
        .split_whitespace()
        .filter(|package| !is_installed(package))
        .collect::<Vec<_>>()
        .join(" ");
    if !missing.is_empty() {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "run this as root, so that it can install {missing}"
        );
        eprintln!("Installing with apt: {missing}");
        let install = "DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends";
        shell(&format!("apt-get update || true; {install} {missing}")).text()?;
    }
    Ok(())
}

/// Unpacks packages of the machine's own distribution, without their dependencies, into the cache.
pub(crate) fn unpacked(cache: &Path, packages: &str) -> Result<PathBuf> {
    tools::cached(cache, &packages.replace(' ', "+"), |directory| {
        eprintln!("Unpacking into {}: {packages}", cache.display());
        shell("apt-get update || true").text()?;
        download(directory, "apt-get", packages)
    })
}

/// The same, with every dependency that the machine lacks.
pub(crate) fn with_dependencies(packages: &str) -> Result<PathBuf> {
    tools::cached(tools::cache()?, &format!("whole-{}", packages.replace(' ', "+")), |directory| {
        download(directory, "apt-get", &needed_for("apt-get", packages)?)
    })
}

/// Of any suite and architecture, without touching the machine's own lists.
pub(crate) fn unpack(
    directory: &Path,
    architecture: Architecture,
    packages: &str,
    whole: bool,
) -> Result<()> {
    let suite = architecture.suite;
    eprintln!("Unpacking from Debian {suite} for {}: {packages}", architecture.name);
    install("debian-archive-keyring")?;
    let sources = shell("apt-get indextargets --format '$(REPO_URI)' 'Label: Debian'").text()?;
    let (mirror, state) =
        (sources.lines().next().unwrap_or("https://deb.debian.org/debian"), tempfile::tempdir()?);
    let (at, debian) = (state.path().display(), architecture.debian);
    let source = format!(
        "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} {suite} main\n"
    );
    fs::write(state.path().join("sources.list"), source)?;
    let apt = format!(
        "apt-get -o Dir::Etc::SourceList={at}/sources.list -o Dir::Etc::SourceParts={at}/none -o Dir::State::Lists={at}/lists \
         -o Dir::State::status={at}/status -o Dir::Cache={at}/cache -o APT::Sandbox::User=root \
         -o APT::Architecture={debian} -o APT::Architectures={debian} -o Acquire::Languages=none"
    );
    shell(&format!("mkdir -p {at}/lists/partial {at}/cache; touch {at}/status; {apt} update"))
        .text()?;
    let packages = if whole { needed_for(&apt, packages)? } else { packages.into() };
    download(directory, &apt, &packages)
}

/// All that `apt` would install for these.
fn needed_for(apt: &str, packages: &str) -> Result<String> {
    let needed = format!(
        "{apt} install --simulate --reinstall --no-install-recommends {packages} | awk '/^Inst/ {{ print $2 }}'"
    );
    Ok(shell(&needed).text()?.replace('\n', " "))
}

fn download(directory: &Path, apt: &str, packages: &str) -> Result<()> {
    let script = format!(
        "{apt} download {packages}; for deb in *.deb; do dpkg-deb -x $deb .; rm $deb; done"
    );
    shell(&script).current_dir(directory).text().map(drop)
}
