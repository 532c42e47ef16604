"""Where a particle lives. Pass one as an objective's `domain`, or a pytree of them with `None` for free leaves.

The entropy is relative to the domain's volume. With no free leaf, λ₁ may be 0.
"""

from pdajax._geometry.box import Box
from pdajax._geometry.finite import Finite
from pdajax._geometry.simplex import Simplex
from pdajax._geometry.sphere import Sphere
from pdajax._geometry.torus import Torus

__all__ = ["Box", "Finite", "Simplex", "Sphere", "Torus"]
