"""Which input elements each output element reads, and with which weights. No SIMD and no threads."""
