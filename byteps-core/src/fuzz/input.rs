//! A fuzzer's bytes, read as a series of choices. After their end come zeros.

pub(super) struct FuzzInput<'a>(pub &'a [u8]);

impl<'a> FuzzInput<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the next `len` bytes, or fewer at the end of the input.
    pub fn bytes(&mut self, len: usize) -> &'a [u8] {
        self.0.split_off(..len.min(self.0.len())).unwrap_or_default()
    }

    /// Takes one byte as a length, and then that many bytes.
    pub fn run(&mut self) -> &'a [u8] {
        let len = self.byte().into();
        self.bytes(len)
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        let bytes = self.bytes(N);
        std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
    }

    pub fn byte(&mut self) -> u8 {
        u8::from_le_bytes(self.array())
    }

    pub fn word(&mut self) -> u64 {
        u64::from_le_bytes(self.array())
    }

    /// Chooses a number below `end`, which must be from 1 to 65,536.
    pub fn below(&mut self, end: usize) -> usize {
        let number = if end <= 256 { self.byte().into() } else { u16::from_le_bytes(self.array()) };
        usize::from(number) % end
    }

    /// Returns true for one in `count` inputs, and false at the end of the input.
    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Fills `room` with a short pattern, so that a short input can fill a large payload.
    pub fn fill(&mut self, room: &mut [u8]) {
        let len = self.below(33);
        repeat(self.bytes(len), room);
    }

    /// Sometimes replaces a few bytes.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        while !bytes.is_empty() && self.one_in(8) {
            bytes[self.below(bytes.len().min(1 << 16))] = self.byte();
        }
    }
}

/// Fills `room` with copies of `pattern`, or with zeros if that is empty.
pub(super) fn repeat(pattern: &[u8], room: &mut [u8]) {
    let pattern = if pattern.is_empty() { &[0] } else { pattern };
    let mut filled = pattern.len().min(room.len());
    room[..filled].copy_from_slice(&pattern[..filled]);
    while filled < room.len() {
        let more = filled.min(room.len() - filled);
        room.copy_within(..more, filled);
        filled += more;
    }
}
