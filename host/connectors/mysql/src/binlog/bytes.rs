//! A cursor over an event's bytes. Every read gives `None` past the end.

#[derive(Clone, Copy)]
pub(super) struct Bytes<'a>(pub(super) &'a [u8]);

impl<'a> Bytes<'a> {
    #[inline]
    pub(super) fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    #[inline]
    pub(super) fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// A little-endian integer of up to eight bytes.
    #[inline]
    pub(super) fn little(&mut self, length: usize) -> Option<u64> {
        Some(self.take(length)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    #[inline]
    pub(super) fn big(&mut self, length: usize) -> Option<u64> {
        Some(self.take(length)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// The protocol's length-encoded integer.
    pub(super) fn packed(&mut self) -> Option<usize> {
        let number = match self.byte()? {
            0xFC => self.little(2)?,
            0xFD => self.little(3)?,
            0xFE => self.little(8)?,
            byte => byte.into(),
        };
        number.try_into().ok()
    }

    /// Bytes after their length, which takes `width` bytes.
    #[inline]
    pub(super) fn prefixed(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.little(width)?;
        self.take(length.try_into().ok()?)
    }

    pub(super) fn packed_prefixed(&mut self) -> Option<&'a [u8]> {
        let length = self.packed()?;
        self.take(length)
    }
}

#[inline]
pub(super) fn bit(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}
