"""Compiles CUDA kernels with NVRTC, and runs them through the driver or in an emulator."""
