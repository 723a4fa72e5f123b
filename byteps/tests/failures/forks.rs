//! D2: a rank forks, as it does to start a data loader.

use std::io::{Read, Write, pipe};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, thread};

use byteps::{KVStore, Op, StoreType};
use rustix::process::Signal;

use crate::job::{Job, Who};
use crate::rank::{LEN, as_rank, assert_refused};

/// Forks, and returns the child's id. The child ends with `exit`, as Python's children may, and so
/// runs the exit handlers.
fn fork(child: impl FnOnce()) -> i32 {
    // SAFETY: the child only allocates, which glibc allows, and calls what is under test.
    match unsafe { libc::fork() } {
        0 => std::process::exit(
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_err().into(),
        ),
        pid => pid,
    }
}

fn expect_success(child: i32) {
    let mut status = -1;
    // SAFETY: the pointer is to a live integer.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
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
            expect_success(child);
        }
        rounds.run(1)
    });
    Job::every("aab").for_each(|job| drop(job.succeed()));
}

#[test]
fn d2_a_child_that_outlives_its_parent_does_not_hide_the_death() {
    as_rank(|rank| {
        if rank.case() == rank.rank().to_string() {
            // The child lives until the test has removed its folder.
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

/// How many TCP sockets this process has open.
fn count_tcp_sockets() -> usize {
    let is_tcp = |&descriptor: &i32| {
        let (mut protocol, mut len) = (0, size_of::<i32>() as libc::socklen_t);
        let place = (&raw mut protocol).cast();
        // SAFETY: the pointers are to a live integer and its length. Any number will do for a descriptor.
        unsafe {
            libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PROTOCOL, place, &mut len)
        };
        protocol == libc::IPPROTO_TCP
    };
    (3..1024).filter(is_tcp).count()
}

#[test]
fn d2_a_child_keeps_no_connection_open() {
    as_rank(|rank| {
        rank.work(1)?;
        assert!(count_tcp_sockets() >= 2);
        expect_success(fork(|| assert_eq!(count_tcp_sockets(), 0)));
        rank.work(1)
    });
    Job { servers: 1, ..Job::new("aabb") }.succeed();
}

#[test]
fn d2_a_child_cannot_reach_a_shared_buffer_made_after_the_fork() {
    as_rank(|rank| {
        let mut old = rank.shared::<f32>(LEN)?;
        let (mut reader, mut writer) = pipe().unwrap();
        let child = fork(|| {
            reader.read_exact(&mut [0]).unwrap();
            old.fill(7.0);
        });
        drop(old);
        let new = rank.shared::<f32>(LEN)?;
        writer.write_all(&[0]).unwrap();
        expect_success(child);
        assert!(new.iter().all(|&value| value == 0.0));
        Ok(())
    });
    Job::new("aa").succeed();
}

#[test]
fn d2_a_child_is_refused_even_if_another_thread_held_a_lock() {
    as_rank(|rank| {
        let kv = KVStore::new(rank, StoreType::Local)?;
        kv.init("w", &vec![0_f32; LEN])?;
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    rank.namespace(&"long".repeat(1000));
                }
            });
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    kv.push("w", &vec![1_f32; LEN]).unwrap();
                }
            });
            let children = Vec::from_iter((0..10).map(|_| {
                fork(|| {
                    assert_refused(rank.namespace("child").barrier(), "fork");
                    assert_refused(kv.pull("w", &mut vec![0_f32; LEN]), "fork");
                    assert_refused(rank.shutdown(), "fork");
                })
            }));
            is_over.store(true, Relaxed);
            children.into_iter().for_each(expect_success);
        });
        Ok(())
    });
    Job::new("aa").succeed();
}
