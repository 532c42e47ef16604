"""Optimisation over probability distributions in JAX, by Particle Dual Averaging."""

import importlib
from types import ModuleType

from pdajax import datasets, design, domains, empirical_bayes, losses, neurons, optax, quadrature
from pdajax._base.status import ConvergenceWarning, Status
from pdajax._bounds.certificate import certify
from pdajax._bounds.energy_bound import certify_energy
from pdajax._bounds.proof import prove
from pdajax._diagnostics.atoms import atoms
from pdajax._diagnostics.diagnose import diagnose
from pdajax._diagnostics.discrepancy import kernel_gradient_discrepancy
from pdajax._diagnostics.energy import energy, expect, predict
from pdajax._diagnostics.objective import estimate_objective
from pdajax._diagnostics.variation import first_variation
from pdajax._driver.solve import resume, solve
from pdajax._io import aliases as _aliases
from pdajax._io.checkpoint import load, save
from pdajax._objectives import Functional, Interaction, Mixture, Moments, Problem, Stream
from pdajax._objectives.constraint import Constraint
from pdajax._objectives.particles import init_particles
from pdajax._samplers.kinetic import KineticLangevin
from pdajax._samplers.langevin import Langevin
from pdajax._samplers.mala import MALA
from pdajax._solvers.augmented import AugmentedPDA
from pdajax._solvers.conic import ConicDescent
from pdajax._solvers.efp import EFP
from pdajax._solvers.gibbs import sample_gibbs
from pdajax._solvers.gradient_descent import GradientDescent
from pdajax._solvers.mfld import MFLD
from pdajax._solvers.pda import PDA
from pdajax._solvers.solution import Interrupted, Solution

__version__ = "0.3.0"

__all__ = [
    "EFP",
    "MALA",
    "MFLD",
    "PDA",
    "AugmentedPDA",
    "ConicDescent",
    "Constraint",
    "ConvergenceWarning",
    "Functional",
    "GradientDescent",
    "Interaction",
    "Interrupted",
    "KineticLangevin",
    "Langevin",
    "Mixture",
    "Moments",
    "Problem",
    "Solution",
    "Status",
    "Stream",
    "atoms",
    "certify",
    "certify_energy",
    "datasets",
    "design",
    "diagnose",
    "domains",
    "empirical_bayes",
    "energy",
    "estimate_objective",
    "expect",
    "first_variation",
    "init_particles",
    "kernel_gradient_discrepancy",
    "load",
    "losses",
    "neurons",
    "optax",
    "predict",
    "prove",
    "quadrature",
    "resume",
    "sample_gibbs",
    "save",
    "solve",
]

_aliases.register()


def __getattr__(name: str) -> ModuleType:
    """`pdajax.plot` and `pdajax.sklearn` need the extras of those names, so they load on first use."""
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"pdajax.{name}")
    raise AttributeError(f"module 'pdajax' has no attribute {name!r}")
