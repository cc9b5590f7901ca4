//! Tells whether Go's `x509.ParseCertificate` takes a certificate.
//!
//! One certificate that Go refuses makes the kubelet refuse its whole client CA file. Our own parser is stricter
//! in some places and laxer in others, so it cannot tell. Like Go, this walk ignores what follows the last field
//! that it wants of a sequence.

use std::cell::Cell;

use aws_lc_rs::signature::{self, ParsedPublicKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GoParse {
    Accepts,
    /// Releases of Go differ, or the certificate is too unusual for this walk.
    Unknown,
    Refuses,
}

const BOOLEAN: u8 = 0x01;
const INTEGER: u8 = 0x02;
const BITS: u8 = 0x03;
const OCTETS: u8 = 0x04;
const NULL: u8 = 0x05;
const OID: u8 = 0x06;
const UTC_TIME: u8 = 0x17;
const GENERALIZED_TIME: u8 = 0x18;
const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
const EMAIL: u8 = 0x81;
const DNS_NAME: u8 = 0x82;
const URI: u8 = 0x86;
const IP_ADDRESS: u8 = 0x87;

const RSA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01";
const DSA: &[u8] = b"\x2a\x86\x48\xce\x38\x04\x01";
const ECDSA: &[u8] = b"\x2a\x86\x48\xce\x3d\x02\x01";
const ED25519: &[u8] = b"\x2b\x65\x70";
const P224: &[u8] = b"\x2b\x81\x04\x00\x21";
const P256: &[u8] = b"\x2a\x86\x48\xce\x3d\x03\x01\x07";
const P384: &[u8] = b"\x2b\x81\x04\x00\x22";
const P521: &[u8] = b"\x2b\x81\x04\x00\x23";

const SUBJECT_KEY_ID: &[u8] = b"\x55\x1d\x0e";
const KEY_USAGE: &[u8] = b"\x55\x1d\x0f";
const ALTERNATIVE_NAMES: &[u8] = b"\x55\x1d\x11";
const BASIC_CONSTRAINTS: &[u8] = b"\x55\x1d\x13";
const NAME_CONSTRAINTS: &[u8] = b"\x55\x1d\x1e";
const CRL_POINTS: &[u8] = b"\x55\x1d\x1f";
const POLICIES: &[u8] = b"\x55\x1d\x20";
const POLICY_MAPPINGS: &[u8] = b"\x55\x1d\x21";
const AUTHORITY_KEY_ID: &[u8] = b"\x55\x1d\x23";
const POLICY_CONSTRAINTS: &[u8] = b"\x55\x1d\x24";
const EXTENDED_KEY_USAGE: &[u8] = b"\x55\x1d\x25";
const INHIBIT_ANY_POLICY: &[u8] = b"\x55\x1d\x36";
const AUTHORITY_ACCESS: &[u8] = b"\x2b\x06\x01\x05\x05\x07\x01\x01";

pub fn judge(der: &[u8]) -> GoParse {
    let walk = CertificateWalk::default();
    match walk.certificate(DerCursor(der)) {
        None => GoParse::Refuses,
        Some(()) if walk.unsure.get() => GoParse::Unknown,
        Some(()) => GoParse::Accepts,
    }
}

/// Each step returns `None` where every release of Go fails.
#[derive(Default)]
struct CertificateWalk {
    unsure: Cell<bool>,
}

impl CertificateWalk {
    fn unsure_if(&self, condition: bool) -> Option<()> {
        self.unsure.set(self.unsure.get() || condition);
        Some(())
    }

    fn certificate(&self, mut all: DerCursor<'_>) -> Option<()> {
        let mut outer = all.take(SEQUENCE)?;
        let mut fields = outer.take(SEQUENCE)?;
        let version = fields.optional(0xa0)?.map_or(Some(&[0][..]), |mut it| it.integer())?;
        need(all.0.is_empty() && matches!(version, [0..=2]))?;
        // Go has refused a negative serial number since 1.23.
        self.unsure_if(fields.integer()?[0] >= 0x80)?;
        let signed_with = fields.take(SEQUENCE)?;
        need(signed_with.0 == outer.take(SEQUENCE)?.0)?;
        signed_with.algorithm()?;
        outer.bits()?;
        self.name(fields.take(SEQUENCE)?)?;
        let mut validity = fields.take(SEQUENCE)?;
        self.time(validity.any()?)?;
        self.time(validity.any()?)?;
        self.name(fields.take(SEQUENCE)?)?;
        self.key(fields.take(SEQUENCE)?)?;
        if version != [0] {
            fields.optional(0x81)?;
            fields.optional(0x82)?;
        }
        let extensions = if version == [2] { fields.optional(0xa3)? } else { None };
        let Some(mut extensions) = extensions else { return Some(()) };
        let mut seen = std::collections::HashSet::new();
        extensions.take(SEQUENCE)?.each(|list| {
            let mut extension = list.take(SEQUENCE)?;
            let (id, critical) = (extension.oid()?, extension.flag()?);
            need(seen.insert(id))?;
            self.unsure_if(critical && [SUBJECT_KEY_ID, AUTHORITY_KEY_ID, AUTHORITY_ACCESS].contains(&id))?;
            self.extension(id, extension.take(OCTETS)?)
        })
    }

    fn name(&self, name: DerCursor<'_>) -> Option<()> {
        let printable = |byte: &u8| byte.is_ascii_alphanumeric() || b" '()+,-./:=?*&".contains(byte);
        name.each(|name| {
            name.take(SET)?.each(|set| {
                let mut attribute = set.take(SEQUENCE)?;
                attribute.oid()?;
                match attribute.any()? {
                    (0x0c, utf8) => need(str::from_utf8(utf8).is_ok()),
                    (0x12, digits) => need(digits.iter().all(|byte| matches!(byte, b'0'..=b'9' | b' '))),
                    (0x13, text) => need(text.iter().all(printable)),
                    (0x14, _latin1) => Some(()),
                    (0x16, ascii) => need(ascii.is_ascii()),
                    (0x1e, ucs2) => {
                        self.unsure_if(ucs2.iter().step_by(2).any(|high| *high >= 0xd8))?;
                        need(ucs2.len() % 2 == 0)
                    }
                    (_, _) => self.unsure_if(true),
                }
            })
        })
    }

    fn time(&self, (tag, text): (u8, &[u8])) -> Option<()> {
        let Some(digits) = text.strip_suffix(b"Z") else {
            let has_offset = matches!(text, [.., b'+' | b'-', _, _, _, _]);
            return need(has_offset).and_then(|()| self.unsure_if(true));
        };
        need(digits.iter().all(u8::is_ascii_digit) && digits.len() % 2 == 0)?;
        let pairs: Vec<_> = digits.chunks(2).map(|it| ((it[0] - b'0') * 10 + (it[1] - b'0')) as i8).collect();
        // The century of a two-digit year does not change which days exist.
        let (century, [year, month, day, hour, minute, second]) = match (tag, &pairs[..]) {
            (UTC_TIME, &[year, month, day, hour, minute]) => (20, [year, month, day, hour, minute, 0]),
            (UTC_TIME, all) => (20, all.try_into().ok()?),
            (GENERALIZED_TIME, [century, rest @ ..]) => (*century, rest.try_into().ok()?),
            (_, _) => return None,
        };
        let year = i16::from(century) * 100 + i16::from(year);
        need(jiff::civil::DateTime::new(year, month, day, hour, minute, second, 0).is_ok())
    }

    fn key(&self, mut info: DerCursor<'_>) -> Option<()> {
        let (algorithm, (unused_bits, key)) = (info.take(SEQUENCE)?.algorithm()?, info.bits()?);
        let positive = |number: &[u8]| number[0] < 0x80 && number != [0];
        let point = |curve: &'static signature::EcdsaVerificationAlgorithm| {
            need(key.first() == Some(&4) && ParsedPublicKey::new(curve, key).is_ok())
        };
        match algorithm {
            (RSA | ECDSA | ED25519, _) if unused_bits != 0 => self.unsure_if(true),
            (RSA, Some((NULL, []))) => {
                let mut numbers = DerCursor(key).take(SEQUENCE)?;
                let (modulus, exponent) = (numbers.integer()?, numbers.integer()?);
                need(positive(modulus) && positive(exponent) && exponent.len() <= 8)
            }
            (ECDSA, Some((OID, P256))) => point(&signature::ECDSA_P256_SHA256_ASN1),
            (ECDSA, Some((OID, P384))) => point(&signature::ECDSA_P384_SHA384_ASN1),
            (ECDSA, Some((OID, P521))) => point(&signature::ECDSA_P521_SHA512_ASN1),
            (ECDSA, Some((OID, P224))) | (DSA, _) => self.unsure_if(true),
            (ED25519, None) => need(key.len() == 32),
            (RSA | ECDSA | ED25519, _) => None,
            (_, _) => Some(()),
        }
    }

    fn extension(&self, id: &[u8], mut value: DerCursor<'_>) -> Option<()> {
        match id {
            SUBJECT_KEY_ID => value.take(OCTETS).map(drop),
            AUTHORITY_KEY_ID => value.take(SEQUENCE)?.optional(0x80).map(drop),
            KEY_USAGE => value.bits().map(drop),
            EXTENDED_KEY_USAGE => value.take(SEQUENCE)?.each(|usages| usages.oid().map(drop)),
            BASIC_CONSTRAINTS => {
                let mut fields = value.take(SEQUENCE)?;
                fields.flag()?;
                let depth = if fields.0.first() == Some(&INTEGER) { fields.integer()? } else { &[0] };
                self.unsure_if(depth[0] >= 0x80 || depth.len() > 4)
            }
            ALTERNATIVE_NAMES => value.take(SEQUENCE)?.each(|names| match names.any()? {
                (EMAIL | DNS_NAME, name) => need(name.is_ascii()),
                (IP_ADDRESS, address) => need(matches!(address.len(), 4 | 16)),
                (URI, uri) => self.unsure_if(!is_plain_uri(uri)),
                (_, _) => Some(()),
            }),
            _ => self.unsure_if(rare_extension(id, value).is_none()),
        }
    }
}

