//! A trace file that is valid JSON after every append.
//!
//! The first line names the job and the rank, and opens the list of events. Each event has a line,
//! and the last line closes the list. `byteps timeline` relies on this layout.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::Value;

const ENDING: &str = "\n]}\n";

pub(super) struct TraceFile {
    file: File,
    /// The file offset of the JSON's closing brackets (`ENDING`), which the next append overwrites.
    end: u64,
}

impl TraceFile {
    /// Starts a trace file at `path`, replacing any old file. `about` is the trace's metadata.
    /// `events` must hold at least one JSON event, so that every later event can begin with a
    /// comma.
    pub fn create(path: &Path, about: &Value, events: &str) -> io::Result<Self> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        // Make a new file, and do not truncate the old one, since an earlier job may still be
        // writing to the old one.
        match fs::remove_file(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let mut file = Self { file: File::create_new(path)?, end: 0 };
        file.append(&format!("{{\"otherData\":{about},\"traceEvents\":[\n{events}"))?;
        Ok(file)
    }

    /// Adds `text` to the list of events. On a failure, such as a full disk, the file is put back
    /// as it was.
    pub fn append(&mut self, text: &str) -> io::Result<()> {
        let written = self.file.write_all_at([text, ENDING].concat().as_bytes(), self.end);
        if written.is_ok() {
            self.end += text.len() as u64;
        } else if self.file.set_len(self.end + ENDING.len() as u64).is_ok() {
            let _ = self.file.write_all_at(ENDING.as_bytes(), self.end);
        }
        written
    }
}
