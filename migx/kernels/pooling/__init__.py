"""The kernels that only pooling needs: max gradients, unpooling and split global pooling."""
