"""What a model is for: one file for each task, with its goal and what that needs of each input."""

from feint.core.errors import FeintError
from feint.tasks.classifying import Classifying
from feint.tasks.detecting import Detecting
from feint.tasks.matching import Matching
from feint.tasks.measuring import Measuring
from feint.tasks.task import Task, Wishes
from feint.tasks.transcribing import Transcribing

__all__ = ["TASKS", "Task", "Wishes", "task_named"]

TASKS: dict[str, type[Task]] = {
    kind.name: kind for kind in (Classifying, Measuring, Detecting, Matching, Transcribing)
}


def task_named(name: str) -> type[Task]:
    if name not in TASKS:
        raise FeintError(f"--task {name} is unknown; choose one of {', '.join(TASKS)}.")
    return TASKS[name]
