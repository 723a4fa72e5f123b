//! D: what else goes on at a job's hosts.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;
use std::{fs, thread};

use byteps::Op;
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use crate::job::{Job, Who, start_all};
use crate::lab::{in_lab, shell};
use crate::rank::{LEN, as_rank, assert_refused, is_released};

#[test]
fn d1_dev_shm_is_not_needed_and_a_crash_leaves_no_file() {
    as_rank(|rank| {
        let mut shared = rank.shared::<f32>(1 << 20)?;
        rank.push_pull("shared", &mut shared, Op::Sum).and_then(|_| rank.work(usize::MAX))
    });
    in_lab(|| {
        for options in ["ro", "size=4k"] {
            shell(&format!("mount -t tmpfs -o {options} small /dev/shm"));
            for job in Job::every("aaa") {
                let mut running = job.with("TMPDIR", "/dev/shm").start().under_way();
                let mut victim = running.take(Who::Rank(1));
                victim.signal(Signal::KILL);
                running.verdict(&["rank 1 ("]);
                victim.wait();
                assert_eq!(fs::read_dir(victim.path("")).unwrap().count(), 2, "its two outputs");
            }
            assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);
        }
    });
}

/// Returns the child's id. It ends with `exit`, as Python's children may, and so runs the handlers.
fn fork(child: impl FnOnce()) -> i32 {
    // SAFETY: the child only allocates, which glibc allows, and calls what is under test.
    match unsafe { libc::fork() } {
        0 => std::process::exit(
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_err().into(),
        ),
        pid => pid,
    }
}

