//! Jobs under other launchers, whose variables are set by hand here. `benches/launchers.py` starts
//! the launchers themselves.

use std::net::TcpListener;
use std::process::Command;

use crate::cluster::free_address;
use crate::process::{BYTEPS, Process, program};

const BPSLAUNCH: &str = env!("CARGO_BIN_EXE_bpslaunch");
const BENCH: &str = "byteps bench --sizes 4K";
/// Makes a copy of a test act as a rank.
const IS_RANK: &str = "LAUNCHERS_TEST_RANK";

/// What makes a process rank `$R` of `$N`, and the launcher's name in the log; in the order of
/// detection.
const PLACES: [(&str, &str); 7] = [
    ("RANK=$R WORLD_SIZE=$N", "WORLD_SIZE"),
    ("DMLC_WORKER_ID=$R DMLC_NUM_WORKER=$N", "DMLC_NUM_WORKER"),
    ("HOROVOD_RANK=$R HOROVOD_SIZE=$N", "horovodrun"),
    ("OMPI_COMM_WORLD_RANK=$R OMPI_COMM_WORLD_SIZE=$N", "Open MPI"),
    ("PMI_RANK=$R PMI_SIZE=$N", "MPICH"),
    ("SLURM_STEP_ID=0 SLURM_PROCID=$R SLURM_STEP_NUM_TASKS=$N", "Slurm"),
    ("JOB_COMPLETION_INDEX=$R BYTEPS_SIZE=$N", "JOB_COMPLETION_INDEX"),
];

const SCHEDULER: &str = "DMLC_PS_ROOT_URI=$HOST DMLC_PS_ROOT_PORT=$PORT";

/// An address and a token that no other job has. The token keeps it apart on derived ports too.
struct Job {
    host: String,
    port: String,
}

impl Job {
    fn new() -> Self {
        let address = free_address();
        let (host, port) = address.split_once(':').unwrap();
        Self { host: host.into(), port: port.into() }
    }

    /// Of a line such as `A=1 B=$PORT byteps server`.
    fn command(&self, line: &str) -> Command {
        let line = line.replace("$HOST", &self.host).replace("$PORT", &self.port);
        let words: Vec<_> = line.split_whitespace().collect();
        let (variables, words) =
            words.split_at(words.iter().take_while(|w| w.contains('=')).count());
        let mut words = words.iter().map(|&word| match word {
            "byteps" => BYTEPS.into(),
            "bpslaunch" => BPSLAUNCH.into(),
            "$TESTS" => std::env::current_exe().unwrap(),
            other => other.into(),
        });
        let mut command = program(words.next().unwrap(), []);
        command.env("BYTEPS_TOKEN", format!("{}:{}", self.host, self.port)).env("ITERS", "1");
        command.envs(variables.iter().flat_map(|word| word.split_once('='))).args(words);
        command
    }

    fn start(&self, line: &str) -> Process {
        Process::start(&mut self.command(line))
    }

    /// The line, `count` times: `$R` counts them, and `$N` is their number.
    fn start_each(&self, count: usize, line: &str) -> Vec<Process> {
        let line = line.replace("$N", &count.to_string());
        (0..count).map(|index| self.start(&line.replace("$R", &index.to_string()))).collect()
    }
}

/// Every process must succeed, and one job of this shape must have run. Ranks that each took
/// themselves for a job would print a heading each.
#[track_caller]
fn expect_job(processes: &mut [Process], [ranks, hosts, servers]: [usize; 3]) {
    processes.iter_mut().for_each(|process| process.expect_status(0));
    let output: String = processes.iter().map(Process::stdout).collect();
    let headings: Vec<_> =
        output.lines().filter_map(|line| Some(line.split_once("sum: ")?.1)).collect();
    assert_eq!(headings, [format!("{ranks} rank(s), {hosts} host(s), {servers} server(s)")]);
}

/// Two ranks with these variables, which must form a job of so many hosts.
#[track_caller]
fn expect_pair(job: &Job, variables: &str, hosts: usize) -> Vec<Process> {
    let mut ranks = job.start_each(2, &format!("{variables} {BENCH}"));
    expect_job(&mut ranks, [2, hosts, 0]);
    ranks
}

/// Returns what it wrote to standard error.
#[track_caller]
fn expect_alone(variables: &str) -> String {
    let mut process = [Job::new().start(&format!("{variables} {BENCH}"))];
    expect_job(&mut process, [1, 1, 0]);
    process[0].stderr()
}

