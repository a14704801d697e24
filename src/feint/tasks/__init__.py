"""What a model is for. Each file here defines one `Task`, which registers itself by its name."""

from importlib import import_module
from pkgutil import iter_modules

from feint.tasks.task import TASKS, Task, task_named

__all__ = ["TASKS", "Task", "task_named"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
