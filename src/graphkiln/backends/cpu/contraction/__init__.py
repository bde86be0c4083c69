"""The generator of GEMM kernels, which serves products, convolutions, attention and their gradients."""
