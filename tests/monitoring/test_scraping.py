"""A real Prometheus scrapes a real run and the real operator, as the installed chart's PodMonitors tell it to.

The cluster has no node. The run stands in for its job's driver pod, and the test plays that pod's kubelet.
"""

import json
import math
import re
import subprocess
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import get_args

import pytest
import urllib3
import yaml

from rljob.cli.results import write_report
from rljob.stats.catalogue import STATS
from rljob_api.driver import DRIVER_PORT, OUTCOME_ENV
from rljob_api.errors import ExitCode
from rljob_api.status import Phase
from rljob_operator.kube.kinds import CONFIGMAP, NETWORKPOLICY, POD, RLJOB, ROLE_LABEL, Kind
from support.kube import (
    CONTROL_PLANE,
    control_plane,
    free_port,
    install_crds,
    operator,
    rljob,
    running,
    shipped_with,
    until,
)
from support.runs import LETTERS, Command, read_log, write_job

PODMONITOR = Kind("PodMonitor", "monitoring.coreos.com", "v1", "podmonitors")
RULE = Kind("PrometheusRule", "monitoring.coreos.com", "v1", "prometheusrules")
# Enough of KubeRay for the operator to start attempts.
RAYCLUSTERS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: rayclusters.ray.io}
spec:
  group: ray.io
  scope: Namespaced
  names: {kind: RayCluster, plural: rayclusters}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""
# The run stands still at a row for as long as the file that the row names exists.
CODE = f'''
import os, time
from rljob import stats
{LETTERS}
def held(completion, row):
    while os.path.exists(row["gate"]):
        time.sleep(0.02)
    stats.scalar("characters", len(completion))
    return score(completion)

def one() -> int:
    """Gives 1."""
    return 1
'''
VARIABLES = {"$namespace": "(team|rljob)", "$rljob": ".*", "$__rate_interval": "1m", "$__range": "1h"}
SELECTOR = re.compile(r"\b(?:rljob_\w+|up\b)(?:\{[^}]*\})?")


def start_run(folder, model):
    """It has all that a panel can show. It stands still after step 2 and after step 5."""
    gates = ["open"] * 4 + ["first"] * 6 + ["second"] * 2
    rows = [{"prompt": f"{number} + 1?", "gate": gate} for number, gate in enumerate(gates)]
    sources = [{"name": name, "rows": rows} for name in ("a", "b")]
    job = write_job(
        folder,
        model,
        CODE,
        data={
            "train": sources,
            "eval": [{"name": "test", "rows": rows[:2]}],
            "shuffle": False,
            "keepEvalPrompts": True,
        },
        rewards=[{"type": "python", "function": "scoring:held", "name": "letters", "timeoutSeconds": 600}],
        agent={"tools": [{"function": "scoring:one"}]},
        algorithm={"kl": {"coefficient": 0.01}},
        training={"steps": 12},
        checkpoint={"everySteps": 4},
    )
    # Its metrics will claim this namespace, and Prometheus must not believe them.
    job.write_text(json.dumps(json.loads(job.read_text()) | {"metadata": {"name": "small", "namespace": "claimed"}}))
    (folder / "first").touch(), (folder / "second").touch()
    return Command(folder, "run", job, "--metrics-port", 0, env={OUTCOME_ENV: str(folder / "outcome")})


def scrape_config(monitor, pod, port):
    """What the Prometheus operator makes of a PodMonitor, with this pod as the one target and at this port."""
    [endpoint], metadata = monitor["spec"]["podMetricsEndpoints"], pod["metadata"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= metadata["labels"].items()
    [container] = [c for c in pod["spec"]["containers"] if endpoint["port"] in [p["name"] for p in c.get("ports", [])]]
    labels = {
        "__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", key): text for key, text in metadata["labels"].items()
    }
    labels |= {"namespace": metadata["namespace"], "pod": metadata["name"], "container": container["name"]}

    def snake_case(rules):
        return [{re.sub("(?=[A-Z])", "_", key).lower(): value for key, value in rule.items()} for rule in rules]

    return {
        "job_name": monitor["metadata"]["name"],
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint.get("honorLabels", False),
        "static_configs": [{"targets": [f"127.0.0.1:{port}"], "labels": labels}],
        "relabel_configs": snake_case(endpoint.get("relabelings", [])),
        "metric_relabel_configs": snake_case(endpoint.get("metricRelabelings", [])),
    }


