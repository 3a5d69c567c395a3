"""Adapts any causal language model of transformers to the training engines."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from xbackend.data.samples import Sample
from xbackend.errors import InputError
from xbackend.family import Batch, Initial, Kernels, RoutedSequence, ShardingPlan, StockModel, TokenGenerator, Unit
from xbackend.fused import FusedKernels
from xbackend.libraries.portable_config import write_portable_config
from xbackend.spec.family import Config
from xbackend.spec.registry import load_object

from .. import joined_batches
from ..causal_lm import CausalLM, build_stock_model
from ..experts.discovery import find_balance_weight, find_expert_layers
from ..experts.router_biases import hold_biases_in_fp32, restore_biases
from ..experts.sequences import list_labelled_sequences
from ..experts.wiring import dispatch_through_engine
from ..generation import StockGenerator
from . import loose_weights
from .batches import BatchFinisher
from .configs import make_stock_config
from .constants import compute_constants, install_constants
from .faithful_toy import make_faithful_toy
from .fusing import fuse_like_llama
from .initial import record_initials
from .outer import measure_outer_steps, measure_vocabulary_steps
from .plan import UnusablePlan, translate_plan
from .precise import list_precise_names
from .skeleton import Skeleton
from .stored_form import TransformersForm
from .structure import find_module_name, to_pattern
from .traits import Traits
from .units import ChainedUnits, NestedUnits

#: A sequence length that no other dimension of a block's argument is likely to have.
_TELLING_LENGTH = 11


class CausalFamily(CausalLM):
    """A stock model whose units, sharding and initial values all come from its own code and config."""

    #: transformers' attention implementation for `build_plain`. Only the eager one applies every model's soft cap.
    plain_attention = "eager"
    #: Whether an exported config repeats the source's own keys, which transformers 4 may need.
    keeps_source_spelling = True
    #: The platform's kernels, once `fuse` has been given them.
    _fused_kernels = FusedKernels()
    lora_targets = ("all-linear",)
    stored_form: TransformersForm

    def __init__(self, config: Config, precision: str, traits: Traits | None = None) -> None:
        """Without `traits`, they are found by running a toy-sized copy of the model."""
        super().__init__(config, precision)
        self._values = config
        # The probe builds families itself, so it is imported only here.
        self.traits: Traits = traits or load_object(f"{__package__}.probe:find_traits")(config)
        if self.traits.needs_fp32 and self.dtype != torch.float32:
            raise InputError(f'the model does not run with weights in {precision}. Set train.precision = "fp32".')

        with torch.device("meta"):
            model = self._build_with_attention(self.traits.attention)
        self.tied = _find_tied_parameters(model)
        self.base_prefix = f"{model.base_model_prefix}."

        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
            #: The buffers that files do not store, on the host.
            self.constants = compute_constants(model)
            install_constants(model, self.constants)
            self.skeleton = Skeleton(model, self.traits.structure, self.dtype)
            self._batches = BatchFinisher(self.skeleton, self.traits)
            self.plan = self._make_sharding_plan(model)
            if not self.traits.is_nested:
                self._measure_chain()
        self.can_share_prefixes = self.traits.joins_documents and not self._batches.rope_depends_on_length
        self.stored_form = TransformersForm(self)

    def _make_sharding_plan(self, model: StockModel) -> ShardingPlan:
        #: Why tensor parallelism cannot split the blocks, or None if it can.
        self.plan_problem: str | None = None
        try:
            plan = translate_plan(model, self.traits.structure.blocks)
        except UnusablePlan as problem:
            self.plan_problem = str(problem)
            plan = ShardingPlan()

        self.embedding = self.skeleton.embedding or ""
        plan = replace(
            plan,
            embedding=self.skeleton.embedding,
            head=self.skeleton.head,
            tied=self.tied,
            ties_blocks=any(name.startswith(f"{self.traits.structure.blocks}.") for name in self.tied),
            precise=list_precise_names(model, self.traits.structure.blocks),
            sequence=joined_batches.SEQUENCE_KEYS | {"hidden"},
            experts=find_expert_layers(model, within=self.traits.structure.blocks),
            balance_weight=find_balance_weight(model),
        )
        vocabulary = measure_vocabulary_steps(self.skeleton)
        if vocabulary is None:
            return replace(plan, shards_vocabulary=False)
        return replace(plan, embedding_scale=vocabulary.embedding_scale, logits=vocabulary.logits)

    def _measure_chain(self) -> None:
        """Find what happens around the blocks, and which of their arguments have an entry for each token."""
        self.outer_steps = measure_outer_steps(self.skeleton)
        if not self.outer_steps.is_chain:
            raise InputError("the model's forward does more between its blocks than that of its toy-sized copy")

        self.skeleton.may_change_embeddings = not self.outer_steps.has_plain_input

        arguments = self._batches.record_plain_arguments(1, _TELLING_LENGTH)
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        if any(tensor.isnan().any() for tensor in tensors.values()):
            raise InputError("the model's blocks get arguments that are computed from its embeddings")
        by_token = {name for name, tensor in tensors.items() if tensor.shape[1:2] == (_TELLING_LENGTH,)}
        self.plan = replace(self.plan, sequence=self.plan.sequence | by_token)

    def build(self) -> nn.Module:
        model = self._build_with_attention(self.traits.attention)
        install_constants(model, self.constants)
        loose_weights.move_into_holders(model, self.traits.structure.blocks)
        return self._freeze_gradientless(model)

    def upstream_name(self, name: str) -> str:
        return super().upstream_name(loose_weights.restore_name(name))

    def build_plain(self) -> nn.Module:
        return self._freeze_gradientless(self._build_with_attention(self.plain_attention))

    def _build_with_attention(self, implementation: str) -> StockModel:
        model = super()._build_with_attention(implementation)
        hold_biases_in_fp32(model)
        return model

    def _freeze_gradientless(self, model: nn.Module) -> nn.Module:
        """torch's optimizers leave such a parameter alone, whereas the engines would wait for its gradient."""
        for name, parameter in model.named_parameters():
            if to_pattern(name) in self.traits.gradientless:
                parameter.requires_grad_(False)
        return model

    def units(self, model: StockModel, kernels: Kernels) -> list[Unit]:
        dispatch_through_engine(model, self.plan.experts, kernels, self._fused_kernels)
        if self.traits.is_nested:
            return NestedUnits(self, model, kernels).make()
        return ChainedUnits(self, model, kernels).make()

    def fuse(self, model: StockModel, kernels: FusedKernels) -> None:
        super().fuse(model, kernels)
        self._fused_kernels = kernels
        structure = self.traits.structure
        outer_modules = [model.get_submodule(name) for name in structure.output_modules]
        fuse_like_llama(model.get_submodule(structure.blocks), outer_modules, kernels)

    @functools.cached_property
    def _initials(self) -> dict[str, Initial]:
        def build_toy() -> StockModel:
            return build_stock_model(make_stock_config(make_faithful_toy(self._values)), "eager", torch.float32)

        return record_initials(self.build_plain, build_toy)

    def initial(self, name: str) -> Initial:
        return self._initials[name]

    def make_batch(self, samples: Sequence[Sample]) -> dict[str, Any]:
        batch = super().make_batch(samples)
        if "documents" not in batch:
            return self._batches.finish_stacked(batch)
        if "positions" in samples[0].values and not self.traits.takes_positions:
            raise InputError("this model counts positions itself, so data.reset_position_ids cannot apply.")
        return self._batches.finish_joined(batch, self.plan.sequence)

    def list_sequences(self, batch: Batch) -> Sequence[RoutedSequence]:
        return list_labelled_sequences(batch)

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        rows = batch["row_count"]
        token_shape: tuple[int, ...] = (self.config.get_text_config().hidden_size,)
        if not self.traits.is_nested:
            token_shape = self.outer_steps.token_shape
        return {"hidden": (rows, batch["tokens"].numel() // rows, *token_shape)}

    def plain_document_losses(self, model: StockModel, batch: Batch) -> Tensor:
        return joined_batches.compute_plain_losses(model, batch, gives_positions=self.traits.takes_positions)

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the config of the whole model, which is the wrapper's if the language model has one."""
        config = copy.deepcopy(self.config)
        config.architectures = [type(self.stored_form.wrapper.model).__name__]
        config.dtype = dtype
        config.get_text_config().dtype = dtype
        write_portable_config(config, folder, self._values if self.keeps_source_spelling else None)

    def load_generator(self, weights: dict[str, Tensor], assets: Path, device: torch.device) -> TokenGenerator:
        meta_model = self.skeleton.model
        meta_tensors = meta_model.state_dict()
        # Text never reaches these, and transformers would report them as missing.
        idle = {name: torch.zeros_like(meta_tensors[name], device="cpu") for name in self.stored_form.idle_names}
        model = type(meta_model).from_pretrained(
            None,
            config=copy.deepcopy(meta_model.config),
            state_dict=weights | idle,
            dtype=self.dtype,
            attn_implementation=self.plain_attention,
            experts_implementation="eager",
        )
        restore_biases(model, weights)
        return StockGenerator(model, assets, device)


def _find_tied_parameters(model: StockModel) -> dict[str, str]:
    """Map each other name of a parameter that has several to its first name, or to the embedding's."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    embedding = model.get_input_embeddings()
    for name, parameter in embedding.named_parameters(find_module_name(model, embedding)):
        first_names[parameter] = name

    tied = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name != first_names[parameter]:
            tied[name] = first_names[parameter]
    return tied
