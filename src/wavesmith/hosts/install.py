"""Find a host in a checkout, work out every change, and only then make them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from wavesmith.errors import Error, choose
from wavesmith.formats import F32
from wavesmith.hosts import added, miopen, tensile, tensilelite
from wavesmith.hosts.checkout import RECORD, Changes, Checkout
from wavesmith.hosts.patch import Patch, Unrecognised
from wavesmith.language.precision import OUTPUT, find_precision


@dataclass(frozen=True)
class Host:
    title: str
    homes: str  # in rocm-libraries. Each tail of one serves too, for the host's own repository or a folder within.
    landmark: str  # a file there that no other host has
    patch: Callable[[Checkout, str, Mapping[str, str]], Patch]


_LITE = "projects/hipblaslt/tensilelite"  # its package has been renamed
HOSTS = {
    "tensilelite": Host("TensileLite", f"{_LITE}/tensilelite {_LITE}/Tensile", "Activation.py", tensilelite.patch),
    "tensile": Host("Tensile", "shared/tensile/Tensile", "KernelWriterSource.py", tensile.patch),
    "miopen": Host("MIOpen", "projects/miopen/src/kernels", "neuron.inc", miopen.patch),
}


@dataclass(frozen=True)
class Plan:
    checkout: Checkout
    changes: Changes
    summary: list[str]  # for when the changes have been made


def plan(name: str, root: Path, precision: str | None, add: Sequence[str], undo: bool) -> Plan:
    name = choose("host", name, tuple(HOSTS))
    host = HOSTS[name]
    if undo and (add or precision):
        raise Error("--undo removes the whole install; drop --add and --precision")
    if add and name != "tensilelite":
        raise Error(f"--add is for TensileLite; {host.title} has no table of activations to extend")
    if precision and name == "tensile":
        raise Error("Tensile's multiply-accumulate blocks have one precision; drop --precision")
    precision = (precision or "fast").strip().lower()  # it goes into comments
    chosen, new = find_precision(precision, F32), added.read(add)
    if chosen is OUTPUT:
        raise Error(f"{host.title} asks for an activation apart from its output's format; choose another precision")
    checkout = Checkout(_find(host, root))
    where = f"{host.title} in {checkout.folder}"
    if undo:
        changes = checkout.undoing()
        return Plan(checkout, changes, [f"restored {where}" if changes else f"nothing to undo: {where} has no install"])
    try:
        patch = host.patch(checkout, precision, new)
    except Unrecognised as sought:
        raise Error(f"this release of {where} is not recognised, and is untouched. Looked for {sought}") from None
    changes = checkout.installing(patch.texts, patch.added)
    heading = f"{'installed' if changes else 'already installed'}: {where}"
    heading += f", precision {chosen}" * (name != "tensile")
    written = [f"wrote {', '.join(sorted(changes.keys() - {RECORD}) or [RECORD])}"] * bool(changes)
    return Plan(checkout, changes, [heading, *(f"  {line}" for line in (*patch.notes, *written))])


def _find(host: Host, root: Path) -> Path:
    if not root.is_dir():
        raise Error(f"{root} is no folder; name a checkout of {host.title}'s repository or of rocm-libraries")
    homes = [home.split("/") for home in host.homes.split()]
    places = dict.fromkeys(Path(*parts[first:], host.landmark) for parts in homes for first in range(len(parts) + 1))
    for place in places:
        if (root / place).is_file():
            return (root / place).parent
    raise Error(f"{root} holds no {host.title}, and is untouched. Looked for {', '.join(map(str, places))}")