/// Passes only forms that every release of Go takes, since releases differ on the others.
fn rare_extension(id: &[u8], mut value: DerCursor<'_>) -> Option<()> {
    let small = |number: DerCursor<'_>| need(matches!(number.0, [0..0x80]));
    match id {
        NAME_CONSTRAINTS => {
            let mut lists = value.take(SEQUENCE)?;
            let both = [lists.optional(0xa0)?, lists.optional(0xa1)?];
            let mut both = both.into_iter().flatten().filter(|list| !list.0.is_empty()).peekable();
            need(value.0.is_empty() && lists.0.is_empty() && both.peek().is_some())?;
            both.try_for_each(|list| list.each(|list| need(is_plain_constraint(list.take(SEQUENCE)?.any()?))))
        }
        CRL_POINTS => value.take(SEQUENCE)?.each(|points| match points.take(SEQUENCE)?.optional(0xa0)? {
            Some(mut name) => name.take(0xa0)?.each(|names| names.any().map(drop)),
            None => Some(()),
        }),
        AUTHORITY_ACCESS => value.take(SEQUENCE)?.each(|list| {
            let mut access = list.take(SEQUENCE)?;
            access.oid().and(access.any()).map(drop)
        }),
        POLICIES => {
            let mut seen = std::collections::HashSet::new();
            value.take(SEQUENCE)?.each(|list| need(seen.insert(list.take(SEQUENCE)?.oid()?)))
        }
        POLICY_MAPPINGS => value.take(SEQUENCE)?.each(|list| {
            let mut pair = list.take(SEQUENCE)?;
            pair.oid().and(pair.oid()).map(drop)
        }),
        POLICY_CONSTRAINTS => value.take(SEQUENCE)?.each(|limits| small(DerCursor(limits.any()?.1))),
        INHIBIT_ANY_POLICY => small(value.take(INTEGER)?),
        _ => Some(()),
    }
}

