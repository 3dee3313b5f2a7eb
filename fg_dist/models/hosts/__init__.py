"""The slot models that the indicator is fused into. Each is one file that implements `Host`."""
