"""Any GPU with a Vulkan driver: kernels that Python emits as SPIR-V, launched through ctypes."""
