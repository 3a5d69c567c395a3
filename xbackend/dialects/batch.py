"""Complete and check an imported job's batch sizes, once all of its flags have been read.

The equation is global batch = micro-batch x accumulation steps x dp, where dp = devices / (tp x pp x cp). For example,
a script with a global batch of 32, a micro-batch of 2 and dp 4 gets `train.accumulation_steps = 4`.
"""

import math

from xbackend.dialects.draft import JobDraft, derived_value

_MICRO_BATCH = "train.micro_batch_size"
_ACCUMULATION = "train.accumulation_steps"
_GLOBAL_BATCH = "train.global_batch_size"
_BATCH_KEYS = (_MICRO_BATCH, _ACCUMULATION, _GLOBAL_BATCH)
_MODEL_PARALLEL_KEYS = ("parallel.tp", "parallel.pp", "parallel.cp")


def derive_batch(draft: JobDraft) -> None:
    """Add the missing term of the batch equation to `draft`, or report that the stated terms contradict each other.

    A stated global batch takes precedence over a default accumulation. If the device count is unknown, it is derived
    from the three batch sizes when all are stated, and otherwise the user gets a warning.
    """
    devices_per_replica = math.prod(draft.get(key, 1) for key in _MODEL_PARALLEL_KEYS)

    if draft.has_explicit_value(_GLOBAL_BATCH) and not draft.has_explicit_value(_ACCUMULATION):
        draft.values.pop(_ACCUMULATION, None)
    if not draft.world_size and all(draft.has_explicit_value(key) for key in _BATCH_KEYS):
        _derive_world_size(draft, devices_per_replica)
    if not draft.world_size:
        _warn_of_unknown_devices(draft)
        return

    data_parallel_degree, spare_devices = divmod(draft.world_size.value, devices_per_replica)
    has_invalid_term = any(draft.has_error(key) for key in _MODEL_PARALLEL_KEYS + _BATCH_KEYS)
    if draft.get(_MICRO_BATCH) and not spare_devices and not has_invalid_term:
        _complete_batch(draft, data_parallel_degree)


def is_derived_batch_size(draft: JobDraft, key: str) -> bool:
    """Return whether `key` is a batch size that was derived, and so must be derived again for other devices."""
    if key not in (_GLOBAL_BATCH, _ACCUMULATION) or key not in draft.values:
        return False
    return draft.values[key].origin.kind == "derived"


def _derive_world_size(draft: JobDraft, devices_per_replica: int) -> None:
    """Set the device count from the three batch sizes, if it is a whole number that divides among the nodes."""
    samples_per_replica = draft.get(_MICRO_BATCH) * draft.get(_ACCUMULATION)
    replicas, spare_samples = divmod(draft.get(_GLOBAL_BATCH), samples_per_replica)
    world_size = replicas * devices_per_replica
    nodes = draft.get("cluster.nodes")
    if spare_samples or not nodes or world_size % nodes:
        return

    draft.world_size = derived_value(world_size, "the three batch sizes")
    draft.put_derived("cluster.devices_per_node", world_size // nodes, "the three batch sizes")


def _warn_of_unknown_devices(draft: JobDraft) -> None:
    """Warn that the script's device count is unknown, unless the user has given one, as with `--devices`."""
    if draft.is_set_by_user("cluster.devices_per_node"):
        return

    if "cluster.devices_per_node" in draft.values:
        message = "the number of nodes is unknown"
    else:
        message = "the device count is unknown"
    if _GLOBAL_BATCH not in draft.values:
        message += ", and so is the global batch"
    draft.warn(f"{message}: `xb train` takes one machine", fix="--devices N")


def _complete_batch(draft: JobDraft, dp: int) -> None:
    """Derive the global batch or the accumulation. If the script states both, they must agree."""
    micro_batch = draft.get(_MICRO_BATCH)
    accumulation = draft.get(_ACCUMULATION)
    global_batch = draft.get(_GLOBAL_BATCH)
    samples_per_pass = micro_batch * dp

    if global_batch is None:
        accumulation = accumulation or 1
        reason = f"{micro_batch} per micro-batch x {accumulation} micro-batches x dp {dp}"
        draft.put_derived(_GLOBAL_BATCH, samples_per_pass * accumulation, reason)
    elif accumulation is None and global_batch % samples_per_pass == 0:
        reason = f"{global_batch} samples / {micro_batch} per micro-batch / dp {dp}"
        draft.put_derived(_ACCUMULATION, global_batch // samples_per_pass, reason)
    elif accumulation and global_batch != samples_per_pass * accumulation:
        message = (
            f"the global batch is {_describe_with_origin(draft, _GLOBAL_BATCH)}, "
            f"but a micro-batch of {_describe_with_origin(draft, _MICRO_BATCH)} "
            f"x an accumulation of {_describe_with_origin(draft, _ACCUMULATION)} "
            f"x dp {dp} = {samples_per_pass * accumulation}"
        )
        draft.add_error(_GLOBAL_BATCH, message, draft.values[_GLOBAL_BATCH].location)


def _describe_with_origin(draft: JobDraft, key: str) -> str:
    return f"{draft.get(key)} ({draft.values[key].origin})"
