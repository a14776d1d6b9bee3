"""Kernels in CUDA C++ for sm_90, compiled at first use by the NVRTC that comes with torch."""
