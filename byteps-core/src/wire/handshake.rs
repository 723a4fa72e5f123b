//! How both ends of every connection prove that they know the job's token, without sending it.
//!
//! ```text
//! listener → caller   MAGIC, the listener's id, a nonce
//! caller → listener   a nonce, who it is, and an HMAC of both messages
//! listener → caller   another HMAC of them, or a refusal
//! ```
//!
//! The listener speaks first, so a caller sends nothing to a port that is not byteps's. The proofs
//! cover the listener's port, so that another user's process cannot get in by listening on a second
//! port and passing a rank's proof on.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

const MAGIC: &[u8; 8] = b"byteps\x00\x01";
const PROOF_BYTES: usize = 32;
const CHALLENGE_BYTES: usize = 32;
/// The length of the connecting end's message (a nonce and an id), without the HMAC that follows
/// it.
const RESPONSE_BYTES: usize = 24;

/// What a listener sends in place of its HMAC to a connecting process that has the wrong token,
/// while its job still lacks members.
const REFUSAL: [u8; PROOF_BYTES] = [0; PROOF_BYTES];
/// What a listener sends in place of its HMAC to a connecting process that has the wrong token,
/// once its job has all its members.
const REFUSAL_WHEN_FULL: [u8; PROOF_BYTES] = [1; PROOF_BYTES];

/// The length of the longest message of a handshake.
pub(crate) const HANDSHAKE_MESSAGE_BYTES_MAX: usize = RESPONSE_BYTES + PROOF_BYTES;

/// The HMAC key that is derived from a job's token. It does not implement `Debug`, so that it
/// cannot reach a log.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Secret([u8; 32]);

impl Secret {
    pub fn of_token(token: &str) -> Self {
        Self([0; 32]).derive(b"token", token.as_bytes())
    }

    /// Derives the secret for the connections between one job's members, so that a member of
    /// another job with the same token cannot connect.
    pub fn salted(self, salt: u128) -> Self {
        self.derive(b"members", &salt.to_le_bytes())
    }

    /// Returns a 16-bit hash of the secret. It tells most secrets apart, but is too short to
    /// confirm a guessed secret.
    pub fn checksum(self) -> u16 {
        let [low, high, ..] = self.derive(b"checksum", &[]).0;
        u16::from_le_bytes([low, high])
    }

    fn mac(self, purpose: &[u8], message: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes any key");
        mac.chain_update(purpose).chain_update(message)
    }

    fn derive(self, purpose: &[u8], message: &[u8]) -> Self {
        Self(self.mac(purpose, message).finalize().into_bytes().into())
    }
}

/// Identifies a listening socket by its job and port. The connecting end gives the id that it
/// expects, where 0 stands for any job or any port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ListenerId {
    /// A hash of the job's name, of which 48 bits count.
    pub job: u64,
    pub port: u16,
}

impl ListenerId {
    pub const ANY: Self = Self { job: 0, port: 0 };

    fn encode(self) -> u64 {
        self.job << 16 | u64::from(self.port)
    }

    /// Fails unless `found`, the encoded id that a listener has sent, matches `self`, the id that
    /// the connecting end expects.
    fn check(self, found: u64) -> Result<(), HandshakeError> {
        if self.job != 0 && self.encode() >> 16 != found >> 16 {
            return Err(HandshakeError::OtherJob);
        }
        match found as u16 {
            port if self.port != 0 && port != self.port => Err(HandshakeError::Forwarded { port }),
            _ => Ok(()),
        }
    }
}

/// Why a handshake has failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum HandshakeError {
    /// The other end is not byteps.
    Foreign,
    /// The listener belongs to another job: its job id differs, or its token differs and its job
    /// already has all its members.
    OtherJob,
    /// The other end did not prove that it knows the same token.
    OtherToken,
    /// The listener says that it is on `port`, which is not the port that was dialled. So something
    /// forwards the connection.
    Forwarded { port: u16 },
}

impl fmt::Display for HandshakeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign => f.write_str("another program answers there"),
            Self::OtherJob => f.write_str("another job answers there"),
            Self::OtherToken => f.write_str("a job with another token answers there"),
            Self::Forwarded { port } => {
                write!(f, "something there passes the call on to port {port}")
            }
        }
    }
}

impl std::error::Error for HandshakeError {}

/// The message that one end of a handshake waits for.
#[derive(Clone, Copy)]
enum ExpectedMessage {
    Challenge { listener: ListenerId, id: u64, nonce: u128 },
    Response,
    Proof { id: u64 },
}

/// One end of a handshake. Give the bytes that arrive to `handle`, and send what appears in
/// `unsent`.
pub(crate) struct Handshake {
    secret: Secret,
    awaited: ExpectedMessage,
    /// The bytes of the handshake so far, which the HMACs cover, and then what has arrived of the
    /// next message.
    transcript: Vec<u8>,
    /// The bytes to send next.
    pub unsent: Vec<u8>,
    /// Whether the listener's job has all its members. A listener that refuses a wrong token passes
    /// this on to the connecting end.
    pub is_full: bool,
}

impl Handshake {
    /// Starts the listening end of a handshake. `nonce` must be random.
    pub fn listener(secret: Secret, own: ListenerId, nonce: u128) -> Self {
        let challenge = [MAGIC, &own.encode().to_le_bytes()[..], &nonce.to_le_bytes()].concat();
        Self {
            secret,
            awaited: ExpectedMessage::Response,
            unsent: challenge.clone(),
            transcript: challenge,
            is_full: false,
        }
    }

    /// Starts the connecting end of a handshake. `id` tells the listener who connects, and `nonce`
    /// must be random.
    pub fn caller(secret: Secret, listener: ListenerId, id: u64, nonce: u128) -> Self {
        let awaited = ExpectedMessage::Challenge { listener, id, nonce };
        Self { secret, awaited, transcript: Vec::new(), unsent: Vec::new(), is_full: false }
    }

