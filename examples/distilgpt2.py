"""What a cheaper gelu costs a real model: distilgpt2's perplexity with an emulated fragment in place of PyTorch's.

    pip install torch transformers
    python examples/distilgpt2.py [TEXT_FILE]

The model is downloaded from Hugging Face on first use. The default text is the Python language reference, as `help`
shows it.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import wavesmith as ws

MODEL = "distilbert/distilgpt2"
PRECISIONS = ("standard", 2e-3, 1e-2)
CONTEXT = 512


class Emulated(torch.nn.Module):
    """Runs a compiled expression's assembled code in the emulator."""

    def __init__(self, compiled):
        super().__init__()
        self.compiled = compiled

    def forward(self, x):
        return torch.from_numpy(self.compiled.run(x=x.numpy()))


@torch.inference_mode()
def perplexity(model, tokens):
    windows = [window[None] for window in tokens.split(CONTEXT) if len(window) > 1]
    predicted = [window.numel() - 1 for window in windows]
    losses = [model(window, labels=window).loss.item() for window in windows]
    return math.exp(sum(loss * count for loss, count in zip(losses, predicted, strict=True)) / sum(predicted))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file to score")
    parser.add_argument("--tokens", type=int, default=2048, help="how many to score (default: %(default)s)")
    parser.add_argument("--target", default="gfx942")
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text("utf-8-sig") if arguments.text else topics["execmodel"] + topics["objects"]
        fragments = [ws.compile("gelu(x)", arguments.target, precision=each) for each in PRECISIONS]
    except (OSError, UnicodeError, ws.Error) as error:
        parser.error(str(error))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False).input_ids[: max(arguments.tokens, 0)])
    if len(tokens) < 2:
        parser.error("there must be at least two tokens to score")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()

    own = perplexity(model, tokens)
    print(f"{MODEL} on {len(tokens)} tokens; gelu emulated for {arguments.target}, slots modelled\n")
    print(f"| gelu | slots | perplexity | change |\n|---|--:|--:|--:|\n| PyTorch's own | | {own:.4f} | |")
    for precision, compiled in zip(PRECISIONS, fragments, strict=True):
        for block in model.transformer.h:
            block.mlp.act = Emulated(compiled)
        ours = perplexity(model, tokens)
        print(f"| `{precision}` | {compiled.slots} | {ours:.4f} | {ours / own - 1:+.3%} |")


if __name__ == "__main__":
    main()
