"""The multitask Gaussian process and its two exact solvers."""

from pyro_ehr.gp.marginal import Marginal
from pyro_ehr.gp.process import MultitaskGP, time_kernels
from pyro_ehr.gp.solver import Solver

__all__ = ["Marginal", "MultitaskGP", "Solver", "time_kernels"]
