//! Asking a host's daemon how it is.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::command::Run;
use crate::host::Host;
use crate::wait::eventually;

impl Host {
    /// What `meshd status --json` prints here, whether or not all is well.
    pub fn status(&self) -> Result<Value> {
        let output = self.enter(|| self.command("meshd").args(["status", "--json"]).feed(""))?;
        serde_json::from_slice(&output.stdout)
            .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    pub fn peer_status(&self, peer: &str) -> Result<Value> {
        let status = self.status()?;
        let found =
            status["peers"].as_array().into_iter().flatten().find(|entry| entry["name"] == peer);
        found.cloned().with_context(|| format!("{} has no peer {peer}", self.name))
    }

    /// Fails unless the path to `peer` is of this kind.
    pub fn expect_path(&self, peer: &str, kind: &str) -> Result<()> {
        let status = self.peer_status(peer)?;
        ensure!(status["path"] == kind, "{} should reach {peer} by {kind}: {status}", self.name);
        Ok(())
    }

    /// Fails unless `meshd status` lists this reason under `problems` or `notes`. Returns its text.
    pub fn expect_finding(&self, list: &str, reason: &str) -> Result<String> {
        let findings = self.status()?[list].take();
        let found =
            findings.as_array().into_iter().flatten().find(|finding| finding["reason"] == reason);
        found
            .map(Value::to_string)
            .with_context(|| format!("{} has no {reason} among its {list}: {findings}", self.name))
    }

    /// Fails unless the VIP leads to exactly these addresses.
    pub fn expect_vip(&self, targets: &[&str]) -> Result<()> {
        let vip = self.status()?["vips"][0].take();
        let found: Vec<_> = vip["targets"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|target| &target["address"])
            .collect();
        ensure!(found == targets, "the VIP on {} should lead to {targets:?}: {vip}", self.name);
        Ok(())
    }

    /// Waits until the state on disk has this many MeshNodes.
    pub fn await_saved(&self, members: usize) -> Result<()> {
        eventually("the saved state", || {
            let saved = self.read("/var/lib/meshd/state.json")?.matches("publicKey").count();
            ensure!(saved == members, "{} has saved {saved} MeshNodes", self.name);
            Ok(())
        })
    }
}