def set_status(kube, pod, **status):
    kube.request("PATCH", POD.path(kube.namespace, pod["metadata"]["name"]) + "/status", {"status": status})


def end_pod(kube, pod, code, message=""):
    state = {"terminated": {"exitCode": code, "message": message}}
    container = {"name": "main", "state": state, "image": "-", "imageID": "-", "ready": False, "restartCount": 0}
    set_status(kube, pod, phase="Failed" if code else "Succeeded", containerStatuses=[container])


def get(port, path, **fields):
    return urllib3.request("GET", f"http://127.0.0.1:{port}/{path}", fields=fields, retries=False)


class Prometheus:
    def __init__(self):
        self.port, self.began = free_port(), time.time()

    def ask(self, path, **fields):
        answer = get(self.port, f"api/v1/{path}", **fields).json()
        assert answer["status"] == "success", (answer, fields)
        return answer["data"]

    def wait(self, query):
        def find():
            with suppress(urllib3.exceptions.HTTPError):
                return get(self.port, "-/ready").status == 200 and self.ask("query", query=query)["result"]

        until(find, 240, lambda: query)

    def ever(self, query):
        """The series that have had a finite value."""
        found = self.ask("query_range", query=query, start=self.began, end=time.time() + 1, step=0.25)["result"]
        return [series for series in found if any(math.isfinite(float(value)) for _, value in series["values"])]


@pytest.fixture(scope="module")
def seen(program, missing, tiny_model, tmp_path_factory):
    for name in (*CONTROL_PLANE, "prometheus", "promtool"):
        program(name)
    if not shipped_with("prometheus").exists():
        missing("The Prometheus operator's CRD", "install Go, then run `make tools`")
    folder, work = tmp_path_factory.mktemp("cluster"), tmp_path_factory.mktemp("work")
    with ExitStack() as stack:
        run = stack.enter_context(start_run(work, tiny_model))
        admin = stack.enter_context(control_plane(folder)).new_namespace("rljob")
        admin.helm("install", "rljob")
        without_crds = admin.run("helm", "get", "manifest", "rljob", "--namespace=rljob")
        admin.apply(yaml.safe_load(RAYCLUSTERS))
        install_crds(admin, "prometheus")
        admin.helm("upgrade", "rljob", values={"monitoring": {"interval": "1s"}})
        operator_port = stack.enter_context(operator(admin, folder)).port

        team = admin.new_namespace("team")
        team.claim()
        team.create(rljob("small", consumers={"gpus": 4})), team.create(rljob("lost"))
        [small], [lost] = until(lambda: team.pods("small")), until(lambda: team.pods("lost"))
        set_status(team, small, phase="Running", conditions=[{"type": "Ready", "status": "True"}])
        # The pod has no address, so this stands in for the preflight's answer.
        team.request("PATCH", RLJOB.path("team", "small", "status"), {"status": {"attempt": {"needs": {}}}})
        [policy] = until(lambda: team.list(NETWORKPOLICY))
        own = json.loads(admin.kubectl("get", "deployment/rljob-operator", "-ojson"))["spec"]["template"]
        own["metadata"] |= {"namespace": "rljob", "name": "operator"}
        driver_port = run.until(lambda: re.search(r"on port (\d+)", run.stderr))[1]

        monitors, [rule] = admin.list(PODMONITOR), admin.list(RULE)
        configs = [scrape_config(monitors[0], own, operator_port), scrape_config(monitors[1], small, driver_port)]
        config = {"global": {"evaluation_interval": "1s"}, "rule_files": ["rules.yaml"], "scrape_configs": configs}
        (folder / "rules.yaml").write_text(json.dumps(rule["spec"]))
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        prometheus = Prometheus()
        flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"]
        flags.append(f"--web.listen-address=127.0.0.1:{prometheus.port}")
        stack.enter_context(running(folder / "prometheus.log", "prometheus", *flags))

        prometheus.wait("rljob_step > 0 and on () rljob_job_phase")
        labels = {key: text for key, text in small["metadata"]["labels"].items() if key.startswith("rljob.dev/")}
        consumer = {"name": "consumer", "labels": labels | {ROLE_LABEL: "consumer"}}
        team.create({"metadata": consumer, "spec": small["spec"] | {"nodeName": "absent"}}, POD)
        end_pod(team, lost, ExitCode.INTERRUPTED)
        team.request("PATCH", RLJOB.path("team", "lost", "status"), {"status": {"recoveries": 1}})
        (work / "first").unlink()
        prometheus.wait("rljob_step >= 5 and on () rljob_eval_reward_avg and on () rljob_job_restarts > 0")
        outputs = {"driver": get(driver_port, "metrics").data}
        (work / "second").unlink()
        run.finish()
        end_pod(team, small, ExitCode.DONE, (work / "outcome").read_text())
        prometheus.wait("rljob_job_kept_ratio")
        team.request("DELETE", POD.path("team", "consumer"), {"gracePeriodSeconds": 0})
        prometheus.wait("rljob_finished_step")
        outputs["operator"] = get(operator_port, "metrics").data
        yield SimpleNamespace(
            admin=admin,
            policy=policy,
            status=team.status("small"),
            prometheus=prometheus,
            outputs=outputs,
            rules=rule["spec"]["groups"][0]["rules"],
            without_crds=without_crds,
            run=work / "runs/small",
        )


