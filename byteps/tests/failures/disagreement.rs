//! B: ranks that do not make the same calls.

use std::thread;

use byteps::{KVStore, Op, StoreType};

use crate::job::{Job, Who, Work, start_all};
use crate::rank::{LEN, as_rank};

#[test]
fn b1_different_lengths_are_a_verdict_with_each_side() {
    as_rank(|rank| rank.rounds("weights", LEN + usize::from(rank.is(2)))?.run(1));
    for job in Job::every("aab").chain(Job::every("aaa")) {
        job.start().verdict(&["weights", "50000", "50001"]);
    }
}

#[test]
fn b1_so_are_types_operations_and_roots_at_the_first_use_or_a_later_one() {
    as_rank(|rank| {
        let (case, is_odd) = (rank.case(), rank.is(1));
        if case.ends_with("later") {
            rank.reduce("x", vec![1_f32; LEN], Op::Sum)?;
        }
        let mixed = match case.split(' ').next().unwrap() {
            "length" if is_odd => rank.reduce("x", vec![1_f32; 3], Op::Sum).map(drop),
            "type" if is_odd => rank.reduce("x", vec![1_i32; LEN], Op::Sum).map(drop),
            "operation" if is_odd => rank.reduce("x", vec![1_f32; LEN], Op::Max).map(drop),
            "root" => rank.broadcast("x", &mut rank.place.put(vec![1_f32; LEN]), is_odd.into()),
            _ => rank.reduce("x", vec![1_f32; LEN], Op::Sum).map(drop),
        };
        Err(mixed.expect_err("a mixed result was returned"))
    });
    for (case, sides) in [
        ("length", [" 3 ", "50000"]),
        ("type", ["i32", "f32"]),
        ("operation", ["max", "sum"]),
        ("root", ["from root 0", "from root 1"]),
    ] {
        for (hosts, when) in [("aab", "first"), ("abb", "later"), ("abc", "later")] {
            for job in Job::on_both(hosts) {
                job.case(format!("{case} {when}"))
                    .start()
                    .verdict(&["\"x\"", "rank 1 (", sides[0], sides[1]]);
            }
        }
    }
}

#[test]
fn b2_names_may_come_in_any_order_and_from_several_threads() {
    as_rank(|rank| {
        let mut names = ["a", "b", "c", "d"];
        names.rotate_left(rank.rank());
        let run = |name| rank.rounds(name, LEN)?.run(5);
        thread::scope(|scope| {
            names.map(|name| scope.spawn(move || run(name))).map(|thread| thread.join().unwrap())
        })
        .into_iter()
        .try_for_each(|ended| ended)?;
        let start = |name| rank.push_pull_async(name, rank.place.put(vec![1_f32; LEN]), Op::Sum);
        for pending in names.map(start) {
            assert!(pending?.wait()?.0.get() == [3.0; LEN]);
        }
        Ok(())
    });
    Job::every("aab").for_each(|job| drop(job.succeed()));
}

/// Rank 2 makes two blocking calls the other way round.
fn as_crossed_rank() {
    as_rank(|rank| {
        let mut both = [rank.rounds("left", LEN)?, rank.rounds("right", LEN)?];
        both.iter_mut().try_for_each(|rounds| rounds.run(1))?;
        if rank.case() == "threads" {
            thread::scope(|scope| scope.spawn(|| rank.barrier()).join().unwrap())?;
        }
        both.rotate_left(rank.is(2).into());
        thread::scope(|scope| {
            if !rank.case().is_empty() {
                scope.spawn(|| (rank.hold(), rank.abort("seen enough")));
            }
            both.iter_mut().try_for_each(|rounds| rounds.run(1))
        })
    });
}

#[test]
fn b2_blocking_calls_in_different_orders_are_a_deadlock_that_says_who_waits_for_what() {
    as_crossed_rank();
    let with_server = Job::every("aab").map(|job| Job { servers: 1, ..job });
    for running in start_all(with_server.chain(Job::on_both("aaa"))) {
        running.verdict(&[
            "deadlock",
            "ranks 0, 1 have waited",
            "left",
            "which rank 2 (",
            "rank 2 has waited",
            "right",
        ]);
    }
}

#[test]
fn b2_with_threads_that_is_only_a_warning_and_a_setting_turns_it_off() {
    as_crossed_rank();
    let off = Job::new("aab").case("off").with_for(Who::Rank(1), "BYTEPS_DEADLOCK_DETECTION", 0);
    let [threads, off] =
        [Job::new("aab").case("threads"), off.with("BYTEPS_STALL_WARNING", 11)].map(Job::start);
    threads.wait_until_said("this is a deadlock unless another thread makes the missing calls");
    threads.release().verdict(&["seen enough"]);
    off.wait_until_said("not submitted");
    off.release().verdict(&["seen enough"]);
}

#[test]
fn b3_b4_a_busy_rank_is_named_in_warnings_with_back_off_and_the_job_goes_on() {
    as_rank(|rank| {
        let mut rounds = rank.rounds("weights", LEN)?;
        rounds.run(1)?;
        rank.is(1).then(|| rank.hold());
        rounds.run(1)
    });
    let impatient =
        |job: Job| job.with("BYTEPS_STALL_WARNING", 1).with("BYTEPS_HEARTBEAT_TIMEOUT", 5);
    let jobs = start_all(Job::every("aab").map(impatient));
    for running in jobs {
        // This is longer than both the heartbeat timeout and the time in which a deadlock is found.
        let ages = || {
            let logs = running.logs();
            let age = |rest: &str| rest.split(' ').next()?.parse::<u32>().ok();
            Vec::from_iter(logs.split("waited ").filter_map(age))
        };
        running.rank(0).wait_for("third warning", |_| ages().into_iter().find(|&age| age >= 8));
        assert!(ages().len() <= 5, "{}", running.logs());
        running.wait_until_said("weights").wait_until_said("which rank 1 (");
        running.release().succeed();
    }
}

#[test]
fn b3_a_rank_that_exits_while_others_need_it_is_a_verdict() {
    as_rank(|rank| rank.work(if rank.is(1) { 2 } else { 3 }));
    for job in Job::every("aab").chain(Job::every("aba")) {
        job.start().verdict(&["rank 1 (", "shut down without its part in"]);
    }
}

#[test]
fn b3_so_is_one_that_leaves_before_a_store_is_made() {
    as_rank(|rank| match rank.is(1) {
        true => Ok(()),
        false => KVStore::new(rank, StoreType::DistAsync)?.init(0, &[1_f32]),
    });
    Job { work: Work::Store, ..Job::new("ab") }.start().verdict(&["rank 1 (", "shut down without"]);
}

#[test]
fn b4_a_limit_on_operations_is_opt_in() {
    as_rank(|rank| {
        let mut rounds = rank.rounds("weights", LEN)?;
        rounds.run(1)?;
        rank.is(1).then(|| rank.hold());
        rounds.run(1)
    });
    for running in start_all(Job::every("aab").map(|job| job.with("BYTEPS_OPERATION_TIMEOUT", 5))) {
        running.rank(0).wait_for("verdict", |rank| rank.stderr().find("byteps: "));
        running
            .release()
            .verdict(&["which rank 1 (", "the limit is 5s (BYTEPS_OPERATION_TIMEOUT)"]);
    }
}
