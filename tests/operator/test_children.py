import json
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from rljob_api import manifest_yaml
from rljob_api.driver import QUIET_ENV
from rljob_api.errors import UserError
from rljob_api.job import RLJob, Spec
from rljob_api.pods import PodMemory, PodNeed
from rljob_operator.children import all_children
from rljob_operator.children.blueprint import Blueprint, Fault
from rljob_operator.children.strategic_merge import merge
from rljob_operator.cli import app
from rljob_operator.kube.kinds import CONFIGMAP, JOB, NETWORKPOLICY, POD, SECRET
from rljob_operator.policy.job import read_job
from rljob_operator.settings import Settings
from support.kube import rljob, rlprofile

POOLS = [
    {"name": "h100", "nodeSelector": {"type": "h100"}, "tolerations": [{"key": "team", "operator": "Exists"}]},
    {"name": "amd", "nodeSelector": {"type": "mi300"}, "accelerator": "amd.com/gpu", "spot": True},
    {"name": "ascend", "accelerator": "huawei.com/Ascend910"},
]


def blueprint(settings=None, metadata=None, **sections):
    settings = Settings.model_validate({"nodePools": POOLS} | (settings or {}))
    metadata = {"name": "job", "namespace": "team", "uid": "1"} | (metadata or {})
    return Blueprint(metadata, Spec.model_validate(rljob(**sections)["spec"]), settings)


def children(**options):
    return {child["kind"]: child for child in all_children(blueprint(**options))}


def groups(made):
    cluster = made["RayCluster"]["spec"]
    workers = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}
    return {"driver": made["Job"]["spec"], "head": cluster["headGroupSpec"]} | workers


def pods(**options):
    return {role: group["template"]["spec"] for role, group in groups(children(**options)).items()}


def main(pod):
    return pod["containers"][0]


def env(container):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


def mounts(pod):
    return {each["mountPath"]: each for each in main(pod)["volumeMounts"]}


def test_a_real_api_server_takes_every_child_under_the_restricted_level(kube):
    sections = {"code": {"configMap": "code"}, "storage": {"persistentVolumeClaim": "runs", "cache": "runs"}}
    made = children(metadata={"namespace": kube.namespace}, consumers={"gpus": 2, "pool": "amd"}, **sections)
    for kind in (SECRET, CONFIGMAP, JOB, NETWORKPOLICY):
        kube.create(made[kind.name], kind, dryRun="All")
    for role, group in groups(made).items():
        template = group["template"]
        pod = kube.create(template | {"metadata": template["metadata"] | {"name": role}}, POD, dryRun="All")
        assert not any("projected" in volume for volume in pod["spec"]["volumes"]), "a service-account token"


def test_model_written_code_gets_a_sidecar_with_nothing_of_the_job(kube):
    sections = {
        "rewards": [{"type": "code"}],
        "env": [{"name": "KEY", "value": "secret"}],
        "envFrom": [{"secretRef": {"name": "s"}}],
    }
    made = pods(**sections)
    assert [role for role, pod in made.items() if "initContainers" in pod] == ["producer"]
    (sidecar,) = kube.create({"metadata": {"name": "p"}, "spec": made["producer"]}, POD, dryRun="All")["spec"][
        "initContainers"
    ]
    assert set(env(sidecar)) == {"RLJOB_SANDBOX", "MEMORY_BYTES", "NVIDIA_VISIBLE_DEVICES"} and "envFrom" not in sidecar
    assert [mount["name"] for mount in sidecar["volumeMounts"]] == ["sandbox"]
    assert sidecar["securityContext"]["runAsUser"] != made["producer"]["securityContext"]["runAsUser"]
    assert "initContainers" not in pods()["producer"]
    with pytest.raises(Fault, match="out of its sandbox"):
        pods(podTemplate={"spec": {"shareProcessNamespace": True}}, **sections)


