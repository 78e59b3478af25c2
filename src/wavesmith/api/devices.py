"""What `device` means, wherever code is run or verified.

"emulator", or "cpu"   AMD code is emulated on the CPU
"hip"                  AMD code runs on an AMD GPU
"cuda"                 PTX runs on an NVIDIA GPU, and a sweep of AMD code is emulated on one
"""

from collections.abc import Container

from wavesmith.api.screening import plain
from wavesmith.errors import Error, choose
from wavesmith.targets import Target


def choose_device(given: object, target: Target, *, sweep: bool = False) -> str:
    """One of "cpu", "hip" and "cuda". With none given, AMD code is emulated."""
    if given is None:
        return "cpu" if target.is_amd else "cuda"
    device = choose("device", given, ("emulator", "cpu", "hip", "cuda")).replace("emulator", "cpu")
    if not target.is_amd and device != "cuda":
        raise Error(f"{target} code runs on an NVIDIA GPU, never on device {given!r}; drop the device")
    if target.is_amd and device == "cuda" and not sweep:
        raise Error(f"device 'cuda' emulates {target} code only in a sweep, by verify --exhaustive; drop the device")
    if device == "hip" and sweep:
        raise Error("a sweep is emulated on 'cpu' or 'cuda'; on device 'hip', drop --exhaustive")
    return device


def pop_device(values: dict[str, object], operands: Container[str], target: Target) -> str:
    """The device among the keywords of `run`. Where an operand has that name, only text is taken for the option."""
    is_option = "device" not in operands or isinstance(values.get("device"), str)
    return choose_device(plain("device", values.pop("device", None)) if is_option else None, target)


def label(device: str, target: Target) -> str:
    """What results are labelled with: "emulated", or the name of the GPU, which must be there."""
    if device == "cpu":
        return "emulated"
    from wavesmith.gpu import cuda, hip

    if device == "cuda":
        return cuda.device_name()
    hip.require(target)
    return hip.device_name()
