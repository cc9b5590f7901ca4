//! HPACK's Huffman code. h2 keeps its own decoder private.

use std::sync::LazyLock;

use super::effort::{BYTES_PER_TURN, Effort};

/// The length of each byte's code (RFC 7541, appendix B). The code is canonical, so that says it all:
/// codes count upwards by length, and then by byte.
const LENGTHS: [u8; 256] = [
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 30, 28, 28, 28,
    28, 28, 28, 28, 28, 28, 6, 10, 10, 12, 13, 6, 8, 11, 10, 10, 8, 11, 8, 6, 6, 6, 5, 5, 5, 6, 6, 6, 6, 6,
    6, 6, 7, 8, 15, 6, 12, 10, 13, 6, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 8, 7,
    8, 13, 19, 13, 14, 6, 15, 5, 6, 5, 6, 5, 6, 6, 6, 5, 7, 7, 6, 6, 6, 5, 6, 7, 6, 5, 5, 6, 7, 7, 7, 7, 7,
    15, 11, 14, 13, 28, 20, 22, 20, 20, 22, 22, 22, 23, 22, 23, 23, 23, 23, 23, 24, 23, 24, 24, 22, 23, 24,
    23, 23, 23, 23, 21, 22, 23, 22, 23, 23, 24, 22, 21, 20, 22, 22, 23, 23, 21, 23, 22, 22, 24, 21, 22, 23,
    23, 21, 21, 22, 21, 23, 22, 23, 23, 20, 22, 22, 22, 23, 22, 22, 23, 26, 26, 20, 19, 22, 23, 22, 25, 26,
    26, 26, 27, 27, 26, 24, 25, 19, 21, 26, 27, 27, 26, 27, 24, 21, 21, 26, 26, 28, 27, 27, 27, 20, 24, 20,
    21, 22, 21, 21, 23, 22, 22, 25, 25, 24, 24, 26, 23, 26, 27, 26, 26, 27, 27, 27, 27, 27, 28, 27, 27, 27,
    27, 27, 26,
];
const LONGEST: usize = 30;

/// For each length, the bytes that have it.
static BY_LENGTH: LazyLock<[Vec<u8>; LONGEST + 1]> = LazyLock::new(|| {
    let with =
        |length| (0..=u8::MAX).filter(|byte| usize::from(LENGTHS[usize::from(*byte)]) == length).collect();
    std::array::from_fn(with)
});

pub async fn decode(bytes: &[u8], effort: &mut Effort) -> Option<Vec<u8>> {
    let by_length = &*BY_LENGTH;
    let mut decoded = Vec::with_capacity(bytes.len() * 8 / 5);
    // `rank` is the code so far, less the first code of its length.
    let (mut length, mut rank) = (0, 0);
    for piece in bytes.chunks(BYTES_PER_TURN) {
        effort.spend(piece.len()).await;
        for bit in piece.iter().flat_map(|byte| (0..8).rev().map(move |at| usize::from(byte >> at & 1))) {
            (length, rank) = (length + 1, rank * 2 + bit);
            let candidates = by_length.get(length)?;
            match candidates.get(rank) {
                Some(byte) => {
                    decoded.push(*byte);
                    (length, rank) = (0, 0);
                }
                None => rank -= candidates.len(),
            }
        }
    }
    // What is left over is padding.
    (length < 8).then_some(decoded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn reads_the_example_of_the_standard() {
        let effort = &mut Effort::default();
        let coded = [0xf1, 0xe3, 0xc2, 0xe5, 0xf2, 0x3a, 0x6b, 0xa0, 0xab, 0x90, 0xf4, 0xff];
        assert_eq!(decode(&coded, effort).await.unwrap(), b"www.example.com");
        assert_eq!(decode(&[0xff; 4], effort).await, None);
    }
}
