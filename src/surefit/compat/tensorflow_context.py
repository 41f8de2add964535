"""Private names with which TensorFlow chooses devices. Importing this doesn't import TensorFlow."""

from surefit.compat.hooks import Target

DEVICES_LISTED = Target("tensorflow.python.eager.context:Context", "_import_config", "self")
"""A method that is called once, just after the physical devices have been listed."""
DEFAULT_DEVICES = Target("tensorflow.python.distribute.mirrored_strategy", "all_local_devices", "num_gpus")
"""The function that gives the devices of a MirroredStrategy that names none."""
