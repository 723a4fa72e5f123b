//! How a communicator's ranks reach each other, in one process or many: through files.
//!
//! One shared file, the *board*, has a row of single bytes for each rank, so that no write is ever
//! seen in part. A rank posts a group by writing it to one of two files of its own, and then
//! counting it on the board. Two are enough: it posts group `n + 2` only after all ranks have
//! posted `n + 1`, and so are done with `n`.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// One rank's state, as the other ranks see it.
#[derive(Clone, Copy, Default)]
pub(super) struct Row {
    /// The communicator's size, or zero if the rank has not joined.
    pub size: u8,
    pub gpu: u8,
    /// Whether the rank has launched its first group.
    pub has_called: bool,
    /// The number of groups that the rank has posted, modulo 256.
    pub posted: u8,
}

pub(super) struct Board {
    rows: File,
    posts: Vec<[File; 2]>,
    /// Each rank's `NCCL_HOSTID`, written before its row.
    hosts: Vec<File>,
}

impl Board {
    pub fn open(directory: &Path, id: u128, size: usize) -> Self {
        let open = |suffix: String| {
            let mut options = OpenOptions::new();
            options.read(true).write(true).create(true).truncate(false);
            options.open(directory.join(format!("{id:x}.{suffix}"))).expect("a file for NCCL opens")
        };
        let posts = (0..size).map(|rank| [0, 1].map(|slot| open(format!("{rank}.{slot}"))));
        let hosts = (0..size).map(|rank| open(format!("{rank}.host"))).collect();
        Self { rows: open("board".to_owned()), posts: posts.collect(), hosts }
    }

    pub fn set_host(&self, rank: usize, host: &[u8]) {
        self.hosts[rank].write_all_at(host, 0).expect("a host's name is writable");
    }

    /// Reads the start of a rank's `NCCL_HOSTID`. NCCL, too, looks only at the start of a long one.
    pub fn host(&self, rank: usize) -> [u8; 1023] {
        let mut host = [0; _];
        self.hosts[rank].read_at(&mut host, 0).expect("a host's name is readable");
        host
    }

    pub fn rows(&self) -> Vec<Row> {
        let mut bytes = vec![0; 4 * self.posts.len()];
        // The rows of ranks that have not joined may lie beyond the end, and then stay zero.
        self.rows.read_at(&mut bytes, 0).expect("the board is readable");
        let row = |&[size, gpu, has_called, posted]: &[u8; 4]| Row {
            size,
            gpu: gpu.wrapping_sub(1),
            has_called: has_called != 0,
            posted,
        };
        let whole = |row: Row| if row.gpu == u8::MAX { Row::default() } else { row };
        bytes.as_chunks().0.iter().map(row).map(whole).collect()
    }

    pub fn set_row(&self, rank: usize, row: Row) {
        let bytes = [row.size, row.gpu + 1, row.has_called.into(), row.posted];
        self.rows.write_all_at(&bytes, 4 * rank as u64).expect("the board is writable");
    }

    /// Writes a group's parts, each after its length.
    pub fn post(&self, rank: usize, group: u64, parts: &[Vec<u8>]) {
        let mut bytes = vec![0; 8];
        for part in parts {
            bytes.extend(part.len().to_ne_bytes());
            bytes.extend(part);
        }
        let len = bytes.len() - 8;
        bytes[..8].copy_from_slice(&len.to_ne_bytes());
        self.posts[rank][group as usize % 2].write_all_at(&bytes, 0).expect("a post is writable");
    }

    pub fn read(&self, rank: usize, group: u64) -> Vec<Vec<u8>> {
        let read = |len: usize, offset| {
            let mut bytes = vec![0; len];
            let file = &self.posts[rank][group as usize % 2];
            file.read_exact_at(&mut bytes, offset).expect("a post is readable");
            bytes
        };
        let bytes = read(usize::from_ne_bytes(read(8, 0).try_into().expect("eight bytes")), 8);
        let mut rest = &bytes[..];
        let mut parts = Vec::new();
        while let Some((len, after)) = rest.split_first_chunk() {
            let (part, after) = after.split_at(usize::from_ne_bytes(*len));
            parts.push(part.to_vec());
            rest = after;
        }
        parts
    }
}
