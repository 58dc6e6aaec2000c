//! Finds out whether an HTTP request bears an IMDS token. Only that answer leaves the kernel.

const HEADER: &[u8; 24] = b"x-aws-ec2-metadata-token";
/// Each of the header's first 16 pairs of letters is unlike the others, so one pair in every 16 bytes tells
/// where it would start. Testing every byte would give the verifier sixteen times the work.
const STRIDE: u32 = 16;
/// How far into a segment the header is looked for.
pub const REACH: u32 = 4096;
const LOWER_CASE: u8 = 0x20;

const fn slot([first, second]: [u8; 2]) -> usize {
    (first | LOWER_CASE).wrapping_mul(7).wrapping_add(second | LOWER_CASE) as usize
}

/// By [`slot`]: how far into the header that pair stands.
static DEPTHS: [u8; 256] = {
    let (mut depths, mut depth) = ([0; 256], 1);
    while depth < STRIDE as usize {
        let own = slot([HEADER[depth], HEADER[depth + 1]]);
        assert!(depths[own] == 0 && own != slot([HEADER[0], HEADER[1]]));
        depths[own] = depth as u8;
        depth += 1;
    }
    depths
};

/// `pair` and `line` read from the request at an offset, and give `None` past its end.
#[inline(always)]
pub fn is_borne(pair: impl Fn(u32) -> Option<[u8; 2]>, line: impl Fn(u32) -> Option<[u32; 7]>) -> bool {
    let wanted: [u32; 6] = const { bytemuck::must_cast(*HEADER) };
    for step in 0..REACH / STRIDE {
        let Some(letters) = pair(step * STRIDE) else { break };
        let Some(words) = line((step * STRIDE).wrapping_sub(DEPTHS[slot(letters)].into())) else { continue };
        let differs = |index: usize| (words[index] | u32::from_ne_bytes([LOWER_CASE; 4])) ^ wanted[index];
        if differs(0) | differs(1) | differs(2) | differs(3) | differs(4) | differs(5) == 0 {
            // A script whose token request failed sends the header with no value.
            return !matches!(words[6].to_ne_bytes(), [b':', b'\r', ..] | [b':', b' ', b'\r', _])
                && words[6].to_ne_bytes()[0] == b':';
        }
    }
    false
}
