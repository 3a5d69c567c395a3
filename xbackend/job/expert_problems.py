"""Check `parallel.ep` and the `[moe]` table against the job's devices and its model."""

import math
from collections.abc import Iterator

from xbackend.job.divisors import divisors, format_nearest, format_nearest_multiples
from xbackend.job.idle_keys import changed_keys, warn_no_effect
from xbackend.job.schema import Job, Moe
from xbackend.spec.family import ModelSizes

#: A config's coefficient above this is no default. The usual one is 0.001, but gpt-oss is published with 0.9.
_LARGEST_DEFAULT_BALANCE_WEIGHT = 0.05


def find_replica_problems(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    """Yield an error message unless `parallel.ep` divides the data-parallel degree, which must exist."""
    ep = job.parallel.ep
    if job.dp % ep == 0:
        return
    experts = sizes.experts.count if sizes and sizes.experts else 0
    degrees = format_nearest(ep, divisors(math.gcd(job.dp, experts)))
    devices = format_nearest_multiples(job.world_size, job.parallel.ranks_per_replica * ep)
    yield (
        f"parallel.ep = {ep} does not divide the data-parallel degree, which is {job.dp}. "
        f"Use parallel.ep = {degrees}, or {devices} devices in all."
    )


def find_expert_problems(job: Job, sizes: ModelSizes) -> Iterator[str]:
    """Yield an error message for each setting that the model's experts cannot take."""
    ep = job.parallel.ep
    experts = sizes.experts
    if experts is None:
        if ep > 1:
            yield f"parallel.ep is {ep}, but the model has no routed experts that can be spread out. Leave it out."
        return

    if ep > 1 and not experts.is_dispatched:
        yield (
            f"parallel.ep is {ep}, but this model's experts are not in transformers' standard form, and run only in "
            "their own code. Leave it out, and shard them with parallel.zero."
        )
    elif experts.count % ep:
        degrees = format_nearest(ep, divisors(experts.count))
        yield f"parallel.ep = {ep} does not divide the model's {experts.count} experts. Use parallel.ep = {degrees}."

    if job.moe.balance_weight and not experts.has_routers:
        yield "moe.balance_weight is set, but the balancing loss does not model this model's routers. Leave it out."
    uses_coefficient = job.moe.balance_weight is None and experts.has_routers
    if uses_coefficient and experts.balance_weight > _LARGEST_DEFAULT_BALANCE_WEIGHT:
        yield (
            f"the config's balancing coefficient, {experts.balance_weight:g}, is so large that the balancing loss may "
            "outweigh the task's. Set moe.balance_weight: 0.001 is usual, and 0 turns that loss off."
        )
    if job.moe.bias_update_rate and not experts.has_bias:
        yield "moe.bias_update_rate is set, but the model's routers have no bias that it could move. Leave it out."
    elif job.moe.bias_update_rate and job.lora:
        yield "moe.bias_update_rate moves the routers' biases, which a LoRA adapter cannot hold. Leave one out."


def find_expert_warnings(job: Job, sizes: ModelSizes) -> Iterator[str]:
    """Warn about `[moe]` for a model without experts, and about a coefficient of the config that is not applied."""
    experts = sizes.experts
    if experts is None:
        yield from warn_no_effect(changed_keys(job, "moe", Moe.model_fields), "the model has no routers to balance")
    elif experts.balance_weight and not experts.has_routers and job.moe.balance_weight is None:
        yield (
            f"the config's balancing coefficient, {experts.balance_weight:g}, is not applied: the balancing loss does "
            "not model this model's routers. Set moe.balance_weight = 0 to accept that"
        )


def describe_balancing(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    """Yield a note with the weight of the balancing loss and its origin, for a model that can have that loss."""
    experts = sizes.experts if sizes else None
    if experts is None or not experts.has_routers:
        return
    if job.moe.balance_weight is not None:
        yield f"the balancing loss has the weight {job.moe.balance_weight:g}, from moe.balance_weight"
    elif experts.balance_weight:
        origin = experts.balance_origin
        yield f"the balancing loss has the weight {experts.balance_weight:g}, from the config's {origin}"
    else:
        yield "the balancing loss has the weight 0, since neither the config nor moe.balance_weight gives it another"
