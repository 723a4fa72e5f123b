//! Runs the example in real processes, which are copies of the running test.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use byteps::{Config, REQUEUE_STATUS, Scheduler};
use rand::Rng;
use rustix::process::{Pid, Signal, kill_process};

use super::*;

/// Holds the example's arguments in a copy of the test, or the word "server".
const ARGUMENTS: &str = "LM_TEST_ARGUMENTS";
const SMALL: &str = "--head-width 4 --batch-size 7 --log-every 1";

/// In a copy of the test, plays the part that it was started for.
fn act_as_member() {
    let Ok(arguments) = env::var(ARGUMENTS) else { return };
    match &*arguments {
        "server" => byteps::serve(Config::from_env().unwrap()).unwrap(),
        _ => run(&Options::parse_from(arguments.split_whitespace())).unwrap(),
    }
    std::process::exit(0);
}

struct Job {
    _scheduler: Scheduler,
    /// The command of each rank, and then of each server.
    commands: Vec<Command>,
    ranks: Vec<Child>,
    servers: Vec<Child>,
}

/// What a job printed, and the status with which all its ranks exited.
struct Ending {
    status: i32,
    output: String,
}

impl Job {
    /// Starts a job. If it has servers, each process is a host of its own.
    fn start(ranks: usize, servers: usize, arguments: &str) -> Self {
        Self::start_under("stop", ranks, servers, arguments)
    }

    fn start_under(policy: &str, ranks: usize, servers: usize, arguments: &str) -> Self {
        let config = Config::new().size(ranks).servers(servers).coordinator("127.0.0.1:0");
        let scheduler = Scheduler::start(&config).unwrap();
        let command_of = |member: usize| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
            command.env("BYTEPS_COORDINATOR", scheduler.address().to_string());
            command.env("BYTEPS_SIZE", ranks.to_string()).env("RAYON_NUM_THREADS", "1");
            command.env("BYTEPS_NUM_SERVERS", servers.to_string()).env(ARGUMENTS, "server");
            command.env("BYTEPS_HOST_ID", (member * servers).to_string());
            if member < ranks {
                command.env("BYTEPS_RANK", member.to_string());
                command.env(ARGUMENTS, format!("lm {SMALL} {arguments}"));
            }
            command
                .env("BYTEPS_ON_LOSS", policy)
                .env("BYTEPS_HEARTBEAT_TIMEOUT", "30")
                .stdout(Stdio::piped());
            command
        };
        let mut commands = Vec::from_iter((0..ranks + servers).map(command_of));
        let mut ranks_started = Vec::from_iter(commands.iter_mut().map(|one| one.spawn().unwrap()));
        let servers = ranks_started.split_off(ranks);
        Self { ranks: ranks_started, servers, commands, _scheduler: scheduler }
    }

    /// Kills a rank, and starts another in its place.
    fn replace(&mut self, rank: usize) {
        self.ranks[rank].kill().unwrap();
        self.ranks[rank].wait().unwrap();
        self.ranks[rank] = self.commands[rank].spawn().unwrap();
    }

    /// Reads rank 0's output up to the line of its next step, and returns that step's number.
    fn wait_for_step(&mut self) -> u64 {
        use std::io::Read;
        let (output, mut line) = (self.ranks[0].stdout.as_mut().unwrap(), String::new());
        loop {
            let mut byte = [0];
            output.read_exact(&mut byte).unwrap();
            line.push(byte[0].into());
            if let Some(head) = line.strip_suffix(" loss=") {
                return head.rsplit('=').next().unwrap().parse().unwrap();
            }
        }
    }

    fn wait(self) -> Ending {
        let ranks: Vec<_> =
            self.ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
        for mut server in self.servers {
            assert!(server.wait().unwrap().success());
        }
        assert!(ranks.iter().all(|rank| rank.status == ranks[0].status), "{ranks:?}");
        let output = ranks.iter().map(|rank| String::from_utf8_lossy(&rank.stdout)).collect();
        Ending { status: ranks[0].status.code().unwrap(), output }
    }
}

impl Ending {
    fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        assert_eq!(self.status, 0, "{}", self.output);
        let lines = self.output.lines().filter(|line| !line.starts_with("sample:"));
        lines.flat_map(str::split_whitespace).filter_map(move |word| word.strip_prefix(key))
    }

    fn losses(&self) -> Vec<f64> {
        self.values("loss=").map(|loss| loss.parse().unwrap()).collect()
    }

    fn hash(&self) -> String {
        let hashes: Vec<_> = self.values("parameters=").collect();
        assert!(hashes.iter().all(|hash| *hash == hashes[0]), "{hashes:?}");
        hashes[0].into()
    }
}

