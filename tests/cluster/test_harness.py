"""The measuring tools see what they should on a stock cluster."""

from support import LeakMeter


def test_the_meter_counts_two_fds_for_each_session(lab):
    meter = LeakMeter(lab)
    clients = [lab.start_kubectl("exec", "box", "--", "sleep", 60, protocol=p) for p in ("spdy", "websocket")]
    meter.wait_for(4)
    for client in clients:
        client.kill()
    meter.wait_for(0)
