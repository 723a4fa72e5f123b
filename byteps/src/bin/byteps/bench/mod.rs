//! `byteps bench`: times an in-place sum by the method of `docs/performance.md`.

mod data;
mod measure;
mod memory;
mod setup;
pub mod workload;

use std::env;
use std::ffi::OsString;
use std::fmt::{Debug, Display};
use std::path::PathBuf;

use byteps::{Compression, DType, Runtime, bf16, f16};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;

use self::measure::{Measurement, Times, measure};
use self::setup::{Device, Setup};
use self::workload::{Workload, format_size, parse_size};
use crate::run::{GRACE, Job, Share, own_program, process_count};
use crate::{Failure, Result, print_error_line, print_line};

const DEFAULT_SIZES: [usize; 5] = [4 << 10, 256 << 10, 4 << 20, 64 << 20, 256 << 20];

/// Every iteration's time is kept, and counts as extra memory.
const ITERS_MAX: usize = 10_000_000;

type Measure = fn(&Setup, &Workload, Option<usize>) -> Result<Measurement>;

const DTYPES: [(&str, DType, Measure); 8] = [
    ("f32", DType::F32, measure::<f32>),
    ("f64", DType::F64, measure::<f64>),
    ("f16", DType::F16, measure::<f16>),
    ("bf16", DType::BF16, measure::<bf16>),
    ("u8", DType::U8, measure::<u8>),
    ("i8", DType::I8, measure::<i8>),
    ("i32", DType::I32, measure::<i32>),
    ("i64", DType::I64, measure::<i64>),
];

#[derive(clap::Args)]
#[command(after_help = "ITERS in the environment sets the number of timed iterations.")]
pub struct Args {
    /// Start this many ranks on this host [default: be one rank under any launcher]
    #[arg(short = 'n', value_name = "N", value_parser = process_count(1))]
    ranks: Option<usize>,

    /// Start this many dedicated servers beside them
    #[arg(long, value_name = "K", requires = "ranks", value_parser = process_count(0))]
    servers: Option<usize>,

    /// Tensor sizes in bytes, with an optional K, M or G [default: 4K,256K,4M,64M,256M]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,

    /// Sum all the gradients that this file lists, one a line: name, element count
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,

    /// The type of the elements
    #[arg(long, value_name = "T", default_value = "f32", value_parser = dtype_parser())]
    dtype: (&'static str, DType, Measure),

    /// Compress between hosts: f16, bf16, int8, onebit, topk:0.01, randomk:0.1, dithering:7, natural:7
    /// or 2bit:0.5
    #[arg(long, value_name = "CODEC", default_value_t = Compression::none())]
    compression: Compression,

    /// Where the tensors lie; on GPUs a plain ncclAllReduce is timed too
    #[arg(long, value_enum, default_value_t = Device::Cpu)]
    device: Device,

    /// Take the tensors from the runtime's shared memory instead of the heap
    #[arg(long)]
    shared: bool,

    /// Print one JSON object a line instead of a table
    #[arg(long)]
    json: bool,
}

fn dtype_parser() -> impl TypedValueParser<Value = (&'static str, DType, Measure)> {
    PossibleValuesParser::new(DTYPES.map(|(name, ..)| name))
        .try_map(|text| DTYPES.into_iter().find(|(name, ..)| *name == text).ok_or("no such type"))
}

/// The same names, for a command that measures nothing.
pub fn plain_dtype_parser() -> impl TypedValueParser<Value = DType> {
    dtype_parser().map(|(_, dtype, _)| dtype)
}

pub fn main(args: Args) -> Result {
    // Also where the ranks will do it again, so that a mistake is reported once.
    let workloads = args.workloads()?;
    let iters = forced_iters()?;
    let (_, dtype, _) = args.dtype;
    let is_float = matches!(dtype, DType::F32 | DType::F64 | DType::F16 | DType::BF16);
    if !is_float && args.compression != Compression::none() {
        return Err(Failure::usage(format_args!(
            "--compression needs floats, but --dtype is {dtype}"
        )));
    }
    if args.device == Device::Cuda {
        if args.shared {
            let why = "--shared puts the tensors in host memory, so --device cannot be cuda";
            return Err(Failure::usage(why));
        }
        byteps::cuda::devices()?;
    }
    if let Some(ranks) = args.ranks {
        let (servers, arguments) = (args.servers.unwrap_or(0), args.for_ranks());
        let share = Share::Whole { servers, master_port: None };
        return Job {
            ranks,
            share,
            program: own_program()?,
            arguments,
            prefix_stdout: false,
            grace: GRACE,
        }
        .run();
    }

    let bps = byteps::init()?;
    // A rank that only left would have to wait for the others, which may be waiting in NCCL.
    let abort = |failure: Failure| match &failure.message {
        Some(message) => bps.abort(message).into(),
        None => failure,
    };
    args.check_agreement(&bps, &workloads, iters).map_err(abort)?;
    let setup =
        Setup::new(bps.clone(), args.device, args.shared, args.compression).map_err(abort)?;
    args.be_rank(&setup, &workloads, iters).map_err(abort)?;
    drop(setup);
    Ok(bps.shutdown()?)
}

impl Args {
    /// Ranks with different arguments would wait for each other under different names.
    fn check_agreement(&self, bps: &Runtime, all: &[Workload], iters: Option<usize>) -> Result {
        let tensors: Vec<_> = all.iter().map(|workload| &workload.tensors).collect();
        let parts = [
            ("--dtype", digest(self.dtype.0)),
            ("--sizes or --model", digest(tensors)),
            ("--compression", digest(self.compression)),
            ("--shared", digest(self.shared)),
            ("--device", digest(self.device as u8)),
            ("ITERS", digest(iters)),
        ];
        let digests = bps.all_gather("bench arguments", &parts.map(|(_, digest)| digest))?;
        let differs = |&index: &usize| digests[index] != digests[index % parts.len()];
        (0..digests.len()).find(differs).map_or(Ok(()), |index| {
            let (rank, (what, _)) = (index / parts.len(), parts[index % parts.len()]);
            Err(Failure::new(format_args!("ranks 0 and {rank} differ in {what}")))
        })
    }

