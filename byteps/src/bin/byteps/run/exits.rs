//! How a job's processes ended, and which of their failures caused the others.

use std::fmt;

use signal_hook::low_level::signal_name;

use crate::signal_status;

/// A process's role in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Rank(usize),
    Server(usize),
}

impl Role {
    pub fn rank(self) -> Option<usize> {
        match self {
            Self::Rank(rank) => Some(rank),
            Self::Server(_) => None,
        }
    }

    /// The prefix of each line of the process's output.
    pub fn prefix(self) -> String {
        match self {
            Self::Rank(rank) => format!("[{rank}] "),
            Self::Server(_) => format!("[{self}] "),
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank(rank) => write!(f, "rank {rank}"),
            Self::Server(server) => write!(f, "server {server}"),
        }
    }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(u8),
    /// It died of a signal that the launcher did not send.
    Killed(i32),
    /// It died of the launcher's signal.
    Stopped(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub role: Role,
    pub ending: Ending,
}

impl Exit {
    /// The exit status as a shell would report it.
    pub fn status(self) -> u8 {
        match self.ending {
            Ending::Exited(status) => status,
            Ending::Killed(signal) | Ending::Stopped(signal) => signal_status(signal),
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = self.role;
        match self.ending {
            Ending::Exited(status) => write!(f, "{role} exited with status {status}"),
            Ending::Killed(signal) => write!(f, "{role} was killed by {}", name_of(signal)),
            Ending::Stopped(signal) => write!(f, "{role} had to be ended with {}", name_of(signal)),
        }
    }
}

pub fn name_of(signal: i32) -> String {
    signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}

/// Picks the failure that caused the others. `exits` are in the order in which they were reaped,
/// and `culprit` is the rank that the job's verdict blames.
///
/// The order alone misleads: a process that is slow to die, because it dumps core or frees a large
/// heap, is reaped after the processes that fail because it is gone.
pub fn first_failure(exits: &[Exit], culprit: Option<usize>) -> Option<Exit> {
    exits.iter().copied().filter(|exit| exit.status() != 0).min_by_key(|exit| match exit.ending {
        _ if culprit.map(Role::Rank) == Some(exit.role) => 0,
        Ending::Killed(_) => 1,
        Ending::Exited(_) | Ending::Stopped(_) => 2,
    })
}

#[cfg(test)]
mod tests {
    use super::Ending::*;
    use super::*;

    fn first_status(endings: &[Ending], culprit: Option<usize>) -> Option<u8> {
        let exit = |(rank, &ending)| Exit { role: Role::Rank(rank), ending };
        let exits: Vec<_> = endings.iter().enumerate().map(exit).collect();
        first_failure(&exits, culprit).map(Exit::status)
    }

    #[test]
    fn the_culprit_comes_before_a_signal_and_a_signal_before_the_order() {
        let endings = [Exited(1), Stopped(15), Killed(11), Exited(7)];
        assert_eq!(first_status(&endings, Some(3)), Some(7));
        assert_eq!(first_status(&endings, None), Some(139));
        assert_eq!(first_status(&endings[..2], None), Some(1));
    }

    #[test]
    fn a_culprit_that_succeeded_is_no_failure() {
        assert_eq!(first_status(&[Exited(0), Exited(4)], Some(0)), Some(4));
        assert_eq!(first_status(&[Exited(0), Exited(0)], Some(0)), None);
    }
}
