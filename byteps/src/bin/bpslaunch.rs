//! BytePS's launcher command. It hands over to the `byteps` that is installed beside it.

use std::env;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let byteps =
        env::current_exe().map_or_else(|_| "byteps".into(), |own| own.with_file_name("byteps"));
    let cause = Command::new(&byteps).arg("launch").args(env::args_os().skip(1)).exec();
    // If standard error cannot be written, the exit status still reports the failure.
    let _ = writeln!(io::stderr(), "bpslaunch: cannot run {byteps:?}: {cause}");
    ExitCode::from(127)
}
