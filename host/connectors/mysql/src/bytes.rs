//! A cursor over the bytes of a packet or an event. Every read gives `None` past the end.

#[derive(Clone, Copy)]
pub(crate) struct Bytes<'a>(pub(crate) &'a [u8]);

impl<'a> Bytes<'a> {
    #[inline(always)]
    pub(crate) fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    #[inline(always)]
    pub(crate) fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    #[inline(always)]
    pub(crate) fn fixed<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    /// A little-endian integer of up to eight bytes.
    #[inline(always)]
    pub(crate) fn little(&mut self, length: usize) -> Option<u64> {
        Some(match *self.take(length)? {
            [a] => a.into(),
            [a, b] => u16::from_le_bytes([a, b]).into(),
            [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
            [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
            ref other => other.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)),
        })
    }

    #[inline(always)]
    pub(crate) fn big(&mut self, length: usize) -> Option<u64> {
        Some(self.take(length)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// The protocol's length-encoded integer.
    #[inline(always)]
    pub(crate) fn packed(&mut self) -> Option<usize> {
        let number = match self.byte()? {
            small @ ..=0xFA => small.into(),
            0xFC => self.little(2)?,
            0xFD => self.little(3)?,
            0xFE => self.little(8)?,
            _ => return None,
        };
        number.try_into().ok()
    }

    /// Bytes after their length, which takes `width` bytes.
    #[inline(always)]
    pub(crate) fn prefixed(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.little(width)?;
        self.take(length.try_into().ok()?)
    }

    #[inline(always)]
    pub(crate) fn packed_prefixed(&mut self) -> Option<&'a [u8]> {
        let length = self.packed()?;
        self.take(length)
    }
}

#[inline(always)]
pub(crate) fn bit(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}