#[track_caller]
fn expect_refusal(line: &str, status: i32, message: &str) {
    let process = Process::run(&mut Job::new().command(line), status);
    process.expect_stderr(message);
    assert_eq!(process.stdout(), "", "{line}");
}

#[test]
fn explicit_variables_come_before_every_launcher() {
    let others = PLACES[..6].iter().map(|(place, _)| place.replace("$R", "4").replace("$N", "5"));
    let others = others.collect::<Vec<_>>().join(" ");
    let own = "BYTEPS_RANK=$R BYTEPS_SIZE=2 BYTEPS_COORDINATOR=$HOST:$PORT";
    expect_pair(&Job::new(), &format!("{others} {own}"), 1);
}

#[test]
fn each_launcher_comes_before_the_later_ones_and_yields_to_byteps_coordinator() {
    // Only the first leads to the scheduler, which ends when its job has finished.
    let addresses = "BYTEPS_COORDINATOR=$HOST:$PORT MASTER_ADDR=$HOST MASTER_PORT=1 \
                     DMLC_PS_ROOT_URI=$HOST DMLC_PS_ROOT_PORT=1 SLURM_STEP_NODELIST=$HOST";
    for (index, (place, name)) in PLACES.into_iter().enumerate() {
        // By these, both would be rank 1.
        let later = PLACES[index + 1..].iter().map(|(place, _)| place.replace("$R", "1"));
        let later = later.collect::<Vec<_>>().join(" ");
        // Only an mpiexec sets the last, which tells it from srun.
        let variables =
            format!("BYTEPS_LOG_LEVEL=INFO {addresses} {place} {later} MPI_LOCALNRANKS=1");
        let job = Job::new();
        let mut scheduler = job.start("byteps scheduler -n 2 --coordinator $HOST:$PORT");
        scheduler.wait_for_lines(1);
        for (rank, process) in expect_pair(&job, &variables, 1).iter().enumerate() {
            process.expect_stderr(&format!("{name} makes this process rank {rank} of 2"));
        }
        scheduler.expect_status(0);
    }
}

const TORCHRUN: &str = "RANK=$R WORLD_SIZE=2 MASTER_ADDR=$HOST MASTER_PORT=$PORT";

#[test]
fn torchruns_ranks_leave_master_port_to_pytorch() {
    let job = Job::new();
    let store = TcpListener::bind(format!("{}:{}", job.host, job.port)).unwrap();
    expect_pair(&job, &format!("{TORCHRUN} LOCAL_WORLD_SIZE=1 BYTEPS_HOST_ID=$R"), 2);
    expect_pair(&job, &format!("{TORCHRUN} LOCAL_WORLD_SIZE=2"), 1);
    store.set_nonblocking(true).unwrap();
    assert!(store.accept().is_err(), "a rank called PyTorch's store");
}

#[test]
fn torchruns_ranks_do_not_wait_for_a_scheduler_that_other_variables_name() {
    let stale = "DMLC_WORKER_ID=0 DMLC_NUM_WORKER=2 DMLC_NUM_SERVER=1";
    expect_pair(&Job::new(), &format!("{TORCHRUN} {stale} {SCHEDULER}"), 1);
}

#[test]
fn jobs_that_derive_the_same_ports_stay_apart() {
    let job = Job::new();
    // With a range of two, each job tries both ports. Nothing else uses this address.
    let start = |rank: usize, run: &str| {
        let place = TORCHRUN.replace("$R", &rank.to_string());
        job.start(&format!(
            "{place} TORCHELASTIC_RUN_ID={run} BYTEPS_PORT_RANGE=19998-19999 {BENCH}"
        ))
    };
    let (a0, b0, b1) = (start(0, "a"), start(0, "b"), start(1, "b"));
    expect_job(&mut [b0, b1], [2, 1, 0]);
    assert_eq!(a0.stdout(), "");
    expect_job(&mut [a0, start(1, "a")], [2, 1, 0]);
}

const HOROVODRUN: &str = "HOROVOD_RANK=$R HOROVOD_SIZE=2 HOROVOD_CONTROLLER=gloo \
                          HOROVOD_GLOO_RENDEZVOUS_ADDR=$HOST HOROVOD_GLOO_RENDEZVOUS_PORT=$PORT";

