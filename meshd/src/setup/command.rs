//! Shows the plan, asks, and carries it out.

use std::path::PathBuf;

use anyhow::ensure;
use clap::{Args, ValueEnum};
use meshd_cli::output::{agrees, note, plain, print};

use super::image::Image;
use super::plan::{Plan, Planner};
use super::step::Step;
use super::targets::{self, Target};
use crate::daemon::HostPaths;
use crate::distribution::Options;

/// A release archive has the image under this name, beside the program.
const IMAGE_FILE: &str = "meshd-image.tar";

#[derive(Args)]
pub(crate) struct Arguments {
    /// Make the changes without asking. This restarts nothing
    #[arg(long, short)]
    yes: bool,
    /// Only show the changes
    #[arg(long)]
    dry_run: bool,
    /// Also restart the service that must read them, without asking
    #[arg(long)]
    restart: bool,
    /// What runs this node's pods, or will [default: what is found]
    #[arg(
        long = "for",
        value_name = "WHAT",
        value_enum,
        ignore_case = true,
        value_delimiter = ','
    )]
    targets: Vec<Target>,
    /// The image to import [default: meshd-image.tar beside this program]
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    #[command(flatten)]
    paths: HostPaths,
}

/// Returns whether nothing is left that meshd could not do.
pub(crate) async fn run(arguments: &Arguments) -> anyhow::Result<bool> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "run this as root: it reads the runtime's files, and changes them"
    );
    let plan = make_plan(arguments).await?;
    let is_whole = plan.left_to_user.is_empty();
    if plan.steps.is_empty() && plan.restarts.is_empty() && is_whole {
        say("Nothing needs to change.");
    } else if !plan.steps.is_empty() {
        say("meshd will:");
        plan.steps.iter().for_each(|step| say(&format!("  {step}")));
        if !arguments.dry_run {
            ensure!(
                arguments.yes || agrees("Go on?")?,
                "nothing has changed; to go on without a question, add --yes"
            );
            plan.steps.iter().try_for_each(Step::take)?;
            say(if is_whole {
                "Done."
            } else {
                "That part is done."
            });
        }
    }
    // A service that is restarted onto a broken file may not come back.
    for restart in plan.restarts.iter().filter(|_| is_whole) {
        let question = format!("This takes effect after a restart. {restart} now?");
        if !arguments.dry_run && (arguments.restart || (!arguments.yes && agrees(&question)?)) {
            restart.take()?;
        } else {
            say(&format!("One step is left for you. {restart}"));
        }
    }
    plan.left_to_user.iter().for_each(|sentence| note(sentence));
    Ok(is_whole)
}

async fn make_plan(arguments: &Arguments) -> anyhow::Result<Plan> {
    let paths = &arguments.paths;
    let options = &Options::read(paths.root());
    let targets = match &arguments.targets[..] {
        [] => targets::find(paths.root(), options)?,
        given => given.to_vec(),
    };
    let names = targets.iter().filter_map(Target::to_possible_value);
    let names: Vec<_> = names.map(|name| name.get_name().to_owned()).collect();
    say(&format!("Preparing this node for {}.", names.join(" and ")));

    let beside = std::env::current_exe()?.with_file_name(IMAGE_FILE);
    let path = arguments
        .image
        .as_ref()
        .or(Some(&beside).filter(|path| path.exists()));
    let image = path.map(|path| Image::open(path)).transpose()?;
    if image.is_none() {
        let missing = plain(&beside.to_string_lossy());
        say(&format!(
            "There is no {missing}, so the node must pull the image. To import one, give --image."
        ));
    }
    let mut planner = Planner {
        paths,
        options,
        image: image.as_ref(),
        plan: Plan::default(),
    };
    for target in targets {
        planner.add(target).await?;
    }
    Ok(planner.plan)
}

/// Output that cannot be written must not leave the node half prepared.
fn say(line: &str) {
    let _ = print(&format!("{line}\n"));
}
