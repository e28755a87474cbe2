//! Whole calls of the plugin, beside the reference `bridge` with `host-local`.

use std::thread;

use anyhow::{Result, anyhow};
use meshd_lab::command::Run;
use meshd_lab::{Cni, Host};

use super::Arguments;
use super::contenders::Arena;
use super::table::{Samples, heading, ratio, row, timed};

/// A kubelet's default limit.
const PODS: u32 = 110;

fn call((host, cni): &(Host, Cni), verb: &str, pod: u32) -> Result<f64> {
    let (mut command, config) = (cni.command(verb, &format!("p{pod}")), cni.config.to_string());
    host.enter(|| timed(|| command.text_for(&config)))
}

fn call_all(plugin: &(Host, Cni), verb: &str) -> Result<f64> {
    timed(|| {
        thread::scope(|scope| {
            let calls: Vec<_> =
                (0..PODS).map(|pod| scope.spawn(move || call(plugin, verb, pod))).collect();
            calls
                .into_iter()
                .try_for_each(|call| call.join().map_err(|_| anyhow!("a call panicked"))?.map(drop))
        })
    })
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let arena = Arena::new()?;
    let (ours, theirs) = (arena.cluster.join(&arena.site, "a")?, arena.site.host("reference")?);
    let plugins = [
        (ours.host.clone(), ours.cni()?),
        (theirs.clone(), Cni::bridge(&theirs, "10.200.0.0/24")?),
    ];
    for (host, _) in &plugins {
        host.sh(&format!("seq -f 'netns add p%g' 0 {PODS} | ip -batch -"))?;
    }

    let mut rows: [[Samples; 2]; 4] = Default::default();
    for _ in 0..arguments.rounds {
        for (column, plugin) in plugins.iter().enumerate() {
            for (index, verb) in ["ADD", "DEL"].into_iter().enumerate() {
                (0..20).try_for_each(|pod| {
                    call(plugin, verb, pod).map(|time| rows[index][column].push(time))
                })?;
            }
            rows[2][column].push(call_all(plugin, "ADD")?);
            rows[3][column].push(call_all(plugin, "DEL")?);
        }
    }
    heading(&["ms", "meshd-cni", "bridge + host-local", "meshd's speed"]);
    for (name, [ours, theirs]) in
        ["ADD", "DEL", "110 ADDs at once", "110 DELs at once"].into_iter().zip(rows)
    {
        row(name, &[&ours, &theirs, &ratio(theirs.median() / ours.median())]);
    }
    Ok(())
}
