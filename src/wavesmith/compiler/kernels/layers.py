"""The end of a split of K: the layers that its ranges left are added, first to last, as a run is loaded."""

from wavesmith.compiler.kernels import isa, runs
from wavesmith.compiler.kernels.abi import Entry
from wavesmith.compiler.kernels.builder import Builder, Regs
from wavesmith.compiler.kernels.runs import Access, Room

_SHARE = 4  # loads in flight take at most one in so many of a wave's VGPRs


def add_layers(entry: Entry, first: Access, total: Regs, room: Room | None) -> None:
    """`total` is on its way from the `first` layer. Many layers make a loop."""
    code, tensor = entry.code, first.tensor
    at_once = code.sizes["v"] // _SHARE // total.count - 1
    passes, extra = divmod(tensor.layers - 1, at_once)
    with code.scope():
        step = entry.load(f"{tensor.name}.batch_stride")
        isa.to_bytes(code, step, tensor.size)
        access = first._replace(pointer=isa.copied(code, first.pointer))
        _add_next(code, access, step, extra, total, room)
        if passes == 1:
            _add_next(code, access, step, at_once, total, room)
        elif passes:
            left = code.value("s_mov_b32", passes - 1)
            code.label(again := code.new_label("layers"))
            _add_next(code, access, step, at_once, total, room)
            code.emit("s_sub_u32", left, left, 1)  # it borrows after the last pass
            code.branch("scc0", again)


def _add_next(code: Builder, access: Access, step: Regs, count: int, total: Regs, room: Room | None) -> None:
    with code.scope():
        layers = []
        for _ in range(count):
            isa.advance(code, access.pointer, step)
            layers += runs.load_runs(code, [access], room)
        for layer in layers:
            code.need(total, layer)
            for own, term in zip(total, layer, strict=True):
                if access.tensor.fmt.is_float:
                    code.emit("v_add_f32", own, own, term)
                else:
                    isa.add(code, own, own, term)
