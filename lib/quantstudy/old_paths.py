"""Module paths of the first release, which live on in the notebooks that `init` copied and in stored commands."""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the one that has its names now. A package has none of its own.
MOVED = {
    "analysis.findings": "report.findings",
    "analysis.results": "api",
    "execute": None,
    "execute.cluster": None,
    "execute.cluster.nodes": "steps",
    "execute.conducting": "steps",
    "execute.measuring": "steps",
    "execute.notebooks": "steps",
    "execute.preparing": "steps",
    "execute.quantizing": "steps",
    "execute.scoring": "steps",
    "execute.timing": "steps",
    "planning.plan": "steps",
    "serving.plugin": "vllm_plugin.entry_point",  # an editable install keeps the entry point that it was made with
    "serving.worker": "vllm_plugin.worker_extension",
    "study": None,
    "study.notebook": "steps",
}
RENAMED = {"conductor_for": "executor_for", "Witness": "WorkerExtension"}


class OldPaths:
    """An import hook that gives each old path a module which looks its names up in their new place."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old_path = name.partition(".")
        if package != "quantstudy" or old_path not in MOVED:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=MOVED[old_path] is None)

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python to make a plain module."""

    def exec_module(self, module: ModuleType) -> None:
        new_path = MOVED[module.__name__.partition(".")[2]]
        if not new_path:
            return
        new_module = importlib.import_module(f"quantstudy.{new_path}")
        names = {name: value for name, value in vars(new_module).items() if not name.startswith("_")}
        former_names = {old: names[new] for old, new in RENAMED.items() if new in names}
        vars(module).update(names | former_names)
