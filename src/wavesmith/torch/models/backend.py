"""Inductor, with our passes ahead of its code generator."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.fx import Graph, GraphModule, Node

import wavesmith
from wavesmith.torch.models.attention import simplify_attention
from wavesmith.torch.models.embeddings import compact_embeddings
from wavesmith.torch.models.fusing import Fusing
from wavesmith.torch.models.keeping import choose_what_is_kept
from wavesmith.torch.models.loss import fuse_losses
from wavesmith.torch.models.masks import is_masked, look_at_masks
from wavesmith.torch.models.nodes import aten, is_backward
from wavesmith.torch.models.padding import is_odd, pad_gradients
from wavesmith.torch.models.parting import is_parted, part_products
from wavesmith.torch.models.report import Note
from wavesmith.torch.models.widening import widen_losses

EXPLAINED: ContextVar[list[list[Note]]] = ContextVar("explained")  # the notes of each graph that has run


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are torch.compile's."""
    settings = list_mode_options(mode or "default") | {key.replace("-", "_"): v for key, v in (options or {}).items()}
    return _compile(module, inputs, compile_fx_inner, settings, [])


def interpret_graph(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The same graphs, with no code generated for them: they run one operation at a time, and leave their notes."""
    notes: list[Note] = []
    with torch._functorch.config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True):  # noqa: SLF001
        compiled = _compile(module, inputs, lambda graph, *_, **__: make_boxed_func(graph.forward), {}, notes)

    def run(*args: Any) -> Any:
        EXPLAINED.get([]).append(notes)
        return compiled(*args)

    return run


def _compile(
    module: GraphModule,
    inputs: Sequence[Any],
    generate: Callable[..., Any],
    settings: dict[str, Any],
    notes: list[Note],
) -> Callable[..., Any]:
    def fuse_and_generate(part: GraphModule, *args: Any, **options: Any) -> Any:
        fusing = Fusing(part.graph, "backward" if options.get("is_backward") else "forward")
        compact_embeddings(fusing)
        fusing.run()
        notes.extend(fusing.notes)
        part.graph.lint()
        part.recompile()
        return generate(part, *args, **options)

    _guard_hooks()
    notes.extend(simplify_attention(module))
    joint = _JointPass(settings.get("joint_custom_pre_pass", config.joint_custom_pre_pass), notes)
    patches = settings | {"joint_custom_pre_pass": joint}
    return compile_fx(module, inputs, inner_compile=fuse_and_generate, config_patches=patches)


def _guard_hooks() -> None:
    """Dynamo assumes that a module with no hooks will never get one, and would silently skip it."""
    context = TracingContext.try_get()
    for guard in list(context.guards_context.dynamo_guards) if context else ():
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


class _JointPass(CustomGraphPass):
    """Its uuid is in the key of PyTorch's caches, which would otherwise mix our graphs with plain Inductor's."""

    def __init__(self, earlier: Any, notes: list[Note]) -> None:
        self._earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] * bool(earlier)
        self._notes = notes

    def __call__(self, graph: Graph) -> None:
        for each in self._earlier:
            each(graph)
        if any(map(_concerns_joint_passes, graph.nodes)):
            remove_noop_ops(graph)  # which Inductor does next
            fusing = Fusing(graph, "forward")
            look_at_masks(fusing)
            part_products(fusing.flow)
            fuse_losses(fusing)
            widen_losses(fusing)
            pad_gradients(fusing)
            choose_what_is_kept(fusing.flow)
            self._notes.extend(fusing.notes)

    def uuid(self) -> Any:
        earlier = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._earlier]
        return None if None in earlier else (_source_digest(), *earlier)


def _concerns_joint_passes(node: Node) -> bool:
    return node.target is aten.gather.default or any(test(node) for test in (is_backward, is_odd, is_parted, is_masked))


@cache
def _source_digest() -> str:
    """A cached graph holds definitions, so the language's source counts too."""
    root = Path(wavesmith.__file__).parent
    paths = sorted(path for part in ("language", "torch") for path in (root / part).rglob("*.py"))
    return sha256(b"".join([wavesmith.__version__.encode(), *(path.read_bytes() for path in paths)])).hexdigest()
