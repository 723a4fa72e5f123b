//! Finds a job's token, the secret that its processes share. It comes from the user's setting, or
//! else the user's own token file.
//!
//! The token file is made at first use, in the home folder, so that all hosts which share that
//! folder have the same token. A process without a home folder keeps the file in a temporary folder
//! of its host.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::variables::text;
use super::{Config, invalid};
use crate::error::{Result, with_limit};
use crate::log;
use crate::sys::sockets::random;
use crate::wire::handshake::Secret;

const TOKEN_BYTES_MAX: u64 = 4096;

/// The folders in which the file with the token (the job's shared secret) is kept if the home
/// folder cannot be used. `TMPDIR` would not do, since it may differ between the processes of a
/// job.
const TEMPORARY_FOLDERS: [&str; 2] = ["/tmp", "/dev/shm"];

/// A token (the job's shared secret) as the user has given it. Its `Debug` form hides it, so that a
/// `Config` can be logged.
#[derive(Clone, Default)]
pub(crate) struct TokenText(pub String);

impl std::fmt::Debug for TokenText {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<hidden>")
    }
}

/// This process's token (the job's shared secret), and where it was found.
pub(crate) struct Token {
    pub secret: Secret,
    source: TokenSource,
}

enum TokenSource {
    /// The user has set the token with `BYTEPS_TOKEN`, `BYTEPS_TOKEN_FILE` or `Config::token`.
    Configured,
    /// The token comes from this file in the user's home folder.
    Home(PathBuf),
    /// The token comes from a file in a temporary folder, since the home folder cannot be used.
    /// Other hosts do not have that file.
    ThisHost { path: PathBuf, why_not_home: String },
}

impl Token {
    /// Returns the token (the job's shared secret) that `config` sets, or else the token in this
    /// user's token file, which is made if it is missing.
    pub fn of(config: &Config) -> Result<Self> {
        let Self { secret, source } = Self::find(config)?;
        Ok(Self { secret: secret.with_tls(config.encrypts), source })
    }

    fn find(config: &Config) -> Result<Self> {
        if !config.token.0.is_empty() {
            return Ok(Self {
                secret: Secret::of_token(&config.token.0),
                source: TokenSource::Configured,
            });
        }
        let why_not_home = match in_home_folder() {
            Ok((path, secret)) => return Ok(Self { secret, source: TokenSource::Home(path) }),
            Err(problem) => problem,
        };
        let mut problems = vec![why_not_home.clone()];
        for parent in TEMPORARY_FOLDERS {
            match in_folder(&Path::new(parent).join(format!("byteps-{}", own_user()))) {
                Ok((path, secret)) => {
                    return Ok(Self {
                        secret,
                        source: TokenSource::ThisHost { path, why_not_home },
                    });
                }
                Err(problem) => problems.push(problem),
            }
        }
        Err(invalid(format_args!(
            "a job needs a token, and this process has no place for a token file ({}); give all \
             processes of the job the same secret in BYTEPS_TOKEN",
            problems.join("; ")
        )))
    }

    /// Whether the user has set the token (the shared secret) explicitly. Otherwise it comes from
    /// the default token file, which all of the user's jobs share.
    pub fn is_configured(&self) -> bool {
        matches!(self.source, TokenSource::Configured)
    }

    /// Returns advice for the user on what to do if the coordinator has another token (shared
    /// secret) than this process.
    pub fn advice(&self) -> String {
        let set =
            "give all processes of the job the same secret in BYTEPS_TOKEN or BYTEPS_TOKEN_FILE";
        match &self.source {
            TokenSource::Configured => set.into(),
            TokenSource::Home(path) => format!(
                "this process has its token from {path:?}, so copy that file to every host, or {set}"
            ),
            TokenSource::ThisHost { path, why_not_home } => format!(
                "this process has its token from {path:?}, which serves this host alone \
                 ({why_not_home}), so {set}"
            ),
        }
    }
}

impl Config {
    /// Returns a 16-bit hash of the token (the job's shared secret), by which the PyTorch backend
    /// keeps processes with different tokens apart in PyTorch's store. The hash is no secret, and
    /// lets no one into a job.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if no token is set and no token file can be used.
    #[doc(hidden)]
    pub fn token_checksum(&self) -> Result<u16> {
        Ok(Token::of(self)?.secret.checksum())
    }
}

