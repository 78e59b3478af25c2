"""Which of users' names may stand, unquoted, in the assembly, C++ and Python that we write."""

import re
from typing import TypeGuard


def is_identifier(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w{0,199}", name, re.ASCII) is not None
