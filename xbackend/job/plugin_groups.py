"""The entry-point groups under which engines and tasks are registered.

In a `PluginGroup`, `what` names the choice in messages, `kind` is the class that each plug-in must be an instance of,
and `required` lists the attributes that it must define. These two groups are not in `xbackend.spec` with the others,
because their specs depend on `Job`, which that lower layer cannot import.
"""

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
