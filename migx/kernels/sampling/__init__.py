"""Point sampling: grid sampling, deformable attention and the columns of deformable convolution."""
