"""Every alert, firing and not firing, under `promtool test rules`."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

RULES = Path(__file__).parents[2] / "charts/rljob/files/alerts.yaml"
ALERTS = [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]
MINUTES = 120  # of every case. A series has a value for each minute, and `a+bxN` counts from a in steps of b.
NOW = "0+60x120"

# A job that is well: a step of a minute, a fresh checkpoint, and both sides busy.
WELL = {
    "up": 1,
    'rljob_stage{stage="Training"}': 1,
    "rljob_step_timestamp_seconds": NOW,
    "rljob_progress_timestamp_seconds": NOW,
    "rljob_time_step_seconds": 60,
    "rljob_checkpoint_step": "0+1x120",
    "rljob_job_restarts": 7,
    "rljob_job_recoveries": 4,
    "rljob_step_duration_seconds_sum": NOW,
    "rljob_checkpoint_timestamp_seconds": NOW,
    "rljob_checkpoint_interval_seconds": 900,
    'rljob_tries_total{outcome="done"}': "0+10x120",
    'rljob_tries_total{outcome="failed"}': 0,
    'rljob_idle_seconds_total{role="consumer"}': "0+6x120",
    'rljob_idle_seconds_total{role="producer"}': "0+6x120",
    'rljob_accelerators{role="consumer"}': 8,
    'rljob_accelerators{role="producer"}': 8,
    'rljob_job_accelerators{role="consumer"}': 8,
    'rljob_job_phase{phase="Running"}': 1,
}
WARNINGS = {
    "RLJobRewardCollapsed": "reward_collapse",
    "RLJobEntropyCollapsed": "entropy_collapse",
    "RLJobLogprobGapGrowing": "logprob_gap",
    "RLJobRewardsFailing": "failing_rewards",
}
WELL |= {f'rljob_warning{{check="{check}"}}': 0 for check in WARNINGS.values()}

NO_STEP = {"rljob_step_timestamp_seconds": 0}
STUCK = NO_STEP | {"rljob_progress_timestamp_seconds": 0}
RESTARTS = {"rljob_job_restarts": "0x19 1x19 2x19 3x60"}
UNSAVED = {"rljob_checkpoint_timestamp_seconds": 0}
IDLE = {'rljob_idle_seconds_total{role="consumer"}': "0+50x120"}
JUST_STARTED = {'rljob_stage{stage="Training"}': "0x110 1x9"}


def phases(**values):
    """A job that holds nothing, and is in these phases at these times."""
    series = {f'rljob_job_phase{{phase="{phase}"}}': value for phase, value in ({"Running": None} | values).items()}
    return series | {'rljob_job_accelerators{role="consumer"}': 0}


HOLDING = {'rljob_job_accelerators{role="consumer"}': 8}
NOT_RUNNING = phases(Running="1x74 stale", Starting="_x75 1x45") | HOLDING
EACH_TEN_MINUTES = ("1x9 stale _x9 " * 7, "_x10 " + "1x9 stale _x9 " * 6)

# By name: what differs from WELL, and the one alert that fires at the end, if any.
CASES = {
    "well": ({}, None),
    "no first step": (STUCK | {"rljob_time_step_seconds": None}, "RLJobStalled"),
    "no step": (STUCK, "RLJobStalled"),
    "steps that take long": (STUCK | UNSAVED | {"rljob_time_step_seconds": 3000}, None),
    "long steps, and a new attempt": (STUCK | {"rljob_time_step_seconds": "3000x5"}, None),
    "a long first step": (NO_STEP | {"rljob_time_step_seconds": None}, None),
    "groups and never a step": ({"rljob_step_timestamp_seconds": -7200}, "RLJobStalled"),
    "a long start": (STUCK | UNSAVED | JUST_STARTED, None),
    **{check: ({f'rljob_warning{{check="{check}"}}': 1}, alert) for alert, check in WARNINGS.items()},
    **{
        f"a moment of {check}": ({f'rljob_warning{{check="{check}"}}': "0x117 1x2"}, None)
        for check in WARNINGS.values()
    },
    "most tries fail": ({'rljob_tries_total{outcome="failed"}': "0+20x120"}, "RLJobRewardsFailing"),
    "a few tries fail": ({'rljob_tries_total{outcome="failed"}': "0+1x120"}, None),
    "idle consumers": (IDLE, "RLJobAcceleratorsIdle"),
    "idle producers": ({'rljob_idle_seconds_total{role="producer"}': "0+50x120"}, "RLJobAcceleratorsIdle"),
    "idle CPUs": (IDLE | {'rljob_accelerators{role="consumer"}': 0}, None),
    "colocated": (IDLE | {'rljob_accelerators{role="producer"}': 0}, None),
    "no checkpoint": (UNSAVED, "RLJobCheckpointOverdue"),
    "rare checkpoints": (UNSAVED | {"rljob_checkpoint_interval_seconds": 7200}, None),
    "restarts with no checkpoint": (RESTARTS | {"rljob_checkpoint_step": None}, "RLJobRestartsInVain"),
    "restarts from one checkpoint": (RESTARTS | {"rljob_checkpoint_step": 40}, "RLJobRestartsInVain"),
    "restarts that get further": (RESTARTS, None),
    "half placed": (NOT_RUNNING, "RLJobHoldsAcceleratorsWithoutTraining"),
    "waiting with nothing": (NOT_RUNNING | {'rljob_job_accelerators{role="consumer"}': 0}, None),
    "unreachable": ({"up": 0}, "RLJobNotScraped"),
    "restarting": ({"up": "1x115 0x4"}, None),
    "recoveries in vain": (
        {"rljob_job_recoveries": "0x19 1x19 2x19 3x60", "rljob_checkpoint_step": 4},
        "RLJobRestartsInVain",
    ),
    "failed": (phases(Failed=1), "RLJobFailed"),
    "failed, and gone on": (phases(Failed="1x59 stale", Running="_x60 1x60"), None),
    "complete": (phases(Complete=1), None),
    "suspended": (phases(Suspended=1), None),
    "pending": (phases(Pending=1), "RLJobNotStarting"),
    "checking": (phases(Checking=1), "RLJobNotStarting"),
    "pending under a new leader": (phases(Pending="1x99 stale 1x19"), "RLJobNotStarting"),
    "never whole": (phases(Starting=EACH_TEN_MINUTES[0], Restarting=EACH_TEN_MINUTES[1]), "RLJobNotStarting"),
    "an hour or two in a queue": (phases(Queued=1), None),
    "a start after a queue": (phases(Queued="1x99 stale", Starting="_x100 1x20"), None),
    "a recovery": (phases(Running="1x104 stale", Recovering="_x105 1x15") | HOLDING, None),
    "a recovery with no end": (phases(Recovering=1) | HOLDING | STUCK | UNSAVED, "RLJobRecoveryStuck"),
}
# For the operator: the series of its two replicas, and the alert.
LEADER, ERRORS = "rljob_operator_leader", "rljob_operator_reconcile_errors_total"
OPERATOR_CASES = {
    "no pod": ({}, {}, "RLJobOperatorDown"),
    "no leader": ({LEADER: 0}, {LEADER: 0}, "RLJobOperatorDown"),
    "a new leader": ({LEADER: "1x116 stale"}, {LEADER: "0x118 1x1"}, None),
    "a job that always fails": ({LEADER: 1, ERRORS: "0+2x120"}, {LEADER: 0, ERRORS: 0}, "RLJobOperatorErrors"),
    "a burst of conflicts": ({LEADER: 1, ERRORS: "0x116 90x3"}, {LEADER: 0}, None),
}


def series_of(job, values):
    for name, value in values.items():
        metric, _, labels = name.rstrip("}").partition("{")
        if value is not None:
            text = value if isinstance(value, str) else f"{value}+0x{MINUTES}"
            yield {"series": f'{metric}{{namespace="team",rljob="{job}",{labels}}}', "values": text}


def operator_series(*replicas):
    for pod, values in enumerate(replicas):
        for metric, value in values.items():
            text = value if isinstance(value, str) else f"{value}+0x{MINUTES}"
            yield {"series": f'{metric}{{namespace="rljob",pod="{pod}"}}', "values": text}


def operator_test(name, first, second, alert):
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    return {
        "name": name,
        "interval": "1m",
        "input_series": [*operator_series(first, second)],
        "promql_expr_test": [{"expr": firing, "eval_time": f"{MINUTES}m", "exp_samples": expected}],
    }


def a_day_in_a_queue():
    test = unit_test("a day in a queue", {}, "RLJobQueuedLong")
    test["input_series"] = [
        *series_of("job", {'rljob_job_phase{phase="Queued"}': "1x1440"}),
        *operator_series({LEADER: "1x1440"}),
    ]
    test["promql_expr_test"][0]["eval_time"] = "13h"
    return test


def all_tests():
    """Each with the alert that fires at its end."""
    yield from ((case[-1], unit_test(name, *case)) for name, case in CASES.items())
    yield from ((case[-1], operator_test(name, *case)) for name, case in OPERATOR_CASES.items())
    yield "RLJobQueuedLong", a_day_in_a_queue()


def unit_test(name, changes, alert):
    """A second job is well, and must neither hide the first one's trouble nor share in it."""
    firing = 'count by (alertname, namespace, rljob) (ALERTS{alertstate="firing"})'
    expected = [{"labels": f'{{alertname="{alert}",namespace="team",rljob="job"}}', "value": 1}] if alert else []
    return {
        "name": name,
        "interval": "1m",
        "input_series": [*series_of("job", WELL | changes), *series_of("other", WELL), *operator_series({LEADER: 1})],
        "promql_expr_test": [{"expr": firing, "eval_time": f"{MINUTES}m", "exp_samples": expected}],
    }