/// Reads the token that `BYTEPS_TOKEN` or `BYTEPS_TOKEN_FILE` gives. No error shows any part of the
/// token.
pub(crate) fn from_env() -> Result<Option<String>> {
    let token = text("BYTEPS_TOKEN").map_err(|_| {
        invalid("BYTEPS_TOKEN is empty or not text, but must be some text, or unset")
    })?;
    let (None, Some(path)) = (&token, text("BYTEPS_TOKEN_FILE")?) else {
        return Ok(token);
    };
    match open(path.as_ref()).and_then(read_token) {
        Ok(token) => Ok(Some(token)),
        Err(cause) => Err(invalid(format_args!("BYTEPS_TOKEN_FILE is {path:?}: {cause}"))),
    }
}

fn own_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Returns the path of `~/.byteps/token` and the key that is derived from its text, or why that
/// file cannot be used.
fn in_home_folder() -> Result<(PathBuf, Secret), String> {
    let home = std::env::home_dir().filter(|home| home.is_absolute());
    let home = home.ok_or("it has no home folder")?;
    let folder = home.join(".byteps");
    // Under `sudo`, `HOME` may be another user's home folder, where root must not leave a folder
    // that it owns.
    let is_own = |path: &Path| fs::metadata(path).is_ok_and(|found| found.uid() == own_user());
    if !is_own(&home) && !is_own(&folder) {
        return Err(format!("its home folder {home:?} is missing or another user's"));
    }
    let found = in_folder(&folder);
    if let Err(problem) = &found
        && folder.join("token").exists()
    {
        log::warning!("{problem}; until that is mended, a job without BYTEPS_TOKEN has one host");
    }
    found
}

/// Returns the path of the token file in `folder` and the key that is derived from its text, or why
/// that file cannot be used. It makes the folder and the file if they are missing.
fn in_folder(folder: &Path) -> Result<(PathBuf, Secret), String> {
    let path = folder.join("token");
    let load = || {
        make_private_folder(folder)?;
        let file = match open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                create_token_file(folder, &path).and_then(|()| open(&path))?
            }
            opened => opened?,
        };
        let found = file.metadata()?;
        if found.uid() != own_user() || found.mode() & 0o077 != 0 {
            return Err(io::Error::other(
                "other users have access to it, so delete it, or make it your own with mode 600",
            ));
        }
        read_token(file)
    };
    match load() {
        Ok(token) => Ok((path, Secret::of_token(&token))),
        Err(cause) => Err(format!("{path:?} cannot be used: {}", with_limit(cause))),
    }
}

/// Makes the folder if it is missing. Fails if another user could have put a file there.
fn make_private_folder(folder: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    // `symlink_metadata` does not follow links, so another user's symbolic link to a folder of ours
    // does not pass.
    if fs::symlink_metadata(folder)?.uid() != own_user() {
        return Err(io::Error::other("its folder is another user's"));
    }
    if fs::metadata(folder)?.mode() & 0o022 != 0 {
        return Err(io::Error::other("other users can write to its folder, which needs mode 700"));
    }
    Ok(())
}

/// Writes a random token to `path`. All processes of a job may try this at once, also over NFS: the
/// file appears whole, and the first process's token stays.
fn create_token_file(folder: &Path, path: &Path) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(draft, "{:032x}{:032x}", random()?, random()?)?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

fn open(path: &Path) -> io::Result<File> {
    // Open without blocking, since opening a named pipe would wait for a writer, which may never
    // come. Reads are then made blocking again.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::empty())?;
    Ok(file)
}

fn read_token(file: File) -> io::Result<String> {
    let mut text = String::new();
    let bytes = file.take(TOKEN_BYTES_MAX + 1).read_to_string(&mut text)?;
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.is_empty() || bytes as u64 > TOKEN_BYTES_MAX {
        return Err(io::Error::other("it must hold from 1 to 4096 bytes of text"));
    }
    Ok(token.to_owned())
}