def test_every_pod_has_the_jobs_token_one_image_and_no_telemetry():
    made = children(image="mine")
    for group in groups(made).values():
        pod = group["template"]["spec"]
        variables = env(main(pod))
        assert QUIET_ENV.items() <= variables.items() and variables["RAY_AUTH_MODE"] == "token"
        assert variables["RAY_AUTH_TOKEN"]["secretKeyRef"]["name"] == made["Secret"]["metadata"]["name"]
        assert main(pod)["image"] == "mine"
        assert "exec" not in main(pod)["readinessProbe"] | main(pod)["livenessProbe"]  # no wget
        selected = made["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
        assert selected.items() <= group["template"]["metadata"]["labels"].items()
    assert children(metadata={"uid": "2"})["Secret"]["metadata"]["name"] != made["Secret"]["metadata"]["name"]


def test_only_the_job_reaches_ray_and_the_operator_the_driver():
    prometheus = {"podSelector": {"matchLabels": {"app": "prometheus"}}}
    settings = {"operatorNamespace": "ops", "networkPolicy": {"statusReaders": [prometheus]}}
    policy = children(settings=settings)["NetworkPolicy"]["spec"]
    own, readers = policy["ingress"]
    assert own == {"from": [{"podSelector": policy["podSelector"]}]}
    assert readers["ports"] == [{"port": 8090}] and readers["from"][1] == prometheus
    assert readers["from"][0]["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": "ops"}
    assert "NetworkPolicy" not in children(settings={"networkPolicy": {"enabled": False}})


@pytest.mark.parametrize(
    ("pool", "resource", "ray_name"),
    [(None, "nvidia.com/gpu", "GPU"), ("amd", "amd.com/gpu", "GPU"), ("ascend", "huawei.com/Ascend910", "NPU")],
)
def test_accelerators(pool, resource, ray_name):
    roles = {
        "producers": {"gpus": 4, "pool": pool, "parallelism": {"tensor": 2}},
        "consumers": {"gpus": 8, "pool": pool},
    }
    made = groups(children(**roles))
    assert made["producer"]["resources"] == {"rljob_producer": "2", ray_name: "4"}
    assert made["consumer"]["resources"] == {"rljob_consumer": "8", ray_name: "8"}
    assert main(made["consumer"]["template"]["spec"])["resources"] == {
        "requests": {"cpu": "16", "memory": "64Gi", resource: "8"},
        "limits": {resource: "8"},
    }
    assert "limits" not in main(made["driver"]["template"]["spec"])["resources"]


def test_pools_place_their_roles_whatever_a_template_says():
    template = {"spec": {"nodeSelector": {"type": "other", "zone": "a"}, "tolerations": [{"key": "mine"}]}}
    made = pods(producers={"pool": "amd"}, consumers={"pool": "h100", "podTemplate": template})
    assert made["consumer"]["nodeSelector"] == {"type": "h100", "zone": "a"}
    assert [each["key"] for each in made["consumer"]["tolerations"]][:2] == ["mine", "team"]
    spot = {each["key"]: each.get("tolerationSeconds") for each in made["producer"]["tolerations"]}
    assert "cloud.google.com/gke-spot" in spot and spot["node.kubernetes.io/unreachable"] == 10
    assert "nodeSelector" not in made["driver"]


@pytest.mark.parametrize(
    ("role", "gibibytes"),
    [
        ({}, 2),
        ({"gpus": 2}, 128),
        ({"gpus": 2, "resources": {"limits": {"memory": "100Gi"}}}, 50),
        ({"sharedMemory": "8Gi"}, 8),
    ],
)
def test_shared_memory_is_sized_and_holds_the_object_store(role, gibibytes):
    group = groups(children(consumers=role))["consumer"]
    volume = next(each for each in group["template"]["spec"]["volumes"] if each["name"] == "shm")
    assert volume["emptyDir"] == {"medium": "Memory", "sizeLimit": str(gibibytes * 2**30)}
    store = env(main(group["template"]["spec"]))["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"]
    assert int(store) == gibibytes * 2**30 * 3 // 4


def test_the_charts_defaults_lie_under_the_job():
    hub = {"tokenSecret": "hub", "mirror": "https://mirror.test", "cache": "models"}
    roles = {"consumers": {"pool": "h100", "resources": {"requests": {"cpu": 8}}}}
    settings = {"defaults": {"image": "theirs", "hub": hub, "env": [{"name": "A", "value": "1"}], "roles": roles}}
    plain = pods(settings=settings)
    variables = env(main(plain["producer"]))
    assert (variables["A"], variables["HF_ENDPOINT"], variables["HF_HOME"]) == (
        "1",
        "https://mirror.test",
        "/cache/.huggingface",
    )
    assert variables["HF_TOKEN"]["secretKeyRef"]["name"] == "hub" and main(plain["head"])["image"] == "theirs"
    assert main(plain["consumer"])["resources"] == {"requests": {"cpu": "8", "memory": "1Gi"}}
    own = {"pool": "amd", "resources": {"limits": {"memory": "512Mi"}}}
    consumer = pods(settings=settings, consumers=own, env=[{"name": "HF_TOKEN", "value": "mine"}])["consumer"]
    assert {"name": "HF_TOKEN", "value": "mine"} in main(consumer)["env"]
    assert main(consumer)["resources"] == {"limits": {"memory": "512Mi"}, "requests": {"cpu": "250m"}}
    assert consumer["nodeSelector"] == {"type": "mi300"}


JUDGE = {"type": "model", "model": {"name": "judge"}}
APART = {
    "reference": {"role": {"gpus": 2, "pool": "ascend"}},
    "critic": {"role": {"gpus": 4, "replicas": 2}},
    "visionEncoder": {"role": {}},
    "rewards": [{"type": "code"}, JUDGE, JUDGE | {"role": {"gpus": 1, "replicas": 3, "pool": "amd"}}],
}


def test_each_role_with_pods_has_a_group():
    defaults = {"consumers": {"pool": "h100"}, "visionEncoder": {"resources": {"requests": {"cpu": 3}}}}
    made = groups(children(settings={"defaults": {"roles": defaults}}, **APART))
    assert {role: (group["replicas"], group["resources"]) for role, group in made.items() if "replicas" in group} == {
        "producer": (1, {"rljob_producer": "1"}),
        "consumer": (1, {"rljob_consumer": "1"}),
        "reference": (1, {"rljob_reference": "2", "NPU": "2"}),
        "critic": (2, {"rljob_critic": "4", "GPU": "4"}),
        "vision": (1, {"rljob_vision": "1"}),
        "reward-2": (3, {"rljob_reward_2": "1", "GPU": "1"}),
    }
    specs = {role: group["template"]["spec"] for role, group in made.items()}
    selectors = {role: pod["nodeSelector"]["type"] for role, pod in specs.items() if "nodeSelector" in pod}
    assert selectors == {"consumer": "h100", "critic": "h100", "reward-2": "mi300"}
    assert main(specs["vision"])["resources"]["requests"]["cpu"] == "3"
    assert {role for role, pod in specs.items() if "/storage" in mounts(pod)} == {"driver", "consumer", "critic"}
    job, _ = read_job(rljob(**APART) | {"metadata": {"name": "job", "generation": 1}}, Settings(nodePools=POOLS))
    assert job.required_pods == {"head": 1, "consumer": 1, "reference": 1, "critic": 2, "vision": 1, "reward-2": 3}


def test_colocated_producers_have_no_group_and_take_their_sandbox_along():
    sections = {"producers": {"colocate": True}, "rewards": [{"type": "code"}]}
    made = pods(**sections)
    assert {role: "initContainers" in pod for role, pod in made.items()} == {
        "driver": False,
        "head": False,
        "consumer": True,
    }
    with pytest.raises(Fault, match="for the consumers"):
        pods(podTemplate={"spec": {"shareProcessNamespace": True}}, **sections)


def test_the_driver_is_told_the_bounds_and_the_accelerators_memory():
    settings = {"nodePools": [{"name": "h100", "acceleratorMemory": "80Gi"}]}
    sections = {
        "consumers": {"gpus": 1, "pool": "h100"},
        "producers": {"autoscale": {"minReplicas": 2, "maxReplicas": 4}},
    }
    made = groups(children(settings=settings, **sections))
    driver = made["driver"]["template"]
    assert json.loads(env(main(driver["spec"]))["RLJOB_ACCELERATOR_MEMORY"]) == {"consumer": 80 * 2**30}
    assert json.loads(driver["metadata"]["annotations"]["rljob.dev/autoscale"]) == sections["producers"]["autoscale"]
    assert (made["producer"]["replicas"], env(main(driver["spec"]))["RLJOB_PRODUCER_PODS"]) == (2, "2")


def test_the_driver_is_told_each_pods_memory_as_the_chart_and_templates_leave_it():
    def told(settings=None, **sections):
        found = json.loads(env(main(pods(settings=settings, **sections)["driver"]))["RLJOB_POD_MEMORY"])
        return {role: PodMemory(**each) for role, each in found.items()}

    sections = {"consumers": {"gpus": 2}, "producers": {"gpus": 1, "resources": {"limits": {"memory": "40Gi"}}}}
    spec = blueprint(**sections).spec
    alone = {role: PodMemory.of(each, each.gpus) for role, each in spec.worker_roles.items()}
    driver = PodMemory(request=2**30, store=3 * 2**29, largest_store=3 * 2**29)  # which is made before the estimate
    assert told(**sections) == alone | {"driver": driver}
    assert (alone["consumer"].request_follows, alone["producer"].request_follows) == (True, False)

    chart = {"consumers": {"resources": {"requests": {"memory": "100Gi"}}, "sharedMemory": "400Gi"}}
    patch = {"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "200Gi"}}}]}}
    found = told({"defaults": {"roles": chart}}, consumers={"gpus": 2, "podTemplate": patch})
    assert found["consumer"] == PodMemory(
        request=100 * 2**30, limit=200 * 2**30, store=100 * 2**30, largest_store=100 * 2**30
    )


def test_requests_that_nobody_has_set_follow_from_the_estimate():
    def sized(settings=None, need=None, **sections):
        needs = {"consumer": PodNeed(**need or {"memory": 200_000, "store": 150_000, "disk": 70_000})}
        made = {child["kind"]: child for child in all_children(blueprint(settings, **sections).sized(needs))}
        container = main(groups(made)["consumer"]["template"]["spec"])
        requests = container["resources"]["requests"]
        store = int(env(container)["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"]) // 2**20
        return requests.get("memory"), store, requests.get("ephemeral-storage")

    assert sized() == ("200000Mi", 150_000, "70000Mi")
    assert sized(need={"memory": 900, "store": 100}) == ("1Gi", 1536, None)
    own = {"resources": {"requests": {"memory": "5Gi", "ephemeral-storage": "6Gi"}}, "sharedMemory": "4Gi"}
    assert sized(consumers=own) == sized({"defaults": {"roles": {"consumers": own}}}) == ("5Gi", 3072, "6Gi")
    limited = {"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "9Gi"}}}]}}
    assert sized(podTemplate=limited)[:2] == (None, 1536)  # a larger store would take the limit from the workers
    assert sized(consumers={"resources": {"limits": {"memory": "8Gi"}}})[:2] == (None, 3072)
    assert sized(podTemplate={"spec": {"resources": {"limits": {"memory": "9Gi"}}}})[:2] == ("1Gi", 1536)
    models = {"name": "models", "persistentVolumeClaim": {"claimName": "models"}}
    mounted = {"name": "main", "volumeMounts": [{"name": "models", "mountPath": "/models"}]}
    template = {"spec": {"volumes": [models], "containers": [mounted]}}
    for variable, path, disk in (("HF_HOME", "/models", None), ("HF_HUB_CACHE", "/tmp/hub", "70000Mi")):
        assert sized(podTemplate=template, env=[{"name": variable, "value": path}])[2] == disk
    home = {"name": "home", "emptyDir": None, "ephemeral": {"volumeClaimTemplate": {}}}
    assert sized(podTemplate={"spec": {"volumes": [home]}})[2] is None
    assert sized(storage={"uri": "s3://runs", "cache": "models"})[2] is None
    assert sized(scheduling={"queue": "team"})[2] is None
    assert sized({"defaults": {"queue": "team", "requestsFromEstimate": {"diskInQueues": True}}})[2] == "70000Mi"
    assert sized({"defaults": {"requestsFromEstimate": {"memory": False, "disk": False}}}) == ("1Gi", 1536, None)


def test_a_jobs_queue_is_its_own_or_its_labels_or_the_charts():
    def queue(**options):
        return children(**options)["RayCluster"]["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")

    chart = {"settings": {"defaults": {"queue": "charts"}}}
    labelled = chart | {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "labels"}}}
    found = [queue(), queue(**chart), queue(**labelled), queue(**labelled, scheduling={"queue": "own"})]
    assert found == [None, "charts", "labels", "own"]
    with pytest.raises(Fault, match="the queue 'charts', which admits a job at one size"):
        queue(**chart, producers={"autoscale": {"maxReplicas": 2}})


def test_a_pools_ray_pods_ask_for_its_topology_unless_a_template_has_chosen():
    pools = [{"name": "rack", "topology": {"required": "example.com/rack"}}]
    own = {"kueue.x-k8s.io/podset-preferred-topology": "example.com/block"}
    roles = {role: {"pool": "rack"} for role in ("driver", "consumers")}
    made = groups(
        children(
            nodePools=pools, producers={"pool": "rack", "podTemplate": {"metadata": {"annotations": own}}}, **roles
        )
    )
    annotations = {role: group["template"]["metadata"]["annotations"] for role, group in made.items()}
    asked = {role: {key: value for key, value in each.items() if "kueue" in key} for role, each in annotations.items()}
    required = {"kueue.x-k8s.io/podset-required-topology": "example.com/rack"}
    assert asked == {"driver": {}, "head": {}, "producer": own, "consumer": required}


def test_a_job_with_no_producers_has_none_to_autoscale():
    data = {"train": [{"path": "talks.jsonl"}]}
    sections = {"algorithm": {"name": "sft"}, "data": data, "producers": {"autoscale": {"maxReplicas": 4}}}
    body = rljob(**sections) | {"metadata": {"name": "job", "generation": 1}}
    job, plan = read_job(body, Settings())
    assert (job.producers, job.autoscale, list(plan.workers)) == (None, None, ["consumer"])


def test_the_driver_is_told_whose_attempt_it_is():
    assert env(main(children(metadata={"uid": "7"})["Job"]["spec"]["template"]["spec"]))["RLJOB_JOB_UID"] == "7"


def test_a_profile_and_a_job_of_one_name_share_nothing():
    made, metadata = {}, {"name": "same", "namespace": "team", "generation": 1}
    for body in (rljob(), rlprofile(producers={"replicas": 2, "autoscale": {"maxReplicas": 1}})):
        job, plan = read_job(body | {"metadata": metadata | {"uid": body["kind"]}}, Settings())
        made[body["kind"]] = {child["kind"]: child for child in all_children(plan)}
    assert (job.autoscale, job.required_pods["producer"]) == (None, 2)
    for kind, child in made["RLProfile"].items():
        assert child["metadata"]["name"] != made["RLJob"][kind]["metadata"]["name"]
        assert child["metadata"]["labels"]["rljob.dev/job"] == "same.profile"
        assert child["metadata"]["ownerReferences"][0]["kind"] == "RLProfile"
    driver = main(made["RLProfile"]["Job"]["spec"]["template"]["spec"])
    assert driver["command"] == ["rljob", "profile"] and "--output=/storage/team/same.profile" in driver["args"]
    assert json.loads(plan.manifest)["kind"] == "RLProfile"


def test_who_mounts_what():
    def mounting(path, **sections):
        return {role for role, pod in pods(**sections).items() if path in mounts(pod)}

    assert mounting("/storage") == {"driver", "consumer"}
    assert mounting("/storage", storage={"uri": "s3://runs"}) == set()
    assert mounts(pods(model="/storage/models/small")["producer"])["/storage"]["readOnly"]
    assert "producer" in mounting("/storage", env=[{"name": "DB", "value": "/storage/db"}])
    assert mounting("/cache", storage={"uri": "s3://runs", "cache": "models"}) == {"driver", "producer", "consumer"}
    assert mounting("/etc/rljob-code", code={"configMap": "code"}) == {"driver", "producer", "consumer"}


@pytest.mark.parametrize(
    ("sections", "several"),
    [
        ({}, False),
        ({"producers": {"replicas": 4, "pool": "amd"}, "consumers": {"pool": "h100"}}, False),
        ({"consumers": {"replicas": 2}}, True),
        ({"critic": {"role": {"replicas": 2}}}, True),
        ({"critic": {"role": {"pool": "amd"}}, "consumers": {"pool": "h100"}}, True),
        ({"reference": {"role": {"replicas": 2}}}, False),
        ({"reference": {"role": {"replicas": 2}, "model": {"name": "/storage/model"}}}, True),
        ({"driver": {"pool": "amd"}, "consumers": {"pool": "h100"}}, True),
    ],
)
def test_when_a_claim_is_bound_to_span_nodes(sections, several):
    body = rljob(**sections) | {"metadata": {"name": "job", "generation": 1}}
    assert read_job(body, Settings(nodePools=POOLS))[0].claims == {"runs": several}


def test_schedulers_labels_reach_the_cluster_and_not_the_driver():
    labels = {
        "volcano.sh/queue-name": "v",
        "kai.scheduler/queue": "k",
        "team": "t",
        "app.kubernetes.io/instance": "argo",
    }
    annotations = {"kueue.x-k8s.io/elastic-job": "true", "note": "mine"}
    scheduling = {"queue": "q", "priorityClassName": "high"}
    made = children(metadata={"labels": labels, "annotations": annotations}, scheduling=scheduling)

    def foreign(part, kind="labels"):
        return {key: value for key, value in part["metadata"][kind].items() if not key.startswith("rljob.dev/")}

    passed = {"volcano.sh/queue-name": "v", "kai.scheduler/queue": "k", "team": "t"}
    assert foreign(groups(made)["consumer"]["template"]) == passed
    assert foreign(made["RayCluster"]) == passed | {
        "kueue.x-k8s.io/queue-name": "q",
        "ray.io/priority-class-name": "high",
    }
    assert foreign(made["Job"]) == foreign(made["Job"]["spec"]["template"]) == {"team": "t"}
    assert foreign(made["RayCluster"], "annotations") == {"kueue.x-k8s.io/elastic-job": "true"}
    assert {group["template"]["spec"]["priorityClassName"] for group in groups(made).values()} == {"high"}


def test_no_text_of_a_spec_reaches_a_command_line_but_the_run_folder():
    text = "x'; echo $(HOME) #"
    made = children(model=text, data={"systemPrompt": text}, storage={"uri": "s3://runs", "path": f"team/{text}"})
    assert text not in json.dumps(made["RayCluster"])
    driver = main(made["Job"]["spec"]["template"]["spec"])
    assert driver["command"] == ["rljob", "run"] and "--output=s3://runs/team/x'; echo $$(HOME) #" in driver["args"]


@given(st.text(st.characters(exclude_categories=["Cs"], max_codepoint=0x2100) | st.sampled_from("😀\ufeff\uffff")))
def test_the_driver_reads_the_spec_that_was_applied(text):
    job = blueprint(data={"systemPrompt": text}, training={"learningRate": 1e-7})
    assert RLJob.model_validate(manifest_yaml.parse(job.manifest.encode(), "")[0]).spec == job.spec


def test_only_a_change_that_needs_a_new_attempt_changes_the_digest():
    same = blueprint(suspend=True, producers={"replicas": 9}, ttlSecondsAfterFinished=1, backoffLimit=3)
    assert blueprint().spec_digest == same.spec_digest != blueprint(producers={"gpus": 1}).spec_digest


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"storage": {}}, "no run folder"),
        ({"consumers": {"pool": "h200"}}, "Choose from h100, amd, ascend"),
        ({"rewards": [JUDGE | {"role": {"pool": "h200"}}]}, r"spec.rewards\[0\].role.pool is 'h200'"),
        (
            {
                "producers": {"autoscale": {"maxReplicas": 2}},
                "metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}},
            },
            "at one size",
        ),
        ({"nodePools": [{"name": "own"}], "settings": {"allowJobNodePools": False}}, "may not define"),
        ({"podTemplate": {"spec": {"containers": [{"name": "main", "args": ["a; b"]}]}}}, "not start Ray"),
        ({"podTemplate": {"spec": {"containers": [{"name": "ray", "env": []}]}}}, "Ours is named 'main'"),
        (
            {"podTemplate": {"spec": {"containers": {"name": "main"}}}},
            "spec.podTemplate.spec.containers must be a list",
        ),
        ({"podTemplate": {"spec": {"volumes": [{"emptyDir": {}}]}}}, "needs a name"),
        ({"env": [{"name": "TOKEN", "value": "***"}]}, "TOKEN the value"),
        ({"podTemplate": {"spec": None}}, "cannot be used"),
    ],
)
def test_faults(sections, words):
    with pytest.raises(Fault, match=words):
        children(**sections)


