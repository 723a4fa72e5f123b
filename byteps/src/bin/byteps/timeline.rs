//! `byteps timeline`: the ranks' timelines as one file.
//!
//! The ranks have already put their events on one clock, and one to a line. So this only chooses
//! the files of one job and copies their lines, with little memory however long they are.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{Failure, Result, print_error_line};

const LAST_LINE: &[u8] = b"]}";

/// The longest line that can be an event. A longer one is not read whole.
const LINE_BYTES_MAX: u64 = 16 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The job's BYTEPS_TRACE_DIR, which holds RANK/comm.json for each traced rank
    #[arg(value_name = "DIR")]
    directory: PathBuf,

    /// Where to write [default: DIR/timeline.json]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// A rank's file, and what its first line says.
struct Source {
    path: PathBuf,
    /// The time at which the job's coordinator started, which identifies the job.
    job: u64,
    rank: u64,
    ranks: u64,
}

pub fn main(Args { directory, output }: Args) -> Result {
    let mut sources = find(&directory)?;
    let output = output.unwrap_or_else(|| directory.join("timeline.json"));
    if let Ok(output) = output.canonicalize()
        && sources.iter().any(|source| source.path.canonicalize().is_ok_and(|path| path == output))
    {
        return Err(Failure::usage(format_args!("{output:?} is a rank's own timeline")));
    }
    let Some((job, ranks)) = sources.iter().map(|source| (source.job, source.ranks)).max() else {
        return Err(Failure::new(format_args!(
            "{directory:?} holds no RANK/comm.json: run the job with BYTEPS_TRACE_ON=1, and give \
             its BYTEPS_TRACE_DIR"
        )));
    };
    for Source { path, .. } in sources.extract_if(.., |source| source.job != job) {
        warn(format_args!("left out {path:?}, which is from an earlier job"));
    }

    let what = format!("write {output:?}");
    let stages = merge(&sources, &output).map_err(Failure::cannot(&what))?;
    if stages == 0 {
        warn("no chunk was traced: the job may have ended before BYTEPS_TRACE_START_STEP");
    }
    if (sources.len() as u64) < ranks {
        warn("a rank is missing if it was not traced, or if its folder is still on its own host");
    }
    print_error_line(format_args!(
        "wrote {output:?}: {stages} stages of chunks on {} of {ranks} ranks; open it in Perfetto",
        sources.len()
    ));
    Ok(())
}

fn warn(text: impl std::fmt::Display) {
    print_error_line(format_args!("byteps: warning: {text}"));
}

/// The timelines in `directory`, in order of rank.
fn find(directory: &Path) -> Result<Vec<Source>> {
    let list = fs::read_dir(directory).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut sources = Vec::new();
    for entry in list.map_err(Failure::cannot(&format!("read {directory:?}")))? {
        let Some(rank) = entry.file_name().to_str().and_then(|name| name.parse::<u64>().ok())
        else {
            continue;
        };
        let path = entry.path().join("comm.json");
        match Source::open(&path) {
            Ok(source) if source.rank == rank => sources.push(source),
            Ok(Source { rank, .. }) => warn(format_args!("left out {path:?}: it is rank {rank}'s")),
            Err(cause) => warn(format_args!("left out {path:?}: {cause}")),
        }
    }
    sources.sort_by_key(|source| source.rank);
    Ok(sources)
}

impl Source {
    fn open(path: &Path) -> io::Result<Self> {
        let first = read_line(&mut BufReader::new(File::open(path)?))?;
        let parse = || {
            let empty: Value = serde_json::from_slice(&[&first, LAST_LINE].concat()).ok()?;
            let about = empty.get("otherData")?;
            let (rank, ranks) = (about["rank"].as_u64()?, about["ranks"].as_u64()?);
            Some(Self { path: path.into(), job: about["job"].as_str()?.parse().ok()?, rank, ranks })
        };
        parse().ok_or_else(|| io::Error::other("it is not a timeline as byteps writes them"))
    }

    /// Yields each event's text, and whether it is a stage of a chunk. The caller must stop at the
    /// first error.
    fn events(&self) -> io::Result<impl Iterator<Item = io::Result<(Vec<u8>, bool)>>> {
        let mut file = BufReader::new(File::open(&self.path)?);
        read_line(&mut file)?;
        let mut next = move || {
            let mut line = read_line(&mut file)?;
            if line == LAST_LINE {
                return Ok(None);
            }
            line.pop_if(|last| *last == b',');
            let event = serde_json::from_slice(&line).ok().filter(Value::is_object);
            let event = event.ok_or_else(|| io::Error::other("it is cut short or damaged"))?;
            Ok(Some((line, event["ph"] == "X")))
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }
}

/// Reads a line without its ending. The result is empty at the end of the file.
fn read_line(file: &mut BufReader<File>) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    file.take(LINE_BYTES_MAX).read_until(b'\n', &mut line)?;
    line.truncate(line.trim_ascii_end().len());
    Ok(line)
}

/// Writes the events of all `sources` to `output`, and returns how many were stages of chunks. A
/// rank may have been killed as it wrote, so the events before any damage are kept.
fn merge(sources: &[Source], output: &Path) -> io::Result<u64> {
    let mut output = BufWriter::new(File::create(output)?);
    output.write_all(b"{\"traceEvents\":[")?;
    let mut separator = "\n";
    let mut stages = 0;
    for source @ Source { path, .. } in sources {
        for (event, line) in source.events()?.zip(2_u64..) {
            let (text, is_stage) = match event {
                Ok(event) => event,
                Err(cause) => {
                    warn(format_args!("left out {path:?} from line {line} on: {cause}"));
                    break;
                }
            };
            output.write_all(separator.as_bytes())?;
            separator = ",\n";
            output.write_all(&text)?;
            stages += u64::from(is_stage);
        }
    }
    output.write_all(b"\n]}\n")?;
    output.flush()?;
    Ok(stages)
}