#[test]
fn horovodruns_ranks_form_a_job_on_one_host_or_several() {
    expect_pair(&Job::new(), &format!("{HOROVODRUN} HOROVOD_LOCAL_SIZE=2"), 1);
    expect_pair(&Job::new(), &format!("{HOROVODRUN} HOROVOD_LOCAL_SIZE=1 BYTEPS_HOST_ID=$R"), 2);
}

#[test]
fn horovodrun_says_what_to_do_where_its_job_cannot_form() {
    let first = HOROVODRUN.replace("$R", "0");
    expect_refusal(&format!("{first} HOROVOD_ELASTIC=1 {BENCH}"), 1, "give horovodrun -np and -H");
    // The address is reserved for documentation. The rank has a network with only loopback.
    let elsewhere = first.replace("$HOST", "192.0.2.1");
    let mut command = Job::new().command(&format!("{elsewhere} unshare -Urn sh -c"));
    command.args(["ip link set lo up && exec $0 bench", BYTEPS]);
    Process::run(&mut command, 1).expect_stderr("start horovodrun on the first host");
}

#[test]
fn mpi_needs_no_address_on_one_host() {
    expect_pair(&Job::new(), &format!("{} OMPI_COMM_WORLD_LOCAL_SIZE=2", PLACES[3].0), 1);
    expect_pair(&Job::new(), &format!("{} MPI_LOCALNRANKS=2", PLACES[4].0), 1);
}

#[test]
fn mpi_across_hosts_shows_the_flag_to_add() {
    let open_mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2";
    expect_refusal(&format!("{open_mpi} {BENCH}"), 1, "-x BYTEPS_COORDINATOR=HOST:29400");
    let mpich = "PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=2";
    expect_refusal(&format!("{mpich} {BENCH}"), 1, "-genv BYTEPS_COORDINATOR HOST:29400");
}

#[test]
fn mpi_across_hosts_takes_master_addr() {
    let place = "OMPI_COMM_WORLD_LOCAL_SIZE=1 MASTER_ADDR=$HOST BYTEPS_HOST_ID=$R";
    expect_pair(&Job::new(), &format!("{} {place}", PLACES[3].0), 2);
}

#[test]
fn a_slurm_step_meets_on_its_first_node() {
    // `srun --mpi=pmi2` adds MPICH's variables.
    for more in ["", "PMI_RANK=$R PMI_SIZE=2"] {
        let job = Job::new();
        let (network, node) = job.host.rsplit_once('.').unwrap();
        let nodes = format!("SLURM_STEP_NODELIST={network}.[{node},300] SLURM_STEP_NUM_NODES=2");
        // The allocation is larger than the step.
        let step = "SLURM_JOB_ID=$PORT SLURM_NTASKS=8 BYTEPS_HOST_ID=$R BYTEPS_LOG_LEVEL=INFO";
        let ranks = expect_pair(&job, &format!("{} {nodes} {step} {more}", PLACES[5].0), 2);
        ranks[1].expect_stderr("Slurm makes this process rank 1 of 2");
    }
}

#[test]
fn outside_a_slurm_step_a_process_is_a_job_of_one() {
    // A batch script, and the shell of `salloc`.
    for step in ["", "SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1"] {
        let said = expect_alone(&format!("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 {step}"));
        assert!(said.contains("not started with srun, so this process trains alone"), "{said}");
    }
}

#[test]
fn several_processes_that_would_each_be_rank_0_are_refused_unless_that_is_asked_for() {
    let mpirun = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4";
    let srun = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2";
    let unsupported = "give each process BYTEPS_RANK, BYTEPS_SIZE and BYTEPS_COORDINATOR";
    for (variables, remedy) in [
        (&format!("RANK=0 WORLD_SIZE=1 {mpirun}")[..], "unset RANK and WORLD_SIZE"),
        (&format!("RANK=0 WORLD_SIZE=1 {srun}"), "unset RANK and WORLD_SIZE"),
        (&format!("DMLC_WORKER_ID=0 DMLC_NUM_WORKER=1 {mpirun}"), "unset DMLC_WORKER_ID and"),
        (&format!("PMI_RANK=0 PMI_SIZE=1 {srun}"), "unset PMI_RANK and PMI_SIZE"),
        ("HOROVOD_SIZE=2", "HOROVOD_RANK is not set"),
        ("JOB_COMPLETION_INDEX=1", unsupported),
        ("RANK=0 WORLD_SIZE=1 JOB_COMPLETION_INDEX=1", unsupported),
        ("SLURM_PROCID=1", unsupported),
        ("PMIX_RANK=1", unsupported),
        ("PMI_ID=0 MPI_LOCALNRANKS=2", unsupported),
        ("PALS_RANKID=3", unsupported),
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", unsupported),
        ("JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=2", unsupported),
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2", unsupported),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", unsupported),
    ] {
        let refused = Process::run(&mut Job::new().command(&format!("{variables} {BENCH}")), 1);
        refused.expect_stderr(remedy);
        refused.expect_stderr("to train alone, set BYTEPS_RANK=0 and BYTEPS_SIZE=1");
        assert_eq!(expect_alone(&format!("BYTEPS_RANK=0 BYTEPS_SIZE=1 {variables}")), "");
    }
}

