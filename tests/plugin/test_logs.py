"""Following a log through faults that the cluster tests cannot make. A script stands in for kubectl's streams."""

import subprocess

from rljob.plugin import logs
from rljob.plugin.kubectl import KubectlError


def lines(*stamped):
    return "".join(f"echo 2026-01-01T00:00:0{second}Z '{text}'; " for second, text in stamped)


class Cluster:
    """Each stream that is opened moves the job on to its next state."""

    def __init__(self, *turns):
        self.turns = list(turns)
        self.attempt = 1
        self.phase = "Running"
        self.outages = [False, True]

    def get(self, *arguments):
        if self.outages and self.outages.pop(0):
            raise KubectlError("connection refused")
        status = {"phase": self.phase, "observedGeneration": 1, "attempt": {"number": self.attempt}}
        return {"metadata": {"uid": "1", "generation": 1}, "status": status}

    def items(self, *arguments):
        return [
            {
                "metadata": {
                    "name": f"job-driver-{number}",
                    "labels": {"rljob.dev/attempt": str(number)},
                    "creationTimestamp": f"2026-01-01T00:00:0{number}Z",
                },
                "status": {"containerStatuses": [{"name": "main", "state": {"running": {}}}]},
            }
            for number in range(1, self.attempt + 1)
        ]

    def start(self, *arguments, **options):
        script, self.attempt, self.phase = self.turns.pop(0)
        return subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, **options)


def test_each_line_comes_once_through_an_outage_a_broken_stream_and_a_lost_node(monkeypatch, capfd):
    monkeypatch.setattr(logs, "POLL_SECONDS", 0)
    monkeypatch.setattr(logs, "SILENCE_SECONDS", 0.5)
    first = [("1.1", "one"), ("1.2", "same"), ("1.2", "same")]
    cluster = Cluster(
        (lines(*first) + "printf '2026-01-01T00:00:01.2Z sa'; exit 1", 1, "Running"),
        (lines(*first, ("1.2", "same"), ("1.15", "late"), ("2", "two")) + "exec sleep 600", 2, "Running"),
        (lines(("3", "three")), 2, "Complete"),
        (lines(("3", "three")), 2, "Complete"),
    )
    logs.JobLog(cluster, "job", None, None).print_all(follow=True)
    expected = ["==> job-driver-1 <==", "one", "same", "same", "same", "late", "two", "==> job-driver-2 <==", "three"]
    assert capfd.readouterr().out.splitlines() == expected


def test_pods_that_come_and_go_during_an_outage_are_not_passed_over(monkeypatch):
    cluster = Cluster((lines(("1", "one")) + "exit 1", 2, "Complete"))
    cluster.attempt = 2
    running, pending = cluster.items()
    listings = [[running, pending | {"status": {}}], []]
    cluster.items = lambda *_: listings.pop(0)
    said = []
    monkeypatch.setattr(logs, "POLL_SECONDS", 0)
    monkeypatch.setattr(logs.log, "warning", lambda text, *values: said.append(text % values))
    monkeypatch.setattr(logs.JobLog, "_stored", lambda *_: said.append("the run folder is read") or [])
    logs.JobLog(cluster, "job", None, None).print_all(follow=True)
    cut_off = "job-driver-1 was deleted while its log was cut off. Add --stored for the rest."
    assert said == [cut_off, "the run folder is read"]
