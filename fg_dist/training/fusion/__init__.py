"""Stage two: training a host with the frozen indicator fused in."""
