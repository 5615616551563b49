"""What starts work: `train`, the notebooks and their report, and sweeps."""

import sys

from helpers.registry import submodules

# jsonschema takes two seconds to import this optional checker, which no notebook needs.
sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
__getattr__ = submodules(__name__)
