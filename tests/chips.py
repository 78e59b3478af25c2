import pytest

from wavesmith.targets import AMD_TARGETS, find_target

CHIPS = (*AMD_TARGETS, *(find_target(name, 64) for name in ("gfx1030", "gfx1100", "gfx1200")))
every_target = pytest.mark.parametrize("target", [target.name for target in AMD_TARGETS])


def chip_id(target):
    return f"{target}w{target.wave}"
