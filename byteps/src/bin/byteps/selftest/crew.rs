//! The processes of one row: what they write, and their end within a limit.

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use crate::run::{Ending, Exit, Family, Role};
use crate::{Failure, Result, print_error_line};

const TICK: Duration = Duration::from_millis(5);
/// How long a killed process is waited for. One that hangs in the kernel is left behind.
const PATIENCE: Duration = Duration::from_secs(3);
/// How many of a process's last lines are shown after a failure, besides its warnings.
const TAIL: usize = 20;

/// The kinds of line by which a child reports to the command.
#[derive(Clone, Copy, Debug)]
pub enum Word {
    /// What it begins to do, so that a hang can be placed.
    Step,
    /// A result that is not right. It goes on, to find others.
    Wrong,
    /// Why it cannot do its task here.
    Skipped,
    Found,
    /// It is exchanging tensors without pause, and may now be killed.
    Busy,
}

impl Word {
    pub fn say(self, text: impl fmt::Display) {
        print_error_line(format_args!("[selftest {self:?}] {text}"));
    }

    /// NCCL shares the pipe, and may have left a line unfinished.
    fn find_in(self, line: &str) -> Option<&str> {
        Some(line.split_once(&format!("[selftest {self:?}] "))?.1)
    }
}

struct Member {
    role: Role,
    child: Child,
    reader: JoinHandle<()>,
    ending: Option<Ending>,
}

pub struct Crew {
    family: Family,
    members: Vec<Member>,
    arriving: Arc<Mutex<Vec<(Role, String)>>>,
    /// All output, in the order of its arrival.
    lines: Vec<(Role, String)>,
    /// The limit, if it was reached.
    exceeded: Option<Duration>,
}

impl Crew {
    pub fn new() -> Result<Self> {
        let family = Family::new().map_err(Failure::cannot("prepare to start processes"))?;
        let (members, arriving, lines) = Default::default();
        Ok(Self { family, members, arriving, lines, exceeded: None })
    }

    pub fn start(&mut self, role: Role, command: &mut Command) -> Result {
        let mut start = || -> io::Result<Member> {
            let (pipe, writer) = io::pipe()?;
            let arriving = self.arriving.clone();
            let reader = thread::Builder::new().name("byteps-reader".into()).spawn(move || {
                for line in BufReader::new(pipe).split(b'\n').map_while(io::Result::ok) {
                    let line = (role, String::from_utf8_lossy(&line).into_owned());
                    arriving.lock().unwrap_or_else(PoisonError::into_inner).push(line);
                }
            })?;
            command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
            let child = self.family.spawn(command);
            // The reader meets the end of the pipe only once we have let go of it too.
            command.stdout(Stdio::null()).stderr(Stdio::null());
            Ok(Member { role, child: child?, reader, ending: None })
        };
        let member = start().map_err(Failure::cannot(&format!("start {role}")))?;
        self.members.push(member);
        Ok(())
    }

    /// Calls `react` now and then until all have ended, and kills those that outlast `limit`.
    pub fn watch(&mut self, limit: Duration, react: impl FnMut(&mut Self)) {
        if !self.wait(limit, react) {
            self.exceeded = Some(limit);
            for member in self.members.iter_mut().filter(|member| member.ending.is_none()) {
                let _ = member.child.kill();
                member.ending = Some(Ending::Stopped(libc::SIGKILL));
            }
            self.wait(PATIENCE, |_| {});
        }
    }

    fn wait(&mut self, limit: Duration, mut react: impl FnMut(&mut Self)) -> bool {
        let start = Instant::now();
        loop {
            let mut is_over = true;
            for Member { child, reader, ending, .. } in &mut self.members {
                let status = child.try_wait().ok().flatten();
                is_over &= status.is_some() && reader.is_finished();
                *ending = ending.or(status.map(|status| match status.signal() {
                    Some(signal) => Ending::Killed(signal),
                    None => Ending::Exited(status.code().map_or(1, |code| code as u8)),
                }));
            }
            let arrived =
                mem::take(&mut *self.arriving.lock().unwrap_or_else(PoisonError::into_inner));
            self.lines.extend(arrived);
            if is_over || start.elapsed() >= limit {
                return is_over;
            }
            react(self);
            thread::sleep(TICK);
        }
    }

    pub fn kill(&mut self, role: Role) {
        for member in self.members.iter_mut().filter(|member| member.role == role) {
            // It may have ended already.
            let _ = member.child.kill();
        }
    }

    pub fn lines(&self) -> impl Iterator<Item = (Role, &str)> {
        self.lines.iter().map(|(role, line)| (*role, line.as_str()))
    }

    pub fn said(&self, word: Word) -> impl Iterator<Item = &str> {
        self.lines().filter_map(move |(_, line)| word.find_in(line))
    }

    /// The exits that are failures. A victim was killed on purpose.
    pub fn failures(&self, victim: Option<Role>) -> impl Iterator<Item = Exit> {
        let exits =
            self.members.iter().filter_map(|m| Some(Exit { role: m.role, ending: m.ending? }));
        exits.filter(move |exit| exit.status() != 0 && Some(exit.role) != victim)
    }

    /// In one line, what kept the processes from a good end.
    pub fn trouble(&self, victim: Option<Role>) -> Option<String> {
        let (hung, mut ended): (Vec<_>, Vec<_>) =
            self.failures(victim).partition(|exit| matches!(exit.ending, Ending::Stopped(_)));
        // A crash comes first: the others' errors follow from it.
        ended.sort_by_key(|exit| !matches!(exit.ending, Ending::Killed(_)));
        let error = self.lines().find_map(|(_, line)| line.strip_prefix("byteps: "));
        let cause = ended.first().map(|exit| match (exit.ending, error) {
            (Ending::Exited(1), Some(error)) => error.to_owned(),
            _ => format!("{exit}{}", self.last_step(exit.role)),
        });
        let hang = self.exceeded.map(|limit| {
            let who =
                hung.first().map(|exit| format!(": {}{}", exit.role, self.last_step(exit.role)));
            format!("no end after {} s{}", limit.as_secs(), who.unwrap_or_default())
        });
        cause.into_iter().chain(hang).reduce(|cause, hang| format!("{cause}; {hang}"))
    }

    fn last_step(&self, role: Role) -> String {
        let own = self.lines().filter(|line| line.0 == role);
        let step = own.filter_map(|(_, line)| Word::Step.find_in(line)).last();
        step.map(|step| format!(", {step}")).unwrap_or_default()
    }

    /// Each process's warnings, wrong results, last lines and end.
    pub fn excerpt(&self) -> Vec<String> {
        let is_routine = |line: &str| {
            line.is_empty()
                || line.contains("Declared tensor")
                || Word::Step.find_in(line).is_some()
        };
        let is_alarm = |line: &str| line.contains("WARN") || Word::Wrong.find_in(line).is_some();
        let mut excerpt = Vec::new();
        for &Member { role, ending, .. } in &self.members {
            let own: Vec<_> = self.lines().filter(|l| l.0 == role && !is_routine(l.1)).collect();
            let (earlier, tail) = own.split_at(own.len().saturating_sub(TAIL));
            let shown = earlier.iter().filter(|line| is_alarm(line.1)).take(TAIL).chain(tail);
            excerpt.extend(shown.map(|(_, line)| format!("    {}{line}", role.prefix())));
            let exit = ending.map(|ending| Exit { role, ending });
            excerpt.extend(exit.map(|exit| format!("    {exit}{}", self.last_step(role))));
        }
        excerpt
    }
}
