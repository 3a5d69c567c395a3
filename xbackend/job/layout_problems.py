"""Find conflicts between a job's parallel layout, its batch size, its devices and its model.

The functions return error messages instead of raising, so that the caller can report all problems at once. Each message
suggests the nearest values that would work.
"""

import math
from collections.abc import Iterator, Sequence

from xbackend.job.divisors import divisors, format_nearest, format_nearest_multiples
from xbackend.job.expert_problems import find_expert_problems, find_replica_problems
from xbackend.job.schema import Job, Parallel
from xbackend.job.task_spec import find_task_spec
from xbackend.spec.family import ModelSizes

#: NF4 gives one scale to this many consecutive elements of a matrix. transformers uses no other number.
NF4_BLOCK_ELEMENTS = 64
#: The keys of `[parallel]` that split a model, and that a model may therefore be unable to take.
MODEL_AXES = ("tp", "sequence_parallel", "pp", "cp", "ep")


def min_devices_per_node(job: Job) -> int:
    """Return the smallest device count per node that makes the world size a multiple of `tp * pp * cp * ep`."""
    fewest_ranks = job.parallel.ranks_per_replica * job.parallel.ep
    return fewest_ranks // math.gcd(fewest_ranks, job.cluster.nodes)


def find_device_problems(job: Job, available: int | None = None, sizes: ModelSizes | None = None) -> Iterator[str]:
    """Yield an error message if the job needs more than `available` devices, or `tp * pp * cp` does not divide them.

    The second message suggests the nearest device counts and parallel degrees that would work.
    """
    devices = job.world_size // job.cluster.nodes
    if available is not None and devices > available:
        offered = f"this machine has {available} visible"
        if job.backend.visible_devices and len(job.backend.visible_devices) == available:
            offered = f"backend.visible_devices lists {available}"
        yield f"the job asks for {devices} devices, but {offered}. Use --devices {available}."

    parallel = job.parallel
    if job.world_size % parallel.ranks_per_replica == 0:
        yield from find_replica_problems(job, sizes)
        return
    fixes = [f"--devices {format_nearest_multiples(devices, min_devices_per_node(job))}"]
    for axis in ("tp", "pp", "cp"):
        degrees = _find_valid_degrees(job, axis, sizes)
        if degrees:
            fixes.append(f"parallel.{axis} = {format_nearest(getattr(parallel, axis), degrees)}")

    noun = "devices" if job.world_size > 1 else "device"
    yield (
        f"parallel.tp x pp x cp is {parallel.tp} x {parallel.pp} x {parallel.cp} = {parallel.ranks_per_replica}, "
        f"which does not divide the {job.world_size} {noun}. Use {', or '.join(fixes)}."
    )


