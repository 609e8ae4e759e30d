"""migx's functions as PyTorch operators, `torch.ops.migx.*`, generated from the table in `definitions`."""