    fn be_rank(&self, setup: &Setup, workloads: &[Workload], iters: Option<usize>) -> Result {
        let (_, dtype, measure) = self.dtype;
        let prints = setup.bps.rank() == 0;
        if prints && setup.is_lossy() && setup.bps.hosts() == 1 {
            print_error_line(
                "byteps bench: nothing is compressed inside a host, and this job has only one",
            );
        }
        if prints && !self.json {
            print_heading(setup, dtype)?;
        }
        for workload in workloads {
            let measurement = measure(setup, workload, iters)?;
            if prints && self.json {
                print_line(as_json(workload, &measurement, setup, dtype))?;
            } else if prints {
                print_line(as_row(workload, &measurement, setup))?;
            }
        }
        Ok(())
    }

    fn workloads(&self) -> Result<Vec<Workload>> {
        let (_, dtype, _) = self.dtype;
        let by_default = self.sizes.is_empty() && self.model.is_none();
        let sizes = if by_default { &DEFAULT_SIZES } else { self.sizes.as_slice() };
        let tensors = sizes.iter().map(|&bytes| Workload::of_size(bytes, dtype));
        let model = self.model.iter().map(|path| Workload::of_model(path, dtype));
        tensors.chain(model).map(|workload| workload.map_err(Failure::usage)).collect()
    }

    /// The arguments that make a process one rank of this benchmark.
    fn for_ranks(&self) -> Vec<OsString> {
        let mut arguments = vec!["bench".into(), format!("--dtype={}", self.dtype.0).into()];
        arguments.push(format!("--compression={}", self.compression).into());
        let device = self.device.to_possible_value();
        arguments.extend(device.map(|value| format!("--device={}", value.get_name()).into()));
        arguments.extend(self.sizes.iter().map(|bytes| format!("--sizes={bytes}").into()));
        if let Some(path) = &self.model {
            arguments.push(["--model=".as_ref(), path.as_os_str()].into_iter().collect());
        }
        arguments.extend(self.shared.then(|| "--shared".into()));
        arguments.extend(self.json.then(|| "--json".into()));
        arguments
    }
}

/// The same in every process, whichever compiler built it.
fn digest(value: impl Debug) -> i64 {
    xxhash_rust::xxh3::xxh3_64(format!("{value:?}").as_bytes()) as i64
}

/// `ITERS`, where an empty value and zero mean "by size", as they do to the peers.
fn forced_iters() -> Result<Option<usize>> {
    let value = env::var_os("ITERS").unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" | "0" => Ok(None),
        text => match text.parse() {
            Ok(iters @ 1..=ITERS_MAX) => Ok(Some(iters)),
            _ => Err(Failure::usage(format_args!(
                "ITERS is {value:?}, but must be a whole number up to {ITERS_MAX}"
            ))),
        },
    }
}

/// Algorithm and bus bandwidth in GB/s, as nccl-tests defines them. The second is what each
/// rank's link would carry in a ring, so it can be compared across numbers of ranks.
fn bandwidths(workload: &Workload, measured: &Measurement, setup: &Setup) -> (f64, f64) {
    let algorithm = workload.bytes as f64 / measured.times.median_us / 1e3;
    let ranks = setup.bps.size() as f64;
    (algorithm, algorithm * 2.0 * (ranks - 1.0) / ranks)
}

