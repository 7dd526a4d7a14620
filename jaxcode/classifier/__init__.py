"""Classifies a sample by which class's model rebuilds it best (Lee and Seung 1997)."""

from jaxcode.classifier.method import ReconstructionClassifier
from jaxcode.classifier.model import Classifier

__all__ = ["Classifier", "ReconstructionClassifier"]
