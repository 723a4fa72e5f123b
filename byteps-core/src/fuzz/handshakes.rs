//! Both ends of a handshake, over a connection that may change what they send.

use super::input::Input;
use crate::wire::handshake::{HANDSHAKE_MESSAGE_BYTES_MAX, Handshake, ListenerId, Refusal, Secret};

/// An end is let in exactly if the tokens and the listener's id agree and nothing before was changed.
pub(super) fn handshakes(input: &mut Input) {
    let (is_stranger, id) = (input.one_in(4), input.word());
    let own = ListenerId { job: 1, port: 1 };
    let expected = ListenerId { job: input.below(3) as u64, port: input.below(3) as u16 };
    let token = if is_stranger { "other" } else { "token" };
    let mut listener = Handshake::listener(Secret::of_token("token"), own, input.word().into());
    let mut caller = Handshake::caller(Secret::of_token(token), expected, id, input.word().into());
    let mut is_sound = !is_stranger && expected.job <= 1 && expected.port <= 1;
    let challenged = pass(input, &mut listener, &mut caller, &mut is_sound);
    assert!(!matches!(challenged, Ok(Some(_))), "a challenge proves nothing");
    if challenged.is_err() {
        return assert!(!is_sound && caller.unsent.is_empty());
    }
    let heard = pass(input, &mut caller, &mut listener, &mut is_sound);
    assert_eq!(heard.ok().flatten(), is_sound.then_some(id));
    let answered = pass(input, &mut listener, &mut caller, &mut is_sound);
    assert_eq!(answered.ok().flatten(), is_sound.then_some(id));
}

/// Delivers one message in pieces, and clears `is_sound` if it has changed on the way.
fn pass(
    input: &mut Input,
    from: &mut Handshake,
    to: &mut Handshake,
    is_sound: &mut bool,
) -> Result<Option<u64>, Refusal> {
    let sent = std::mem::take(&mut from.unsent);
    assert!(sent.len().max(to.missing()) <= HANDSHAKE_MESSAGE_BYTES_MAX);
    let mut bytes = sent.clone();
    input.damage(&mut bytes);
    *is_sound &= bytes == sent;
    bytes
        .chunks(1 + input.below(HANDSHAKE_MESSAGE_BYTES_MAX))
        .try_fold(None, |_, piece| to.handle(piece))
}
