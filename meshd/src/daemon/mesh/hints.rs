//! Which peers were in use, and where. A daemon that restarts calls on them at once, so that they
//! need not first find out that their sessions are dead.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::files;
use crate::model::{NodeName, Via};

const WRITE_SPACING: Duration = Duration::from_millis(100);

pub(super) type Routes = BTreeMap<NodeName, Option<Via>>;

pub(super) struct Hints {
    path: PathBuf,
    routes: Routes,
    /// When the changes that are not in the file yet may be written.
    pub(super) due: Option<Instant>,
}

impl Hints {
    /// Also returns what the last daemon left.
    pub(super) fn open(run_dir: &Path) -> (Self, Routes) {
        let path = run_dir.join("peers.json");
        let left = files::read_json(&path);
        (Self { path, routes: Routes::new(), due: None }, left.unwrap_or_default())
    }

    pub(super) fn set(&mut self, peer: &NodeName, via: Option<Via>, now: Instant) {
        // The numbers of relays and of accepted streams mean nothing to another process.
        let lasting = via.filter(|via| !matches!(via, Via::Relay(_) | Via::Accepted { .. }));
        match via {
            Some(_) => self.routes.insert(peer.clone(), lasting),
            None => self.routes.remove(peer),
        };
        self.due.get_or_insert(now + WRITE_SPACING);
    }

    /// Without the file a restart is slower, and no worse than that.
    pub(super) fn flush(&mut self, now: Instant) {
        if self.due.take_if(|due| *due <= now).is_some() {
            let _ = files::replace(
                &self.path,
                &serde_json::to_vec(&self.routes).unwrap_or_default(),
                0o600,
            );
        }
    }
}
