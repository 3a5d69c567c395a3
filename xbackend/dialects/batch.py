"""The batch sizes that follow from those that a script states."""

import math

from xbackend.dialects.draft import Draft, derived

_MICRO, _ROUNDS, _GLOBAL = "train.micro_batch_size", "train.accumulation_steps", "train.global_batch_size"


def derive_batch(draft: Draft) -> None:
    degrees = [f"parallel.{key}" for key in ("tp", "pp", "cp")]
    replica, micro = math.prod(draft.get(key, 1) for key in degrees), draft.get(_MICRO)
    if draft.is_stated(_GLOBAL) and not draft.is_stated(_ROUNDS):
        draft.values.pop(_ROUNDS, None)
    if not draft.world and all(map(draft.is_stated, (_MICRO, _ROUNDS, _GLOBAL))):
        _derive_devices(draft, replica)
    if not draft.world and "cluster.devices_per_node" in draft.given.keys:
        return
    if not draft.world:
        what = "number of nodes" if "cluster.devices_per_node" in draft.values else "device count"
        unknown = f"the {what} is unknown" + ", and so is the global batch" * (_GLOBAL not in draft.values)
        draft.say("warning", f"{unknown}: `xb train` takes one machine", None, "--devices N")
        return
    if not micro or draft.world.value % replica or draft.unsettled.keys() & {*degrees, _MICRO, _ROUNDS, _GLOBAL}:
        return
    dp, rounds, total = draft.world.value // replica, draft.get(_ROUNDS), draft.get(_GLOBAL)
    if total is None:
        draft.derive(
            _GLOBAL, micro * (rounds or 1) * dp, f"{micro} per micro-batch x {rounds or 1} micro-batches x dp {dp}"
        )
    elif rounds is None and total % (micro * dp) == 0:
        draft.derive(_ROUNDS, total // (micro * dp), f"{total} samples / {micro} per micro-batch / dp {dp}")
    elif rounds and total != micro * rounds * dp:
        parts = (f"{draft.get(key)} ({draft.values[key].origin})" for key in (_GLOBAL, _MICRO, _ROUNDS))
        message = "the global batch is {}, but a micro-batch of {} x an accumulation of {}".format(*parts)
        draft.unsettle(_GLOBAL, f"{message} x dp {dp} = {micro * rounds * dp}", draft.values[_GLOBAL].origin.place)


def _derive_devices(draft: Draft, replica: int) -> None:
    replicas, rest = divmod(draft.get(_GLOBAL), draft.get(_MICRO) * draft.get(_ROUNDS))
    if not rest and (nodes := draft.get("cluster.nodes")) and replicas * replica % nodes == 0:
        draft.world = derived(replicas * replica, "the three batch sizes")
        draft.derive("cluster.devices_per_node", draft.world.value // nodes, "the three batch sizes")
