//! How both ends of every connection prove that they know the job's token, without sending it.
//!
//! ```text
//! listener → caller   MAGIC, whether it wants TLS, the listener's id, a nonce
//! caller → listener   whether they use TLS, which they do if either wants it
//!                     (TLS's own handshake; all that follows is encrypted)
//! caller → listener   a nonce, who it is, and an HMAC of all these messages
//! listener → caller   another HMAC of them, or a refusal
//! ```
//!
//! The HMACs also cover a value that TLS exports from its keys. So a relay that has one TLS session with
//! each end cannot pass the proofs on.
//!
//! The listener speaks first, so a caller sends nothing to a port that is not byteps's. The proofs
//! cover the listener's port, so that another user's process cannot get in by listening on a second
//! port and passing a rank's proof on.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

const MAGIC: &[u8; 7] = b"byteps\x01";
const PROOF_BYTES: usize = 32;
const CHALLENGE_BYTES: usize = 32;
/// Where the listener's id lies in its first message, after `MAGIC` and its wish for TLS.
const LISTENER_ID_AT: usize = 8;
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

/// The value that ties the proofs to one TLS session.
pub(crate) type Binding = [u8; 32];

/// Which end of a connection a process is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Caller,
    Listener,
}

/// The HMAC key that is derived from a job's token, and whether connections that use it must be encrypted. It does not implement `Debug`, so that it
/// cannot reach a log.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Secret {
    key: [u8; 32],
    wants_tls: bool,
}

impl Secret {
    pub fn of_token(token: &str) -> Self {
        Self { key: [0; 32], wants_tls: true }.derive(b"token", token.as_bytes())
    }

    /// Chooses whether this end insists on TLS. By default it does.
    pub fn with_tls(self, wants_tls: bool) -> Self {
        Self { wants_tls, ..self }
    }

    /// Derives the secret for the connections between one job's members, so that a member of
    /// another job with the same token cannot connect.
    pub fn salted(self, salt: u128) -> Self {
        self.derive(b"members", &salt.to_le_bytes())
    }

    /// Returns a 16-bit hash of the secret. It tells most secrets apart, but is too short to
    /// confirm a guessed secret.
    pub fn checksum(self) -> u16 {
        let [low, high, ..] = self.derive(b"checksum", &[]).key;
        u16::from_le_bytes([low, high])
    }

    fn mac(self, purpose: &[u8], message: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.key).expect("HMAC takes any key");
        mac.chain_update(purpose).chain_update(message)
    }

    fn derive(self, purpose: &[u8], message: &[u8]) -> Self {
        Self { key: self.mac(purpose, message).finalize().into_bytes().into(), ..self }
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
    /// The caller has declined TLS, which the listener had asked for.
    Unencrypted,
}

impl fmt::Display for HandshakeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign => f.write_str("another program answers there"),
            Self::OtherJob => f.write_str("another job answers there"),
            Self::OtherToken => f.write_str("a job with another token answers there"),
            Self::Unencrypted => f.write_str("the other end will not encrypt"),
            Self::Forwarded { port } => {
                write!(f, "something there passes the call on to port {port}")
            }
        }
    }
}

impl std::error::Error for HandshakeError {}

/// What one end of a handshake waits for.
#[derive(Clone, Copy, PartialEq)]
enum Awaited {
    Challenge(ListenerId),
    /// The caller's byte that says whether TLS follows.
    Choice,
    Binding,
    Response,
    Proof,
}

/// One end of a handshake. Give the bytes that arrive to `handle`, and send what appears in
/// `unsent`. While it `needs_binding`, run TLS's handshake instead, and then call `bind`.
pub(crate) struct Handshake {
    secret: Secret,
    pub role: Role,
    awaited: Awaited,
    /// The caller's nonce and its id, once this end knows them.
    response: [u8; RESPONSE_BYTES],
    /// The whole messages so far, which the HMACs cover.
    transcript: Vec<u8>,
    /// What has arrived of the next message.
    arrived: Vec<u8>,
    /// The bytes to send next.
    pub unsent: Vec<u8>,
    /// Whether the listener's job has all its members. A listener that refuses a wrong token passes
    /// this on to the connecting end.
    pub is_full: bool,
}

impl Handshake {
    fn new(secret: Secret, role: Role, awaited: Awaited) -> Self {
        let (transcript, arrived, unsent) = Default::default();
        let response = [0; RESPONSE_BYTES];
        Self { secret, role, awaited, response, transcript, arrived, unsent, is_full: false }
    }

    /// Starts the listening end of a handshake. `nonce` must be random.
    pub fn listener(secret: Secret, own: ListenerId, nonce: u128) -> Self {
        let mut new = Self::new(secret, Role::Listener, Awaited::Choice);
        let wish = [secret.wants_tls.into()];
        new.say(&[MAGIC, &wish[..], &own.encode().to_le_bytes(), &nonce.to_le_bytes()].concat());
        new
    }

    /// Starts the connecting end of a handshake. `id` tells the listener who connects, and `nonce`
    /// must be random.
    pub fn caller(secret: Secret, listener: ListenerId, id: u64, nonce: u128) -> Self {
        let mut new = Self::new(secret, Role::Caller, Awaited::Challenge(listener));
        new.response.copy_from_slice(&[&nonce.to_le_bytes()[..], &id.to_le_bytes()].concat());
        new
    }

    fn say(&mut self, message: &[u8]) {
        self.transcript.extend(message);
        self.unsent.extend(message);
    }

