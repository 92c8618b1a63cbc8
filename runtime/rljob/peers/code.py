"""The user's reward and tool modules, which an imported job carries with it."""

import importlib.util
import re
import sys
import tokenize
from pathlib import Path

from rljob import usercode
from rljob.errors import UserError

_PEERS = ("verl", "trl")  # the current folder is often a checkout of one, which is not the user's code


class Modules:
    """The files for `code.files`."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def add_file(self, path: Path) -> str:
        """Adds a file and the modules beside it that it imports. Returns the name by which the job imports it."""
        name = re.sub(r"\W", "_", path.stem)
        if name[0].isdigit() or name in sys.stdlib_module_names or name == "__init__" or _is_installed(name, path):
            name = f"own_{name.strip('_')}"
        try:
            with tokenize.open(path) as file:
                text = file.read()
        except (OSError, SyntaxError, ValueError) as error:
            raise UserError(f"Cannot read {path} as Python: {error}.") from None
        self.files |= usercode.module_texts([name], {f"{name}.py": text}, [path.parent, Path.cwd()], _PEERS)
        return name

    def add_module(self, name: str) -> None:
        """Adds a module and those that it imports, as far as they are in the current folder."""
        self.files |= usercode.module_texts([name], {}, [Path.cwd()], _PEERS)


def _is_installed(name: str, path: Path) -> bool:
    found = importlib.util.find_spec(name)
    return found is not None and Path(found.origin or "").resolve() != path.resolve()
