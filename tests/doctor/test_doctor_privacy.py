"""What a saved snapshot leaves out, and what it must keep."""

import pytest

from surefit.doctor.stored import without_names


@pytest.mark.parametrize(
    ("user", "text", "saved"),
    [
        ("amartin", "/scratch/amartin/envs/tf/lib", "/scratch/USER/envs/tf/lib"),
        ("amartin", "/env/site-packages/amartin_tools", "/env/site-packages/USER_tools"),
        (
            "nvidia",
            "/data/nvidia/site-packages/nvidia/cudnn/lib:/data/nvidia/libnvidia-ml.so.1:/usr/lib/nvidia",
            "/data/USER/site-packages/nvidia/cudnn/lib:/data/USER/libnvidia-ml.so.1:/usr/lib/nvidia",
        ),
        ("cuda", "/usr/local/cuda/lib64: CUDA_ERROR_UNKNOWN", "/usr/local/cuda/lib64: CUDA_ERROR_UNKNOWN"),
    ],
)
def test_the_name_of_whoever_ran_sudo_goes_and_public_names_stay(monkeypatch, user, text, saved):
    monkeypatch.setenv("SUDO_USER", user)
    assert without_names({"detail": text, "backend": user}) == {"detail": saved, "backend": user}


def test_interfaces_lose_their_addresses_and_stay_apart():
    host = {"interfaces": ["enx00e04c680001", "wlx00c0ca9a1b2c", "enp5s0"], "nccl_interfaces": "=wlx00c0ca9a1b2c"}
    assert without_names(host) == {"interfaces": ["enxMAC0", "wlxMAC1", "enp5s0"], "nccl_interfaces": "=wlxMAC1"}
