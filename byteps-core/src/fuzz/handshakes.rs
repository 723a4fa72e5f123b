//! Both ends of a handshake, over a connection that may change what they send.

use super::input::FuzzInput;
use crate::wire::handshake::{
    HANDSHAKE_MESSAGE_BYTES_MAX, Handshake, HandshakeError, ListenerId, Secret,
};

/// Checks that a handshake succeeds exactly if the tokens and the listener's id agree, and no
/// earlier message was changed.
pub(super) fn handshakes(input: &mut FuzzInput) {
    let has_other_token = input.one_in(4);
    let id = input.word();
    let own = ListenerId { job: 1, port: 1 };
    let expected = ListenerId { job: input.below(3) as u64, port: input.below(3) as u16 };
    let token = if has_other_token { "other" } else { "token" };
    let plain = |token| Secret::of_token(token).with_tls(false);
    let mut listener = Handshake::listener(plain("token"), own, input.word().into());
    let mut caller = Handshake::caller(plain(token), expected, id, input.word().into());
    let mut is_valid = !has_other_token && expected.job <= 1 && expected.port <= 1;
    let challenged = pass(input, &mut listener, &mut caller, &mut is_valid);
    assert!(!matches!(challenged, Ok(Some(_))), "a challenge proves nothing");
    if challenged.is_err() {
        assert!(!is_valid && caller.unsent.is_empty());
        return;
    }
    let heard = pass(input, &mut caller, &mut listener, &mut is_valid);
    assert_eq!(heard.ok().flatten(), is_valid.then_some(id));
    let answered = pass(input, &mut listener, &mut caller, &mut is_valid);
    assert_eq!(answered.ok().flatten(), is_valid.then_some(id));
}

/// Delivers one message in pieces, and clears `is_valid` if it has changed on the way.
fn pass(
    input: &mut FuzzInput,
    from: &mut Handshake,
    to: &mut Handshake,
    is_valid: &mut bool,
) -> Result<Option<u64>, HandshakeError> {
    let sent = std::mem::take(&mut from.unsent);
    assert!(to.missing() <= HANDSHAKE_MESSAGE_BYTES_MAX);
    let mut bytes = sent.clone();
    input.damage(&mut bytes);
    *is_valid &= bytes == sent;
    let (mut rest, most) = (&bytes[..], 1 + input.below(HANDSHAKE_MESSAGE_BYTES_MAX));
    // A changed byte can ask for TLS, of which this handshake has none.
    while !rest.is_empty() && !to.needs_binding() {
        let (piece, after) = rest.split_at(rest.len().min(most).min(to.missing()));
        if let Some(id) = to.handle(piece)? {
            return Ok(Some(id));
        }
        rest = after;
    }
    Ok(None)
}
