"""What the reductions' names mean to the reader of an expression, and what it refuses."""

import numpy as np
import pytest

import wavesmith as ws
from wavesmith.language.reading import read_operation
from wavesmith.language.split import split
from wavesmith.targets import GFX942


def read(expression, **options):
    return read_operation(expression, GFX942, **options)


def graph(expression, **options):
    return [output.value for output in read(expression, **options).program.outputs]


def test_a_name_is_a_function_only_where_it_is_called():
    assert ws.compile("row * softmax + rope - column", "gfx942").run(row=2, softmax=3, rope=4, column=1) == 9
    assert graph("row = row(); softmax = softmax(rope); row * softmax") == graph("row() * softmax(rope)")
    assert list(read("row_sum(row * row())").inputs) == ["row"]


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("RMS_Norm(x, eps=1e-6) * column()", lambda x: ws.rms_norm(x, 1e-6) * ws.column()),
        ("rope(x, c, s, head=2 * 32, columns=None)", lambda x, c, s: ws.rope(x, c, s, np.int64(64))),
        ("rope(x, c, s, 64, True, (8 + 2) * 64)", lambda x, c, s: ws.rope(x, c, s, 64, interleaved=True, columns=640)),
        ("grad(softmax(x), x, dy=g)", lambda x, g: ws.grad(ws.softmax(x), x, g)),
        ("x - row_max(x), col_sum(x)", lambda x: (x - np.max(x, axis=-1, keepdims=True), x.sum(-2))),
    ],
)
def test_text_and_traced_functions_agree(text, function):
    assert graph(text) == graph(function)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("x * r, r * 2, g", [(2, 3, 4)] * 3),
        ("row_sum(x * r), r * 2, g, col_sum(x), col_sum(row_sum(x))", [(2, 3), (2, 3), (2, 4), (2, 4), (2,)]),
        ("y = x * r * g; grad(y, x, 1), grad(y, r, x), grad(y, g, x)", [(2, 3, 4), (2, 3), (4,)]),
        ("grad(row_sum(x), x, r), grad(x, g, x)", [(2, 3, 4), (4,)]),
    ],
)
def test_a_result_has_the_axes_that_it_varies_along(text, shapes):
    results = read(text, rows="r", cols="g").results
    assert [each.shape((2, 3, 4), {"g": (4,)}) for each in results] == shapes


def test_a_gradient_has_the_batches_of_its_operand():
    (result,) = read("grad(x * g, g, dy)", cols="g").results
    assert [result.shape((2, 5, 3, 4), {"g": own}) for own in ((1, 1, 4), (2, 5, 1, 4))] == [(4,), (2, 5, 4)]
    with pytest.raises(ws.Error, match=r"g has \[5\]"):
        result.shape((2, 5, 3, 4), {"g": (5, 1, 4)})


def test_sums_are_never_taken_in_f16_or_from_a_fit():
    half = read("rms_norm(x, 1e-12)", compute="f16")
    assert [each.name for each in (half.inputs["x"].fmt, half.program.arithmetic, half.outputs[0].fmt)] == [
        "f16",
        "f32",
        "f16",
    ]
    assert read("gelu(x), row_mean(x * x)", precision="fast").program.precision.name == "fast"
    for precision in ("fast", 1e-2, "output"):
        program = read("softmax(x), logsumexp(x)", precision=precision, out="bf16,f32").program
        assert program.precision.name == "standard"


@pytest.mark.parametrize(
    "expression",
    ["row_sum(x)", "x * column()", "rope(x, c, z)", "grad(x * s, s, dy)", "x.mean(-1)", lambda x, s: ws.softmax(x)],
)
def test_code_for_single_elements_names_what_takes_a_reduction(expression):
    with pytest.raises(ws.Error, match=r"ws\.elementwise, ws\.gemm"):
        ws.compile(expression, "gfx942", scalars="s")


