import subprocess
import sys

import pytest

from rljob import usercode
from rljob.errors import UserError
from rljob.plugin.kubectl import split_flags
from rljob_api.driver import MANAGED_ENV


@pytest.mark.parametrize(
    ("arguments", "flags", "rest"),
    [
        ("logs job -n team -f", "--namespace=team", "logs job -f"),
        ("--context=a fetch job -nteam -o out model", "--context=a --namespace=team", "fetch job -o out model"),
        (
            "submit j --name n --set a=b --as-group x --as-group y",
            "--as-group=x --as-group=y",
            "submit j --name n --set a=b",
        ),
        ("logs --insecure-skip-tls-verify job --storage s", "--insecure-skip-tls-verify", "logs job --storage s"),
    ],
)
def test_kubectls_flags_go_anywhere(arguments, flags, rest):
    kubectl, left = split_flags(arguments.split())
    assert (list(kubectl.flags), left) == (flags.split(), rest.split())


def test_the_plugin_imports_nothing_heavy():
    modules = ", ".join(f"rljob.plugin.{name}" for name in ("submit", "logs", "fetch"))
    code = f"import sys, {modules}, rljob.profiler.setups; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "ray", "datasets", "kubernetes"}.intersection(imported)


def test_a_pod_that_lacks_a_module_names_the_command_that_brings_it(monkeypatch):
    with pytest.raises(UserError, match=r"Put left_behind\.py beside the manifest"):
        usercode.load("left_behind:score", "rewards[0].function")
    monkeypatch.setenv(MANAGED_ENV, "1")
    with pytest.raises(UserError, match="kubectl rljob submit"):
        usercode.load("left_behind:score", "rewards[0].function")
