"""Nonlinear factor analysis and nonlinear independent factor analysis, by ensemble learning."""

from jaxcode.nonlinear.method import NonlinearFA, NonlinearIFA
from jaxcode.nonlinear.model import BayesianNetwork, Posterior

__all__ = ["BayesianNetwork", "NonlinearFA", "NonlinearIFA", "Posterior"]
