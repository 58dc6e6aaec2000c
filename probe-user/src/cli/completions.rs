//! `probe completions`.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use super::{Command, Found, print};

#[derive(clap::Args)]
pub struct Arguments {
    /// The shell to complete for
    shell: Shell,
}

pub fn run(arguments: &Arguments) -> Result<Found> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut Command::command(), "probe", &mut script);
    print(&String::from_utf8_lossy(&script)).map(|()| false)
}
