"""Where the modules that older pickles name have gone. Importing the package registers them."""

import importlib
import sys

MOVED = {
    "pdajax._activations": "pdajax._base.activations",
    "pdajax._problem": "pdajax._objectives",
    "pdajax._solution": "pdajax._solvers.solution",
    "pdajax._solvers.pda.solver": "pdajax._solvers.pda",
    "pdajax._status": "pdajax._base.status",
}


def register() -> None:
    sys.modules.update({old: importlib.import_module(new) for old, new in MOVED.items()})
