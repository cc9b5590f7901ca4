"""`python_terminal.py POD [COMMAND...]` uses a terminal with the official Python client, and ends stdin.

It first sends its own stdin there. With no command it attaches. Exits with the code that the library reports.
"""

import sys

from kubernetes import client, config
from kubernetes.stream import stream

STDIN_CHANNEL = 0


def main() -> int:
    pod, *command = sys.argv[1:]
    config.load_kube_config()
    api = client.CoreV1Api()
    options = {"stdin": True, "stdout": True, "tty": True, "binary": True, "_preload_content": False}
    if command:
        session = stream(api.connect_get_namespaced_pod_exec, pod, "default", command=command, **options)
    else:
        session = stream(api.connect_get_namespaced_pod_attach, pod, "default", **options)
    session.write_stdin(sys.stdin.buffer.read())
    session.close_channel(STDIN_CHANNEL)
    while True:
        still_open = session.is_open()
        try:
            session.update(timeout=1)
        except OSError:  # its answer to a Close can fail, with the status already read
            session.close()
        sys.stdout.buffer.write(session.read_stdout(timeout=0) or b"")
        sys.stdout.buffer.flush()
        if not still_open:
            return int(session.returncode)


if __name__ == "__main__":
    sys.exit(main())