    /// How many bytes to read next, at most. Any further bytes are no part of the handshake.
    pub fn missing(&self) -> usize {
        let len = match self.awaited {
            Awaited::Challenge(_) => CHALLENGE_BYTES,
            Awaited::Choice => 1,
            Awaited::Binding => 0,
            Awaited::Response => RESPONSE_BYTES + PROOF_BYTES,
            Awaited::Proof => PROOF_BYTES,
        };
        len - self.arrived.len()
    }

    pub fn needs_binding(&self) -> bool {
        self.awaited == Awaited::Binding
    }

    /// Goes on inside the TLS session that has this `binding`.
    pub fn bind(&mut self, binding: Binding) {
        self.transcript.extend(binding);
        self.begin_proofs();
    }

    fn handle_choice(&mut self, uses_tls: bool) {
        if uses_tls {
            self.awaited = Awaited::Binding;
        } else {
            self.begin_proofs();
        }
    }

    fn begin_proofs(&mut self) {
        self.awaited = Awaited::Response;
        if self.role == Role::Caller {
            self.say(&self.response.clone());
            self.unsent.extend(self.secret.derive(b"caller", &self.transcript).key);
            self.awaited = Awaited::Proof;
        }
    }

    fn is_proof(&self, purpose: &[u8], proof: &[u8]) -> bool {
        self.secret.mac(purpose, &self.transcript).verify_slice(proof).is_ok()
    }

    fn caller_id(&self) -> u64 {
        bytemuck::pod_read_unaligned(&self.response[size_of::<u128>()..])
    }

    /// Takes at most `missing` bytes from the other end, and returns the connecting end's id once the other
    /// end has proven that it knows the token. Send `unsent` afterwards, even after an error.
    pub fn handle(&mut self, bytes: &[u8]) -> Result<Option<u64>, HandshakeError> {
        self.arrived.extend(&bytes[..bytes.len().min(self.missing())]);
        let has_magic = self.arrived.iter().zip(MAGIC).all(|(got, want)| got == want);
        if matches!(self.awaited, Awaited::Challenge(_)) && !has_magic {
            return Err(HandshakeError::Foreign);
        }
        if self.missing() > 0 {
            return Ok(None);
        }
        let message = std::mem::take(&mut self.arrived);
        match self.awaited {
            Awaited::Challenge(expected) => {
                expected.check(bytemuck::pod_read_unaligned(&message[LISTENER_ID_AT..][..8]))?;
                self.transcript.extend(&message);
                let uses_tls = self.secret.wants_tls || message[MAGIC.len()] != 0;
                self.say(&[uses_tls.into()]);
                self.handle_choice(uses_tls);
            }
            Awaited::Choice => {
                match message[0] {
                    2.. => return Err(HandshakeError::Foreign),
                    0 if self.secret.wants_tls => return Err(HandshakeError::Unencrypted),
                    _ => self.transcript.extend(&message),
                }
                self.handle_choice(message[0] == 1);
            }
            Awaited::Binding => {}
            Awaited::Response => return self.handle_response(&message).map(Some),
            Awaited::Proof if self.is_proof(b"listener", &message) => {
                return Ok(Some(self.caller_id()));
            }
            Awaited::Proof if message == REFUSAL_WHEN_FULL => return Err(HandshakeError::OtherJob),
            Awaited::Proof => return Err(HandshakeError::OtherToken),
        }
        Ok(None)
    }

    /// Checks the caller's proof, and answers it with the listener's, or with a refusal.
    fn handle_response(&mut self, message: &[u8]) -> Result<u64, HandshakeError> {
        let (response, proof) = message.split_at(RESPONSE_BYTES);
        self.response.copy_from_slice(response);
        self.transcript.extend(response);
        if !self.is_proof(b"caller", proof) {
            self.unsent.extend(if self.is_full { REFUSAL_WHEN_FULL } else { REFUSAL });
            return Err(HandshakeError::OtherToken);
        }
        self.unsent.extend(self.secret.derive(b"listener", &self.transcript).key);
        Ok(self.caller_id())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANY: ListenerId = ListenerId::ANY;

    type HandshakeResult = Result<Option<u64>, HandshakeError>;

    /// The secret of a process that does not encrypt. `net::authenticate` has the tests with TLS.
    fn plain(token: &str) -> Secret {
        Secret::of_token(token).with_tls(false)
    }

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
        let mut listener = Handshake::listener(plain(ours), listeners[0], nonce);
        let mut caller = Handshake::caller(plain(theirs), listeners[1], 7, 2);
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
    fn an_end_that_wants_tls_never_goes_without() {
        let (secret, nonce) = (Secret::of_token("a"), 1);
        let mut listener = Handshake::listener(secret, ANY, nonce);
        assert_eq!(listener.handle(&[0]), Err(HandshakeError::Unencrypted));
        for (ours, theirs) in [(secret, plain("a")), (plain("a"), secret)] {
            let mut caller = Handshake::caller(theirs, ANY, 7, 2);
            assert_eq!(feed(&mut caller, &Handshake::listener(ours, ANY, nonce).unsent), Ok(None));
            assert!(caller.needs_binding() && caller.unsent == [1]);
        }
    }

    #[test]
    fn nothing_that_was_overheard_can_be_used_again() {
        let secret = plain("a");
        let (_, [challenge, response, proof]) = shake(["a"; 2], [ANY; 2], 1);
        let refused = Err(HandshakeError::OtherToken);
        assert_eq!(feed(&mut Handshake::listener(secret, ANY, 9), &response), refused);
        for is_echo in [false, true] {
            let mut caller = Handshake::caller(secret, ANY, 7, 3);
            assert_eq!(feed(&mut caller, &challenge), Ok(None));
            let proof =
                if is_echo { caller.unsent[1 + RESPONSE_BYTES..].to_vec() } else { proof.clone() };
            assert_eq!(feed(&mut caller, &proof), refused);
        }
    }
}
