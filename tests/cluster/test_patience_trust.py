"""Whatever is done to the client CA file, each caller gets the kubelet's own answer."""

import base64
import ctypes
import os
import random
import select
import textwrap

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding

from support import concurrently, direct
from support.direct import KUBELET_PORT, Caller
from support.pki import CA, CLIENT_AUTH, issue, key_usage

IN_CLOSE_NOWRITE = 0x10
UNSURE = "only some kubelets load"


def block(der, label="CERTIFICATE"):
    body = "\n".join(textwrap.wrap(base64.b64encode(der).decode(), 64))
    return f"-----BEGIN {label}-----\n{body}\n-----END {label}-----\n".encode()


def commented_out(der):
    first, *body, last = block(der).splitlines(keepends=True)
    return first + b"".join(b"# " + line for line in body) + last


def damaged(choose, der):
    """The block of one certificate, after something that an editor, a script or a disk might do."""
    text = block(der)
    lines = text.splitlines(keepends=True)
    at, row, byte = choose.randrange(len(text)), choose.randrange(len(lines)), choose.randrange(len(der))
    edge = choose.choice([0, len(lines) - 1, row])
    junk = choose.choice([b" ", b"\t", b"\r", b"\n", b"#", b"=", b"\0", b"\xff", b"\f", b"A", b"-"])
    flipped = block(der[:byte] + bytes([der[byte] ^ 1 << choose.randrange(8)]) + der[byte + 1 :])

    def with_line(index, line):
        return b"".join([*lines[:index], line, *lines[index + 1 :]])

    return choose.choice(
        [
            *[flipped] * 6,
            commented_out(der),
            with_line(edge, b""),
            with_line(edge, lines[edge] * 2),
            with_line(edge, junk + lines[edge]),
            with_line(edge, lines[edge][:-1] + junk + b"\n"),
            with_line(0, lines[0] + b"Comment: old\n\n"),
            text[:at],
            text[:at] + b"\n",
            text[:at] + junk + text[at:],
            text[:at] + junk + text[at + 1 :],
            text[:-1],
            text.replace(b"\n", choose.choice([b"\r\n", b"\r", b" \n", b"\n\n", b"\r\r\n", b"\n  "])),
            text.replace(b"=", b""),
            b"\xef\xbb\xbf" + text,
            lines[0] + lines[-1],
            block(der, choose.choice(["TRUSTED CERTIFICATE", "X509 CERTIFICATE", "certificate"])),
            block(der + b"\0"),
        ]
    )


def edit(choose, ders):
    chosen = choose.sample(ders, choose.randint(1, len(ders)))
    hit = choose.choice(chosen)
    return b"".join(damaged(choose, it) if it == hit or choose.random() < 0.1 else block(it) for it in chosen)


def replace(path, text):
    """Returns once the file's one reader has read it twice, and so has acted on the first reading."""
    (draft := path.with_suffix(".draft")).write_bytes(text)
    libc = ctypes.CDLL(None)
    watch = libc.inotify_init()
    try:
        assert libc.inotify_add_watch(watch, bytes(draft), IN_CLOSE_NOWRITE) >= 0
        draft.rename(path)
        for _ in range(2):
            os.utime(path)
            assert select.select([watch], [], [], 90)[0], f"nobody reads {path}"
            os.read(watch, 4096)
    finally:
        os.close(watch)


def test_each_caller_gets_the_kubelets_answer_after_any_edit(lab, serve, tmp_path, scale, report):
    """hangup reads its file once a second, so several hangups share the edits that the kubelet has judged."""
    usage = [CA, key_usage("digital_signature", "key_cert_sign")]
    names = [x509.SubjectAlternativeName([x509.DNSName("kubernetes")]), x509.SubjectKeyIdentifier(b"1" * 20)]
    cas = [
        issue(None, "CN=rsa", names, critical=usage, key=rsa.generate_private_key(65537, 2048)),
        issue(None, "CN=p256,O=lab,C=SE", [CLIENT_AUTH], critical=usage),
        issue(None, "CN=p384", [CA], key=ec.generate_private_key(ec.SECP384R1())),
        issue(None, "CN=ed25519", [CA], key=ed25519.Ed25519PrivateKey.generate()),
    ]
    callers = [
        Caller(issue(ca, "CN=user,O=system:masters").save(tmp_path / f"user-{number}"))
        for number, ca in enumerate(cas)
    ]
    ders, choose = [ca.chain[0].public_bytes(Encoding.DER) for ca in cas], random.Random(1)
    start = block(ders[0]) + block(ders[1])
    runs = [[edit(choose, ders) for _ in range(scale(3, 25))] for _ in range(scale(4, 20))]
    runs[0][0] = commented_out(ders[0]) + block(ders[1]) + block(ders[2])

    def admitted(port):
        def status(caller):
            with caller.connect(lab, port) as stream:
                return direct.Http1(stream).request("/healthz")[0]

        return [{200: True, 401: False}[status(caller)] for caller in callers]

    def judged(text):
        replace(bundle, text)
        return admitted(KUBELET_PORT)

    bundle = lab.pki / "kubelet-client-cas.crt"
    original = bundle.read_bytes()
    try:
        verdicts = [[judged(text) for text in [start, *run]][1:] for run in runs]
    finally:
        replace(bundle, original)
    assert verdicts[0][0] == [False, True, True, False]

    def started(number):
        (path := tmp_path / f"cas-{number}.crt").write_bytes(start)
        return path, serve(lab, f"--client-ca={path}", redirect=False)

    def replay(number):
        """Yields how each edit ended."""
        (path, hangup), unsure = hangups[number], False
        for text, kubelet in zip(runs[number], verdicts[number], strict=True):
            logged = len(hangup.log())
            replace(path, text)
            news, ours = hangup.log()[logged:], admitted(hangup.port)
            unsure = UNSURE in news or (unsure and "reloaded" not in news)
            fewer = all(mine <= its for mine, its in zip(ours, kubelet, strict=True))
            if ours == kubelet:
                yield "same"
            else:
                yield "fewer" if unsure and fewer else f"the kubelet: {kubelet}, hangup: {ours}, for {text!r}"

    hangups = [started(number) for number in range(len(runs))]
    ends = [end for run in concurrently(lambda it: list(replay(it)), range(len(runs))) for end in run]
    assert not (wrong := [end for end in ends if end not in ("same", "fewer")]), "\n".join(wrong)
    report(
        f"trust: {ends.count('same')} of {len(ends)} edits of the CA file give each caller the kubelet's "
        f"answer; after {ends.count('fewer')}, on which releases of Go differ, hangup admits fewer"
    )