fn is_plain_constraint((tag, value): (u8, &[u8])) -> bool {
    let domain = value.is_empty() || is_plain_host(value.strip_prefix(b".").unwrap_or(value));
    match tag {
        DNS_NAME | EMAIL => domain,
        URI => domain && value.last().is_none_or(u8::is_ascii_alphabetic),
        IP_ADDRESS => {
            let mask = value[value.len() / 2..].iter();
            let bits = mask.flat_map(|byte| (0..8).map(move |bit| (byte << bit) & 0x80 == 0));
            matches!(value.len(), 8 | 32) && bits.is_sorted()
        }
        _ => true,
    }
}

fn is_plain_uri(uri: &[u8]) -> bool {
    let mut parts = uri.split(|byte| *byte == b'/');
    let scheme = parts.next().and_then(|first| first.strip_suffix(b":"));
    scheme.is_some_and(|scheme| !scheme.is_empty() && scheme.iter().all(u8::is_ascii_alphabetic))
        && parts.next().is_some_and(<[u8]>::is_empty)
        && parts.next().is_some_and(is_plain_host)
        && parts.all(|part| part.is_empty() || is_plain_host(part))
}

fn is_plain_host(name: &[u8]) -> bool {
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
    name.split(|byte| *byte == b'.').all(|label| !label.is_empty() && label.iter().all(plain))
}