#[test]
fn a_process_that_may_be_the_only_one_trains_alone() {
    for variables in [
        "LOCAL_RANK=1",
        "RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1 SLURM_PROCID=0 SLURM_NTASKS=4",
        "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_NTASKS=4 PMIX_RANK=0",
        "HOROVOD_RANK=0 HOROVOD_SIZE=1",
    ] {
        assert_eq!(expect_alone(variables), "", "{variables}");
    }
    let daemons = "SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2";
    let mpirun = format!("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 {daemons}");
    for variables in ["JOB_COMPLETION_INDEX=0", &mpirun] {
        let said = expect_alone(variables);
        assert!(said.contains("so this process trains alone"), "{said}");
    }
}

/// The ranks are copies of this test. Each starts a job of one through a shell, as for an evaluation.
#[test]
fn a_child_of_a_rank_may_train_alone() {
    if std::env::var_os(IS_RANK).is_some() {
        let bps = byteps::init().unwrap();
        bps.barrier().unwrap();
        let script = "RANK=0 WORLD_SIZE=1 $0 bench --sizes 4K; exit $?";
        return assert!(
            Command::new("sh").args(["-c", script, BYTEPS]).status().unwrap().success()
        );
    }
    let test = format!("$TESTS --exact --nocapture {}", std::thread::current().name().unwrap());
    let line = format!("{} OMPI_COMM_WORLD_LOCAL_SIZE=2 {IS_RANK}=1 {test}", PLACES[3].0);
    for mut rank in Job::new().start_each(2, &line) {
        rank.expect_status(0);
        assert!(rank.stdout().contains("sum: 1 rank(s)"), "{}", rank.stdout());
    }
}

#[test]
fn enable_async_is_refused_with_the_way_to_get_it() {
    let server = "DMLC_ROLE=server DMLC_NUM_WORKER=2 bpslaunch";
    for (value, command) in [(1, BENCH), (2, BENCH), (1, server)] {
        expect_refusal(&format!("BYTEPS_ENABLE_ASYNC={value} {command}"), 1, "byteps.torch.EASGD");
    }
    assert_eq!(expect_alone("BYTEPS_ENABLE_ASYNC=0"), "");
}

#[test]
fn bpslaunch_starts_workers_a_server_and_the_scheduler() {
    let (job, all) = (Job::new(), format!("DMLC_NUM_WORKER=2 DMLC_NUM_SERVER=1 {SCHEDULER}"));
    let worker = "DMLC_ROLE=worker DMLC_WORKER_ID=$R NVIDIA_VISIBLE_DEVICES=0,1 BYTEPS_HOST_ID=$R";
    // A script may set it for PyTorch's sake.
    let mut processes =
        job.start_each(2, &format!("{all} {worker} MASTER_ADDR=$HOST bpslaunch {BENCH}"));
    for role in ["server", "scheduler"] {
        processes.push(job.start(&format!("{all} DMLC_ROLE={role} bpslaunch")));
    }
    expect_job(&mut processes, [4, 2, 1]);
}

#[test]
fn dmlc_variables_count_machines() {
    let (job, all) = (Job::new(), format!("DMLC_NUM_WORKER=2 {SCHEDULER}"));
    let mut processes = Vec::new();
    for machine in 0..2 {
        let place =
            format!("DMLC_WORKER_ID={machine} BYTEPS_HOST_ID={machine} BYTEPS_LOG_LEVEL=INFO");
        let local = "BYTEPS_LOCAL_RANK=$R BYTEPS_LOCAL_SIZE=2";
        processes.extend(job.start_each(2, &format!("{all} {place} {local} {BENCH}")));
    }
    processes.push(job.start(&format!("{all} DMLC_ROLE=scheduler bpslaunch")));
    expect_job(&mut processes, [4, 2, 0]);
    processes[2].expect_stderr("makes this process rank 2 of 4");
}

