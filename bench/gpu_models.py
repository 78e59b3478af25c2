"""Whole models on a GPU: wt.optimize beside eager PyTorch, torch.compile and Liger-Kernel in the same run.

python -m bench.gpu_models [--tiny] [--explain] [--profile] [parts]

The models are Hugging Face's, with random bf16 weights. Results and gradients are first checked against the model in
f32. It needs `pip install transformers liger-kernel`. --tiny runs small models on the CPU, without Liger or CUDA
graphs, to try the script: those times mean nothing.
"""

import argparse
import copy
import multiprocessing
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama

import wavesmith.torch as wt
from bench.gpu_timing import seconds
from bench.gpu_torch import peak_bytes, show
from bench.gpu_workers import measured

TINY = "--tiny" in sys.argv
DEVICE = "cpu" if TINY else "cuda"
COMPILERS = {"compile": torch.compile, "ours": wt.optimize}
ROUNDS = 11
ALONE = multiprocessing.Lock()  # the GPU holds few models in f32, or in eager training
synchronize = torch.cpu.synchronize if TINY else torch.cuda.synchronize


class Task(nn.Module):
    """Gives the logits, or in training only the loss, so that no contender has to keep them."""

    def __init__(self, model: nn.Module, trains: bool) -> None:
        super().__init__()
        self.model = model
        model.loss_type = "ForCausalLM"  # to guess it, transformers logs a line, which would cut the graph
        self.train(trains)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        if self.training:
            return self.model(tokens, attention_mask=mask, labels=tokens, use_cache=False).loss
        return self.model(tokens, attention_mask=mask, use_cache=False).logits


def llama() -> nn.Module:
    """Four layers of Llama-3-8B."""
    words, width, inner, layers, heads = (99, 32, 48, 1, 4) if TINY else (128256, 4096, 14336, 4, 32)
    sizes = {"vocab_size": words, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=heads, num_key_value_heads=heads // 4)
    return transformers.LlamaForCausalLM(config)


def gpt2() -> nn.Module:
    """Without dropout, so that results can be compared."""
    sizes = {"vocab_size": 99, "n_embd": 32, "n_layer": 1, "n_head": 4} if TINY else {}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    )


def phi3() -> nn.Module:
    """Four layers of Phi-3-mini, which joins Q, K and V, and the halves of its gate. Its heads have 96 features."""
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4} if TINY else {}
    return transformers.Phi3ForCausalLM(transformers.Phi3Config(**sizes, num_hidden_layers=4, pad_token_id=0))


def mixtral() -> nn.Module:
    """Two layers of Mixtral-8x7B."""
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 8} if TINY else {}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_hidden_layers=2))


def qwen_moe() -> nn.Module:
    """Two layers of Qwen3-30B-A3B: 128 narrow experts, of which a token takes 8."""
    sizes = {"vocab_size": 99, "hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 16} if TINY else {}
    return transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(**sizes, head_dim=8 if TINY else 128, num_hidden_layers=2)
    )


