"""`python_exec.py [--v4] [-i] POD COMMAND...` runs a command with the official Python client.

Exits with the code that the library reports, or 200 when it reports none.
"""

import argparse
import os
import sys
import threading
import traceback
from typing import Any

from kubernetes import client, config
from kubernetes.stream import stream

NO_EXIT_CODE = 200


def send_stdin(session: Any) -> None:
    while chunk := os.read(0, 32 * 1024):
        session.write_stdin(chunk)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--v4", action="store_true", help="offer v4 only, which no apiserver translates")
    parser.add_argument("-i", dest="stdin", action="store_true")
    parser.add_argument("pod")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()

    config.load_kube_config()
    api = client.ApiClient()
    if arguments.v4:
        api.set_default_header("sec-websocket-protocol", "v4.channel.k8s.io")
    session = stream(
        client.CoreV1Api(api).connect_get_namespaced_pod_exec,
        arguments.pod,
        "default",
        command=arguments.command,
        stdin=arguments.stdin,
        stdout=True,
        stderr=True,
        binary=True,
        _preload_content=False,
    )
    if arguments.stdin:
        threading.Thread(target=send_stdin, args=[session], daemon=True).start()

    try:
        while True:
            still_open = session.is_open()
            try:
                session.update(timeout=1)
            except OSError:  # its answer to a Close can fail, with the status already read
                session.close()
            for read, sink in ((session.read_stdout, sys.stdout), (session.read_stderr, sys.stderr)):
                sink.buffer.write(read(timeout=0) or b"")
                sink.buffer.flush()
            if not still_open:
                return int(session.returncode)
    except Exception:
        traceback.print_exc()
        return NO_EXIT_CODE


if __name__ == "__main__":
    sys.exit(main())