#[test]
fn one_machine_needs_no_scheduler_unless_it_is_forced_to() {
    let job = Job::new();
    let all = format!("DMLC_NUM_WORKER=1 DMLC_NUM_SERVER=1 {SCHEDULER} NVIDIA_VISIBLE_DEVICES=0,1");
    let start = |more: &str| {
        ["worker", "server", "scheduler"]
            .map(|role| job.start(&format!("{all} {more} DMLC_ROLE={role} bpslaunch {BENCH}")))
    };
    let mut processes = start("");
    expect_job(&mut processes, [2, 1, 0]);
    processes[2].expect_stderr("one machine needs no scheduler");
    expect_job(&mut start("BYTEPS_FORCE_DISTRIBUTED=1"), [2, 1, 1]);
}

#[test]
fn bpslaunch_gives_a_single_argument_to_the_shell() {
    let mut command = Job::new().command("DMLC_ROLE=worker DMLC_NUM_WORKER=1 bpslaunch");
    let process =
        Process::run(command.arg("echo $BYTEPS_LOCAL_RANK of $BYTEPS_LOCAL_SIZE; exit 3"), 3);
    assert_eq!(process.stdout(), "[0] 0 of 1\n");
}

#[test]
fn bpslaunch_names_the_variable_that_is_missing_or_wrong() {
    let two = "DMLC_ROLE=worker DMLC_NUM_WORKER=2";
    for (variables, message) in [
        ("", "DMLC_ROLE is not set, but must be worker, server or scheduler"),
        ("DMLC_ROLE=wroker DMLC_NUM_WORKER=2", "DMLC_ROLE is \"wroker\", but must be worker"),
        ("DMLC_ROLE=worker", "DMLC_NUM_WORKER is not set"),
        (two, "DMLC_WORKER_ID is not set"),
        (&format!("{two} DMLC_WORKER_ID=2"), "DMLC_WORKER_ID is 2, but must be below"),
        (&format!("{two} DMLC_WORKER_ID=1"), "set DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT"),
        ("DMLC_ROLE=scheduler DMLC_NUM_WORKER=2", "set DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT"),
    ] {
        expect_refusal(&format!("{variables} bpslaunch {BENCH}"), 1, message);
    }
}

#[test]
fn a_setting_of_the_original_is_accepted_and_a_misspelt_one_is_noticed() {
    let inherited = "BYTEPS_NCCL_GROUP_SIZE=8 DMLC_ENABLE_RDMA=1";
    assert_eq!(expect_alone(inherited), "");
    let log = expect_alone(&format!("{inherited} BYTEPS_LOG_LEVEL=INFO"));
    for name in ["BYTEPS_NCCL_GROUP_SIZE", "DMLC_ENABLE_RDMA"] {
        let note = format!("INFO] {name} is a setting of BytePS that has no meaning here");
        assert!(log.contains(&note), "{log}");
    }
    let said = expect_alone("BYTEPS_CORDINATOR=node0:29400");
    assert!(said.contains("the nearest is BYTEPS_COORDINATOR"), "{said}");
}

const TWO_NODES: &str = "byteps run --nnodes 2 -n 2";
const MASTER: &str = "--master-addr $HOST --master-port $PORT";

#[test]
fn run_starts_each_hosts_share() {
    for line in [
        format!("{TWO_NODES} --node-rank $R {MASTER}"),
        format!("SLURM_NODEID=$R MASTER_ADDR=$HOST MASTER_PORT=$PORT {TWO_NODES}"),
        format!("JOB_COMPLETION_INDEX=$R BYTEPS_COORDINATOR=$HOST:$PORT {TWO_NODES}"),
    ] {
        let line = format!("BYTEPS_HOST_ID=$R {line} {BENCH}");
        let mut hosts = Job::new().start_each(2, &line);
        expect_job(&mut hosts, [4, 2, 0]);
        assert_eq!(hosts[0].stderr(), "", "{line}");
    }
}

#[test]
fn a_server_host_joins_the_hosts_of_run() {
    let (job, all) = (Job::new(), "BYTEPS_COORDINATOR=$HOST:$PORT BYTEPS_NUM_SERVERS=1");
    let line = format!("{all} BYTEPS_HOST_ID=$R {TWO_NODES} --node-rank $R {BENCH}");
    let mut processes = job.start_each(2, &line);
    processes.push(job.start(&format!("{all} byteps server")));
    expect_job(&mut processes, [4, 2, 1]);
}