@pytest.fixture
def promtool(program, tmp_path):
    def run(*tests):
        (tmp_path / "tests.yaml").write_text(
            yaml.safe_dump({"rule_files": [str(RULES)], "evaluation_interval": "5m", "tests": list(tests)})
        )
        done = subprocess.run(
            [program("promtool"), "test", "rules", tmp_path / "tests.yaml"], capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    return run


def test_each_alert_fires_when_it_should_and_only_then(promtool):
    assert {alert for alert, _ in all_tests()} == {*ALERTS, None}
    code, output = promtool(*(test for _, test in all_tests()))
    assert code == 0, output


def test_each_alert_names_its_job_and_fills_in_its_text(promtool):
    """promtool prints the alerts that it was not told to expect, with their text."""
    cases = {alert: test for alert, test in all_tests() if alert}
    for alert, case in cases.items():
        case["alert_rule_test"] = [{"alertname": alert, "eval_time": case["promql_expr_test"][0]["eval_time"]}]
    code, output = promtool(*cases.values())
    assert code == 1 and output.count("description=") == len(ALERTS), output
    assert output.count("team/job") == sum("Operator" not in alert for alert in ALERTS)
    assert not any(flaw in output for flaw in ("{{", "<no value>", "error expanding")), output
    assert "are idle for 83.33% of the time" in output and "has finished no step for 4h 0m 0s" in output


def test_a_profile_is_described_as_one(promtool):
    alert = "RLJobHoldsAcceleratorsWithoutTraining"
    series = [*series_of("job", WELL | NOT_RUNNING), *series_of("sweep.profile", WELL | NOT_RUNNING)]
    _, output = promtool(
        {"interval": "1m", "input_series": series, "alert_rule_test": [{"alertname": alert, "eval_time": "2h"}]}
    )
    assert "`kubectl describe rljob -n team job`" in output and "`kubectl describe rlprofile -n team sweep`" in output


def test_each_alert_has_its_section_in_the_runbook():
    runbook = (RULES.parents[3] / "docs/runbook.md").read_text()
    assert sorted(re.findall(r"^## (RLJob\w+)$", runbook, re.MULTILINE)) == sorted(ALERTS)
