"""Why a build can't be read."""


class UnreadableBuildError(ValueError):
    """A build can't be read. The message names the file, the cause and the fix."""


class CpuOnlyWheelError(UnreadableBuildError):
    """The wheel is sound, and holds nothing for an NVIDIA GPU."""


class DamagedError(ValueError):
    """Bytes that break their format. The message completes "the library is damaged: ..."."""
