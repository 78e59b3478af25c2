"""MIOpen of October 2024: its fused 1x1 convolution, with and without the install."""

from collections import Counter

import numpy as np
import pytest
from exports.miopen_modes import ALPHA, BETA, GAMMA, MODES
from hosts.real import checkouts

import wavesmith as ws

pytestmark = checkouts.needs("miopen")

IMAGES, CHANNELS, FILTERS = 4, 8, 8
WHOLE, EDGE = (4, 8), (6, 7)  # a wave takes 32 pixels. The host leaves the last of an odd count of f16 unactivated.


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Newer LLVM needs the mended macros, so the original's activations are tried with those too."""
    found = {side: path / "kernels" for side, path in checkouts.copies("miopen", tmp_path_factory.mktemp("m")).items()}
    for name in ("conv_common.inc", "conv1x1u_bias_activ.s"):
        (found["theirs"] / name).write_bytes((found["ours"] / name).read_bytes())
    return found


def symbols(dtype, height, width, mode):
    size, pixels = np.dtype(dtype).itemsize, height * width
    found = dict.fromkeys(["stride_h", "stride_w", "wei_h", "wei_w", "vec_c_in", "vec_k_out", "vec_c_filter"], 1)
    found |= dict.fromkeys(["acc_type", "fusion_mode", "bias_mode", "enable_activ", "read_size"], 1)
    found |= {"pad_h": 0, "pad_w": 0, "weights_layout": 0, "ROCM_METADATA_VERSION": 5, "activ_mode": mode}
    found |= {
        "img_h": height,
        "img_w": width,
        "buf_type": 4 // size,
        "c_mult": 2,
        "k_mult": 4,
        "chunks_per_wave": 2,
        "chunk_size": 16,
    }
    found |= {"batch_size": IMAGES, "input_channels": CHANNELS, "output_channels": FILTERS}
    for name, letter, count in (("input", "c", CHANNELS), ("output", "k", FILTERS)):
        elements = {"n_stride": count * pixels, f"{letter}_stride": pixels, "h_stride": width, "w_stride": 1}
        elements["buffer_size"] = IMAGES * count * pixels
        found |= {f"{name}_{key}": value * size for key, value in elements.items()}
    elements = {"k_stride": CHANNELS, "c_stride": 1, "h_stride": 1, "w_stride": 1, "buffer_size": FILTERS * CHANNELS}
    return found | {f"filter_{key}": value * size for key, value in elements.items()}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("chip", ["gfx906", "gfx908", "gfx90a"])
def test_the_convolution_matches_numpy_and_gains_no_finding(folders, chip, dtype):
    text, random = (folders["ours"] / "conv1x1u_bias_activ.s").read_text(), np.random.default_rng(2)
    text = f'.amdgcn_target "amdgcn-amd-amdhsa--{chip}:xnack-"\n{text}'
    for mode, meaning in enumerate(MODES):
        for shape in (WHOLE, EDGE):
            pixels, defsym = shape[0] * shape[1], symbols(dtype, *shape, mode)
            sizes = ((IMAGES, CHANNELS, pixels), (2 * FILTERS, CHANNELS), FILTERS)  # it reads filters ahead
            x, w, bias = ((random.integers(-4, 5, size) / 4).astype(dtype) for size in sizes)
            y = np.zeros((IMAGES, FILTERS, pixels), dtype)
            # At an edge it reads on past the end by a load's scalar offset, which gfx908 does not check.
            padded = np.append(x, np.zeros(x.size * (chip == "gfx908"), dtype))
            launch = {
                "args": [*dtype([ALPHA, BETA, GAMMA, 0]), padded, y, w, bias],
                "groups": (-(-pixels // 32), 2, 1),
            }
            got = ws.emulate(text, chip, threads=64, include=[folders["ours"]], defsym=defsym, **launch)[5]
            want = meaning(w[:FILTERS].astype(float) @ x.astype(float) + bias[:, None])
            bound = 16 * np.finfo(dtype).epsneg
            np.testing.assert_allclose(got, want, rtol=bound, atol=bound, err_msg=f"mode {mode}")
        for settings in (defsym, defsym | {"bias_mode": 0}):
            ours, theirs = (
                Counter(each.kind for each in ws.check(text, chip, include=[folders[side]], defsym=settings))
                for side in ("ours", "theirs")
            )
            assert not ours - theirs, mode