    /// How many bytes to read next, at most. Any further bytes are no part of the handshake.
    pub fn missing(&self) -> usize {
        let end = match self.awaited {
            ExpectedMessage::Challenge { .. } => CHALLENGE_BYTES,
            _ => CHALLENGE_BYTES + RESPONSE_BYTES + PROOF_BYTES,
        };
        end - self.transcript.len()
    }

    /// Takes bytes from the other end, and returns the connecting end's id once the other end has
    /// proven that it knows the token. Send `unsent` afterwards, even after an error.
    pub fn handle(&mut self, bytes: &[u8]) -> Result<Option<u64>, HandshakeError> {
        self.transcript.extend(&bytes[..bytes.len().min(self.missing())]);
        if !self.transcript.iter().zip(MAGIC).all(|(got, want)| got == want) {
            return Err(HandshakeError::Foreign);
        }
        if self.missing() > 0 {
            return Ok(None);
        }
        let word = |at: usize| bytemuck::pod_read_unaligned::<u64>(&self.transcript[at..at + 8]);
        let is_proven = |purpose| {
            let (said, proof) = self.transcript.split_at(CHALLENGE_BYTES + RESPONSE_BYTES);
            self.secret.mac(purpose, said).verify_slice(proof).is_ok()
        };
        match self.awaited {
            ExpectedMessage::Challenge { listener, id, nonce } => {
                listener.check(word(MAGIC.len()))?;
                let response = [&nonce.to_le_bytes()[..], &id.to_le_bytes()].concat();
                self.transcript.extend(&response);
                self.unsent =
                    [&response[..], &self.secret.derive(b"caller", &self.transcript).0].concat();
                self.awaited = ExpectedMessage::Proof { id };
                Ok(None)
            }
            ExpectedMessage::Response if is_proven(b"caller") => {
                let said = &self.transcript[..CHALLENGE_BYTES + RESPONSE_BYTES];
                self.unsent.extend(self.secret.derive(b"listener", said).0);
                Ok(Some(word(CHALLENGE_BYTES + size_of::<u128>())))
            }
            ExpectedMessage::Response => {
                self.unsent.extend(if self.is_full { REFUSAL_WHEN_FULL } else { REFUSAL });
                Err(HandshakeError::OtherToken)
            }
            ExpectedMessage::Proof { id } if is_proven(b"listener") => Ok(Some(id)),
            ExpectedMessage::Proof { .. } if self.transcript.ends_with(&REFUSAL_WHEN_FULL) => {
                Err(HandshakeError::OtherJob)
            }
            ExpectedMessage::Proof { .. } => Err(HandshakeError::OtherToken),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANY: ListenerId = ListenerId::ANY;

    type HandshakeResult = Result<Option<u64>, HandshakeError>;

    /// Delivers `bytes` one at a time, as the network may.
    fn feed(end: &mut Handshake, bytes: &[u8]) -> HandshakeResult {
        bytes.chunks(1).try_fold(None, |_, byte| end.handle(byte))
    }

    /// Runs a handshake. Returns the results of the listener and the caller, and the three
    /// messages.
    fn shake(
        [ours, theirs]: [&str; 2],
        listeners: [ListenerId; 2],
        nonce: u128,
    ) -> ([HandshakeResult; 2], [Vec<u8>; 3]) {
        let mut listener = Handshake::listener(Secret::of_token(ours), listeners[0], nonce);
        let mut caller = Handshake::caller(Secret::of_token(theirs), listeners[1], 7, 2);
        let challenge = std::mem::take(&mut listener.unsent);
        let begun = feed(&mut caller, &challenge);
        let heard = feed(&mut listener, &caller.unsent);
        let answered = begun.and_then(|_| feed(&mut caller, &listener.unsent));
        ([heard, answered], [challenge, caller.unsent, listener.unsent])
    }

    #[test]
    fn only_the_same_token_job_and_port_get_in() {
        let own = ListenerId { job: 5, port: 80 };
        assert_eq!(shake(["a", "a"], [own, own], 1).0, [Ok(Some(7)); 2]);
        assert_eq!(shake(["a", "a"], [own, ANY], 1).0, [Ok(Some(7)); 2]);
        assert_eq!(shake(["a", "b"], [own, own], 1).0, [Err(HandshakeError::OtherToken); 2]);
        for (expected, refusal) in [
            (ListenerId { job: 6, ..own }, HandshakeError::OtherJob),
            (ListenerId { port: 81, ..own }, HandshakeError::Forwarded { port: 80 }),
        ] {
            assert_eq!(shake(["a", "a"], [own, expected], 1).0, [Ok(None), Err(refusal)]);
        }
        let mut caller = Handshake::caller(Secret::of_token("a"), ANY, 7, 2);
        assert_eq!((caller.handle(b"SSH"), caller.unsent.len()), (Err(HandshakeError::Foreign), 0));
    }

    #[test]
    fn nothing_that_was_overheard_can_be_used_again() {
        let secret = Secret::of_token("a");
        let (_, [challenge, response, proof]) = shake(["a"; 2], [ANY; 2], 1);
        let refused = Err(HandshakeError::OtherToken);
        assert_eq!(feed(&mut Handshake::listener(secret, ANY, 9), &response), refused);
        for is_echo in [false, true] {
            let mut caller = Handshake::caller(secret, ANY, 7, 3);
            assert_eq!(feed(&mut caller, &challenge), Ok(None));
            let proof =
                if is_echo { caller.unsent[RESPONSE_BYTES..].to_vec() } else { proof.clone() };
            assert_eq!(feed(&mut caller, &proof), refused);
        }
    }
}