#[test]
fn the_ranks_of_run_can_form_a_second_job() {
    let line = format!("BYTEPS_HOST_ID=$R {TWO_NODES} --node-rank $R {MASTER} sh -c");
    let (job, twice) = (Job::new(), "$0 bench --sizes 4K && $0 bench --sizes 4K");
    let mut hosts = ["0", "1"]
        .map(|host| Process::start(job.command(&line.replace("$R", host)).args([twice, BYTEPS])));
    hosts.iter_mut().for_each(|host| host.expect_status(0));
    assert_eq!(hosts[0].stdout().matches("4 rank(s), 2 host(s)").count(), 2);
}

#[test]
fn a_rank_that_fails_before_it_joins_ends_the_other_host() {
    let job = Job::new();
    let line = format!("BYTEPS_COORDINATOR=$HOST:$PORT {TWO_NODES} --node-rank");
    let mut first = job.start(&format!("{line} 0 {BENCH}"));
    // It starts them once it listens. The other launcher looks only briefly for someone to tell.
    first.children(2);
    Process::run(&mut job.command(&format!("{line} 1 false")), 1);
    first.expect_status(1);
    first.expect_stderr("exited with status 1 before the job had finished");
}

#[test]
fn run_says_what_a_job_of_several_hosts_lacks() {
    for (variables, flags, message) in [
        ("", MASTER, "--nnodes needs --node-rank"),
        ("", "--node-rank 1", "--nnodes needs --master-addr"),
        ("", "--node-rank 2", "--node-rank is 2 and --nnodes is 2"),
        ("", "--node-rank 0 --servers 1", "--servers is for a job of one host"),
        ("DMLC_NUM_WORKER=2", "--node-rank 0 --master-addr $HOST", "start it with bpslaunch"),
    ] {
        expect_refusal(&format!("{variables} {TWO_NODES} {flags} {BENCH}"), 2, message);
    }
}

#[test]
fn run_says_which_host_is_node_0() {
    // The address is reserved for documentation. The launcher only binds it, and `true` calls no one.
    let line = format!("{TWO_NODES} --node-rank 0 --master-addr 192.0.2.1 true");
    expect_refusal(&line, 1, "--node-rank 0 is for the host that --master-addr");
}

#[test]
fn a_half_set_or_senseless_environment_is_an_error_that_names_the_variable() {
    let step = "SLURM_STEP_ID=0 SLURM_PROCID=1";
    for (variables, message) in [
        ("WORLD_SIZE=4", "WORLD_SIZE is 4, but RANK is not set"),
        ("RANK=1", "RANK is 1, but WORLD_SIZE is not set"),
        ("RANK=4 WORLD_SIZE=4", "RANK is 4 and WORLD_SIZE is 4, but the first counts from 0"),
        ("RANK=-1 WORLD_SIZE=4", "RANK is \"-1\", but must be a whole number"),
        ("RANK=0 WORLD_SIZE=", "WORLD_SIZE is \"\", but must be a whole number"),
        ("RANK=0 WORLD_SIZE=2", "set MASTER_ADDR and MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=$HOST MASTER_PORT=70000", "must be a port"),
        ("RANK=0 WORLD_SIZE=2 BYTEPS_SIZE=3", "BYTEPS_SIZE is 3, but WORLD_SIZE has started 2"),
        ("DMLC_NUM_WORKER=2", "DMLC_NUM_WORKER is 2, but DMLC_WORKER_ID is not set"),
        ("DMLC_WORKER_ID=0 DMLC_NUM_WORKER=2", "set DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT"),
        ("DMLC_WORKER_ID=0 DMLC_NUM_WORKER=1 BYTEPS_LOCAL_SIZE=2", "must be set together"),
        ("DMLC_ROLE=server", "DMLC_ROLE is \"server\", but only a worker can be a rank"),
        ("OMPI_COMM_WORLD_SIZE=2", "but OMPI_COMM_WORLD_RANK is not set"),
        ("PMI_RANK=1", "PMI_RANK is 1, but PMI_SIZE is not set"),
        (step, "SLURM_PROCID is 1, but SLURM_STEP_NUM_TASKS is not set"),
        (&format!("{step} SLURM_NTASKS=2"), "SLURM_STEP_NODELIST is not set"),
        (&format!("{step} SLURM_NTASKS=2 SLURM_STEP_NODELIST=n[1"), "must be a list of nodes"),
        ("JOB_COMPLETION_INDEX=1 BYTEPS_SIZE=2", "set BYTEPS_COORDINATOR"),
        ("JOB_COMPLETION_INDEX=2 BYTEPS_SIZE=2", "JOB_COMPLETION_INDEX is 2 and BYTEPS_SIZE is 2"),
        ("BYTEPS_RANK=0 BYTEPS_SIZE=2 BYTEPS_COORDINATOR=node0", "must be host:port"),
    ] {
        expect_refusal(&format!("{variables} {BENCH}"), 1, message);
    }
}

