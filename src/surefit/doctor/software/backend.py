"""Finds the backend that Keras would run on in the examined interpreter."""

from surefit.doctor.software.facts import Software, release
from surefit.doctor.software.surroundings import SearchContext
from surefit.protocol.backends import expected_backend


def keras_backend(around: SearchContext, software: Software) -> str | None:
    if release(software.version("keras")) < (3,):  # then it is `tf.keras`, which has no choice
        return "tensorflow" if software.version("tensorflow") else around.environment.get("KERAS_BACKEND") or None
    return expected_backend(around.environment, software.version, around.has)
