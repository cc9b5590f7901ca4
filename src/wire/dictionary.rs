//! The zlib dictionary that the SPDY/3 specification fixes for header blocks.

use std::sync::LazyLock;

pub const ADLER32: u32 = 0xe3c6_a7c2;

/// Each of [`WORDS`] behind its length, then [`TAIL`].
pub static DICTIONARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = Vec::new();
    for word in WORDS.split('|') {
        bytes.extend((word.len() as u32).to_be_bytes());
        bytes.extend(word.bytes());
    }
    bytes.extend(TAIL.bytes());
    bytes
});

const WORDS: &str = "options|head|post|put|delete|trace|accept|accept-charset|accept-encoding|accept-language|a\
    ccept-ranges|age|allow|authorization|cache-control|connection|content-base|content-encodin\
    g|content-language|content-length|content-location|content-md5|content-range|content-type|\
    date|etag|expect|expires|from|host|if-match|if-modified-since|if-none-match|if-range|if-un\
    modified-since|last-modified|location|max-forwards|pragma|proxy-authenticate|proxy-authori\
    zation|range|referer|retry-after|server|te|trailer|transfer-encoding|upgrade|user-agent|va\
    ry|via|warning|www-authenticate|method|get|status|200 \
    OK|version|HTTP/1.1|url|public|set-cookie|keep-alive|origin";

const TAIL: &str = "100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505\
    203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request401 \
    Unauthorized403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented503 \
    Service UnavailableJan Feb Mar Apr May Jun Jul Aug Sept Oct Nov Dec 00:00:00 Mon, Tue, \
    Wed, Thu, Fri, Sat, Sun, GMTchunked,text/html,image/png,image/jpg,image/gif,application/xm\
    l,application/xhtml+xml,text/plain,text/javascript,publicprivatemax-age=gzip,deflate,sdchc\
    harset=utf-8charset=iso-8859-1,utf-,*,enq=0.";
