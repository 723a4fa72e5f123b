//! `byteps::init` in real processes: each test starts copies of itself as the ranks.

use std::process::{Command, Output, Stdio};

use byteps::{Config, Op, Scheduler};

const CHILD: &str = "INIT_TEST_CHILD";

/// Runs `rank` in one process per environment.
fn in_processes(environments: &[Vec<(&str, String)>], rank: fn()) -> Vec<Output> {
    if std::env::var_os(CHILD).is_some() {
        rank();
        std::process::exit(0);
    }
    let start = |environment: &Vec<_>| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        command.env(CHILD, "1").envs(environment.clone());
        command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let children: Vec<_> = environments.iter().map(start).collect();
    children.into_iter().map(|child| child.wait_with_output().unwrap()).collect()
}

/// The job's outcome, and what its two ranks wrote to standard error.
fn job(rank: fn()) -> (byteps::Result<()>, Vec<String>) {
    let scheduler = Scheduler::start(&Config::new().size(2).coordinator("127.0.0.1:0")).unwrap();
    let environment = |rank: usize| {
        let coordinator = ("BYTEPS_COORDINATOR", scheduler.address().to_string());
        vec![("BYTEPS_RANK", rank.to_string()), ("BYTEPS_SIZE", " 2 ".into()), coordinator]
    };
    let outputs = in_processes(&[environment(0), environment(1)], rank);
    (scheduler.wait(), outputs.into_iter().map(|o| String::from_utf8(o.stderr).unwrap()).collect())
}

#[test]
fn exiting_with_a_live_handle_is_a_clean_shutdown() {
    let ended = job(|| {
        let (first, again) = (byteps::init().unwrap(), byteps::init().unwrap());
        let pending = first.push_pull_async("x", vec![1_i32; 100_000], Op::Sum).unwrap();
        if again.rank() == 1 {
            assert!(pending.wait().unwrap().0 == [2; 100_000]);
        }
        std::process::exit(0);
    });
    assert_eq!(ended, (Ok(()), vec![String::new(); 2]));
}

#[test]
fn a_verdict_that_no_call_returned_is_logged() {
    let (outcome, errors) = job(|| {
        let bps = byteps::init().unwrap();
        assert!(bps.rank() == 0, "rank 1 gives up");
    });
    assert_eq!(outcome.unwrap_err().culprit(), Some(1));
    assert!(
        errors[0].contains("ERROR] rank 0: rank 1 (") && errors[0].contains("panicked"),
        "{errors:?}"
    );
}

#[test]
#[cfg(target_env = "gnu")]
fn exiting_with_a_failure_ends_the_job_at_once() {
    let (outcome, _) = job(|| {
        let bps = byteps::init().unwrap();
        std::process::exit(3 * bps.rank() as i32);
    });
    let verdict = outcome.unwrap_err();
    assert!(verdict.culprit() == Some(1) && verdict.to_string().ends_with("exited with status 3"));
}

#[test]
fn a_half_set_environment_never_trains_alone() {
    let cases = [
        ("WORLD_SIZE", "4", "WORLD_SIZE is 4, but RANK is not set"),
        ("OMPI_COMM_WORLD_SIZE", "2", "OMPI_COMM_WORLD_SIZE is 2"),
        ("BYTEPS_SIZE", "2", "BYTEPS_RANK is not set"),
        ("BYTEPS_RANK", "0", "BYTEPS_SIZE must be too"),
        ("BYTEPS_RANK", "", "BYTEPS_RANK is \"\", but must be a whole number"),
        ("BYTEPS_LOG_LEVEL", "loud", "must be TRACE, DEBUG"),
    ];
    let environments = cases.map(|(name, value, _)| vec![(name, value.to_owned())]);
    let outputs = in_processes(&environments, || eprintln!("{}", byteps::init().unwrap_err()));
    for ((.., expected), output) in cases.into_iter().zip(outputs) {
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && said.contains(expected), "{said}");
    }
}

#[cfg(feature = "candle")]
#[test]
fn the_parameters_that_candles_layer_norm_cuts_off_are_named_with_the_cure() {
    use candle_core::{DType, Device, Tensor};
    use candle_nn::{VarBuilder, VarMap, layer_norm, linear};

    let (outcome, logs) = job(|| {
        let (bps, varmap) = (byteps::init().unwrap(), VarMap::new());
        let vb = VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
        let input = linear(2, 2, vb.pp("input")).unwrap();
        let norm = layer_norm(2, 1e-5, vb.pp("norm")).unwrap();
        let head = linear(2, 1, vb.pp("head")).unwrap();
        let sgd = byteps::Sgd::new(0.1);
        let mut trainer = byteps::DistributedTrainer::new(&bps, &varmap, sgd).unwrap();
        let x = Tensor::ones((1, 2), DType::F32, &Device::Cpu).unwrap();
        for _ in 0..12 {
            let loss = x.apply(&input).unwrap().apply(&norm).unwrap().apply(&head).unwrap();
            trainer.step(loss.backward().unwrap(), 1).unwrap();
        }
    });
    assert_eq!((outcome, logs[0].lines().count(), &*logs[1]), (Ok(()), 1, ""));
    let names = "do not learn: 'input.bias', 'input.weight', 'norm.bias', 'norm.weight'.";
    assert!(logs[0].contains(names) && logs[0].contains("layer_norm_slow"), "{}", logs[0]);
}
