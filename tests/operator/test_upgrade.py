"""The real helm upgrades the released chart to today's, under the next version's name."""

import json
import re
import shlex
import shutil

import pytest
import yaml

from support.kube import CHART, ROOT

OLD = ROOT / "tests/releases/0.1.0/chart/rljob-0.1.0.tgz"
REGISTRY = "registry.example.com:5000/team"


def renamed(folder, version):
    chart = shutil.copytree(CHART, folder / version)
    description = yaml.safe_load((chart / "Chart.yaml").read_text()) | {"version": version, "appVersion": version}
    (chart / "Chart.yaml").write_text(yaml.safe_dump(description))
    return chart


def images(kube):
    operator = json.loads(kube.kubectl("get", "deployment/rljob-operator", "-ojson"))["spec"]["template"]["spec"]
    settings = yaml.safe_load(kube.kubectl("get", "configmap/rljob-operator", r"-ojsonpath={.data.values\.yaml}"))
    assert settings["pollSeconds"] == 7, "the release's own values are kept"
    return operator["containers"][0]["image"], settings["defaults"]["image"]


def of_version(version):
    return f"{REGISTRY}/rljob-operator:{version}", f"{REGISTRY}/rljob-runtime:{version}"


def install_old(kube, runtime=f"{REGISTRY}/rljob-runtime:0.1.0"):
    """As its README said, less the cluster-wide objects, which the other tests' release has."""
    values = [f"{name}.enabled=false" for name in ("crds", "userRoles", "admissionPolicy")]
    values += [f"image={of_version('0.1.0')[0]}", f"defaults.image={runtime}", "pollSeconds=7"]
    kube.run("helm", "install", "rljob", OLD, "-n", kube.namespace, f"--set={','.join(values)}")


def refusal(kube, chart, *flags):
    """Returns what helm says, and the command that it advises."""
    done = kube.run("helm", "upgrade", "rljob", chart, "-n", kube.namespace, *flags, check=False)
    assert done.returncode != 0
    return done.stderr, shlex.split(re.search("helm upgrade .*", done.stderr)[0].replace("CHART", str(chart)))


def test_the_documented_command_takes_the_new_images_and_the_old_ones_fail(kube, tmp_path):
    install_old(kube)
    chart = renamed(tmp_path, "0.2.0")
    [text] = re.findall(r"^helm upgrade .*?[^\\]$", (ROOT / "docs/upgrading.md").read_text(), re.MULTILINE | re.DOTALL)
    text = text.replace("\\\n", "").replace("$REGISTRY", REGISTRY).replace("charts/rljob", str(chart))
    documented = shlex.split(text.replace("-n rljob", f"-n {kube.namespace}"))

    said, advised = refusal(kube, chart, "--reuse-values")
    assert "--reuse-values keeps the defaults" in said and advised == documented
    said, advised = refusal(kube, chart)
    assert "rljob-operator:0.1.0, which is older than this chart's 0.2.0" in said and advised == documented
    kube.run(*documented)
    assert images(kube) == of_version("0.2.0")

    kube.run("helm", "upgrade", "rljob", renamed(tmp_path, "0.3.0"), "-n", kube.namespace, "--reuse-values")
    assert images(kube) == of_version("0.3.0")


@pytest.mark.nightly
def test_the_advice_keeps_a_runtime_image_of_ones_own(kube, tmp_path):
    install_old(kube, runtime=f"{REGISTRY}/chemistry:7")
    kube.run(*refusal(kube, renamed(tmp_path, "0.2.0"), "--reset-then-reuse-values")[1])
    assert images(kube) == (of_version("0.2.0")[0], f"{REGISTRY}/chemistry:7")