@pytest.fixture(scope="module")
def dashboards(seen):
    """As Grafana's sidecar finds them, with the variables filled in."""
    maps = seen.admin.list(CONFIGMAP, labelSelector="grafana_dashboard=1")
    texts = [text for each in maps for text in each["data"].values()]
    for variable, value in VARIABLES.items():
        texts = [text.replace(variable, value) for text in texts]
    return [json.loads(text) for text in texts]


def targets_of(dashboards):
    for each in dashboards:
        yield from ((panel["title"], target) for panel in each["panels"] for target in panel.get("targets", []))
        yield from ((mark["name"], mark) for mark in each["annotations"].get("list", []))


@pytest.mark.parametrize("source", ["driver", "operator"])
def test_promtool_passes_the_metrics(seen, source):
    done = subprocess.run(["promtool", "check", "metrics"], input=seen.outputs[source], capture_output=True)
    assert b"rljob_" in seen.outputs[source] and done.returncode == 0, done.stderr.decode()


def test_the_scraped_reward_is_the_logged_one(seen):
    logged = {line["step"]: line.get("reward/avg") for line in read_log(seen.run)}
    [steps], [rewards] = (seen.prometheus.ever(metric) for metric in ("rljob_step", "rljob_reward_avg"))
    steps = dict(steps["values"])
    scraped = {(int(steps[moment]), float(reward)) for moment, reward in rewards["values"]}
    assert len(scraped) > 1 and scraped <= logged.items()
    [finished] = seen.prometheus.ever("rljob_finished_reward")
    assert float(finished["values"][-1][1]) == round(logged[12], 4)


def test_a_jobs_series_are_named_after_the_job_alone(seen):
    [driver] = seen.prometheus.ever("rljob_step")
    del driver["metric"]["job"], driver["metric"]["__name__"]
    assert driver["metric"] == {"namespace": "team", "rljob": "small", "instance": "small"}
    operators = [series["metric"] for series in seen.prometheus.ever('rljob_job_phase{rljob="small"}')]
    assert {(each["namespace"], each["instance"], each.get("pod")) for each in operators} == {("team", "small", None)}


def test_the_fleet_shows_what_the_status_has_and_the_steps_took(seen, dashboards):
    usage = seen.status["usage"]
    stepped = sum(line["time/step"] for line in read_log(seen.run) if "time/step" in line)
    assert usage["acceleratorSeconds"] == 4 * usage["clock"]["held"] > 0
    assert 0 < usage["clock"]["saved"] <= min(stepped + 0.01, usage["clock"]["held"])  # its pod came late
    queries = (target["expr"] for title, target in targets_of(dashboards) if title == "Held in this period")
    [hours], [kept] = (seen.prometheus.ask("query", query=query)["result"] for query in queries)
    assert hours["metric"] == kept["metric"] == {"namespace": "team", "pool": "any"}
    assert float(hours["value"][1]) * 3600 == pytest.approx(usage["acceleratorSeconds"], rel=0.6)  # of a few scrapes
    assert 0 < float(kept["value"][1]) <= 1


def test_every_panel_follows_the_namespace_and_every_link_leads_to_a_dashboard(dashboards):
    for title, target in targets_of(dashboards):
        assert all(VARIABLES["$namespace"] in selector for selector in SELECTOR.findall(target["expr"])), title
    assert set(re.findall(r'"/d/([\w-]+)', json.dumps(dashboards))) == {each["uid"] for each in dashboards}


