"""What the ranks of a `torch.distributed` job agree on."""
