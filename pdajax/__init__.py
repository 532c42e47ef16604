"""Optimisation over probability distributions in JAX, by Particle Dual Averaging."""

from pdajax import losses, neurons
from pdajax._gibbs import sample_gibbs
from pdajax._particles import init_particles, predict
from pdajax._problem import Problem, Stream
from pdajax._samplers.kinetic import KineticLangevin
from pdajax._samplers.langevin import Langevin
from pdajax._samplers.mala import MALA
from pdajax._solution import Solution
from pdajax._solve import resume, solve
from pdajax._solvers.efp import EFP
from pdajax._solvers.gradient_descent import GradientDescent
from pdajax._solvers.mfld import MFLD
from pdajax._solvers.pda import PDA
from pdajax._status import ConvergenceWarning, Status
