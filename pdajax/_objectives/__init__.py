"""What is minimised. Each kind of objective has one file, with the class that users state and what it computes.

`prepare` checks a statement, and `objective_of` turns the result into an `Objective`, which computes with particles as
the rows of a matrix. One with a dual is a `Composite`, `F(∫φ dq)`, of `Features` and an `Outer` function.
"""

from pdajax._objectives.functional import Functional
from pdajax._objectives.interaction import Interaction
from pdajax._objectives.mixture import Mixture
from pdajax._objectives.moments import Moments
from pdajax._objectives.problem import Problem
from pdajax._objectives.statement import squared_norm
from pdajax._objectives.stream import Stream

__all__ = ["Functional", "Interaction", "Mixture", "Moments", "Problem", "Stream", "squared_norm"]
