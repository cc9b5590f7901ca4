"""The same odd requests go to the kubelet and through hangup, and the answers must agree."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from support import odd
from support.direct import KUBELET_PORT, Caller, apiserver

# What Go's server says before the kubelet has seen the request.
MALFORMED = re.compile(rb"(400|431|501|505) [A-Z]|Unsupported transfer|request header \"|<h1>HTTP Error 431")

# Random IDs, and an error that recites the request's headers.
INCIDENTAL = re.compile(rb"[0-9a-f]{64}|(?<=/exec/)[\w-]{8}|http\.Header\{.*")


def breaks_http2(request):
    lengths = request.values(b"content-length")
    return request.form == "h2" and (
        not request.target.startswith((b"/", b"*"))
        or b"(" in request.method
        or request.host in (b"", b"a b", b"a%41", b"\xff")
        or len(set(lengths)) > 1
        or not all(length.isdigit() for length in lengths)
    )


# The differences that docs/serve.md lists. hangup refuses these, though the kubelet may not.
REFUSED = {
    "CONNECT": lambda request: request.method == b"CONNECT",
    "over 256 headers": lambda request: request.form != "h2" and len(request.fields) > 256,
    "invalid HTTP/2": breaks_http2,
    "an upgrade in HTTP/1.0": lambda request: request.version == b"HTTP/1.0" and request.values(b"upgrade"),
    "chunks in HTTP/1.0": lambda request: (
        request.version == b"HTTP/1.0" and request.values(b"transfer-encoding")
    ),
}
HTTP1_ONLY = (b"connection", b"host", b"keep-alive", b"te", b"upgrade")
# The kubelet refuses these as malformed, and hangup sends it the request that was meant.
MENDED = {
    "no Host": lambda request: request.host is None,
    "a blank line first": lambda request: request.before,
    "HTTP/1.1 headers in HTTP/2": lambda request: (
        request.form == "h2" and any(map(request.values, HTTP1_ONLY))
    ),
}


def is_malformed(request, answer):
    bodiless = request.method == b"HEAD" and answer.status in (400, 431, 501, 505)
    return answer.status == 0 or bodiless or (answer.status >= 400 and MALFORMED.match(answer.body))


def is_refusal(answer):
    return answer.status == 0 or answer.status >= 400


def is_spoilt_by_its_body(stock, ours):
    """The runtime takes the body for a frame and ends the session, or refuses before it has come."""
    raced = any(each.body.startswith(b"error sending request") for each in (stock, ours))
    return raced or (stock.status == ours.status == 101 and not stock.body)


def judge(request, stock, ours):
    """The name of the outcome, or None for a difference that is not listed."""
    if request.anonymous and request.target != b"*" and not is_refusal(ours) and ours.status < 300:
        return None
    if is_malformed(request, stock):
        if is_refusal(ours):
            return "refused by both"
        listed = MENDED
    elif len({replace(each, body=INCIDENTAL.sub(b"", each.body)) for each in (stock, ours)}) == 1:
        return "the same answer"
    elif request.form in ("websocket", "spdy") and request.body and is_spoilt_by_its_body(stock, ours):
        return "an upgrade with a body"
    else:
        listed = REFUSED if is_refusal(ours) else {}
    return next((name for name, applies in listed.items() if applies(request)), None)


def test_odd_requests_get_the_kubelets_answer(lab, serve, scale, report, pytestconfig):
    hangup, seed = serve(lab, redirect=False), pytestconfig.getoption("--parity-seed")

    def play(number):
        request = odd.generate(seed, number)
        caller = Caller() if request.anonymous else apiserver(lab)
        alpn = "h2" if request.form == "h2" else "http/1.1"
        stock, ours = (
            odd.send(request, caller.connect(lab, port, alpn)) for port in (KUBELET_PORT, hangup.port)
        )
        return number, request, stock, ours

    numbers = pytestconfig.getoption("--parity-case") or range(scale(400, 10_000))
    outcomes, faults = Counter(), []
    with ThreadPoolExecutor(4) as pool:
        for number, request, stock, ours in pool.map(play, numbers):
            if outcome := judge(request, stock, ours):
                outcomes[outcome] += 1
            else:
                faults.append(f"case {number}: {request}\n  stock {stock!s:.150}\n  ours  {ours!s:.150}")
    report(f"odd requests of seed {seed}: {dict(outcomes)}, and {len(faults)} unlisted differences")
    assert not faults, "\n".join(faults[:1000])
    assert outcomes["the same answer"] > len(numbers) / 2
    blamed = hangup.metrics().by("hangup_refusals_total", "cause")
    assert not [cause for cause in blamed if cause.startswith("kubelet")], "a request could raise an alert"


def test_an_upgrade_that_also_asks_to_close_gets_the_kubelets_refusal(lab, serve):
    hangup = serve(lab, redirect=False)
    fields = [
        (b"connection", b"Upgrade"),
        (b"upgrade", b"SPDY/3.1"),
        (b"x-stream-protocol-version", b"v4.channel.k8s.io"),
        (b"connection", b"close"),
    ]
    target = b"/exec/default/box/main?output=1&command=true"
    request = odd.Request("spdy", False, b"POST", target, fields=fields)
    for port in (KUBELET_PORT, hangup.port):
        assert odd.send(request, apiserver(lab).connect(lab, port, "http/1.1")).status == 400
