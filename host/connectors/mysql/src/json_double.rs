//! How MySQL prints a double inside a JSON document.

/// `None` for a value that is not finite.
pub(crate) fn print(value: f64) -> Option<String> {
    let shortest = format!("{:e}", value.abs());
    let places = shortest.find('e')?.saturating_sub(2);
    // Of two shortest forms that are equally near, Rust takes the higher and the server the even.
    let even = format!("{:.places$e}", value.abs());
    let scientific = if even.parse() == Ok(value.abs()) { even } else { shortest };
    let (mantissa, exponent) = scientific.split_once('e')?;
    let (digits, point) = (mantissa.replace('.', ""), exponent.parse::<isize>().ok()? + 1);
    let text = match point {
        -14..=0 => format!("0.{}{digits}", "0".repeat(point.unsigned_abs())),
        1.. if digits.len() > point as usize => {
            format!("{}.{}", &digits[..point as usize], &digits[point as usize..])
        }
        1..=15 => format!("{digits:0<0$}.0", point as usize),
        _ => scientific,
    };
    Some(if value.is_sign_negative() { format!("-{text}") } else { text })
}