#[test]
fn d2_forked_children_do_no_harm_and_their_calls_are_errors() {
    as_rank(|rank| {
        let mut rounds = rank.rounds("weights", LEN)?;
        for _ in 0..3 {
            let child = fork(|| {
                assert_refused(rank.push_pull("x", &mut [1_f32], Op::Sum), "fork");
                assert_refused(rank.barrier(), "fork");
                assert_refused(rank.shutdown(), "fork");
                if rank.place.0.is_none() {
                    assert_refused(rounds.sum(vec![0.0; LEN]), "fork");
                }
            });
            rounds.run(2)?;
            let mut status = -1;
            // SAFETY: the pointer is to a live integer.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        }
        rounds.run(1)
    });
    Job::every("aab").for_each(|job| drop(job.succeed()));
}

#[test]
fn d2_a_child_that_outlives_its_parent_does_not_hide_the_death() {
    as_rank(|rank| {
        if rank.case() == rank.rank().to_string() {
            // It lives until the test has removed its folder.
            fork(|| {
                while fs::exists("stderr").unwrap_or(false) {
                    thread::sleep(Duration::from_millis(20))
                }
            });
        }
        rank.work(usize::MAX)
    });
    for (job, parent) in Job::every("aab").zip([0, 1, 2, 0, 1, 2]) {
        let mut running =
            job.case(parent).with("BYTEPS_HEARTBEAT_TIMEOUT", 600).start().under_way();
        let victim = running.take(Who::Rank(parent));
        victim.signal(Signal::KILL);
        running.verdict(&[&format!("rank {parent} ("), "died"]);
    }
}

fn processor_seconds() -> f64 {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap().as_secs_f64()
}

#[test]
fn d3_an_idle_or_waiting_rank_takes_under_a_hundredth_of_a_core() {
    const IDLE: Duration = Duration::from_secs(6);
    as_rank(|rank| {
        let mut rounds = rank.rounds("weights", 100)?;
        rounds.run(2)?;
        let before = processor_seconds();
        rank.is(1).then(|| thread::sleep(IDLE));
        rounds.run(1)?;
        let used = (processor_seconds() - before) / IDLE.as_secs_f64();
        assert!(used < 0.01, "{used} of a core");
        Ok(())
    });
    start_all(Job::every("aab").chain(Job::on_both("aa")))
        .into_iter()
        .for_each(|job| drop(job.succeed()));
}

#[test]
fn d3_thirty_two_processes_finish_a_job() {
    as_rank(|rank| rank.work(20));
    Job::new("aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa").succeed();
    let job = Job {
        servers: 2,
        work: crate::job::Work::Trainer,
        ..Job::new("aaaaaaaabbbbbbbbccccccccdddddddd")
    };
    job.succeed();
}

/// What the job's own port gets from those who have no business there. Returns the silent ones.
fn pester(address: &str) -> Vec<TcpStream> {
    let mut rng = fastrand::Rng::with_seed(4);
    let noise = Vec::from_iter((0..1 << 20).map(|_| rng.u8(..)));
    for message in [&b"GET /healthz HTTP/1.1\r\n\r\n"[..], b"", &[0xff; 4], &[0xff; 5000], &noise] {
        let mut stranger = crate::process::eventually(|| TcpStream::connect(address).ok()).unwrap();
        if stranger.write_all(message).is_ok() && message.len() > 100 {
            let mut answer = Vec::new();
            _ = stranger.read_to_end(&mut answer);
            assert!(answer.len() <= 64, "it got more than a challenge and a refusal");
        }
    }
    (0..150).map(|_| TcpStream::connect(address).unwrap()).collect()
}

#[test]
fn d4_strangers_at_the_coordinator_are_dropped_and_the_job_goes_on() {
    as_rank(|rank| {
        let mut rounds = rank.rounds("weights", 1000)?;
        while rank.reduce("go", vec![u8::from(is_released())], Op::Max)? == [0] {
            rounds.run(1).map(|()| thread::sleep(Duration::from_millis(5)))?;
        }
        Ok(())
    });
    for job in Job::every("ab") {
        let mut running = job.prepare();
        running.add(Who::Rank(0));
        let early = pester(&running.job.address);
        running.add(Who::Rank(1));
        let running = running.under_way();
        let late = pester(&running.job.address);
        let descriptors =
            fs::read_dir(format!("/proc/{}/fd", running.rank(0).child.id())).unwrap().count();
        assert!(
            descriptors < 120,
            "it keeps {descriptors} for {} strangers",
            early.len() + late.len()
        );
        running.release().succeed();
    }
}

#[test]
fn d4_so_are_those_at_a_ranks_own_port() {
    as_rank(|rank| rank.work(2));
    // Under an advertised address rank 0 listens on all, where other tests' ports would be in its way.
    in_lab(|| {
        let job = Job::new("ab");
        let (ip, _) = job.address.rsplit_once(':').unwrap();
        // A rank listens only for a moment, and only here, so the strangers keep trying.
        let doorway = (ip.to_owned(), 4000);
        let job = job.clone().with_for(Who::Rank(0), "BYTEPS_PORT_RANGE", doorway.1);
        let job = job.with_for(Who::Rank(0), "BYTEPS_ADVERTISE_ADDRESS", ip);
        let got_in = (0..50).any(|_| {
            let running = job.clone().start();
            let mut strangers = Vec::new();
            while crate::process::is_alive(running.rank(1).child.id()) && strangers.len() < 200 {
                let stranger = TcpStream::connect(doorway.clone()).ok();
                let is_loud = strangers.len() % 2 == 0;
                strangers.extend(
                    stranger
                        .inspect(|mut stranger| _ = is_loud.then(|| stranger.write(&[0xff; 200]))),
                );
            }
            running.succeed();
            !strangers.is_empty()
        });
        assert!(got_in, "no stranger met the port open");
    });
}

#[test]
fn ranks_in_containers_of_one_pod_share_memory() {
    as_rank(|rank| rank.work(2).map(|()| assert_eq!(rank.local_size(), 3)));
    in_lab(|| {
        let (mut running, test) = (Job::new("aaa").prepare(), byteps_cuda_sim::this_test());
        for who in [Who::Rank(0), Who::Rank(1)] {
            let mut command =
                crate::process::program("unshare", ["--pid", "--fork", "--kill-child"]);
            command.arg(test.get_program()).args(test.get_args());
            running.add_as(who, &mut running.as_member(who, command));
        }
        running.add(Who::Rank(2));
        running.succeed();
    });
}
