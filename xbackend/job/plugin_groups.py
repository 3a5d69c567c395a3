"""The entry-point groups under which engines and tasks are registered.

These two groups are not in `xbackend.spec` with the others, because their specs depend on `Job`, which that lower layer
cannot import.
"""

from typing import TYPE_CHECKING, Literal

from xbackend.spec.registry import PluginGroup, installed_plugins

ENGINES = PluginGroup(
    name="xbackend.engines",
    label="parallel.engine",
    base_class_path="xbackend.job.engine_spec:EngineSpec",
    required_attributes=("runtime",),
)
TASKS = PluginGroup(
    name="xbackend.tasks",
    label="train.objective",
    base_class_path="xbackend.job.task_spec:TaskSpec",
    required_attributes=("data_reader", "runtime", "model_kind"),
)

# The schema takes the installed names as a Literal, so that error messages, completion and editors all list them.
if TYPE_CHECKING:
    EngineName = str
else:
    EngineName = Literal[tuple(installed_plugins(ENGINES))]