@pytest.mark.parametrize("role", ["head", "consumers"])
def test_a_bad_template_is_found_before_the_preflight(role):
    bad = {"podTemplate": {"spec": None}}
    for sections, defaults in (({role: bad}, {}), (bad, {}), ({}, bad), ({}, {"roles": {role: bad}})):
        body = rljob(**sections) | {"metadata": {"name": "job", "generation": 1}}
        assert "cannot be used" in str(read_job(body, Settings(defaults=defaults))[0].fault)


@pytest.mark.parametrize(
    "patch",
    [
        {"containers": [{"name": "main", "env": [{"name": "HOME", "value": "/x"}, {"name": "NEW", "value": "1"}]}]},
        {"containers": [{"name": "extra", "image": "i"}, {"name": "main", "ports": [{"containerPort": 1}]}]},
        {"containers": [{"name": "main", "volumeMounts": [{"mountPath": "/tmp", "name": "shm"}], "args": ["a"]}]},
        {"containers": [{"name": "main", "env": [{"name": "USER", "$patch": "delete"}]}]},
        {"containers": [{"name": "main", "env": [{"$patch": "replace"}, {"name": "ONLY", "value": "1"}]}]},
        {"securityContext": {"runAsUser": None, "fsGroup": 7}, "tolerations": [{"key": "only"}]},
        {"securityContext": {"$patch": "replace", "runAsUser": 5}},
        {"volumes": [{"name": "tmp", "$retainKeys": ["name", "nfs"], "nfs": {"server": "s", "path": "/"}}]},
    ],
    ids=range(8),
)
def test_templates_merge_as_kubectl_merges_them(program, patch):
    def unordered(value):
        if isinstance(value, list):
            return sorted(map(unordered, value), key=lambda item: json.dumps(item, sort_keys=True))
        return {key: unordered(item) for key, item in value.items()} if isinstance(value, dict) else value

    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": pods()["driver"]}
    command = [program("kubectl"), "patch", "--local", "-f-", "-ojson", "-p", json.dumps({"spec": patch})]
    theirs = json.loads(
        subprocess.run(command, input=json.dumps(pod), capture_output=True, text=True, check=True).stdout
    )
    assert unordered(merge(pod["spec"], patch, "spec")) == unordered(theirs["spec"])


@pytest.mark.parametrize("make", [rljob, rlprofile])
def test_render_prints_every_child(tmp_path, make):
    manifest, values = tmp_path / "job.yaml", tmp_path / "values.yaml"
    manifest.write_text(yaml.safe_dump(make(consumers={"pool": "h100"})))
    values.write_text(yaml.safe_dump({"nodePools": POOLS, "image": "only the chart reads this"}))
    result = CliRunner().invoke(app, ["render", str(manifest), f"--values={values}", "--set", "producers.replicas=3"])
    made = {child["kind"]: child for child in yaml.safe_load_all(result.stdout)}
    assert list(made) == ["Secret", "ConfigMap", "Job", "NetworkPolicy", "RayCluster"]
    assert groups(made)["producer"]["replicas"] == 3
    assert isinstance(CliRunner().invoke(app, ["render", str(manifest)]).exception, UserError)