fn as_json(workload: &Workload, measured: &Measurement, setup: &Setup, dtype: DType) -> String {
    let rounded = |us: f64| (us * 100.0).round() / 100.0;
    let (algbw, busbw) = bandwidths(workload, measured, setup);
    let mut line = json!({
        "peer": "byteps",
        "ranks": setup.bps.size(),
        "bytes": workload.bytes,
        "median_us": rounded(measured.times.median_us),
        "min_us": rounded(measured.times.min_us),
        "p90_us": rounded(measured.times.p90_us),
        "algbw_gb_s": algbw,
        "busbw_gb_s": busbw,
        "iters": measured.iters,
        "dtype": dtype.to_string(),
        "extra_rss_bytes": measured.extra_rss_bytes,
        "device": if setup.gpu_name().is_some() { "cuda" } else { "cpu" },
        "shared": setup.is_shared,
        "compression": setup.compression.to_string(),
        "sent_bytes": measured.sent_bytes,
    });
    if let Some(error) = measured.relative_error {
        line["relative_error"] = json!(error);
    }
    if let Some(model) = &workload.model {
        line["model"] = json!(model);
    }
    if let Some(name) = setup.gpu_name() {
        line["gpu"] = json!(name);
    }
    if let Some(baseline) = &measured.baseline {
        line["nccl_median_us"] = json!(rounded(baseline.median_us));
        line["nccl_min_us"] = json!(rounded(baseline.min_us));
        line["nccl_p90_us"] = json!(rounded(baseline.p90_us));
        line["ratio"] = json!(measured.times.median_us / baseline.median_us);
    }
    if let Some(why) = setup.why_no_baseline() {
        line["no_baseline"] = json!(why);
    }
    line.to_string()
}

fn print_heading(setup: &Setup, dtype: DType) -> Result {
    let (ranks, hosts, servers) = (setup.bps.size(), setup.bps.hosts(), setup.bps.servers());
    let on = setup.gpu_name().map(|name| format!(" on {name}")).unwrap_or_default();
    let of = if setup.is_shared { " of shared buffers" } else { "" };
    let with =
        if setup.is_lossy() { format!(" with {}", setup.compression) } else { String::new() };
    print_line(format_args!(
        "{dtype} sum{of}{on}{with}: {ranks} rank(s), {hosts} host(s), {servers} server(s)"
    ))?;
    let mut titles = vec!["size", "median us", "min us", "p90 us"];
    titles.extend(["algbw GB/s", "busbw GB/s", "iters", "extra MiB"]);
    titles.extend(["sent MiB", "error"].into_iter().filter(|_| setup.is_lossy()));
    if let Some(why) = setup.why_no_baseline() {
        print_line(format_args!("no baseline: {why}"))?;
    } else if setup.baseline().is_some() {
        let version = byteps::cuda::nccl_version()?;
        print_line(format_args!(
            "baseline: ncclAllReduce of NCCL {version}; a ratio above 1 means that byteps is slower"
        ))?;
        titles.extend(["NCCL us", "ratio"]);
    }
    print_line(table_row(titles))
}

fn as_row(workload: &Workload, measured: &Measurement, setup: &Setup) -> String {
    let label = workload.model.as_ref().map(|model| model.escape_debug().to_string());
    let Times { median_us, min_us, p90_us } = measured.times;
    let (algbw, busbw) = bandwidths(workload, measured, setup);
    let mut cells = vec![
        label.unwrap_or_else(|| format_size(workload.bytes)),
        format!("{median_us:.2}"),
        format!("{min_us:.2}"),
        format!("{p90_us:.2}"),
        format!("{algbw:.3}"),
        format!("{busbw:.3}"),
        measured.iters.to_string(),
        format!("{:.1}", measured.extra_rss_bytes as f64 / f64::from(1 << 20)),
    ];
    if let Some(error) = measured.relative_error {
        let sent = measured.sent_bytes as f64 / f64::from(1 << 20);
        cells.extend([format!("{sent:.3}"), format!("{error:.2e}")]);
    }
    if let Some(Times { median_us: baseline_us, .. }) = measured.baseline {
        cells.extend([baseline_us, median_us / baseline_us].map(|value| format!("{value:.2}")));
    }
    table_row(cells)
}

fn table_row(cells: Vec<impl Display>) -> String {
    cells.iter().map(|cell| format!("{cell:>11}")).collect::<Vec<_>>().join(" ")
}
