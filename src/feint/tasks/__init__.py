"""What a model is for: one file for each task, with its goal and what that needs of each input."""

from feint.errors import FeintError
from feint.tasks.classification import Classifying
from feint.tasks.detection import Detecting
from feint.tasks.embedding import Matching
from feint.tasks.regression import Measuring
from feint.tasks.task import Task
from feint.tasks.transcription import Transcribing

__all__ = ["TASKS", "Task", "task_named"]

TASKS: dict[str, type[Task]] = {
    kind.name: kind for kind in (Classifying, Measuring, Detecting, Matching, Transcribing)
}


def task_named(name: str) -> type[Task]:
    if name not in TASKS:
        raise FeintError(f"--task {name} is unknown; choose one of {', '.join(TASKS)}.")
    return TASKS[name]