def _find_valid_degrees(job: Job, axis: str, sizes: ModelSizes | None) -> list[int]:
    """Return the degrees of `axis` ("tp", "pp" or "cp") that fit both the devices and the model.

    The other two axes keep their degrees. The result is empty for an axis that the job does not use.
    """
    degree = getattr(job.parallel, axis)
    ranks_of_other_axes = job.parallel.ranks_per_replica // degree
    if degree == 1 or job.world_size % ranks_of_other_axes:
        return []

    # Problems that the job has even without this axis say nothing about a degree.
    other_problems = set(find_model_problems(job.with_values(parallel={axis: 1}), sizes))
    fitting = []
    for candidate in divisors(job.world_size // ranks_of_other_axes):
        changed_job = job.with_values(parallel={axis: candidate})
        if set(find_model_problems(changed_job, sizes)) <= other_problems:
            fitting.append(candidate)
    return fitting


def find_model_problems(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    """Yield an error message for each conflict among the job's settings, or between them and the model.

    These checks do not depend on the device count. If `sizes` is None, those that need the model are skipped.
    """
    task = find_task_spec(job, sizes)
    yield from _find_memory_problems(job, sizes)
    if job.model.freeze and job.lora:
        yield "model.freeze is set, but [lora] freezes the whole model. Name what is to train in lora.train_modules."
    if job.export and job.export.ema and job.ema is None:
        yield "export.ema is set, but the job has no [ema] table. Add one, or leave export.ema out."
    if sizes:
        yield from task.problems(job, sizes)

    shares = job.data.split  # [training, validation, test], where the last two are optional.
    has_validation_share = len(shares) > 1 and shares[1] > 0
    if job.eval.path and has_validation_share:
        yield "eval.path and data.split both give validation data. Keep one."

    yield from task.layout_problems(job)
    if sizes:
        yield from _find_refused_axes(job.parallel, sizes)
        yield from _find_tensor_parallel_problems(job.parallel, sizes)
        yield from find_nf4_problems(job, sizes)
        yield from _find_pipeline_problems(job.parallel, sizes)
        yield from find_expert_problems(job, sizes)


def list_used_axes(parallel: Parallel) -> list[str]:
    """Return those of `MODEL_AXES` that the layout uses."""
    unused = Parallel()
    return [axis for axis in MODEL_AXES if getattr(parallel, axis) != getattr(unused, axis)]


def describe_possible_axes(possible: Sequence[str]) -> str:
    """Return the sentence that ends the refusal of an axis."""
    keys = [f"parallel.{axis}" for axis in possible]
    return f"It can take {', '.join([*keys, 'data parallelism', 'parallel.zero', 'LoRA'])} and recomputation."


def list_possible_axes(sizes: ModelSizes) -> list[str]:
    """Return those of `MODEL_AXES` that nothing in the model's code rules out."""
    possible = [axis for axis in MODEL_AXES if axis not in sizes.refused_axes]
    if sizes.experts is None or not sizes.experts.is_dispatched:
        return [axis for axis in possible if axis != "ep"]
    return possible


def _find_refused_axes(parallel: Parallel, sizes: ModelSizes) -> Iterator[str]:
    """Yield an error message for each axis of the layout that the model cannot take."""
    for axis in list_used_axes(parallel):
        if axis in sizes.refused_axes:
            possible = describe_possible_axes(list_possible_axes(sizes))
            yield f"the model cannot take parallel.{axis}: {sizes.refused_axes[axis]}. {possible}"


def _find_tensor_parallel_problems(parallel: Parallel, sizes: ModelSizes) -> Iterator[str]:
    """Yield an error message if `parallel.tp` does not divide a dimension that it splits, such as the head count."""
    undivided = [f"{count} {dimension}" for dimension, count in sizes.split_by_tp.items() if count % parallel.tp]
    if undivided:
        valid_degrees = divisors(math.gcd(*sizes.split_by_tp.values()))
        yield (
            f"parallel.tp = {parallel.tp} does not divide the model's {' or its '.join(undivided)}. "
            f"Use parallel.tp = {format_nearest(parallel.tp, valid_degrees)}."
        )


def find_nf4_problems(job: Job, sizes: ModelSizes) -> Iterator[str]:
    """Yield an error message if tensor parallelism would split blocks of NF4, and so change the frozen weights."""
    tp = job.parallel.tp
    if job.memory.frozen_dtype != "nf4" or tp == 1:
        return

    inputs = sizes.row_parallel_inputs
    undivided = [f"{count} {name}" for name, count in inputs.items() if count % (tp * NF4_BLOCK_ELEMENTS)]
    if not undivided:
        return

    valid_degrees = [1]
    for degree in divisors(math.gcd(*sizes.split_by_tp.values())):
        if degree > 1 and math.gcd(*inputs.values()) % (degree * NF4_BLOCK_ELEMENTS) == 0:
            valid_degrees.append(degree)
    yield (
        f'memory.frozen_dtype = "nf4" quantizes blocks of {NF4_BLOCK_ELEMENTS} elements, and parallel.tp = {tp} does '
        f"not split the model's {' or its '.join(undivided)} into whole blocks, so the frozen weights would differ "
        f"from those of other layouts. Use parallel.tp = {format_nearest(tp, valid_degrees)}."
    )


def _find_pipeline_problems(parallel: Parallel, sizes: ModelSizes) -> Iterator[str]:
    """Yield an error message if the pipeline has more stages than the model has layers."""
    stages = parallel.pp * parallel.virtual_stages
    if stages <= sizes.layers:
        return
    if parallel.pp > sizes.layers:
        fix = f"parallel.pp = {sizes.layers}"
    else:
        fix = f"parallel.virtual_stages = {sizes.layers // parallel.pp}"
    yield (
        f"parallel.pp x virtual_stages makes {stages} stages, but the model has only {sizes.layers} layers. "
        f"Use {fix} or less."
    )


def _find_memory_problems(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    """Yield an error message for each invalid use of `memory.frozen_dtype` or `memory.swap_blocks`."""
    memory = job.memory
    for key in ("frozen_dtype", "swap_blocks"):
        if not getattr(memory, key) or job.lora:
            continue
        if job.model.freeze:
            yield f"memory.{key} is for the weights that [lora] freezes, and not for model.freeze. Leave it out."
        else:
            yield f"memory.{key} is for frozen weights, but the job trains them all. Add [lora], or leave it out."
    if memory.swap_blocks and job.parallel.pp > 1:
        yield f"memory.swap_blocks needs parallel.pp = 1, not {job.parallel.pp}. Change one of the two."
    if sizes and memory.swap_blocks > sizes.layers:
        yield f"memory.swap_blocks is {memory.swap_blocks}, but the model has {sizes.layers} blocks. Use that or less."


def find_batch_problem(job: Job) -> str | None:
    """Return an error message if `train.global_batch_size` is invalid, or None if it is valid or not set.

    It must be a multiple of `micro_batch_size * dp`, and agree with `train.accumulation_steps` if that is set too.
    """
    batch = job.train.global_batch_size
    if not batch:
        return None
    micro_batch = job.train.micro_batch_size
    accumulation = job.train.accumulation_steps
    samples_per_pass = micro_batch * job.dp

    if accumulation and batch != samples_per_pass * accumulation:
        return (
            f"train.global_batch_size is {batch}, but micro_batch_size x accumulation_steps x data-parallel ranks is "
            f"{micro_batch} x {accumulation} x {job.dp} = {samples_per_pass * accumulation}. "
            "Remove one of the two keys."
        )
    if batch % samples_per_pass == 0:
        return None

    fix = f"train.global_batch_size = {format_nearest_multiples(batch, samples_per_pass)}"
    if batch % job.dp == 0:
        fix += f", or train.micro_batch_size = {format_nearest(micro_batch, divisors(batch // job.dp))}"
    return (
        f"train.micro_batch_size x data-parallel ranks is {micro_batch} x {job.dp} = {samples_per_pass}, which does "
        f"not divide train.global_batch_size = {batch}. Use {fix}."
    )
