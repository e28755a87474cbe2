//! Waiting on conditions.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

/// Generous, because a test's machine may be running several clusters. Speed is the benchmark's business.
const PATIENCE: Duration = Duration::from_secs(60);

/// Repeats `attempt` until it succeeds, and returns its last error if it never does.
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    eventually_within(PATIENCE, what, attempt)
}

pub fn eventually_within<T>(
    limit: Duration,
    what: &str,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error) if start.elapsed() > limit => {
                return Err(error.context(format!("waited {limit:?} for {what}")));
            }
            Err(_) => sleep(
                (start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_secs(1)),
            ),
            done => return done,
        }
    }
}

/// Waits until `attempt` fails.
pub fn eventually_not<T>(what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<()> {
    eventually(what, || {
        attempt().err().map(drop).ok_or_else(|| anyhow::anyhow!("it still succeeds"))
    })
}
