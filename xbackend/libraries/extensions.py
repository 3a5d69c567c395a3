"""Hide optional accelerator packages ("extensions"), so that training does not depend on what else is installed.

megatron-core, DeepSpeed, transformers, diffusers, PEFT and bitsandbytes each look for optional packages as they are
imported, and silently switch optimizers, layers or kernels when they find one. `xb` hides those packages from its own
processes. A program that calls `open_backend` keeps them.
"""

import builtins
import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from types import ModuleType

EXTENSIONS = (
    # Transformer Engine and Apex. Their FusedAdam keeps its step count where our checkpoints would miss it.
    "transformer_engine",
    "transformer_engine_torch",
    "apex",
    "amp_C",
    "fused_layer_norm_cuda",
    "fused_weight_gradient_mlp_cuda",
    # Attention kernels. One that was built for another torch also breaks the import of whatever looks for it.
    "flash_attn",
    "flash_attn_3",
    "flash_attn_interface",
    "flashinfer",
    "xformers",
    # Downloads compiled code from the hub, and runs it.
    "kernels",
)
#: These variables stop transformers and diffusers from downloading and running code from the hub.
_NO_HUB_CODE = {"USE_HUB_KERNELS": "0", "DIFFUSERS_DISABLE_REMOTE_CODE": "1"}

#: Python treats a name that maps to None here as a module that is not installed.
_modules: MutableMapping[str, ModuleType | None] = sys.modules  # type: ignore[assignment]


def hide_extensions() -> None:
    """Make every extension look uninstalled for the rest of this process. Call this before importing the libraries."""
    os.environ.update(_NO_HUB_CODE)
    # On processors with AVX-512 BF16, bitsandbytes 0.50 would ask the user to install `kernels`.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    for name in EXTENSIONS:
        _modules.setdefault(name, None)


@contextlib.contextmanager
def extensions_visible_to(module: str) -> Iterator[None]:
    """Inside the block, let the import statements of `module`'s own package find the extensions.

    This is for importing a plug-in, and an extension that it loads stays loaded. A library that the plug-in imports
    must not find an extension: the library would remember that, and use it for every job.
    """
    plugin_package = _top_package(module)
    stock_import = builtins.__import__

    def import_for_plugin(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        importer = str(globals.get("__name__", "")) if globals else ""
        if _top_package(name) in EXTENSIONS and _top_package(importer) == plugin_package:
            with _extensions_unhidden():
                return stock_import(name, globals, locals, fromlist, level)
        return stock_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_for_plugin
    try:
        yield
    finally:
        builtins.__import__ = stock_import


@contextlib.contextmanager
def _extensions_unhidden() -> Iterator[None]:
    """Undo `hide_extensions` inside the block. Afterwards, hide again those that were not loaded in it."""
    hidden = [name for name in EXTENSIONS if name in _modules and _modules[name] is None]
    for name in hidden:
        del _modules[name]
    try:
        yield
    finally:
        for name in hidden:
            _modules.setdefault(name, None)


@contextlib.contextmanager
def loaded_extensions_hidden() -> Iterator[None]:
    """Inside the block, hide even the extensions that a plug-in has loaded, from a library that is being imported."""
    loaded = {}
    for name, module in _modules.items():
        if module is not None and _top_package(name) in EXTENSIONS:
            loaded[name] = module

    _modules.update(dict.fromkeys(loaded))
    try:
        yield
    finally:
        _modules.update(loaded)


def _top_package(module: str) -> str:
    return module.partition(".")[0]