/// No command prints a local rank, so the ranks are copies of this test.
#[test]
fn the_local_rank_is_the_launchers_or_else_the_handshakes() {
    if std::env::var_os(IS_RANK).is_some() {
        return println!("local rank {}.", byteps::init().unwrap().local_rank());
    }
    let test = format!("$TESTS --exact --nocapture {}", std::thread::current().name().unwrap());
    let explicit = "BYTEPS_RANK=$R BYTEPS_SIZE=2";
    // The two share memory, and yet each is the first of its own container.
    for (place, local, second) in [
        (explicit, "", 1),
        (explicit, "BYTEPS_LOCAL_RANK=0", 0),
        (PLACES[0].0, "", 1),
        (PLACES[0].0, "LOCAL_RANK=0", 0),
        (PLACES[1].0, "BYTEPS_LOCAL_RANK=0 BYTEPS_LOCAL_SIZE=1", 0),
        (PLACES[2].0, "HOROVOD_LOCAL_RANK=0", 0),
        (PLACES[3].0, "OMPI_COMM_WORLD_LOCAL_RANK=0", 0),
        (PLACES[4].0, "MPI_LOCALRANKID=0", 0),
        (PLACES[5].0, "SLURM_LOCALID=0", 0),
    ] {
        let job = Job::new();
        let line = format!("{place} {local} {IS_RANK}=1 BYTEPS_COORDINATOR=$HOST:$PORT {test}");
        for (mut rank, wanted) in job.start_each(2, &line).into_iter().zip([0, second]) {
            rank.expect_status(0);
            let said = rank.stdout();
            assert!(said.contains(&format!("local rank {wanted}.")), "{line}: {said}");
        }
    }
}

const TWO_HOSTS: &str = "byteps run --nnodes 2 --master-addr $HOST -n 1 --node-rank";

#[test]
fn an_early_failure_reaches_a_host_that_starts_later_or_never_joins() {
    for (failing, other, command) in [(0, 1, BENCH), (1, 0, BENCH), (0, 1, "sleep 1000")] {
        let job = Job::new();
        let mut first = job.start(&format!("{TWO_HOSTS} {failing} false"));
        std::thread::sleep(std::time::Duration::from_millis(600));
        let mut second = job.start(&format!("{TWO_HOSTS} {other} {command}"));
        first.expect_status(1);
        assert!(!second.wait().success());
        second.expect_stderr(&format!("rank {failing} exited with status 1"));
    }
}

#[test]
fn a_launcher_hears_the_verdict_of_a_second_job() {
    let job = Job::new();
    let start = |host, last: &str| {
        let mut command = job.command(&format!("{TWO_HOSTS} {host} sh -c"));
        Process::start(command.arg(format!("$0 bench --sizes 4; {last}")).arg(BYTEPS))
    };
    let (_first, mut second) = (
        start(0, "exec $0 bench --sizes 4"),
        start(1, "BYTEPS_PARTITION_BYTES=8 $0 bench --sizes 4; sleep 1000"),
    );
    second.wait_for("verdict", |second| second.stderr().find("byteps: the job has failed"));
    second.signal(rustix::process::Signal::TERM);
    second.wait();
}

#[test]
fn run_refuses_to_be_mistaken_for_another_job() {
    let job = Job::new();
    let first = Process::start(
        job.command(&format!("{TWO_HOSTS} 0 sh -c")).arg("echo started; exec sleep 1000"),
    );
    first.wait_for_lines(1);
    let mut second = job.start(&format!("{TWO_HOSTS} 0 true"));
    second.expect_status(1);
    second.expect_stderr("another --master-port");
}
