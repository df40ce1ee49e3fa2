//! The text of UUIDs and network addresses, which travel as text with a [`crate::Column::declared`] type.

use std::net::{IpAddr, Ipv4Addr};

/// As in `123e4567-e89b-12d3-a456-426655440000`.
pub fn uuid_text(bytes: [u8; 16]) -> String {
    let mut text = format!("{:032x}", u128::from_be_bytes(bytes));
    [20, 16, 12, 8].into_iter().for_each(|index| text.insert(index, '-'));
    text
}

/// As MariaDB prints it. Unlike RFC 5952, it shortens a single group of zeros too.
pub fn address_text(address: IpAddr) -> String {
    let IpAddr::V6(address) = address else { return address.to_string() };
    let (groups, [.., a, b, c, d]) = (address.segments(), address.octets());
    let zeros_at = |start: usize| groups[start..].iter().take_while(|group| **group == 0).count();
    let start = (0..groups.len()).rev().max_by_key(|&start| zeros_at(start)).unwrap_or_default();
    let joined = |groups: &[u16]| Vec::from_iter(groups.iter().map(|g| format!("{g:x}"))).join(":");
    match (start, zeros_at(start)) {
        (_, 0) => joined(&groups),
        (0, 6) => format!("::{}", Ipv4Addr::new(a, b, c, d)),
        (0, 5) if groups[5] == 0xFFFF => format!("::ffff:{}", Ipv4Addr::new(a, b, c, d)),
        (_, zeros) => format!("{}::{}", joined(&groups[..start]), joined(&groups[start + zeros..])),
    }
}
