//! The checkpoint file: safetensors, with one entry of metadata that says what wrote it.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{FlockOperation, flock};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::Manifest;
use crate::tensor::DType;
use crate::tensor::values::{Layout, OwnedValues};

/// The version of the checkpoint format. Raise it when an older release would misread a file, and
/// go on reading every earlier version.
const VERSION: u64 = 1;
const METADATA_KEY: &str = "byteps";
const NOT_A_FILE: &str = "it is a directory, a pipe or a device";

/// The longest header that safetensors allows.
const HEADER_BYTES_MAX: u64 = 100_000_000;

const DTYPES: [(DType, Dtype); 8] = [
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F16, Dtype::F16),
    (DType::U8, Dtype::U8),
    (DType::I32, Dtype::I32),
    (DType::I8, Dtype::I8),
    (DType::I64, Dtype::I64),
    (DType::BF16, Dtype::BF16),
];

/// A tensor's shape and values, as the checkpoint file holds them.
pub(crate) struct FileTensor {
    pub shape: Vec<usize>,
    pub values: OwnedValues,
}

/// Tensors under the names that they have in the file.
pub(crate) type FileTensors = BTreeMap<String, FileTensor>;

/// What byteps records in the safetensors header's metadata, as JSON under [`METADATA_KEY`].
#[derive(Serialize, Deserialize)]
struct FileMetadata {
    version: u64,
    #[serde(flatten)]
    manifest: Manifest,
    checksum: String,
}

/// XXH3 of each tensor's name and then its bytes, in order of name.
fn checksum(tensors: &FileTensors) -> String {
    let mut hash = Xxh3::new();
    for (name, tensor) in tensors {
        hash.update(name.as_bytes());
        hash.update(tensor.values.bytes());
    }
    format!("{:016x}", hash.digest())
}

/// Writes `PATH.partial`, and renames it to `path` only once all of it is on the disk.
pub(super) fn write(path: &Path, manifest: Manifest, tensors: &FileTensors) -> io::Result<()> {
    // If `path` is a symbolic link, replace its target and keep the link. The new file gets the old
    // file's permissions.
    let path = &fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let old = fs::metadata(path).ok();
    let name = path.file_name().filter(|_| old.as_ref().is_none_or(fs::Metadata::is_file));
    let mut name = name.ok_or_else(|| io::Error::other(NOT_A_FILE))?.to_owned();
    name.push(".partial");
    let partial = path.with_file_name(name);
    let directory = path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."));
    fs::create_dir_all(directory)?;
    let file = File::options().write(true).create(true).truncate(false).open(&partial)?;
    // Lock the partial file against concurrent saves. Some file systems have no locks, so only a
    // lock that another process holds is an error. A process that has just released the lock may
    // have renamed the file, so check the inode too.
    let locked = flock(&file, FlockOperation::NonBlockingLockExclusive);
    let is_ours =
        fs::metadata(&partial).map(|found| found.ino()).ok() == Some(file.metadata()?.ino());
    if locked == Err(rustix::io::Errno::WOULDBLOCK) || !is_ours {
        return Err(io::Error::other("another process is saving there"));
    }
    let written =
        write_contents(&file, manifest, tensors, old).and_then(|()| fs::rename(&partial, path));
    if written.is_err() {
        let _ = fs::remove_file(&partial);
        return written;
    }
    // If the directory cannot be synced, a power cut may bring back the previous file, which is
    // intact.
    let _ = File::open(directory).and_then(|directory| directory.sync_all());
    Ok(())
}

