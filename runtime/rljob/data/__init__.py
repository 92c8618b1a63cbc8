"""Datasets as messages."""

from rljob.data.dataset import Datasets, load_data
from rljob.data.mixture import fingerprint_difference

__all__ = ["Datasets", "fingerprint_difference", "load_data"]