def test_every_query_of_every_dashboard_returns_data(seen, dashboards):
    assert [each["uid"] for each in dashboards] == [
        f"rljob-{name}" for name in ("fleet", "learning", "operator", "throughput")
    ]
    # With no node, no job recovers before the operator's eyes, so its count of them stays at 0.
    queries = [(title, each["expr"]) for title, each in targets_of(dashboards)]
    queries = [(title, text.removesuffix(" > 0") if "recoveries_total" in text else text) for title, text in queries]
    assert [(title, text) for title, text in queries if not seen.prometheus.ever(text)] == []
    for variable in (variable for each in dashboards for variable in each["templating"]["list"][1:]):
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert {"team", "small", "rljob"} & {*seen.prometheus.ask(f"label/{label}/values", **{"match[]": series})}


def test_alerts_and_dashboards_ask_only_for_series_that_exist(seen, dashboards):
    """A misspelt name would only keep an alert quiet, or hide behind an `or`."""
    expressions = [each["expr"] for each in (*seen.rules, *(target for _, target in targets_of(dashboards)))]
    for selector in {selector for expression in expressions for selector in SELECTOR.findall(expression)}:
        if phases := re.search('phase[=!~]+"(.+?)"', selector):  # with no node, a job cannot pass through them all
            assert set(phases[1].split("|")) <= set(get_args(Phase))
            selector = selector.partition("{")[0]
        if selector.startswith("rljob_flops_peak{"):  # a CPU's is not known
            assert "flops_peak" in {stat.metric for stat in STATS}
        else:
            assert seen.prometheus.ever(selector), selector
    [group] = seen.prometheus.ask("rules")["groups"]
    assert {(rule["health"], rule.get("lastError")) for rule in group["rules"]} == {("ok", None)}


def test_the_chart_follows_the_cluster(seen):
    assert "kind: Deployment" in seen.without_crds
    assert "monitoring.coreos.com" not in seen.without_crds and "grafana_dashboard" not in seen.without_crds
    [*_, readers] = seen.policy["spec"]["ingress"]
    assert readers["from"][-1]["namespaceSelector"] == {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}
    assert readers["ports"][0]["port"] == DRIVER_PORT


def test_the_charts_values_are_honoured_and_pass_the_real_crds(seen):
    overrides = {"RLJobStalled": {"for": "2h", "labels": {"severity": "page"}}, "RLJobNotScraped": {"enabled": False}}
    alerts = {"labels": {"team": "rl"}, "overrides": overrides, "runbookUrl": "https://example.com/runbook.md"}
    monitoring = {"enabled": True, "labels": {"release": "kps"}, "alerts": alerts, "dashboards": {"namespace": "team"}}
    templates = [f"--show-only=templates/{name}.yaml" for name in ("monitors", "alerts", "dashboards")]
    text = seen.admin.helm("template", "other", *templates, values={"namespaces": ["team"], "monitoring": monitoring})
    seen.admin.run("kubectl", "create", "--dry-run=server", "--validate=strict", "-f-", input=text)
    drivers, own, rule, *maps = yaml.safe_load_all(text)
    assert {each["metadata"]["labels"]["release"] for each in (drivers, own, rule)} == {"kps"}
    assert drivers["spec"]["namespaceSelector"] == {"matchNames": ["team"]}
    assert [each["metadata"]["namespace"] for each in maps] == ["team"] * 4
    rules = {each["alert"]: each for each in rule["spec"]["groups"][0]["rules"]}
    assert rules["RLJobStalled"]["annotations"].pop("runbook_url") == "https://example.com/runbook.md#rljobstalled"
    assert rules["RLJobStalled"] == seen.rules[0] | {"for": "2h", "labels": {"severity": "page", "team": "rl"}}
    assert rules["RLJobRewardCollapsed"]["labels"] == {"severity": "warning", "team": "rl"}
    assert len(rules) == len(seen.rules) - 1

    overrides["Stalled"] = {}
    refusal = seen.admin.helm("template", "other", values={"monitoring": monitoring}, check=False).stderr
    assert '"Stalled", which is no alert. Use one of RLJobStalled' in refusal


def test_the_report_reads_what_a_real_run_writes(seen, tmp_path):
    write_report([str(seen.run)], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    expected = ["Finished at step 12", "Evaluation on test", "Reward by source", "Evaluation at step 12", "consumer 0"]
    assert [text for text in expected if text not in page] == []
