"""`make pins`: constraints.txt becomes `pip freeze`, with the pins that are for other Pythons."""

import subprocess
import sys

from packaging.requirements import Requirement

from helpers import files


def repinned(constraints: str, frozen: str) -> str:
    """A pin that has a marker keeps it.

    >>> old = '# Pins\\na==1; python_version < "3"\\na==2; python_version >= "3"\\nb==1\\ngone==1'
    >>> print(repinned(old, "a==3+cpu\\nb==2"))
    # Pins
    a==1; python_version < "3"
    a==3; python_version >= "3"
    b==2
    """
    heading, *lines = constraints.splitlines()
    old = [Requirement(line) for line in lines]
    markers = {pin.name: pin.marker for pin in old if pin.marker and pin.marker.evaluate()}
    new = [Requirement(line.removesuffix("+cpu")) for line in frozen.splitlines() if "==" in line]
    for pin in new:
        pin.marker = markers.get(pin.name)
    new += [pin for pin in old if pin.marker and not pin.marker.evaluate()]
    new.sort(key=lambda pin: (pin.name.lower(), str(pin.marker)))
    return "".join(f"{line}\n" for line in (heading, *new))


if __name__ == "__main__":
    freeze = [sys.executable, "-m", "pip", "freeze", "--exclude-editable"]
    frozen, path = subprocess.check_output(freeze, text=True), files.ROOT / "constraints.txt"
    files.write(path, repinned(path.read_text(encoding="utf-8"), frozen))
