//! Hosts that are network namespaces, in a user namespace of the test's own: no root is needed, and
//! nothing is left behind. Each host has three networks:
//!
//! | interface | address of host `h` | leads to |
//! |---|---|---|
//! | `docker0` | 172.17.0.1 | nowhere |
//! | `eth0` | 10.7.0.`h + 1` | the other hosts |
//! | `fast0` | 10.8.0.`h + 1` | the other hosts |

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::null;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, io};

use byteps_cuda_sim::this_test;

use crate::job::{Job, Running, Who};

const INSIDE: &str = "TEST_LAB";

/// Runs the calling test again, inside the namespaces. Where the system forbids that, the test is
/// skipped, unless `CI` is set.
pub fn in_lab(test: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        shell("mount -t tmpfs lab /run && ip link set lo up");
        return test();
    }
    let unshare = || {
        let mut command = Command::new("unshare");
        let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
        command.args(["--user", "--map-root-user", "--net", "--mount"]).env("PATH", path);
        command
    };
    let trial = unshare().args(["sh", "-c", "ip link add sw type bridge && tc -V"]).output();
    if !trial.as_ref().is_ok_and(|trial| trial.status.success()) {
        assert!(env::var_os("CI").is_none(), "no lab can be made: {trial:?}");
        return eprintln!("skipped: it needs user namespaces and iproute2: {trial:?}");
    }
    let again = this_test();
    let output = unshare()
        .arg(again.get_program())
        .args(again.get_args())
        .env(INSIDE, "1")
        .output()
        .unwrap();
    print!("{}", String::from_utf8_lossy(&output.stdout));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[track_caller]
pub fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

pub fn address(host: usize) -> String {
    format!("10.7.0.{}", host + 1)
}

/// A job's ranks are on the hosts of their letters, its servers on the next, and its scheduler with
/// rank 0.
pub fn host_of(job: &Job, who: Who) -> usize {
    let host = |letter: u8| usize::from(letter - b'a');
    match who {
        Who::Rank(rank) => host(job.hosts.as_bytes()[rank]),
        Who::Server(server) => host(job.hosts.bytes().max().unwrap()) + 1 + server,
        Who::Scheduler => 0,
    }
}

pub struct Lab(usize);

impl Lab {
    pub fn new(hosts: usize) -> Self {
        static LABS: AtomicUsize = AtomicUsize::new(0);
        let id = LABS.fetch_add(1, Ordering::Relaxed);
        shell(&format!("for n in 7 8; do ip link add sw{id}-$n up type bridge; done"));
        fs::write(format!("/run/nsswitch{id}"), "hosts: files\n").unwrap();
        let lab = Self(id);
        for host in 0..hosts {
            let (name, last) = (lab.name(host), host + 1);
            shell(&format!(
                "ip netns add {name}
                ip -n {name} link set lo up
                ip -n {name} link add docker0 up type bridge
                ip -n {name} address add 172.17.0.1/16 dev docker0
                for n in 7:eth0 8:fast0; do
                    ip link add {name}-${{n%:*}} up master sw{id}-${{n%:*}} type veth peer name ${{n#*:}} netns {name}
                    ip -n {name} address add 10.${{n%:*}}.0.{last}/24 dev ${{n#*:}}
                    ip -n {name} link set ${{n#*:}} up
                done"
            ));
            lab.set_names(host, "");
        }
        lab
    }

    fn name(&self, host: usize) -> String {
        format!("l{}h{host}", self.0)
    }

    /// Replaces the host's `/etc/hosts`, also for processes that are running.
    pub fn set_names(&self, host: usize, text: &str) {
        fs::write(format!("/run/{}.hosts", self.name(host)), text).unwrap();
    }

    pub fn run_on(&self, host: usize, script: &str) {
        shell(&format!("nsenter --net=/run/netns/{} sh -ec '{script}'", self.name(host)));
    }

    /// Makes `command` start on the host, where names are looked up without DNS.
    pub fn place(&self, host: usize, command: &mut Command) {
        let network = File::open(format!("/run/netns/{}", self.name(host))).unwrap();
        let own = [format!("/run/{}.hosts", self.name(host)), format!("/run/nsswitch{}", self.0)];
        let own = own.map(|path| CString::new(path).unwrap());
        let enter = move || {
            let check = |code| if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
            // SAFETY: the descriptor is open, and the paths are C strings.
            unsafe {
                check(libc::setns(network.as_raw_fd(), libc::CLONE_NEWNET))?;
                check(libc::unshare(libc::CLONE_NEWNS))?;
                own.iter().zip([c"/etc/hosts", c"/etc/nsswitch.conf"]).try_for_each(
                    |(own, usual)| {
                        check(libc::mount(
                            own.as_ptr(),
                            usual.as_ptr(),
                            null(),
                            libc::MS_BIND,
                            null(),
                        ))
                    },
                )
            }
        };
        // SAFETY: between fork and exec `enter` only makes system calls.
        unsafe { command.env_remove("BYTEPS_HOST_ID").pre_exec(enter) };
    }

    /// The coordinator is at `root`, which must mean the first host.
    pub fn start(&self, job: Job, root: &str) -> Running {
        static JOBS: AtomicUsize = AtomicUsize::new(0);
        let port = 20_000 + JOBS.fetch_add(1, Ordering::Relaxed) % 9000;
        let job = Job { address: format!("{root}:{port}"), ..job };
        job.clone().start_with(|who, command| self.place(host_of(&job, who), command))
    }

    /// Silently drops what one host sends to the other over `eth0`, or lets it through again.
    pub fn set_cut(&self, one: usize, other: usize, is_cut: bool) {
        for (host, to) in [(one, other), (other, one)] {
            let (name, to) = (self.name(host), address(to));
            shell(&match is_cut {
                true => format!(
                    "ip -n {name} neighbour replace {to} lladdr 02:00:00:00:00:99 dev eth0 nud permanent"
                ),
                false => format!("ip -n {name} neighbour delete {to} dev eth0"),
            });
        }
    }

    /// Pulls the cable of the host's `eth0` at the switch, or puts it back.
    pub fn set_unplugged(&self, host: usize, is_unplugged: bool) {
        let switch =
            if is_unplugged { "nomaster".into() } else { format!("master sw{}-7", self.0) };
        shell(&format!("ip link set {}-7 {switch}", self.name(host)));
    }
}
