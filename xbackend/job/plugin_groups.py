"""The entry-point groups of engines and tasks. Their specs look at jobs, so they live here and not in `spec`."""

from typing import TYPE_CHECKING, Literal

from xbackend.spec.registry import PluginGroup, installed_plugins

ENGINES = PluginGroup(
    name="xbackend.engines",
    what="parallel.engine",
    kind="xbackend.job.engine_spec:EngineSpec",
    required=("runtime",),
)
TASKS = PluginGroup(
    name="xbackend.tasks",
    what="train.objective",
    kind="xbackend.job.task_spec:TaskSpec",
    required=("data_reader", "runtime", "model_kind"),
)

# The schema takes the installed names as a Literal, so that error messages, completion and editors all list them.
if TYPE_CHECKING:
    EngineName = str
else:
    EngineName = Literal[tuple(installed_plugins(ENGINES))]
