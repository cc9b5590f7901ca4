//! SPDY header blocks: one zlib stream for each direction of a connection.

use flate2::{Decompress, FlushDecompress};

use super::dictionary::{ADLER32, DICTIONARY};
use super::{Error, take_u32};

/// Real blocks inflate to under 200 bytes.
pub const MAX_BLOCK: usize = 64 << 10;
const MAX_HEADERS: u32 = 1000;

/// Inflates one direction's blocks, which must come in order. It weighs about 46 KiB.
pub struct Reader(Decompress);

impl Default for Reader {
    fn default() -> Self {
        Self(Decompress::new(true))
    }
}

impl Reader {
    pub fn read(&mut self, compressed: &[u8]) -> Result<Block, Error> {
        Block::check(self.inflate(compressed)?)
    }

    pub fn inflate(&mut self, mut compressed: &[u8]) -> Result<Vec<u8>, Error> {
        const CORRUPT: Error = Error::Malformed("a corrupt SPDY header block");
        let mut plain = Vec::new();
        let mut chunk = [0; 1024];
        loop {
            let (before_in, before_out) = (self.0.total_in(), self.0.total_out());
            let result = self.0.decompress(compressed, &mut chunk, FlushDecompress::Sync);
            let consumed = (self.0.total_in() - before_in) as usize;
            let produced = (self.0.total_out() - before_out) as usize;
            compressed = compressed.get(consumed..).ok_or(CORRUPT)?;
            if plain.len() + produced > MAX_BLOCK {
                return Err(Error::Oversized("SPDY headers that inflate to over 64 KiB"));
            }
            plain.extend_from_slice(&chunk[..produced]);
            match result {
                Err(error) if error.needs_dictionary().is_some() => {
                    self.0.set_dictionary(&DICTIONARY).map_err(|_| CORRUPT)?;
                }
                Err(_) => return Err(CORRUPT),
                Ok(_) if compressed.is_empty() && produced < chunk.len() => {
                    return Ok(plain);
                }
                Ok(_) if consumed + produced == 0 => return Err(CORRUPT),
                Ok(_) => {}
            }
        }
    }
}

/// An inflated block whose counts and lengths add up.
#[derive(Debug)]
pub struct Block(Vec<u8>);

impl Block {
    fn check(plain: Vec<u8>) -> Result<Self, Error> {
        let mut rest = &plain[..];
        let count = take_u32(&mut rest).ok_or(Error::Malformed("an empty SPDY header block"))?;
        if count > MAX_HEADERS {
            return Err(Error::Oversized("over 1000 SPDY headers"));
        }
        for _ in 0..count * 2 {
            take_field(&mut rest)?;
        }
        // A runtime would take what is left over for the count of the next block.
        if !rest.is_empty() {
            return Err(Error::Malformed("a SPDY header block with bytes left over"));
        }
        Ok(Self(plain))
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        let mut rest = &self.0[..];
        for _ in 0..take_u32(&mut rest)? {
            let (key, value) = (take_field(&mut rest).ok()?, take_field(&mut rest).ok()?);
            if key.eq_ignore_ascii_case(name.as_bytes()) {
                // NUL separates the values of a repeated header; Go takes the first.
                return value.split(|byte| *byte == 0).next();
            }
        }
        None
    }
}

fn take_field<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8], Error> {
    const SHORT: Error = Error::Malformed("a SPDY header block that ends early");
    let len = take_u32(rest).ok_or(SHORT)? as usize;
    if len > MAX_BLOCK {
        return Err(Error::Oversized("a SPDY header of over 64 KiB"));
    }
    rest.split_off(..len).ok_or(SHORT)
}

/// Writes one direction's blocks uncompressed, which saves a compressor's 371 KiB.
#[derive(Default)]
pub struct Writer {
    started: bool,
}

impl Writer {
    /// The headers must total under 64 KiB.
    pub fn write(&mut self, headers: &[(&str, &str)]) -> Vec<u8> {
        let mut plain = (headers.len() as u32).to_be_bytes().to_vec();
        for field in headers.iter().flat_map(|(name, value)| [name, value]) {
            plain.extend((field.len() as u32).to_be_bytes());
            plain.extend(field.bytes());
        }
        let mut out = Vec::new();
        if !std::mem::replace(&mut self.started, true) {
            out.extend([0x78, 0x20]);
            out.extend(ADLER32.to_be_bytes());
        }
        // Go hands over what it has inflated only at an empty stored block.
        for stored in [&plain[..], &[]] {
            let len = stored.len() as u16;
            out.push(0);
            out.extend(len.to_le_bytes());
            out.extend((!len).to_le_bytes());
            out.extend_from_slice(stored);
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use flate2::{Compress, Compression, FlushCompress};

    use super::*;

    fn deflate(plain: &[u8]) -> Vec<u8> {
        let mut deflater = Compress::new(Compression::best(), true);
        assert_eq!(deflater.set_dictionary(&DICTIONARY).unwrap(), ADLER32);
        let mut out = Vec::with_capacity(64 << 10);
        deflater.compress_vec(plain, &mut out, FlushCompress::Sync).unwrap();
        out
    }

    #[test]
    fn reads_a_compressed_block() {
        let block =
            Reader::default().read(&deflate(b"\0\0\0\x01\0\0\0\x0astreamtype\0\0\0\x07error\0x")).unwrap();
        assert_eq!(block.get("streamType"), Some(&b"error"[..]));
    }

    #[test]
    fn reads_successive_blocks_of_one_stream() {
        let (mut writer, mut reader) = (Writer::default(), Reader::default());
        for value in ["error", "stdin", &"x".repeat(5000)] {
            let block = reader.read(&writer.write(&[("port", "80"), ("streamtype", value)])).unwrap();
            assert_eq!(block.get("streamtype"), Some(value.as_bytes()));
            assert_eq!(block.get("absent"), None);
        }
    }

    #[test]
    fn refuses_bombs_and_absurd_counts() {
        for plain in [&vec![0; 8 << 20][..], b"\xff\xff\xff\xff", b"\0\0\0\x01\x7f\xff\xff\xff"] {
            assert!(matches!(Reader::default().read(&deflate(plain)), Err(Error::Oversized(_))));
        }
    }
}