fn need(condition: bool) -> Option<()> {
    condition.then_some(())
}

/// A tag and its contents.
type DerElement<'a> = (u8, &'a [u8]);

/// What is left to read of some DER.
#[derive(Clone, Copy)]
struct DerCursor<'a>(&'a [u8]);

impl<'a> DerCursor<'a> {
    /// The tag must be one byte, and the length in its shortest form.
    fn any(&mut self) -> Option<DerElement<'a>> {
        let (&[tag, first], rest) = self.0.split_first_chunk()?;
        let (len, rest) = match first {
            0..=0x7f => (usize::from(first), rest),
            0x81..=0x84 => {
                let (bytes, rest) = rest.split_at_checked(usize::from(first - 0x80))?;
                let len = bytes.iter().fold(0, |len, byte| len << 8 | usize::from(*byte));
                (need(bytes[0] != 0 && len >= 0x80).map(|()| len)?, rest)
            }
            _ => return None,
        };
        let (contents, rest) = rest.split_at_checked(len)?;
        self.0 = rest;
        (tag & 0x1f != 0x1f).then_some((tag, contents))
    }

    fn take(&mut self, wanted: u8) -> Option<Self> {
        self.any().filter(|(tag, _)| *tag == wanted).map(|(_, contents)| Self(contents))
    }

    fn optional(&mut self, tag: u8) -> Option<Option<Self>> {
        if self.0.first() == Some(&tag) { self.take(tag).map(Some) } else { Some(None) }
    }

    fn each(mut self, mut read: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        while !self.0.is_empty() {
            read(&mut self)?;
        }
        Some(())
    }

    /// A boolean that is false when absent.
    fn flag(&mut self) -> Option<bool> {
        let value = self.optional(BOOLEAN)?.map_or(&[0][..], |it| it.0);
        matches!(value, [0 | 0xff]).then(|| value != [0])
    }

    /// Never empty.
    fn integer(&mut self) -> Option<&'a [u8]> {
        Some(self.take(INTEGER)?.0)
            .filter(|it| !matches!(it, [] | [0, 0..0x80, ..] | [0xff, 0x80..=0xff, ..]))
    }

    /// How many of the last byte's bits are unused, and the bytes.
    fn bits(&mut self) -> Option<(u8, &'a [u8])> {
        let (&unused, bytes) = self.take(BITS)?.0.split_first()?;
        let zeros = bytes.last().map_or(0, |last| last.trailing_zeros().min(7));
        (u32::from(unused) <= zeros).then_some((unused, bytes))
    }

    /// Each number in it must be in its shortest form, and fit 31 bits.
    fn oid(&mut self) -> Option<&'a [u8]> {
        let oid = self.take(OID)?.0;
        let fits = |number: &[u8]| number[0] != 0x80 && (number.len(), number[0]) < (5, 0x88);
        (*oid.last()? < 0x80 && oid.split_inclusive(|byte| *byte < 0x80).all(fits)).then_some(oid)
    }

    /// An algorithm's OID and its parameters.
    fn algorithm(mut self) -> Option<(&'a [u8], Option<DerElement<'a>>)> {
        Some((self.oid()?, if self.0.is_empty() { None } else { Some(self.any()?) }))
    }
}
