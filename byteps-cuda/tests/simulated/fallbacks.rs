//! What happens, and what is said, when something is missing.

use byteps_core::Op;
use byteps_cuda_sim::Simulation;

use crate::job::*;
use crate::rank::{as_process, as_rank};
use crate::routes::{average, copied};

fn assert_says(rank: &Ended, level: &str, words: &str) {
    let lines = rank.lines_with(words);
    let is_right = lines.len() == 1 && lines[0].contains(&format!("[byteps {level}]"));
    assert!(is_right, "{words:?} should be said once at {level}:\n{}", rank.log);
}

#[test]
fn without_a_driver_or_a_gpu_one_line_says_so_and_cpu_tensors_work() {
    as_process(|bps| {
        let missing = byteps_cuda::devices().unwrap_err();
        let mut value = 1;
        bps.push_pull("value", &mut value, Op::Sum).unwrap();
        assert_eq!(value, 2);
        missing.to_string()
    });
    let hidden = Job { env: &[("CUDA_VISIBLE_DEVICES", "-1")], ..PAIR };
    for (job, simulation, words) in [
        (PAIR, Simulation::new().without_driver(), "no CUDA driver"),
        (PAIR, Simulation::new().gpus(0), "finds no GPU"),
        (hidden, Simulation::new(), "CUDA_VISIBLE_DEVICES=\"-1\""),
    ] {
        for Ended { answer, .. } in job.run_on(simulation) {
            assert!(answer.contains(words) && !answer.contains('\n'), "{answer}");
        }
    }
}

#[test]
fn asking_what_there_is_makes_no_context() {
    as_process(|_| format!("{:?}", (byteps_cuda::devices(), byteps_cuda::nccl_version())));
    for rank in PAIR.run_on(Simulation::new().gpus(3).nccl_version(22105)) {
        assert_eq!(rank.answer, r#"(Ok(3), Ok("2.21.5"))"#);
        assert_eq!(rank.report.contexts(), [0; 0]);
    }
}

#[test]
fn each_reason_to_do_without_nccl_is_logged_at_info() {
    as_rank(|bps, device| (0..2).for_each(|_| average(bps, device)));
    let turned_off = Job { env: &[("BYTEPS_NCCL@3", "0")], ..ONE_HOST };
    let shared = Job { devices: &[0, 1, 2, 0], ..ONE_HOST };
    let lacking = "shared memory because not every rank of its host has NCCL";
    for (job, simulation, cause, consequence) in [
        (ONE_HOST, Simulation::new().without_nccl(), "put its folder in LD_LIBRARY_PATH", lacking),
        (ONE_HOST, Simulation::new().nccl_version(21701), "it is 2.17.1", lacking),
        (turned_off, Simulation::new(), "NCCL is turned off", lacking),
        (shared, Simulation::new(), "on CUDA device 0", "shared memory because ranks share a GPU"),
    ] {
        let ranks = job.run_on(simulation);
        assert_says(&ranks[3], "INFO", cause);
        for rank in &ranks {
            assert_says(rank, "INFO", consequence);
            assert_eq!(rank.lines_with("[byteps WARNING]"), [""; 0]);
            assert_eq!(rank.report.calls("ncclCommInitRankConfig"), 0);
        }
    }
}

#[test]
fn refused_pinning_gives_one_warning_and_costs_no_extra_copy() {
    as_rank(average);
    let ranks = TWO_BY_TWO.run_on(Simulation::new().refuse_pinning());
    for rank in &ranks {
        assert_says(rank, "WARNING", "cannot pin host memory");
        assert_eq!(rank.lines_with("[byteps WARNING]").len(), 1);
    }
    assert_eq!(copied(&ranks), copied(&TWO_BY_TWO.run()));
}
