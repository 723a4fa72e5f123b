//! How both ends of every connection prove that they know the job's token, without sending it.
//!
//! ```text
//! listener → caller   MAGIC, the job's label, a nonce
//! caller → listener   a nonce, who it is, and an HMAC of both messages
//! listener → caller   another HMAC of them, or zeros to refuse
//! ```
//!
//! The listener speaks first, so a caller sends nothing to a port that is not byteps's.

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

const MAGIC: &[u8; 8] = b"byteps\x00\x01";
const PROOF_BYTES: usize = 32;
const CHALLENGE_BYTES: usize = 32;
/// Without its proof.
const RESPONSE_BYTES: usize = 24;

/// The longest message.
pub(crate) const GREETING_BYTES_MAX: usize = RESPONSE_BYTES + PROOF_BYTES;

/// It has no `Debug`, so it cannot reach a log.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Secret([u8; 32]);

impl Secret {
    pub fn of_token(token: &str) -> Self {
        Self([0; 32]).derive(b"token", token.as_bytes())
    }

    /// For the connections between one job's members, so that no later job's count.
    pub fn salted(self, salt: u128) -> Self {
        self.derive(b"members", &salt.to_le_bytes())
    }

    fn mac(self, purpose: &[u8], message: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes any key");
        mac.chain_update(purpose).chain_update(message)
    }

    fn derive(self, purpose: &[u8], message: &[u8]) -> Self {
        Self(self.mac(purpose, message).finalize().into_bytes().into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Refusal {
    /// The other end is no byteps.
    Foreign,
    /// It has another label or token.
    OtherJob,
}

#[derive(Clone, Copy)]
enum Awaited {
    Challenge { label: u64, id: u64, nonce: u128 },
    Response,
    Proof { id: u64 },
}

pub(crate) struct Handshake {
    secret: Secret,
    awaited: Awaited,
    /// The messages so far, with what has come of the next.
    transcript: Vec<u8>,
    /// What to send next.
    pub unsent: Vec<u8>,
}

impl Handshake {
    /// `nonce` must be random.
    pub fn listener(secret: Secret, label: u64, nonce: u128) -> Self {
        let challenge = [MAGIC, &label.to_le_bytes()[..], &nonce.to_le_bytes()].concat();
        Self {
            secret,
            awaited: Awaited::Response,
            unsent: challenge.clone(),
            transcript: challenge,
        }
    }

    /// With the label 0, a listener of any label will do.
    pub fn caller(secret: Secret, label: u64, id: u64, nonce: u128) -> Self {
        let awaited = Awaited::Challenge { label, id, nonce };
        Self { secret, awaited, transcript: Vec::new(), unsent: Vec::new() }
    }

    /// The most to read next. What follows is no part of the handshake.
    pub fn missing(&self) -> usize {
        let end = match self.awaited {
            Awaited::Challenge { .. } => CHALLENGE_BYTES,
            _ => CHALLENGE_BYTES + RESPONSE_BYTES + PROOF_BYTES,
        };
        end - self.transcript.len()
    }

    /// Returns the caller's id once the other end is proven. Send `unsent` whatever it returns.
    pub fn handle(&mut self, bytes: &[u8]) -> Result<Option<u64>, Refusal> {
        self.transcript.extend(&bytes[..bytes.len().min(self.missing())]);
        if !self.transcript.iter().zip(MAGIC).all(|(got, want)| got == want) {
            return Err(Refusal::Foreign);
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
            Awaited::Challenge { label, .. } if label != 0 && label != word(MAGIC.len()) => {
                Err(Refusal::OtherJob)
            }
            Awaited::Challenge { id, nonce, .. } => {
                let response = [&nonce.to_le_bytes()[..], &id.to_le_bytes()].concat();
                self.transcript.extend(&response);
                self.unsent =
                    [&response[..], &self.secret.derive(b"caller", &self.transcript).0].concat();
                self.awaited = Awaited::Proof { id };
                Ok(None)
            }
            Awaited::Response if is_proven(b"caller") => {
                let said = &self.transcript[..CHALLENGE_BYTES + RESPONSE_BYTES];
                self.unsent.extend(self.secret.derive(b"listener", said).0);
                Ok(Some(word(CHALLENGE_BYTES + size_of::<u128>())))
            }
            Awaited::Response => {
                self.unsent.extend([0; PROOF_BYTES]);
                Err(Refusal::OtherJob)
            }
            Awaited::Proof { id } if is_proven(b"listener") => Ok(Some(id)),
            Awaited::Proof { .. } => Err(Refusal::OtherJob),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Outcome = Result<Option<u64>, Refusal>;

    /// A byte at a time, as the network may deliver it.
    fn feed(end: &mut Handshake, bytes: &[u8]) -> Outcome {
        bytes.chunks(1).try_fold(None, |_, byte| end.handle(byte))
    }

    /// What the listener and the caller make of it, and all that was sent.
    fn shake(
        [ours, theirs]: [&str; 2],
        labels: [u64; 2],
        nonce: u128,
    ) -> ([Outcome; 2], [Vec<u8>; 3]) {
        let mut listener = Handshake::listener(Secret::of_token(ours), labels[0], nonce);
        let mut caller = Handshake::caller(Secret::of_token(theirs), labels[1], 7, 2);
        let challenge = std::mem::take(&mut listener.unsent);
        let begun = feed(&mut caller, &challenge);
        let heard = feed(&mut listener, &caller.unsent);
        let answered = begun.and_then(|_| feed(&mut caller, &listener.unsent));
        ([heard, answered], [challenge, caller.unsent, listener.unsent])
    }

    #[test]
    fn only_the_same_token_and_label_get_in() {
        let refused = Err(Refusal::OtherJob);
        assert_eq!(shake(["a", "a"], [5, 5], 1).0, [Ok(Some(7)); 2]);
        assert_eq!(shake(["", ""], [5, 0], 1).0, [Ok(Some(7)); 2]);
        assert_eq!(shake(["a", "b"], [5, 5], 1).0, [refused; 2]);
        assert_eq!(shake(["a", "a"], [5, 6], 1).0, [Ok(None), refused]);
        let mut caller = Handshake::caller(Secret::of_token("a"), 0, 7, 2);
        assert_eq!((caller.handle(b"SSH"), caller.unsent.len()), (Err(Refusal::Foreign), 0));
    }

    #[test]
    fn nothing_that_was_overheard_can_be_used_again() {
        let (secret, (_, [challenge, response, proof])) =
            (Secret::of_token("a"), shake(["a"; 2], [0; 2], 1));
        assert_eq!(feed(&mut Handshake::listener(secret, 0, 9), &response), Err(Refusal::OtherJob));
        for is_echo in [false, true] {
            let mut caller = Handshake::caller(secret, 0, 7, 3);
            assert_eq!(feed(&mut caller, &challenge), Ok(None));
            let proof =
                if is_echo { caller.unsent[RESPONSE_BYTES..].to_vec() } else { proof.clone() };
            assert_eq!(feed(&mut caller, &proof), Err(Refusal::OtherJob));
        }
    }
}