/// Writes the safetensors header and the tensors, and syncs them to the disk. `old` describes the
/// file that is being replaced, whose permissions are kept.
fn write_contents(
    file: &File,
    manifest: Manifest,
    tensors: &FileTensors,
    old: Option<fs::Metadata>,
) -> io::Result<()> {
    // The widest types first, so that every tensor is aligned for a reader that maps the file.
    let mut ordered: Vec<_> = tensors.iter().collect();
    ordered.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.values.layout().dtype.size()));
    let mut end = 0;
    let infos = ordered.iter().map(|&(name, FileTensor { shape, values })| {
        let (_, dtype) = DTYPES[values.layout().dtype as usize];
        let start = end;
        end += values.bytes().len();
        (name.clone(), TensorInfo { dtype, shape: shape.clone(), data_offsets: (start, end) })
    });
    let entry = serde_json::to_string(&FileMetadata {
        version: VERSION,
        manifest,
        checksum: checksum(tensors),
    })?;
    let metadata =
        Metadata::new(Some(HashMap::from([(METADATA_KEY.into(), entry)])), infos.collect());
    let mut header = serde_json::to_vec(&metadata.map_err(io::Error::other)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() as u64 > HEADER_BYTES_MAX {
        return Err(io::Error::other(
            "its tensors' names take more than the 100 MB of safetensors",
        ));
    }
    file.set_len(0)?;
    // Copy the old file's permissions, ignoring a failure, since some file systems have none. Keep
    // the file writable, or the next save could not reuse a partial file that a crash leaves.
    if let Some(old) = old {
        let _ = file.set_permissions(fs::Permissions::from_mode(old.mode() | 0o200));
    }
    let mut writer = BufWriter::new(file);
    writer.write_all(&header.len().to_le_bytes())?;
    writer.write_all(&header)?;
    ordered.iter().try_for_each(|(_, tensor)| writer.write_all(tensor.values.bytes()))?;
    writer.flush()?;
    file.sync_all()
}

/// Reads a whole checkpoint file, and checks its version, length and checksum.
pub(crate) fn read(path: &Path) -> io::Result<(Manifest, FileTensors)> {
    let refuse = |why: &str| io::Error::other(why.to_owned());
    if !fs::metadata(path)?.is_file() {
        return Err(refuse(NOT_A_FILE));
    }
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    let mut reader = BufReader::new(file);
    let foreign = || refuse("it is not a safetensors file");
    let cut_short = || refuse(&format!("it is cut short, at {size} bytes"));
    let mut fill = |bytes: &mut [u8]| {
        let is_end = |cause: &io::Error| cause.kind() == io::ErrorKind::UnexpectedEof;
        reader.read_exact(bytes).map_err(|cause| if is_end(&cause) { cut_short() } else { cause })
    };
    let mut header_bytes = [0; 8];
    fill(&mut header_bytes)?;
    let header_bytes = u64::from_le_bytes(header_bytes);
    if header_bytes > HEADER_BYTES_MAX {
        return Err(foreign());
    }
    let mut header = vec![0; header_bytes as usize];
    fill(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header).map_err(|_| foreign())?;
    let entry = parse_metadata(&metadata).map_err(|why| refuse(&why))?;
    match size.saturating_sub(8 + header_bytes).cmp(&(metadata.data_len() as u64)) {
        std::cmp::Ordering::Less => return Err(cut_short()),
        std::cmp::Ordering::Greater => {
            return Err(refuse("it is damaged: it goes on after its end"));
        }
        std::cmp::Ordering::Equal => {}
    }
    let mut infos: Vec<_> = metadata.tensors().into_iter().collect();
    infos.sort_unstable_by_key(|(_, info)| info.data_offsets);
    let mut tensors = FileTensors::new();
    for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in infos {
        let known = DTYPES.iter().find(|(_, in_file)| in_file == dtype);
        let &(dtype, _) = known.ok_or_else(|| refuse("it has a tensor of an unknown type"))?;
        let values = OwnedValues::zeros(Layout::of_bytes(dtype, end - start));
        let mut values = values.map_err(io::Error::other)?;
        fill(values.bytes_mut())?;
        tensors.insert(name, FileTensor { shape: shape.clone(), values });
    }
    if checksum(&tensors) != entry.checksum {
        return Err(refuse("it is damaged: its checksum is wrong"));
    }
    Ok((entry.manifest, tensors))
}

fn parse_metadata(metadata: &Metadata) -> Result<FileMetadata, String> {
    let text = metadata.metadata().as_ref().and_then(|entries| entries.get(METADATA_KEY));
    let text = text.ok_or("it is a safetensors file, but byteps did not write it")?;
    let damaged = |_| "it is damaged: its metadata is garbled".to_owned();
    // Read the version first, since nothing else is sure to mean the same in a newer format.
    let any: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
    match any["version"].as_u64() {
        Some(version) if version > VERSION => Err(format!(
            "it has format version {version}, and this byteps reads up to {VERSION}; upgrade byteps"
        )),
        _ => serde_json::from_value(any).map_err(damaged),
    }
}
