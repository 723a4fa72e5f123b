//! Runs the command under test, and waits for what it does.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use tempfile::TempDir;

pub const BYTEPS: &str = env!("CARGO_BIN_EXE_byteps");

/// Only a hang reaches this, however busy the machine is.
const LIMIT: Duration = Duration::from_secs(90);

/// The command with these arguments, and none of our own environment's settings.
pub fn byteps<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    program(BYTEPS, arguments)
}

/// The same for any program.
pub fn program<'a>(
    path: impl AsRef<OsStr>,
    arguments: impl IntoIterator<Item = &'a str>,
) -> Command {
    let mut command = Command::new(path);
    command.args(arguments);
    isolated(command)
}

pub fn isolated(mut command: Command) -> Command {
    command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command.stdin(Stdio::null());
    let prepare = || {
        for signal in [libc::SIGHUP, libc::SIGINT] {
            // SAFETY: the default action is no handler. This undoes a `nohup` or `&` around the tests.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        // Tests that are killed leave no endless job behind.
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: between fork and exec `prepare` only makes system calls.
    unsafe { command.pre_exec(prepare) };
    command
}

/// `byteps run OPTIONS sh -c SCRIPT`, where the script can call the command as `$0`.
pub fn run_script(options: &str, script: &str) -> Command {
    byteps(["run"].into_iter().chain(options.split(' ')).chain(["sh", "-c", script, BYTEPS]))
}

/// Polls until there is an answer, or gives up.
pub fn eventually<T>(mut answer: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match answer() {
            None if start.elapsed() < LIMIT => thread::sleep(Duration::from_millis(10)),
            answer => return answer,
        }
    }
}

pub fn send(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Whether the process exists and is more than an exit status that no one has collected.
pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A child with a working directory of its own. Dropping it kills it.
pub struct Process {
    pub child: Child,
    dir: TempDir,
}

impl Process {
    /// Starts it with its output in files.
    pub fn start(command: &mut Command) -> Self {
        Self::start_with(command, |command| command)
    }

    /// The same, but `redirect` has the last word.
    pub fn start_with(
        command: &mut Command,
        redirect: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Self {
        let dir = TempDir::new().unwrap();
        let file = |name| fs::File::create(dir.path().join(name)).unwrap();
        command.current_dir(&dir).stdout(file("stdout")).stderr(file("stderr"));
        Self { child: redirect(command).spawn().unwrap(), dir }
    }

    /// Runs it to its end, which must have this exit status.
    #[track_caller]
    pub fn run(command: &mut Command, status: i32) -> Self {
        let mut process = Self::start(command);
        process.expect_status(status);
        process
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap()).into_owned()
    }

    pub fn stdout(&self) -> String {
        self.text("stdout")
    }

    pub fn stderr(&self) -> String {
        self.text("stderr")
    }

    pub fn signal(&self, signal: Signal) {
        send(self.child.id(), signal);
    }

    /// Waits until `answer` finds something, which it must before the process has ended.
    #[track_caller]
    pub fn wait_for<T>(&self, what: &str, answer: impl Fn(&Self) -> Option<T>) -> T {
        let found = eventually(|| {
            let ended = !is_alive(self.child.id());
            answer(self).map(Some).or(ended.then_some(None))
        });
        let Some(found) = found.flatten() else { panic!("no {what}; stderr:\n{}", self.stderr()) };
        found
    }

    /// The first `count` whole lines of standard output.
    #[track_caller]
    pub fn wait_for_lines(&self, count: usize) -> Vec<String> {
        self.wait_for("output", |process| {
            let stdout = process.stdout();
            let lines = stdout.lines().take(count).map(str::to_owned);
            (stdout.matches('\n').count() >= count).then(|| lines.collect())
        })
    }

    /// Its children, once there are `count`.
    pub fn children(&self, count: usize) -> Vec<u32> {
        let parent = format!("\nPPid:\t{}\n", self.child.id());
        let is_child = |pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/status"))
                .is_ok_and(|text| text.contains(&parent))
        };
        self.wait_for("children", |_| {
            let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
            let pids: Vec<_> =
                names.filter_map(|n| n.to_str()?.parse().ok()).filter(is_child).collect();
            (pids.len() == count).then_some(pids)
        })
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let status = eventually(|| self.child.try_wait().unwrap());
        let Some(status) = status else { panic!("still running; stderr:\n{}", self.stderr()) };
        status
    }

    #[track_caller]
    pub fn expect_status(&mut self, status: i32) {
        assert_eq!(self.wait().code(), Some(status), "stderr:\n{}", self.stderr());
    }

    #[track_caller]
    pub fn expect_stderr(&self, text: &str) {
        assert!(self.stderr().contains(text), "no {text:?} in:\n{}", self.stderr());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