def with_liger(task: Task) -> Callable:
    """Liger patches the library's globals too. Here those hold only during its own calls."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    with patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=task.model)
        rope = modeling_llama.apply_rotary_pos_emb

    def call(*inputs: Tensor | None) -> Tensor:
        original, modeling_llama.apply_rotary_pos_emb = modeling_llama.apply_rotary_pos_emb, rope
        try:
            return task(*inputs)
        finally:
            modeling_llama.apply_rotary_pos_emb = original

    return call


def step(model: Callable, parameters: list[Tensor], *inputs: Tensor | None) -> list[Tensor]:
    """With parameters, it trains."""
    with torch.set_grad_enabled(bool(parameters)):
        result = model(*inputs)
    return [result.detach(), *(torch.autograd.grad(result, parameters) if parameters else ())]


def sampled(results: list[Tensor]) -> list[Tensor]:
    return [each.flatten()[:: 1 if each.numel() < 1 << 20 else 61].float().clone() for each in results]


def error(results: list[Tensor], wanted: list[Tensor]) -> float:
    """The worst, by norm."""
    return max(float((got - want).norm() / want.norm()) for got, want in zip(sampled(results), wanted, strict=True))


def graphed(call: Callable) -> Callable:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def kernels_of(call: Callable, count: int = 24) -> list[str]:
    """The longest, by their time in one call."""
    start = time.perf_counter()
    call()
    host = time.perf_counter() - start
    synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        synchronize()
    events = sorted(profile.key_averages(), key=lambda each: -each.self_device_time_total)
    lines = [f"{each.self_device_time_total:9.0f} us {each.count:4} x {each.key[:110]}" for each in events[:count]]
    return [
        f"{sum(each.self_device_time_total for each in events):9.0f} us in all; the host takes {host * 1e6:.0f}",
        *lines,
    ]


def compare(
    make: Callable, batch: int, length: int, *, trains: bool = False, in_graph: bool = False, masked: bool = False
) -> Callable:
    """Prepares the contenders, which share one set of weights, and gives what measures them."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with ALONE, torch.device(DEVICE):
        task = Task(make().bfloat16(), trains)
        size = (min(batch, 3), min(length, 8)) if TINY else (batch, length)
        tokens, wide = torch.randint(task.model.config.vocab_size, size), copy.deepcopy(task).float()
        inputs = tokens, torch.ones_like(tokens) if masked else None
        wanted = sampled(step(wide, list(wide.parameters()) * trains, *inputs))
        del wide
        parameters = list(task.parameters())
        work = {"eager": partial(step, task, parameters * trains, *inputs)}
        errors = {"eager": error(work["eager"](), wanted)}
        torch.cuda.empty_cache()

    wraps = dict(COMPILERS)
    if make is llama and not (TINY or in_graph):
        wraps["Liger"] = with_liger
    for name, wrap in wraps.items():
        own = copy.deepcopy(task, {id(each): each for each in parameters})
        work[name] = partial(step, wrap(own), parameters * trains, *inputs)
        errors[name] = error(work[name](), wanted)
        torch.cuda.empty_cache()

    def measure() -> bool:
        ways = {"forward and backward": trains, "in a CUDA graph": in_graph, "with a mask of ones": masked}
        print(make.__name__, list(size), *filter(ways.get, ways), sep=", ")
        show("error against f32", errors, "{:.2e}")
        if not TINY:
            show("peak MiB", {name: peak_bytes(call) / 2**20 for name, call in work.items()}, "{:.0f}")
        calls = {name: graphed(call) if in_graph and not TINY else call for name, call in work.items()}
        times = seconds(calls, synchronize, ROUNDS)
        show("ms", {name: each * 1e3 for name, each in times.items()})
        show("over eager's", {name: each / times["eager"] for name, each in times.items()})
        show("over the better peer's", {"ours": times["ours"] / min(times[name] for name in times if name != "ours")})
        for name in [each for each in calls if each != "eager"] * ("--profile" in sys.argv):
            print(f"  {name}:", *kernels_of(calls[name]), sep="\n", flush=True)
        torch.cuda.empty_cache()
        return errors["ours"] <= 1.25 * errors["eager"]

    if "--explain" in sys.argv:
        with torch.set_grad_enabled(trains):
            print(wt.explain(task, *inputs), flush=True)
    return measure


PARTS = {
    "prefill": [partial(compare, llama, 4, 2048)],
    "training": [partial(compare, llama, 2, 2048, trains=True)],
    "decode": [partial(compare, llama, *size, in_graph=True) for size in ((64, 1), (1, 256))],
    "gpt2": [partial(compare, gpt2, 8, 1024, trains=trains) for trains in (False, True)],
    "phi3": [partial(compare, phi3, 2, 2048, trains=True)],
    "masked": [partial(compare, llama, 4, 2048, masked=True)],
    "experts": [partial(compare, make, 2, 2048) for make in (mixtral, qwen_moe)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--explain", action="store_true", help="also list what is fused")
    parser.add_argument("--profile", action="store_true", help="also list each contender's kernels")
    parts = parser.parse_args().parts or list(PARTS)
    if not set(parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    are_right = measured([case for part in parts for case in PARTS[part]])
    device = "the CPU" if TINY else torch.cuda.get_device_name()
    print(device, *(f"{name} {version(name)}" for name in ("torch", "transformers")), sep=", ")
    if not all(are_right):
        sys.exit("error: a model's results are further from f32's than eager's are")


if __name__ == "__main__":
    main()