def test_a_gradient_of_single_elements_compiles():
    assert ws.compile("grad(x * x, x, dy)", "gfx942").run(x=3, dy=5) == 30


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("row_sum(x, 1)", {}, "takes 1 argument, not 2"),
        ("column(x)", {}, "takes 0 arguments"),
        ("rms_norm(x)", {}, r"rms_norm\(x, eps\)"),
        ("row_sum(None)", {}, "not supported as a value"),
        ("row_mean(x)", {"compute": "i32"}, "no `/`"),
        ("grad(softmax(x), x)", {}, r"grad\(f, x, dy\)"),
        ("grad(logsumexp(x), x, dy)", {}, "name it in `rows`"),
        ("grad(rope(x, c, z), c, dy)", {}, "no gradient for its tables"),
        ("rope(x, c, z, head=7)", {}, "even number"),
        ("rope(x, c, z, head=n)", {}, "write it as a number"),
        ("rope(x, c, z, interleaved='yes')", {}, "True or False"),
        ("rope(x, c, z, columns=200)", {}, "multiple of 128"),
        ("grad(rope(y, c, z) + x, x, 1)", {}, "no result depends"),
        ("rope(x, 1, 0)", {}, "from tables"),
        ("rope(x, c, z) + c", {}, "nothing else can read it"),
        ("rope(x, c, z)", {"cols": "c"}, "neither rows nor cols"),
        ("rope(x, c * row(), z)", {}, "cannot use an index"),
        ("rope(x, c, z), rope(x, c, z, 64)", {}, "same head"),
        ("row_sum(x), x", {"quantize": "group"}, "put the matrix first"),
        ("x = softmax(x); " * 33 + "x", {}, "more than 64 reductions"),
        ("x * t", {"formats": {"t": "int64"}}, "can only be compared"),
        ("x", {"limit": 224}, "belongs to a quantiser"),
        ("x", {"quantize": "group", "limit": 200}, "such as 192"),
        ("x", {"quantize": "group", "limit": "big"}, "largest code"),
        ("x", {"quantize": "group", "scale_rounding": "down"}, "unknown scale_rounding"),
        ("x", {"quantize": "nvfp4", "scale_rounding": "up"}, "e4m3fn"),
        ("x", {"quantize": "nvfp4", "out": "fp8"}, "gives fp4"),
        ("x.sum(0)", {}, "-2 for each column"),
        ("x.sum()", {}, r"col_sum\(row_sum"),
        ("F.softmax(x, dim=1)", {}, "-1 for each row"),
        ("F.softmax(x, dim=-2)", {}, "-1 for each row"),
        ("x - x.mean(-1)", {}, "keepdim=True"),
        ("x.sum(-1) + x.sum(-1, keepdim=True)", {}, "keepdim=True"),
        ("x.sum(-1).sum(-1)", {}, "lost an axis"),
        ("x - x.max(-1, keepdim=True)[0]", {}, "amax"),
        ("x.sum(-1, keepdim=True).sum(-1)", {}, "does not vary along it"),
        ("x - x.mean(-1)[:, None]", {}, "keepdim=True"),
        ("x.sum(-1) / x.shape[-1]", {}, r"row_sum\(1\)"),
        ("x.var(-1)", {}, "say which"),
        ("F.rms_norm(x, (8,))", {}, "give one"),
        ("F.layer_norm(x, (4, 8))", {}, "last axis alone"),
        ("F.cross_entropy(x, t)", {}, r"logsumexp\(x\) - row_sum"),
        ("mean(x)", {}, "row_mean"),
        ("softmax(x, dim=0)", {}, "-1 for each row"),
        ("softmax(x, dim=d)", {}, "-1 for each row"),
        ("x - logsumexp(x, -1)", {}, "keepdim=True"),
        ("x.amax(-2)", {}, "axis -2 here"),
        ("layer_norm(x, -1)", {}, "second argument is eps"),
        ("rope(x, c)", {}, "takes 3 to 6 arguments, not 2"),
        ("x * c + rotate_half(x) * z", {}, r"written rope\(x"),
        ("col_mean(x)", {}, r"col_sum\(1\)"),
        ("x", {"quantize": "group", "limit": 10**400}, "largest code"),
    ],
)
def test_refusals_name_the_way(text, options, cause):
    with pytest.raises(ws.Error, match=cause):
        read(text, **options)


@pytest.mark.parametrize("call", ["softmax(x, dim=-1)", "LogSoftmax(x, axis=-1)", "logsumexp(x, -1, True)"])
def test_a_bare_function_takes_its_librarys_axis(call):
    assert graph(f"x - {call}") == graph(f"x - {call.partition('(')[0]}(x)")


def test_a_gradient_by_a_step_is_summed_over_the_batches_that_the_step_lacks():
    def shape(step, own):
        (result,) = read(f"c = {step}; grad(softmax(x * c), c, x) * 1", cols="g", scalars="s").results
        return result.shape((2, 3, 4), {"g": own, "x": (2, 3, 4)})

    assert [shape("s * g", (4,)), shape("s * g", (2, 1, 4)), shape("col_sum(s * g * x)", (4,))] == [
        (4,),
        (2, 4),
        (2, 4),
    ]


@pytest.mark.parametrize(
    ("text", "pays"),
    [
        ("rms_norm(y, 1e-6) * tanh(x)", True),
        ("k = 1000 * y; row_max(k) + k * tanh(x)", True),
        ("tanh(x) * (1 / col_sum(y))", False),  # that piece sees the divisor itself
        ("k = 1000 * y; col_sum(k) + k * tanh(x)", True),
        ("gelu(layer_norm(x, 1e-5)) * y", False),
        ("tanh(x) * row_max(y) - logsumexp(y)", False),
    ],
)
def test_a_factor_from_an_earlier_step_may_magnify_an_error(text, pays):
    (step,) = split(read(text)).pieces[-1].operation.plan.passes[-1].work
    assert step.program.outputs[-1].magnified is pays