fn with_checkpoint(arguments: &str, path: &Path) -> String {
    format!("{arguments} --checkpoint {}", path.display())
}

#[test]
fn the_losses_do_not_depend_on_the_ranks_and_sharding_keeps_the_bits() {
    act_as_member();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("lm.safetensors");
    // How far rounding errors grow depends on the text, and the default one changes with the docs.
    let options = "--steps 50 --data ../LICENSE";
    let alone = Job::start(1, 0, &with_checkpoint(options, &path)).wait().losses();
    assert!(alone.len() == 51 && alone[50] < alone[0] - 1.0, "{alone:?}");
    for ranks in [2, 3] {
        let plain = Job::start(ranks, 0, options).wait();
        let errors = plain.losses().into_iter().zip(&alone).map(|(got, want)| (got - want).abs());
        assert!(errors.fold(0.0, f64::max) < 1e-4, "{:?}, not {alone:?}", plain.losses());
        assert_eq!(Job::start(ranks, 0, &format!("{options} --shard")).wait().hash(), plain.hash());
    }

    // Weight decay moves every weight, so Adam's first moment shows which ones had a gradient.
    let trained = candle_core::safetensors::load(&path, &Device::Cpu).unwrap();
    let (first, characters) = (VarMap::new(), trained["embedding"].dims()[0]);
    Transformer::new(&first, characters, 16, 0).unwrap();
    let largest = |x: &Tensor| x.abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap();
    for (name, first) in first.data().lock().unwrap().iter() {
        assert!(largest(&(&trained[name] - first.as_tensor()).unwrap()) > 1e-3, "{name}");
        assert!(largest(&trained[&format!("byteps/state/{name}/mean")]) > 0.0, "{name}");
    }
}

#[test]
fn a_run_that_gets_sigterm_at_20_random_moments_ends_with_the_bits_of_an_unbroken_one() {
    act_as_member();
    const STEPS: u64 = 240;
    let mut random = StdRng::seed_from_u64(19);
    for (servers, options) in [(0, "--shard"), (1, "")] {
        let directory = tempfile::tempdir().unwrap();
        let arguments = format!("--steps {STEPS} {options}");
        let unbroken = Job::start(2, servers, &arguments).wait().hash();
        let arguments = with_checkpoint(&arguments, &directory.path().join("lm.safetensors"));
        let mut stops = 0;
        let hash = loop {
            let mut job = Job::start(2, servers, &arguments);
            // On a busy machine the ranks may get far ahead of this thread, and finish early.
            if stops < 20 && job.wait_for_step() < STEPS - 10 {
                thread::sleep(Duration::from_micros(random.random_range(0..20_000)));
                let rank = Pid::from_child(&job.ranks[random.random_range(0..2)]);
                kill_process(rank, Signal::TERM).unwrap();
            }
            let ending = job.wait();
            if ending.status != i32::from(REQUEUE_STATUS) {
                break ending.hash();
            }
            stops += 1;
        };
        println!("{stops} stops with {servers} server(s)");
        assert!(stops > 0);
        assert_eq!(hash, unbroken);
    }
}

/// `LM_KILLS` sets the number of kills.
#[test]
fn a_run_whose_ranks_are_killed_and_replaced_ends_with_the_bits_of_an_unbroken_one() {
    act_as_member();
    let kills: u64 = env::var("LM_KILLS").map_or(6, |kills| kills.parse().unwrap());
    let steps = 100 + 10 * kills;
    let (arguments, mut random) = (format!("--steps {steps}"), StdRng::seed_from_u64(20));
    let mut job = Job::start_under("replace", 3, 0, &arguments);
    // Rank 0 prints a step only once its process is the root. So after its replacement, the job has
    // all its ranks again.
    let mut made = 0;
    while made < kills && job.wait_for_step() < steps - 80 {
        thread::sleep(Duration::from_micros(random.random_range(0..10_000)));
        if random.random() {
            job.replace(random.random_range(1..3));
            made += 1;
        }
        job.replace(0);
        made += 1;
    }
    println!("{made} kills");
    assert!(made > 0);
    assert_eq!(job.wait().hash(), Job::start(3, 0, &arguments).wait().hash());
}

#[test]
fn a_text_is_the_same_from_any_editor_and_a_short_one_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let read = |text: String| {
        let path = directory.path().join("text");
        fs::write(&path, text).unwrap();
        read_text(&Options::parse_from(["lm", "--data", path.to_str().unwrap()]))
    };
    let clean = read("déjà vu\n".repeat(99)).unwrap();
    assert_eq!(read(format!("\u{feff}{}", "déjà vu\r\n".repeat(99))).unwrap(), clean);
    assert!(read("short".into()).unwrap_err().to_string().contains("320 characters"));
}
