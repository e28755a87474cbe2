//! One call of the plugin, from its input to its exit status.

use std::io::{Write, stdin, stdout};
use std::process::ExitCode;

use serde_json::Value;

use crate::environment::{self, Verb};
use crate::error::Error;
use crate::protocol::{self, Config};
use crate::{loopback, pod};

pub fn main() -> ExitCode {
    let mut version = protocol::NEWEST;
    let outcome = environment::verb().and_then(|verb| {
        let input = protocol::read_input(stdin().lock());
        if verb == Verb::Version {
            return Ok(Some(protocol::versions(&input.unwrap_or_default())));
        }
        let input = input?;
        version = protocol::reply_version(&input);
        run(verb, &Config::new(input, verb)?)
    });
    let (reply, code) = match outcome {
        Ok(reply) => (reply, ExitCode::SUCCESS),
        Err(error) => (Some(protocol::failure(version, &error)), ExitCode::FAILURE),
    };
    match reply.map(|reply| writeln!(stdout(), "{reply}")) {
        Some(Err(_)) => ExitCode::FAILURE,
        _ => code,
    }
}

fn run(verb: Verb, config: &Config) -> Result<Option<Value>, Error> {
    match (verb, config.is_loopback()) {
        (Verb::Add, true) => return config.success(&loopback::add()?).map(Some),
        (Verb::Add, false) => return config.success(&pod::add(config)?).map(Some),
        (Verb::Check, true) => loopback::check()?,
        (Verb::Check, false) => pod::check(config)?,
        (Verb::Del, false) => pod::del(config)?,
        (Verb::Status, false) => pod::status(config)?,
        (Verb::Gc, false) => pod::gc(config)?,
        (Verb::Version, _) | (_, true) => {}
    }
    Ok(None)
}
